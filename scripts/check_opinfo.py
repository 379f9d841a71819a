"""Runs `opgauge.check(f, f, ...)` on the floating-point entries of PyTorch's OpInfo. It needs `pip install expecttest`.

python scripts/check_opinfo.py [DTYPE] [NAME ...]

Each entry is judged on two of its own samples, with no other cases. A function always equals itself, so what this
measures is whether the model of arithmetic can follow it, and whether PyTorch's result lies within the bound.
"""

import collections
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import opgauge

MOST_ELEMENTS = 4000
SAMPLES_READ = 12


def size_of(sample):
    leaves = tree_leaves([sample.input, sample.args, sample.kwargs])
    sizes = [leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return sum(sizes) if all(sizes) else 0


def samples_of(entry, dtype):
    """The first and the largest of the small ones that have any elements."""
    torch.manual_seed(0)
    samples = [sample for sample, _ in zip(entry.sample_inputs("cpu", dtype), range(SAMPLES_READ), strict=False)]
    small = [sample for sample in samples if 0 < size_of(sample) <= MOST_ELEMENTS] or samples[:1]
    return list({id(sample): sample for sample in (*small[:1], *sorted(small, key=size_of)[-1:])}.values())


def outcome_of(entry, dtype):
    """An empty text for a pass, or else the reason that there is none."""
    notices = []
    for sample in samples_of(entry, dtype):
        try:
            report = opgauge.check(
                entry.op, entry.op, (sample.input, *sample.args), keywords=sample.kwargs, effort=0, raises=False
            )
        except opgauge.SetupError as error:
            return " ".join(str(error).split())[:260], []
        if not report:
            return f"FAILS: {report.results[0].reason}", []
        notices += [notice for notice in report.outcome.notices if "needs the precision" in notice]
    return "", notices


def main(dtype_name="float32", *names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dtype = getattr(torch, dtype_name)
    counts = collections.Counter()
    for entry in op_db:
        if dtype not in entry.supported_dtypes("cpu") or (names and entry.full_name not in names):
            continue
        if entry.name.startswith("jiterator"):  # These list CPU dtypes, but run only on a GPU.
            continue
        try:
            reason, notices = outcome_of(entry, dtype)
        except Exception as error:  # One entry must not end the survey.
            reason, notices = f"ERROR: {error!r}"[:260], []
        counts["no verdict" if reason else "pass"] += 1
        if reason or notices:
            print(f"{entry.full_name}: {reason or notices[0]}", flush=True)
    print(f"{counts.total()} entries:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))


if __name__ == "__main__":
    main(*sys.argv[1:])

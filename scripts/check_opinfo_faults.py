"""Makes one element of each OpInfo entry's float32 result 0.1% too large, and lists where `opgauge.check` misses that.

python scripts/check_opinfo_faults.py [NAME ...]

check_opinfo.py shows that the bounds are wide enough. This shows that they aren't too wide.
"""

import collections
import sys
import warnings

import torch
from check_opinfo import samples_of
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import opgauge


def outcome_of(entry):
    planted = []

    def spoil(y):
        if y.dtype != torch.float32 or y.layout != torch.strided or not y.nan_to_num(0, 0, 0).any():
            return y
        planted.append(True)
        y = y.clone(memory_format=torch.contiguous_format)
        y.view(-1)[y.nan_to_num(0, 0, 0).abs().argmax()] *= 1.001
        return y

    def faulty(*arguments, **keywords):
        return tree_map_only(torch.Tensor, spoil, entry.op(*arguments, **keywords))

    for sample in samples_of(entry, torch.float32)[-1:]:
        inputs = (sample.input, *sample.args)
        try:
            report = opgauge.check(faulty, entry.op, inputs, keywords=sample.kwargs, effort=0, shrink=0, raises=False)
        except opgauge.SetupError:
            return "no verdict"
        if planted:
            return "missed" if report else "caught"
    return "nothing to spoil"


def main(*names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for entry in op_db:
        runs_here = torch.float32 in entry.supported_dtypes("cpu") and not entry.name.startswith("jiterator")
        if runs_here and (not names or entry.full_name in names):
            counts[outcome := outcome_of(entry)] += 1
            if outcome == "missed":
                print(entry.full_name, flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Makes a failure smaller by running the kernel on parts of the same inputs."""

import time
from collections.abc import Iterator
from dataclasses import replace

from opgauge.cases.data import CaseData
from opgauge.errors import SetupError
from opgauge.isolation.backend import IsolatedBackend
from opgauge.judge.verdict import Fault
from opgauge.run.case_judge import CaseJudge
from opgauge.spec.model import Operation

_SHORTEST_WAIT = 1.0  # seconds: a smaller input that hangs must not cost a whole timeout


def shrink(examiner: CaseJudge, sandbox: IsolatedBackend, fault: Fault, seconds: float) -> tuple[CaseJudge, Fault]:
    """The smallest trial found in `seconds` that fails with the same kind of fault."""
    op, deadline, timeout = examiner.op, time.monotonic() + seconds, sandbox.timeout
    while True:
        for trial in _smaller(op, examiner.trial):
            if (left := deadline - time.monotonic()) <= 0:
                return examiner, fault
            try:
                sandbox.timeout = min(max(left, _SHORTEST_WAIT), timeout)
                candidate = CaseJudge(op, trial)
                if candidate.refusals != examiner.refusals:
                    continue
                found = candidate.verdict(sandbox.exercise(op, trial)).fault
            except (ValueError, SetupError):  # sizes that the spec or its reference has no meaning for
                continue
            finally:
                sandbox.timeout = timeout
            if found and found.kind == fault.kind:
                examiner, fault = candidate, found
                break
        else:
            return examiner, fault


def sizes_of(op: Operation, trial: CaseData) -> dict[str, int]:
    """Every axis of the inputs by name, and every attribute that is the length of an output."""
    sizes: dict[str, int] = {}
    for tensor, array in zip(op.inputs, trial.inputs, strict=True):
        if array is not None:
            sizes |= dict(zip(tensor.axis_names(array.ndim), array.shape, strict=True))
    lengths = {str(entry) for output in op.outputs for entry in output.shape}
    return sizes | {name: value for name, value in trial.attributes.items() if name in lengths}


def _smaller(op: Operation, trial: CaseData) -> Iterator[CaseData]:
    """The boldest cuts first. Cutting a power of two keeps a length's remainders, which tail faults depend on."""
    cuts = [
        (name, size, kept)
        for name, size in sizes_of(op, trial).items()
        for kept in {1, size // 2, *(size - (1 << power) for power in range(size.bit_length()))}
        if 0 < kept < size
    ]
    # A gate means nothing on few values, and positions in a sample would shift.
    trial = replace(trial, gates={}, sample={})
    for name, size, kept in sorted(cuts, key=lambda cut: cut[2] / cut[1]):
        if name in trial.attributes:
            yield replace(trial, attributes={**trial.attributes, name: kept}, decoy_attributes=None)
            continue
        for positions in (range(kept), range(size - kept, size)):
            inputs, decoys = (op.take(arrays, name, positions) for arrays in (trial.inputs, trial.decoy_inputs))
            yield replace(trial, inputs=inputs, decoy_inputs=decoys)

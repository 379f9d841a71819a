"""Makes a failure smaller by running the kernel on parts of the same inputs."""

import time
from collections.abc import Iterator
from dataclasses import replace

from opgauge.cases.data import CaseData
from opgauge.contract import Contract
from opgauge.errors import SetupError
from opgauge.faults import Fault
from opgauge.isolation.backend import IsolatedBackend
from opgauge.run.case_judge import CaseJudge
from opgauge.spec.model import Operation, layouts_of

_SHORTEST_WAIT = 1.0  # seconds: a smaller input that hangs must not cost a whole timeout


def shrink(
    judge: CaseJudge, backend: IsolatedBackend, contract: Contract, fault: Fault, seconds: float
) -> tuple[CaseJudge, Fault]:
    """The smallest data found in `seconds` that the same kernel takes, and fails on with the same kind of fault."""
    op = judge.op
    deadline = time.monotonic() + seconds
    timeout = backend.timeout
    while True:
        for data in _smaller(op, judge.data):
            if (left := deadline - time.monotonic()) <= 0:
                return judge, fault
            try:
                backend.timeout = min(max(left, _SHORTEST_WAIT), timeout)
                candidate = CaseJudge(op, data)
                scope = op.bind(layouts_of(data.inputs), data.attributes)
                taker = next((each for each in backend.contracts(op) if not each.unmet(op, scope)), None)
                if candidate.refusals != judge.refusals or taker != contract:
                    continue
                faults = candidate.verdict(backend.perform(op, candidate.record(contract)), contract).faults
            except (ValueError, SetupError):  # sizes that the spec or its reference has no meaning for
                continue
            finally:
                backend.timeout = timeout
            if found := next((each for each in faults if each.kind == fault.kind), None):
                judge, fault = candidate, found
                break
        else:
            return judge, fault


def sizes_of(op: Operation, data: CaseData) -> dict[str, int]:
    """Every axis of the inputs by name, and every attribute that is the length of an output."""
    sizes: dict[str, int] = {}
    for tensor, array in zip(op.inputs, data.inputs, strict=True):
        if array is not None:
            sizes |= dict(zip(tensor.axis_names(array.ndim), array.shape, strict=True))
    lengths = {str(entry) for output in op.outputs for entry in output.shape}
    return sizes | {name: value for name, value in data.attributes.items() if name in lengths}


def _smaller(op: Operation, data: CaseData) -> Iterator[CaseData]:
    """The boldest cuts first. Cutting a power of two keeps a length's remainders, which tail faults depend on."""
    cuts = [
        (name, size, kept)
        for name, size in sizes_of(op, data).items()
        for kept in {1, size // 2, *(size - (1 << power) for power in range(size.bit_length()))}
        if 0 < kept < size and op.can_cut(name)
    ]
    data = replace(data, gates={}, sample={})  # A gate means nothing on few values.
    for name, size, kept in sorted(cuts, key=lambda cut: cut[2] / cut[1]):
        if name in data.attributes:
            yield replace(data, attributes={**data.attributes, name: kept}, other_attributes=None)
            continue
        for positions in (range(kept), range(size - kept, size)):
            others = data.other_inputs and op.take(data.other_inputs, name, positions)
            yield replace(data, inputs=op.take(data.inputs, name, positions), other_inputs=others)

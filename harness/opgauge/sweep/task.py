"""One part of a sweep, as a judge performs it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opgauge.cases.case import Case
from opgauge.cases.data import CaseData
from opgauge.cases.expand import changed
from opgauge.cases.fitting import Fit
from opgauge.dtypes import DTYPES, Array, show
from opgauge.isolation.record import Observation
from opgauge.plugins import Source
from opgauge.run.case_judge import OWN, CaseJudge, Step
from opgauge.run.case_runner import CaseRunner, CaseTask
from opgauge.spec.model import Dims, Operation
from opgauge.sweep.inputs import as_input, value_at, values_at
from opgauge.sweep.tally import Block, Tally

CALL = 1 << 18  # inputs that a kernel gets at once
_BLOCK = 1 << 16


@dataclass(frozen=True)
class Part:
    """What one backend did with one task's inputs."""

    backend: str
    case: str
    positions: range
    tally: Tally
    printed: str = ""
    machine: str = ""


@dataclass(frozen=True)
class SweepTask(CaseTask):
    positions: range
    compacts: bool  # whether the sweep is too long for an exact median

    def perform(self, runner: CaseRunner) -> list[Part]:
        op = runner.ops[self.case.op]
        kernels = [
            _SweptKernel(runner, self.case, backend, min(len(self.positions), CALL)) for backend in self.backends
        ]
        for start in range(0, len(self.positions), CALL):
            positions = self.positions[start : start + CALL]
            x = values_at(positions, DTYPES[self.case.dtype])
            given = [(k, y) for k in kernels if not k.tally.has_ended and (y := k.outputs(x, positions)) is not None]
            with runner.judging(self.case):
                for at in range(0, len(positions), _BLOCK):
                    block = Block(op, as_input(op, x[at : at + _BLOCK]), self.case.attributes, positions[at])
                    for kernel, y in given:
                        part = as_input(op, y[at : at + _BLOCK])
                        kernel.tally.merge(block.tally(part, kernel.fitted.contract.level, is_shared=len(given) > 1))
        for kernel in kernels if self.compacts else ():
            kernel.tally.stats.compact()
        return [Part(k.source.label, self.case.id, self.positions, k.tally, k.printed) for k in kernels]


class _SweptKernel:
    """Gives a kernel its inputs in the shape nearest to one long row that its contract takes."""

    def __init__(self, runner: CaseRunner, case: Case, source: Source, length: int) -> None:
        self.runner = runner
        self.op = runner.ops[case.op]
        self.source = source
        self.tally = Tally()
        self.printed = ""
        fitted = runner.fit(changed(self.op, case, _one_row(self.op, length)), source)
        if isinstance(fitted, str) or fitted.case.attributes != case.attributes:
            self.tally.skip = fitted if isinstance(fitted, str) else "its contract needs other attributes"
            return
        self.fitted: Fit = fitted
        self.shape = next(draw.layout.shape for draw in fitted.case.draws.values() if draw)

    def outputs(self, x: Array, positions: range) -> Array | None:
        """None if a call gave none, which ends the sweep."""
        size = math.prod(self.shape)
        parts = []
        for at in range(0, len(x), size):
            judge, seen = self._call(x[at : at + size])
            if seen[0].faults or seen[0].outputs is None:
                self.printed = self.runner.isolated(self.source).printed
                self.tally.merge(self._ending(positions[at : at + size], judge, seen))
                return None
            parts.append(np.reshape(np.asarray(seen[0].outputs[0]), -1))
        return (parts[0] if len(parts) == 1 else np.concatenate(parts))[: len(x)]

    def _call(self, x: Array) -> tuple[CaseJudge, list[Observation]]:
        """Too few inputs are repeated to fill the shape."""
        filled = x.reshape(self.shape) if x.size == math.prod(self.shape) else np.resize(x, self.shape)
        judge = CaseJudge(self.op, CaseData([filled], self.fitted.case.attributes), [Step(OWN, "inside")])
        return judge, self.runner.isolated(self.source).perform(self.op, judge.record(self.fitted.contract))

    def _ending(self, positions: range, judge: CaseJudge, seen: Sequence[Observation]) -> Tally:
        """Why a call gave no outputs, and on which inputs."""
        case = self.fitted.case
        if skip := self.runner.skip(case, self.source, seen):
            return Tally(skip=": ".join(skip))
        fault, *others = judge.verdict(seen, self.fitted.contract).faults
        dtype = DTYPES[case.dtype]
        while len(positions) > 1 and fault.kind in ("crash", "error"):  # A hang would take too long to bisect.
            halves = positions[: len(positions) // 2], positions[len(positions) // 2 :]
            if not (half := next((h for h in halves if self._call(values_at(h, dtype))[1][0].outputs is None), None)):
                break
            positions = half
        ends = dict.fromkeys(show(value_at(at, dtype)) for at in (positions[0], positions[-1]))
        which = f"{len(positions):,} inputs," if len(positions) > 1 else "the input"
        return Tally(faults=[replace(fault, reason=f"{fault.reason}, on {which} {' to '.join(ends)}"), *others])


def _one_row(op: Operation, length: int) -> dict[str, object]:
    *leading, last = op.inputs[0].shape
    sizes: dict[str, object] = {}
    for entry in leading:
        sizes |= {entry.name: ()} if isinstance(entry, Dims) else {entry.text: 1}
    return sizes | ({last.name: (length,)} if isinstance(last, Dims) else {last.text: length})

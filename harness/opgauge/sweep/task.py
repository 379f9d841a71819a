"""One part of a sweep, as a judge performs it."""

from dataclasses import dataclass, replace

from opgauge.cases.data import CaseData
from opgauge.dtypes import DTYPES, show
from opgauge.isolation.caller import Observation
from opgauge.plugins import Source
from opgauge.run.case_judge import CaseJudge
from opgauge.run.case_runner import CaseRunner, CaseTask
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
        op, tallies = runner.ops[self.case.op], {backend: Tally() for backend in self.backends}
        printed = dict.fromkeys(self.backends, "")
        for start in range(0, len(self.positions), CALL):
            positions, outputs = self.positions[start : start + CALL], {}
            x = as_input(op, values_at(positions, DTYPES[self.case.dtype]))
            for backend, tally in tallies.items():
                if tally.has_ended:
                    continue
                if (seen := self._call(runner, backend, positions)).outputs:
                    outputs[backend] = seen.outputs[0][0]
                else:
                    printed[backend] = runner.sandbox(backend).printed
                    tally.merge(self._ending(runner, backend, positions, seen))
            for at in range(0, len(positions), _BLOCK):
                block = Block(op, x[..., at : at + _BLOCK], self.case.attributes, positions[at])
                for backend, y in outputs.items():
                    tallies[backend].merge(block.tally(y[..., at : at + _BLOCK]))
        if self.compacts:
            for tally in tallies.values():
                tally.stats.compact()
        return [Part(b.label, self.case.id, self.positions, tally, printed[b]) for b, tally in tallies.items()]

    def _trial(self, runner: CaseRunner, positions: range) -> CaseData:
        x = as_input(runner.ops[self.case.op], values_at(positions, DTYPES[self.case.dtype]))
        return CaseData([x], self.case.attributes, [], None, {}, {}, {}, skew=0, once=True)

    def _call(self, runner: CaseRunner, backend: Source, positions: range) -> Observation:
        return runner.sandbox(backend).exercise(runner.ops[self.case.op], self._trial(runner, positions))

    def _ending(self, runner: CaseRunner, backend: Source, positions: range, seen: Observation) -> Tally:
        """Why a call gave no outputs, and on which inputs."""
        if skip := runner.skip_reason(self.case, backend, seen):
            return Tally(skip=skip)
        fault = CaseJudge(runner.ops[self.case.op], self._trial(runner, positions)).verdict(seen).fault
        assert fault
        while len(positions) > 1 and fault.kind in ("crash", "error"):  # the others are too slow, or blame no input
            halves = positions[: len(positions) // 2], positions[len(positions) // 2 :]
            if not (half := next((h for h in halves if not self._call(runner, backend, h).outputs), None)):
                break
            positions = half
        ends = dict.fromkeys(show(value_at(at, DTYPES[self.case.dtype])) for at in (positions[0], positions[-1]))
        which = f"{len(positions):,} inputs," if len(positions) > 1 else "the input"
        return Tally(fault=replace(fault, reason=f"{fault.reason}, on {which} {' to '.join(ends)}"))

"""A sweep's unit of work, as a judge performs it."""

from dataclasses import dataclass, replace

from opgauge.cases.trial import Trial
from opgauge.dtypes import DTYPES, show
from opgauge.plugins import Source
from opgauge.run.examiner import Examiner
from opgauge.run.executor import Observation
from opgauge.run.session import Session, Unit
from opgauge.sweep.inputs import as_input, value_at, values_at
from opgauge.sweep.tally import Block, Tally

CALL = 1 << 18  # inputs that a kernel gets at once
_BLOCK = 1 << 16


@dataclass(frozen=True)
class Part:
    """What one backend did with one stretch."""

    backend: str
    case: str
    positions: range
    tally: Tally
    printed: str = ""
    machine: str = ""


@dataclass(frozen=True)
class Stretch(Unit):
    positions: range
    compacts: bool  # whether the sweep is too long for an exact median

    def perform(self, session: Session) -> list[Part]:
        op, tallies = session.ops[self.case.op], {backend: Tally() for backend in self.backends}
        printed = dict.fromkeys(self.backends, "")
        for start in range(0, len(self.positions), CALL):
            positions, outputs = self.positions[start : start + CALL], {}
            x = as_input(op, values_at(positions, DTYPES[self.case.dtype]))
            for backend, tally in tallies.items():
                if tally.has_ended:
                    continue
                if (seen := self._call(session, backend, positions)).outputs:
                    outputs[backend] = seen.outputs[0][0]
                else:
                    printed[backend] = session.sandbox(backend).printed
                    tally.merge(self._ending(session, backend, positions, seen))
            for at in range(0, len(positions), _BLOCK):
                block = Block(op, x[..., at : at + _BLOCK], self.case.attributes, positions[at])
                for backend, y in outputs.items():
                    tallies[backend].merge(block.tally(y[..., at : at + _BLOCK]))
        if self.compacts:
            for tally in tallies.values():
                tally.stats.compact()
        return [Part(b.label, self.case.id, self.positions, tally, printed[b]) for b, tally in tallies.items()]

    def _trial(self, session: Session, positions: range) -> Trial:
        x = as_input(session.ops[self.case.op], values_at(positions, DTYPES[self.case.dtype]))
        return Trial([x], self.case.attributes, [], None, {}, {}, {}, skew=0, once=True)

    def _call(self, session: Session, backend: Source, positions: range) -> Observation:
        return session.sandbox(backend).exercise(session.ops[self.case.op], self._trial(session, positions))

    def _ending(self, session: Session, backend: Source, positions: range, seen: Observation) -> Tally:
        """Why a call gave no outputs, and on which inputs."""
        if skip := session.skip_reason(self.case, backend, seen):
            return Tally(skip=skip)
        fault = Examiner(session.ops[self.case.op], self._trial(session, positions)).verdict(seen).fault
        assert fault
        while len(positions) > 1 and fault.kind in ("crash", "error"):  # the others are too slow, or blame no input
            halves = positions[: len(positions) // 2], positions[len(positions) // 2 :]
            if not (half := next((h for h in halves if not self._call(session, backend, h).outputs), None)):
                break
            positions = half
        ends = dict.fromkeys(show(value_at(at, DTYPES[self.case.dtype])) for at in (positions[0], positions[-1]))
        which = f"{len(positions):,} inputs," if len(positions) > 1 else "the input"
        return Tally(fault=replace(fault, reason=f"{fault.reason}, on {which} {' to '.join(ends)}"))

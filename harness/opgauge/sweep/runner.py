"""Cuts sweeps into tasks, and puts their tallies together in order, whoever judged them."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

from opgauge.cases.case import Case
from opgauge.dtypes import DTYPES, DType, show
from opgauge.faults import Fault
from opgauge.judge.error_sample import EXACT_LIMIT
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result
from opgauge.sweep.inputs import positions_between, value_at
from opgauge.sweep.spans import Example, worst_of
from opgauge.sweep.tally import Tally
from opgauge.sweep.task import Part, SweepTask

TASK_SIZE = 1 << 23  # inputs in a task


@dataclass
class Sweep:
    """One case on one backend."""

    case: Case
    backend: str
    positions: range
    output: DType
    tally: Tally = field(default_factory=Tally)
    printed: str = ""
    machines: set[str] = field(default_factory=set)
    _early: dict[int, Part] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        return DTYPES[self.case.dtype]

    @property
    def is_complete(self) -> bool:
        return self.tally.has_ended or self.tally.judged == len(self.positions)

    def add(self, part: Part) -> None:
        """Parts merge in the order of their inputs, so that no figure depends on which came first."""
        self._early[part.positions.start] = part
        while not self.is_complete and (due := self._early.pop(self.positions[self.tally.judged], None)):
            self.tally.merge(due.tally)
            self.printed = due.printed
            self.machines |= {due.machine} - {""}

    def describe(self, example: Example) -> str:
        got, expected = (show(value, self.output) for value in (example.got, example.expected))
        return f"{self.case.op}({show(value_at(example.position, self.dtype))}) is {got}, expected {expected}"

    def result(self) -> Result:
        tally = self.tally
        result = functools.partial(Result, self.backend, self.case.op, self.case.id)
        faults = list(tally.faults)
        if tally.spans:
            reason = f"{self.describe(worst_of(tally.spans))}; {tally.failed:,} of {tally.judged:,} out of bounds"
            sizes = {"bound_used": tally.share, "wrong_share": tally.failed / tally.judged}
            faults.append(Fault("wrong" if tally.is_wrong else "inexact", reason, sizes=sizes))
        if faults:
            return result("fail", faults[0].reason, faults[0].kind, faults, printed=self.printed)
        if tally.skip or not self.is_complete:
            return result("skip", tally.skip or "interrupted before any failure")
        return result("pass")


class Sweeper:
    def __init__(self, plan: RunPlan, between: tuple[float, float] | None = None) -> None:
        self.plan = plan
        self.sweeps: dict[tuple[str, str], Sweep] = {}  # by case and backend
        ops = {op.name: op for op in plan.ops}
        for case, backend in ((task.case, backend) for task in plan.tasks for backend in task.backends):
            if positions := positions_between(between, DTYPES[case.dtype]):
                output = case.blank_arrays(ops[case.op])[1][0].dtype
                self.sweeps[case.id, backend.label] = Sweep(case, backend.label, positions, output)

    @property
    def size(self) -> int:
        """How many parts there will be, at most."""
        return sum(-(-len(sweep.positions) // TASK_SIZE) for sweep in self.sweeps.values())

    def run(self, jobs: int | None = None) -> Generator[Sweep, None, None]:
        """Gives a sweep each time that it has gained a part."""
        parts = self.plan.execute(self._tasks(), min(jobs or self.plan.usual_jobs, self.size), batch=1)
        with contextlib.closing(parts):
            for part in parts:
                self.sweeps[part.case, part.backend].add(part)
                yield self.sweeps[part.case, part.backend]

    def _tasks(self) -> Iterator[SweepTask]:
        """The short sweeps come first. One that has ended gets no more."""
        for task in sorted(self.plan.tasks, key=lambda task: DTYPES[task.case.dtype].itemsize):
            sweeps = {b: sweep for b in task.backends if (sweep := self.sweeps.get((task.case.id, b.label)))}
            positions = next((sweep.positions for sweep in sweeps.values()), range(0))
            for start in range(0, len(positions), TASK_SIZE):
                if going := [backend for backend, sweep in sweeps.items() if not sweep.tally.has_ended]:
                    yield SweepTask(
                        task.case, going, positions[start : start + TASK_SIZE], len(positions) > EXACT_LIMIT
                    )

"""Checks every backend on a workload, times them in turns, and judges the calls that were timed."""

import statistics
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from opgauge.bench import limits
from opgauge.bench.judging import TIMED_STATUSES, Check, Entry, JudgeCalls, Prepare, with_faults
from opgauge.bench.stopwatch import KeptCall, Round
from opgauge.bench.timing_worker import TimingWorker, Turn
from opgauge.cases.case import Case
from opgauge.plugins import Source
from opgauge.run.case_runner import CaseTask
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result
from opgauge.run.scheduler import JudgeProcess
from opgauge.spec.model import Operation, layouts_of

_SLOW_SECONDS = 1.0  # so slow a kernel gets only the fewest rounds
_FEWEST_ROUNDS = 3


@dataclass
class Timing:
    """One backend on one workload. Times are in seconds."""

    backend: str
    case: str
    status: str
    reason: str
    as_called: bool
    moved: Mapping[str, Any]  # what was changed to fit the kernel's contract
    first_call: float | None = None
    rounds: list[float] = field(default_factory=list)
    transfers: float | None = None
    bytes_per_second: float | None = None
    flops: float | None = None
    share_of_limit: float | None = None
    ratio: float | None = None  # the time of the fastest other backend that ran the same call, over this one's
    rival: str | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None

    @property
    def spread(self) -> float | None:
        """Half the range between the quartiles of the rounds, as a share of their median."""
        if len(self.rounds) < 2:
            return None
        low, middle, high = statistics.quantiles(self.rounds, method="inclusive")
        return (high - low) / 2 / middle

    def as_data(self) -> dict[str, Any]:
        return asdict(self) | {"median": self.median, "spread": self.spread}


@dataclass
class _Progress:
    """One backend's verdict and figures so far, on one workload."""

    result: Result
    first_call: float | None = None
    rounds: list[Round] = field(default_factory=list)
    is_stopped: bool = False

    @property
    def is_running(self) -> bool:
        return self.result.status in TIMED_STATUSES and not self.is_stopped

    @property
    def has_had_enough(self) -> bool:
        times = [measured.kernel for measured in self.rounds]
        return len(times) >= _FEWEST_ROUNDS and statistics.median(times) > _SLOW_SECONDS


class Comparison:
    def __init__(self, plan: RunPlan, rounds: int, seconds: float, as_called: Collection[str]) -> None:
        """`seconds` is the length of one round."""
        self.plan = plan
        self.rounds = rounds
        self.seconds = seconds
        self.as_called = as_called
        self._ops = {op.name: op for op in plan.ops}
        self._judge = JudgeProcess(plan.ops, plan.request.seed, plan.request.timeout)
        self._workers = {source: TimingWorker(source, plan.request.timeout) for source in plan.backends}
        self._results: list[Result] = []

    def run(self) -> Generator[list[Timing], None, None]:
        """The timings of each workload in turn."""
        try:
            for task in self.plan.tasks:
                yield self._compare(task)
        finally:
            self._judge.close()
            for worker in self._workers.values():
                worker.close()

    def unjudged(self) -> list[str]:
        """Words for whatever the user named that got no time."""
        return self.plan.unjudged(self._results)

    def _compare(self, task: CaseTask) -> list[Timing]:
        results = map(self.plan.settle, self._judge.perform(Check(task.case, task.backends)))
        progress = {source: _Progress(result) for source, result in zip(task.backends, results, strict=True)}
        running = [source for source in task.backends if progress[source].is_running]
        entries = dict(zip(running, self._judge.perform(Prepare(task.case, running)), strict=True))
        self._time(task.case, entries, progress)
        timings = [self._timing(source, progress[source], entries.get(source)) for source in task.backends]
        _set_ratios(timings)
        for timing, each in zip(timings, progress.values(), strict=True):
            is_missing = each.result.status == "xfail" and not timing.rounds
            self._results.append(replace(each.result, status="skip") if is_missing else each.result)
        return timings

    def _time(self, case: Case, entries: Mapping[Source, Entry], progress: Mapping[Source, _Progress]) -> None:
        op = self._ops[case.op]
        kept: dict[Source, list[KeptCall]] = {source: [] for source in entries}

        def note(source: Source, turn: Turn) -> None:
            each = progress[source]
            each.first_call = each.first_call or turn.first_call
            each.rounds += [turn.round] if turn.round else []
            kept[source] += turn.kept
            if turn.fault:
                each.is_stopped = True
                each.result = with_faults(self.plan, each.result, [turn.fault])

        def judge_kept() -> None:
            sources = [source for source in entries if kept[source] and progress[source].result.status != "fail"]
            found = self._judge.perform(JudgeCalls(case, sources, entries, kept))
            for source, faults in zip(sources, found, strict=True):
                progress[source].result = with_faults(self.plan, progress[source].result, faults)
            for calls in kept.values():
                calls.clear()

        for source, entry in entries.items():
            size, _ = _work(op, entry.fit.case)
            note(source, self._workers[source].begin(op, entry, source.label in self.as_called, size))
        judge_kept()
        for _ in range(self.rounds):
            for source in entries:
                if progress[source].is_running and not progress[source].has_had_enough:
                    note(source, self._workers[source].round(self.seconds))
            judge_kept()
        for source in entries:
            if progress[source].is_running:
                note(source, self._workers[source].finish())
        judge_kept()
        for source in entries:
            if not progress[source].is_running:  # A kernel that has gone wrong must not spoil its next workload.
                self._workers[source].close()

    def _timing(self, source: Source, progress: _Progress, entry: Entry | None) -> Timing:
        result = progress.result
        timing = Timing(
            backend=result.backend,
            case=result.case,
            status=result.status,
            reason=result.expected if result.status == "xfail" else result.reason,
            as_called=result.backend in self.as_called,
            moved=result.moved,
        )
        if not entry or not progress.is_running:
            return timing
        timing.first_call = progress.first_call
        timing.rounds = [measured.kernel for measured in progress.rounds]
        if not timing.as_called:
            timing.transfers = statistics.median(measured.transfers for measured in progress.rounds)
        median = statistics.median(timing.rounds)
        size, flops = _work(self._ops[result.op], entry.fit.case)
        timing.bytes_per_second = size / median
        timing.flops = flops / median if flops else None
        if self.plan.backends[source].on_host:
            least = max(size / limits.copy_bandwidth(size), flops / limits.peak_flops() if flops else 0)
            timing.share_of_limit = least / median
        return timing


def _set_ratios(timings: Sequence[Timing]) -> None:
    timed = [(timing, timing.median) for timing in timings if timing.median]
    for timing, median in timed:
        rivals = [(time, other.backend) for other, time in timed if other is not timing and other.moved == timing.moved]
        if rivals:
            fastest, timing.rival = min(rivals)
            timing.ratio = fastest / median


def _work(op: Operation, case: Case) -> tuple[int, float]:
    """The bytes that must be read and written once, and the spec's count of floating-point operations."""
    inputs, outputs = case.blank_arrays(op)
    size = sum(array.nbytes for array in (*inputs, *outputs) if array is not None)
    return size, float(op.flops(op.bind(layouts_of(inputs), case.attributes))) if op.flops else 0.0

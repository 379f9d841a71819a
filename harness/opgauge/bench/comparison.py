"""Checks every backend on a workload, times them in turns, and judges the calls that were timed."""

import functools
import statistics
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field, replace

from opgauge.bench.judging import TIMED_STATUSES, Check, Entry, JudgeCalls, Prepare, with_faults
from opgauge.bench.limits import Limits
from opgauge.bench.probes import NoProbes
from opgauge.bench.ratios import Timing, set_ratios
from opgauge.bench.stopwatch import KeptCall, Round
from opgauge.bench.timing_worker import TimingWorker, Turn
from opgauge.bench.work import Work, work_of
from opgauge.cases.case import Case
from opgauge.plugins import Source
from opgauge.run.case_runner import CaseTask
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result
from opgauge.run.scheduler import JudgeProcess

_SLOW_SECONDS = 1.0  # so slow a kernel gets only the fewest rounds
_FEWEST_ROUNDS = 3
_LIMIT_ATTEMPTS = 3


@dataclass
class _Progress:
    """One backend's verdict and figures so far, on one workload."""

    result: Result
    first_call: float | None = None
    rounds: list[Round] = field(default_factory=list)  # of the latest attempt
    attempts: int = 0
    is_stopped: bool = False

    @property
    def is_running(self) -> bool:
        return self.result.status in TIMED_STATUSES and not self.is_stopped

    @property
    def has_had_enough(self) -> bool:
        times = [measured.kernel for measured in self.rounds]
        return len(times) >= _FEWEST_ROUNDS and statistics.median(times) > _SLOW_SECONDS


class Comparison:
    def __init__(
        self, plan: RunPlan, rounds: int, seconds: float, as_called: Collection[str], retries: int = 2
    ) -> None:
        """`seconds` is the length of one round. `retries` is how often an unsteady workload may be measured again."""
        self.plan = plan
        self.rounds = rounds
        self.seconds = seconds
        self.as_called = as_called
        self.retries = retries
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
        timings = self._timings(progress)
        if isinstance(self._limits, Limits):
            self._limits.refresh()
        timed = {source: timing for source, timing in zip(progress, timings, strict=True) if timing.rounds}
        # The fastest goes first. If it has a limit measured again, the others are held to the new one too.
        for source in sorted(timed, key=lambda source: statistics.median(timed[source].rounds)):
            self._set_rates(timed[source], self._work(entries[source]), self.plan.backends[source].on_host)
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
            size = self._work(entry).size
            note(source, self._workers[source].begin(op, entry, source.label in self.as_called, size))
        judge_kept()
        for _ in range(1 + self.retries):
            # All start again, since times compare only if they were taken in turns.
            for each in progress.values():
                each.rounds = []
                each.attempts += 1
            for _ in range(self.rounds):
                for source in entries:
                    if progress[source].is_running and not progress[source].has_had_enough:
                        note(source, self._workers[source].round(self.seconds))
                judge_kept()
            if not any(timing.doubt for timing in self._timings(progress)):
                break
        for source in entries:
            if progress[source].is_running:
                note(source, self._workers[source].finish())
        judge_kept()
        for source in entries:
            if not progress[source].is_running:  # A kernel that has gone wrong must not spoil its next workload.
                self._workers[source].close()

    def _timings(self, progress: Mapping[Source, _Progress]) -> list[Timing]:
        timings = [self._timing(each) for each in progress.values()]
        set_ratios(timings)
        return timings

    def _timing(self, progress: _Progress) -> Timing:
        result = progress.result
        timing = Timing(
            backend=result.backend,
            case=result.case,
            status=result.status,
            reason=result.expected if result.status == "xfail" else result.reason,
            as_called=result.backend in self.as_called,
            moved=result.moved,
        )
        if progress.is_running:
            timing.first_call = progress.first_call
            timing.attempts = progress.attempts
            timing.set_rounds(progress.rounds)
        return timing

    def _work(self, entry: Entry) -> Work:
        return work_of(self._ops[entry.fit.case.op], entry.fit.case, entry.fit.contract)

    @functools.cached_property
    def _limits(self) -> Limits | NoProbes:
        try:
            return Limits.of_this_machine()
        except NoProbes as reason:
            return reason

    def _set_rates(self, timing: Timing, work: Work, on_host: bool) -> None:
        median = statistics.median(timing.rounds)
        timing.bytes_per_second = work.size / median
        timing.flops = work.flops / median if work.flops else None
        if not on_host:
            timing.no_limit = "it runs on a device, and limits are measured only for the host's CPUs"
        elif isinstance(self._limits, NoProbes):
            timing.no_limit = str(self._limits)
        else:
            set_share(timing, work, self._limits)


def set_share(timing: Timing, work: Work, limits: Limits) -> None:
    """If a kernel beats the limit, that is measured again. If the kernel still beats it, no share is reported."""
    for _ in range(_LIMIT_ATTEMPTS):
        if not (limit := limits.of(work)):
            timing.no_limit = "none is measured for matrix units (AMX), or for a call with nothing to do"
            return
        share = limit.seconds / statistics.median(timing.rounds)
        if share <= 1:
            timing.share_of_limit = share
            timing.limit = limit.cause
            return
        excess = f"{timing.case} ran at {share:.2f} times the measured rate of {limit.cause}"
        limits.refresh()
    timing.no_limit = f"{excess}, so it does less work than the spec counts, or other programs slowed that measurement"

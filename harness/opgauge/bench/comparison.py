"""Checks every backend on a workload, then times them in turns."""

import contextlib
import functools
import statistics
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field

from opgauge.bench import limits
from opgauge.bench.stopwatch import Stopwatch
from opgauge.cases.case import Case
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.plugins import Source
from opgauge.run.case_runner import CaseRunner, CaseTask
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result
from opgauge.spec.model import Operation, layouts_of

_SLOW_SECONDS, _FEWEST_ROUNDS = 1.0, 3  # so slow a kernel gets only so many rounds


@dataclass
class Timing:
    """One backend on one workload. Times are in seconds."""

    backend: str
    case: str
    status: str
    reason: str
    as_called: bool
    first_call: float | None = None
    rounds: list[float] = field(default_factory=list)
    transfers: float | None = None
    bytes_per_second: float | None = None
    flops: float | None = None
    share_of_limit: float | None = None
    ratio: float | None = None  # the fastest other backend's time over this one's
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


@dataclass
class Comparison:
    plan: RunPlan
    rounds: int
    seconds: float  # of one round
    as_called: Collection[str]

    def __post_init__(self) -> None:
        self._workers: dict[Source, Worker[Stopwatch]] = {}

    def run(self) -> Generator[list[Timing], None, None]:
        request = self.plan.request
        try:
            with CaseRunner(self.plan.ops, request.seed, request.timeout) as runner:
                for task in self.plan.tasks:
                    results = [self.plan.settle(result) for result in task.perform(runner)]
                    runner.pause(True)
                    timings = self._time(runner.ops[task.case.op], task, results)
                    runner.pause(False)
                    yield timings
        finally:
            for worker in self._workers.values():
                worker.close()

    def _time(self, op: Operation, task: CaseTask, results: list[Result]) -> list[Timing]:
        timings = {
            source: Timing(
                r.backend,
                r.case,
                r.status,
                r.expected if r.status == "xfail" else r.reason,
                r.backend in self.as_called,
            )
            for source, r in zip(task.backends, results, strict=True)
        }
        on_host, transfers = {}, {source: list[float]() for source in timings}
        for turn in range(-1, self.rounds):
            for source, timing in timings.items():
                if timing.status not in ("pass", "xfail") or (
                    turn >= _FEWEST_ROUNDS and (timing.median or 0) > _SLOW_SECONDS
                ):
                    continue
                with self._awake(source, timing) as worker:
                    if turn < 0:
                        begun = worker.call(Stopwatch.begin, op, task.case, self.plan.request.seed, timing.as_called)
                        timing.first_call, on_host[source] = begun
                    else:
                        measured = worker.call(Stopwatch.round, self.seconds)
                        timing.rounds.append(measured.kernel)
                        transfers[source].append(measured.transfers)
        size, flops = _work(op, task.case)
        timed = {source: (timing, timing.median) for source, timing in timings.items() if timing.median}
        for source, (timing, median) in timed.items():
            timing.transfers = None if timing.as_called else statistics.median(transfers[source])
            timing.bytes_per_second, timing.flops = size / median, flops / median if flops else None
            if on_host[source]:
                least = max(size / limits.copy_bandwidth(size), flops / limits.peak_flops() if flops else 0)
                timing.share_of_limit = least / median
            if others := [(time, other.backend) for other, time in timed.values() if other is not timing]:
                timing.ratio, timing.rival = min(others)[0] / median, min(others)[1]
        return list(timings.values())

    @contextlib.contextmanager
    def _awake(self, source: Source, timing: Timing) -> Iterator[Worker[Stopwatch]]:
        """Workers are stopped between their turns, since idle thread pools spin and would slow the next one."""
        if source not in self._workers:
            self._workers[source] = Worker(functools.partial(Stopwatch, source), self.plan.request.timeout)
        worker = self._workers[source]
        worker.resume()
        try:
            yield worker
            worker.pause()
        except (WorkerLost, RuntimeError) as error:
            self._workers.pop(source).close()
            timing.rounds.clear()
            if timing.status != "xfail":
                timing.status, timing.reason = "fail", f"while being timed: {str(error).strip().splitlines()[-1]}"


def _work(op: Operation, case: Case) -> tuple[int, float]:
    """The bytes that must be read and written once, and the spec's count of floating-point operations."""
    inputs, outputs = case.blank_arrays(op)
    size = sum(array.nbytes for array in (*inputs, *outputs) if array is not None)
    return size, float(op.flops(op.bind(layouts_of(inputs), case.attributes))) if op.flops else 0.0


def geometric_means(timings: Collection[Timing]) -> dict[str, tuple[float, int]]:
    """For each backend, the mean of its ratios and how many there are."""
    ratios: dict[str, list[float]] = {}
    for timing in timings:
        if timing.ratio:
            ratios.setdefault(timing.backend, []).append(timing.ratio)
    return {backend: (statistics.geometric_mean(values), len(values)) for backend, values in ratios.items()}

"""The figures of one backend on one workload, and which ratios between them can be believed."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from opgauge.bench.stopwatch import Round

WIDEST_SPREAD = 0.15
MOST_LOST = 0.1


@dataclass
class Timing:
    """Times are in seconds."""

    backend: str
    case: str
    status: str
    reason: str
    as_called: bool
    moved: Mapping[str, Any]  # what was changed to fit the kernel's contract
    first_call: float | None = None
    rounds: list[float] = field(default_factory=list)
    lost: list[float] = field(default_factory=list)  # of each round, the share spent waiting for other programs
    attempts: int = 0  # how often the workload was measured
    transfers: float | None = None
    bytes_per_second: float | None = None
    flops: float | None = None
    share_of_limit: float | None = None
    limit: str | None = None  # what sets the limit, such as "L2 reads"
    no_limit: str | None = None  # why a kernel that was timed has no share
    ratio: float | None = None  # the time of the fastest other backend that ran the same call, over this one's
    rival: str | None = None
    no_ratio: str | None = None  # why there is no ratio to that rival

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

    @property
    def doubt(self) -> str | None:
        """Why its median can't be believed. A steady load slows all rounds alike, so the spread alone isn't enough."""
        if self.lost and (lost := statistics.median_high(self.lost)) > MOST_LOST:
            return f"waited for a CPU {lost:.0%} of the time, while other programs ran"
        if (spread := self.spread) and spread > WIDEST_SPREAD:
            return f"had rounds that differ by ±{spread:.0%}"
        return None

    def set_rounds(self, rounds: Sequence[Round]) -> None:
        self.rounds = [measured.kernel for measured in rounds]
        self.lost = [measured.lost for measured in rounds]
        self.transfers = None if self.as_called else statistics.median(measured.transfers for measured in rounds)

    def as_data(self) -> dict[str, Any]:
        return asdict(self) | {"median": self.median, "spread": self.spread, "doubt": self.doubt}


def set_ratios(timings: Sequence[Timing]) -> None:
    timed = [timing for timing in timings if timing.rounds]
    for timing in timed:
        others = [other for other in timed if other is not timing and other.moved == timing.moved]
        if not others:
            continue
        rival = min(others, key=_median)
        timing.rival = rival.backend
        # A slower backend matters too if it might have been the fastest, had it been left in peace.
        contenders = [other for other in others if _at_best(other) < _median(rival)]
        if doubted := next((each for each in (timing, rival, *contenders) if each.doubt), None):
            timing.no_ratio = f"{doubted.backend} {doubted.doubt}"
        else:
            timing.ratio = _median(rival) / _median(timing)


def _median(timing: Timing) -> float:
    return statistics.median(timing.rounds)


def _at_best(timing: Timing) -> float:
    return min(seconds * (1 - lost) for seconds, lost in zip(timing.rounds, timing.lost, strict=True))


def geometric_means(timings: Sequence[Timing]) -> dict[str, dict[str, Any]]:
    """For each backend that had a rival: the mean of its ratios, the workloads in it, and the others by cause."""
    means = {}
    for backend in dict.fromkeys(timing.backend for timing in timings if timing.rival):
        own = [timing for timing in timings if timing.backend == backend]
        ratios = {timing.case: timing.ratio for timing in own if timing.ratio}
        left_out: dict[str, list[str]] = {}
        for timing in own:
            if not timing.ratio:
                left_out.setdefault(_why_left_out(timing), []).append(timing.case)
        mean = statistics.geometric_mean(ratios.values()) if ratios else None
        means[backend] = {"ratio": mean, "cases": [*ratios], "left_out": left_out}
    return means


def _why_left_out(timing: Timing) -> str:
    if not timing.rounds:
        return "not supported" if timing.status == "skip" else "failed"
    return "unsteady" if timing.rival else "no rival"

"""Results as plain data: of one case on one backend, of a group of failures, and of a whole run."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from opgauge.faults import Fault
from opgauge.judge.comparison import Score

Status = Literal["pass", "fail", "xfail", "inconclusive", "skip"]
STATUSES = ("pass", "fail", "xfail", "inconclusive", "skip")
VERDICTS = ("pass", "fail", "xfail")  # the statuses that say something about a kernel


@dataclass(frozen=True)
class Result:
    backend: str
    op: str
    case: str
    status: Status
    reason: str = ""
    kind: str | None = None  # of the fault that `reason` describes
    faults: Sequence[Fault] = ()  # that one first
    outputs: Mapping[str, Score] = field(default_factory=dict)
    printed: str = ""  # by the kernel, in a case that failed
    seconds: float = 0.0
    expected: str = ""  # the reason, if it is listed as a known failure
    machine: str = ""  # the worker that ran it, on a cluster
    moved: Mapping[str, Any] = field(default_factory=dict)  # what was changed to fit the kernel's contract
    left_out: str = ""  # why it was skipped, in words that many cases share
    meets: Sequence[str] = ()  # looser precision levels, under which its wrong values would conform
    is_plain: bool = False  # whether every input is standard Gaussian

    def __bool__(self) -> bool:
        """So that `assert case.run()` can't pass on a failure."""
        return self.status in ("pass", "xfail")

    @property
    def dtype(self) -> str:
        return self.case.rpartition("/")[2]

    @property
    def share(self) -> float:
        """Of its bound, in the worst output."""
        return max((score.share for score in self.outputs.values()), default=0.0)


@dataclass(frozen=True)
class Finding:
    """The failures of one kind in one operation on one backend."""

    backend: str
    op: str
    kind: str
    cases: Sequence[str]
    worst: str
    pattern: str = ""
    hint: str = ""  # why the spec has the cases that fail most
    level: str = ""  # the tightest precision at which the kernel would conform
    smallest: str = ""  # the sizes of the replay, and where they came from
    replay: str | None = None  # the command


@dataclass(frozen=True)
class Outcome:
    """All that any report shows of a run."""

    environment: Mapping[str, Any]
    results: Sequence[Result]
    findings: Sequence[Finding] = ()
    notices: Sequence[str] = ()
    unjudged: Sequence[str] = ()  # what the user named, and got no verdict on
    seconds: float = 0.0

    @property
    def exit_status(self) -> int:
        return exit_status(count_statuses(self.results), self.environment["interrupted"], self.unjudged)


def count_statuses(results: Sequence[Result]) -> dict[str, int]:
    return dict.fromkeys(STATUSES, 0) | collections.Counter(result.status for result in results)


def exit_status(counts: Mapping[str, int], interrupted: bool, unjudged: Sequence[str]) -> int:
    if interrupted:
        return 130
    return 1 if counts["fail"] else 2 if unjudged else 0

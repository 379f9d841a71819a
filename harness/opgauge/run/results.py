"""The result of one case on one backend, and what many add up to."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from opgauge.judge.verdict import Score

Status = Literal["pass", "fail", "skip", "xfail"]
STATUSES = ("pass", "fail", "xfail", "skip")


@dataclass(frozen=True)
class Result:
    backend: str
    op: str
    case: str
    status: Status
    reason: str = ""
    kind: str | None = None  # of the fault
    traits: Sequence[str] = ()
    wrong: int = 0
    outputs: Mapping[str, Score] = field(default_factory=dict)
    printed: str = ""  # by the kernel, in a case that failed
    seconds: float = 0.0
    expected: str = ""  # the reason, if it is listed as a known failure
    machine: str = ""  # the worker that ran it, on a cluster


def count_statuses(results: Sequence[Result]) -> dict[str, int]:
    return dict.fromkeys(STATUSES, 0) | collections.Counter(result.status for result in results)


def exit_status(counts: Mapping[str, int], interrupted: bool) -> int:
    if interrupted:
        return 130
    return 1 if counts["fail"] else 0 if counts["pass"] + counts["xfail"] else 2

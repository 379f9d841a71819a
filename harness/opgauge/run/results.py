"""The result of one case on one backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from opgauge.judge.verdict import Score

Status = Literal["pass", "fail", "skip", "xfail"]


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

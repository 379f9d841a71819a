"""Why a case fails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

VALUE_KINDS = ("wrong", "inexact")
# These can harm the program that calls the kernel, so an expected failure covers them only by name.
HARMFUL_KINDS = ("mutation", "overrun", "crash", "hang", "memory")
KINDS = (*VALUE_KINDS, "state", "type", "refusal", "error", *HARMFUL_KINDS)

# The ways in which a thread's arithmetic can differ from the usual.
FLOATING_POINT_MODES = (
    "flushes subnormal results to zero",
    "reads subnormal inputs as zero",
    "doesn't round to nearest",
    "traps on floating-point exceptions",
)


def mode_words(holds: Iterable[object]) -> str:
    """From whether each of the `FLOATING_POINT_MODES` holds. They are empty for the usual mode."""
    return " and ".join(words for words, is_so in zip(FLOATING_POINT_MODES, holds, strict=True) if is_so)


def changed_mode(mode: str) -> str:
    return f"left the floating-point mode changed: the thread now {mode or 'has the usual mode'}"


class Trait(NamedTuple):
    """Something that all the wrong elements of a case share."""

    topic: str  # a diagnosis says one thing about each: value, column, row or calls
    words: str
    is_vacuous: bool = False  # it holds only because its region is the whole output


@dataclass(frozen=True)
class Fault:
    """Failures are grouped by `kind`, which is one of `KINDS`."""

    kind: str
    reason: str
    traits: Sequence[Trait] = ()
    wrong: int = 0  # how many elements
    sizes: Mapping[str, float] = field(default_factory=dict)  # of the error, by the names in `ERROR_SIZES`
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the call at fault, where they aren't the case's
    is_stray_write: bool = False  # which nothing can excuse


ERROR_SIZES = ("bound_used", "relative_l2", "wrong_share")

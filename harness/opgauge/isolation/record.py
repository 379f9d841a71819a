"""The call record: all that is needed to call a kernel for one case, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from opgauge.dtypes import Array, Shape
from opgauge.faults import Fault
from opgauge.guard_window import Protection
from opgauge.spec.model import Attributes, Layout

# As floats the first is NaN and the second is huge, so stray reads show in sums and in maxima alike.
# An unwritten element can't equal the right answer under both.
POISONS = (0xFF, 0x7B)

Placement = Literal["inside", "end", "start"]  # between guard bytes, or with that end at a protected page


@dataclass(frozen=True)
class Operand:
    name: str
    layout: Layout
    strides: Shape  # in elements
    values: Array | None = None  # of an input


@dataclass(frozen=True)
class Call:
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]  # those that the kernel gives, in its own order
    attributes: Attributes
    placement: Placement
    poison: int
    protection: Protection = "closed"


@dataclass(frozen=True)
class CallRecord:
    op: str
    calls: Sequence[Call]
    skew: int = 0  # elements between each array's start and a 64-byte boundary, where it lies inside
    alignment: int = 1
    reads_past: int = 0
    in_place: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Observation:
    """What one call did. It may have given outputs and misbehaved too."""

    outputs: Sequence[Array | None] | None = None
    repeats: int | None = None  # in their place: the earlier call whose outputs were the same to the bit
    refusal: str | None = None  # invalid or unsupported
    message: str = ""
    faults: Sequence[Fault] = ()
    is_fatal: bool = False  # the process can't be trusted with another call
    is_replaced: bool = False  # that process was a C driver's, and not the worker, which can go on

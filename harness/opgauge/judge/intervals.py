"""The values that each element of an output may have, as intervals that a checker with no arithmetic can test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opgauge.dtypes import Array, DType, is_float, name_of, round_to
from opgauge.judge.bounds import Bound

_IEEE_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Intervals:
    """Flat, in the output's dtype, with their ends included. −0 lies below +0, and every NaN above +∞."""

    low: Array
    high: Array
    # A few elements may also lie in other intervals, such as 0 where the right value is subnormal.
    other_at: Array  # their positions, in ascending order
    other_low: Array
    other_high: Array


def has_order(dtype: DType) -> bool:
    """Whether intervals can be given in this type."""
    return name_of(dtype) in _IEEE_FLOATS or dtype.kind in "iu"


def intervals_of(bounds: Sequence[Bound]) -> Intervals:
    """What any of the `bounds` of one output allows."""
    order = _Order(bounds[0].dtype)
    with np.errstate(all="ignore"):
        (low, high), *rest = (span for bound in bounds for span in _spans(bound, order))
    others = []
    for next_low, next_high in rest:
        is_first = low > high
        low = np.where(is_first, next_low, low)
        high = np.where(is_first, next_high, high)
        at = np.flatnonzero((next_low <= next_high) & ((next_low < low) | (next_high > high)))
        others.append(np.stack([at.astype(np.uint64), next_low[at], next_high[at]], axis=1))
    at, other_low, other_high = np.unique(np.concatenate(others), axis=0).T
    return Intervals(
        order.values(low), order.values(high), at.astype(np.uint32), order.values(other_low), order.values(other_high)
    )


class _Order:
    """Numbers the values of a dtype from the lowest up. `rank` in opgauge_check.c does the same."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.bits = np.dtype(f"u{dtype.itemsize}")
        self.highest = np.uint64(np.iinfo(self.bits).max)
        self.sign = np.uint64(0 if dtype.kind == "u" else 1 << 8 * dtype.itemsize - 1)
        self.is_float = is_float(dtype)

    def ranks(self, values: Array) -> Array:
        bits = values.view(self.bits).astype(np.uint64)
        if not self.is_float:
            return bits ^ self.sign
        return np.where(np.isnan(values), self.highest, bits ^ np.where(bits & self.sign, self.highest, self.sign))

    def values(self, ranks: Array) -> Array:
        flipped = np.where(ranks & self.sign, self.sign, self.highest) if self.is_float else self.sign
        return np.asarray(ranks ^ flipped).astype(self.bits).view(self.dtype)

    def limits(self) -> Array:
        """The lowest and the highest rank of a number, which for floats are the infinities."""
        if self.is_float:
            return self.ranks(np.array([-np.inf, np.inf]).astype(self.dtype))
        return np.array([0, self.highest], np.uint64)


def _spans(bound: Bound, order: _Order) -> list[tuple[Array, Array]]:
    """As ranks. A span whose low is above its high is empty."""

    def only_where(holds: Array, low: Array, high: Array) -> tuple[Array, Array]:
        return np.where(holds, low, np.uint64(1)), np.where(holds, high, np.uint64(0))

    def is_near(ranks: Array) -> Array:
        error = bound.error(order.values(ranks))
        return np.asarray(np.isfinite(error) & (np.abs(error) <= bound.allowed(error)))

    size = bound.rounded.size
    lowest, highest = (np.full(size, limit) for limit in order.limits())
    is_free = np.zeros(size, bool) if bound.ignored is None else bound.ignored
    is_free = is_free if bound.added is None else is_free | np.isinf(bound.added)
    spans = [only_where(is_free, lowest, np.full(size, order.highest))]
    if not bound.exact:
        start = order.ranks(round_to(np.nan_to_num(bound.centre), bound.dtype))
        start = np.clip(start, lowest + order.is_float, highest - order.is_float)
        spans.append(only_where(is_near(start), _farthest(start, lowest, is_near), _farthest(start, highest, is_near)))
    singles = [bound.rounded, *([] if bound.alternative is None else [round_to(bound.alternative, bound.dtype)])]
    if order.is_float:
        singles += [np.full(size, special).astype(bound.dtype) for special in (0.0, -0.0, np.inf, -np.inf, np.nan)]
    return spans + [only_where(bound.shares(each) <= 1, order.ranks(each), order.ranks(each)) for each in singles]


def _farthest(start: Array, limit: Array, holds: Callable[[Array], Array]) -> Array:
    """The last rank on the way from `start` to `limit` that still `holds`, found one bit of the distance at a time."""
    is_up = limit > start
    room = np.where(is_up, limit - start, start - limit)
    distance = np.zeros_like(room)
    for bit in reversed(range(int(room.max(initial=0)).bit_length())):
        trial = distance | np.uint64(1 << bit)
        distance = np.where((trial <= room) & holds(np.where(is_up, start + trial, start - trial)), trial, distance)
    return np.where(is_up, start + distance, start - distance)

"""The eight metrics, as what a tile's `dot` does.

A state that overflows must never end in a finite value, since that is how such a pair is found and measured again.
"""

import math
from collections.abc import Callable
from typing import Any

from opgauge_iree.ir.functions import is_finite, log2, power
from opgauge_iree.ir.tile import PRODUCT, Metric, Values
from opgauge_iree.ir.values import Operand, Value, maximum, select

GAP_SHIFT = 24  # times 2^24, any gap between two floats is 0 or normal


def _sum_of(term: Callable[[Value, Value, Operand], Value], cost: int, **traits: Any) -> Metric:
    return Metric(lambda state, a, b, p: [state[0] + term(a[0], b[0], p)], cost, **traits)


def _square(x: Value) -> Value:
    return x * x


def _lp(a: Value, b: Value, p: Operand) -> Value:
    return power(abs(b * 2.0**GAP_SHIFT - a * 2.0**GAP_SHIFT), p, GAP_SHIFT)


def _larger_size(a: Value, b: Value) -> Value:
    """As integers, floats without a sign keep their order, and a NaN is the largest."""
    return maximum(a.bitcast("i32"), b.bitcast("i32")).bitcast("f32")


def canberra_term(a: Value, b: Value) -> Value:
    size = abs(a) + abs(b)
    return abs(a - b) / select(size.equals(0), 1, size)


def _nan_if_huge(x: Value) -> Values:
    """A divisor that overflows would give a quotient of 0, which nobody could tell from a right one."""
    return [select(abs(x) < 2.0**127, x, math.nan)]


def _jensen_shannon(state: Values, a: Values, b: Values, p: Operand) -> Values:
    """a·log a + b·log b − (a + b)·log m needs one logarithm for each pair."""
    mean = (a[0] + b[0]) * 0.5
    return [state[0] + ((a[1] + b[1]) * 0.5 - mean * log2(mean))]


METRICS = {
    "inner_product": PRODUCT,
    "l1": _sum_of(lambda a, b, p: abs(a - b), cost=3),
    "l2": _sum_of(lambda a, b, p: _square(a - b), cost=2),
    "lp": _sum_of(_lp, cost=32, needs_subnormals=True),
    "linf": Metric(
        lambda state, a, b, p: [_larger_size(state[0], abs(a[0] - b[0]))],
        cost=3,
        merge=lambda s, t: [_larger_size(s[0], t[0])],
        is_sum=False,
    ),
    "canberra": _sum_of(
        lambda a, b, p: canberra_term(a, b),
        cost=8,
        features=_nan_if_huge,
        needs_subnormals=True,
    ),
    "bray_curtis": Metric(
        lambda state, a, b, p: [state[0] + abs(a[0] - b[0]), state[1] + abs(a[0] + b[0])],
        cost=6,
        states=2,
        final=lambda state: select(is_finite(state[1]), state[0] / state[1], math.nan),
        needs_subnormals=True,
    ),
    "jensen_shannon": Metric(
        _jensen_shannon,
        cost=20,
        # Rounding can leave the sum for equal vectors just below 0. A NaN stays.
        final=lambda state: select(state[0] < 0, 0, state[0] * math.log(2)),
        features=lambda x: [x, x * log2(x)],
        feature_count=2,
        needs_subnormals=True,
    ),
}

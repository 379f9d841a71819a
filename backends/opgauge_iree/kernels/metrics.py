"""The eight metrics in one shape, so that each target's one tiled kernel serves them all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opgauge_iree.ir.functions import log2, power
from opgauge_iree.ir.values import Value, maximum, select

Values = Sequence[Value]


@dataclass(frozen=True)
class Metric:
    """A state starts as `states` zeros, takes a `step` for each pair of components, and has a `final` value.

    A step gets the `features` of both components, which a tile computes only once, and the attribute p.
    A pair of zeros leaves the state as it is, so tiles may be padded with them.
    """

    step: Callable[[Values, Values, Values, Value], Values]
    cost: int  # vector instructions in a step, roughly
    states: int = 1
    merge: Callable[[Values, Values], Values] = lambda s, t: [a + b for a, b in zip(s, t, strict=True)]
    final: Callable[[Values], Value] = lambda state: state[0]
    features: Callable[[Value], Values] = lambda x: [x]
    feature_count: int = 1
    sign: int = 1  # the factor that makes the best value the smallest


def _sum_of(term: Callable[[Value, Value, Value], Value], cost: int, sign: int = 1) -> Metric:
    return Metric(lambda state, a, b, p: [state[0] + term(a[0], b[0], p)], cost, sign=sign)


def _square(x: Value) -> Value:
    return x * x


def _canberra(a: Value, b: Value, p: Value) -> Value:
    size = abs(a) + abs(b)
    return abs(a - b) / select(size.equals(0), 1, size)


def _jensen_shannon(state: Values, a: Values, b: Values, p: Value) -> Values:
    """a·log a + b·log b − (a + b)·log m needs one logarithm for each pair."""
    mean = (a[0] + b[0]) * 0.5
    return [state[0] + ((a[1] + b[1]) * 0.5 - mean * log2(mean))]


METRICS = {
    "inner_product": _sum_of(lambda a, b, p: a * b, cost=1, sign=-1),
    "l1": _sum_of(lambda a, b, p: abs(a - b), cost=3),
    "l2": _sum_of(lambda a, b, p: _square(a - b), cost=2),
    "lp": _sum_of(lambda a, b, p: power(abs(a - b), p), cost=32),
    "linf": Metric(
        lambda state, a, b, p: [maximum(state[0], abs(a[0] - b[0]))], cost=3, merge=lambda s, t: [maximum(s[0], t[0])]
    ),
    "canberra": _sum_of(_canberra, cost=8),
    "bray_curtis": Metric(
        lambda state, a, b, p: [state[0] + abs(a[0] - b[0]), state[1] + abs(a[0] + b[0])],
        cost=6,
        states=2,
        final=lambda state: state[0] / state[1],
    ),
    "jensen_shannon": Metric(
        _jensen_shannon,
        cost=20,
        # Rounding can leave the sum for equal vectors just below 0. A NaN stays.
        final=lambda state: select(state[0] < 0, 0, state[0] * math.log(2)),
        features=lambda x: [x, x * log2(x)],
        feature_count=2,
    ),
}

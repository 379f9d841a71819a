"""The eight metrics. Each takes two arrays that broadcast, and gives the value and slack along one axis.

With n components, adding the terms in any order costs (n − 1)·u·Σ|term|.
"""

from collections.abc import Callable

import numpy as np

from opgauge import Array
from opgauge_numpy import FLUSH

_Metric = Callable[[Array, Array, int, float], tuple[Array, Array]]


def measure(metric: str, a: Array, b: Array, axis: int, p: float | None) -> tuple[Array, Array]:
    value, slack = _METRICS[metric](a, b, axis, 2.0 if p is None else p)
    return value, slack + 2 * a.shape[axis] * FLUSH  # every term and every partial sum may flush


def _gaps(a: Array, b: Array) -> Array:
    gaps: Array = a - b
    return np.abs(gaps, out=gaps)


def _log_or_zero(values: Array) -> Array:
    return np.asarray(np.log(values + (values == 0)))


def _inner_product(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    """Each product rounds once, and one more rounding covers the interplay."""
    terms = a * b
    return terms.sum(axis), (a.shape[axis] + 1) * np.abs(terms, out=terms).sum(axis)


def _sum_of_positive(terms: Array, axis: int) -> tuple[Array, Array]:
    """A term rounds at most 7 times: Canberra's difference, its sum, and a quotient of 2.5 ulp."""
    value = terms.sum(axis)
    return value, (terms.shape[axis] + 6) * value


def _l1(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    return _sum_of_positive(_gaps(a, b), axis)


def _l2(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    terms = a - b
    return _sum_of_positive(np.square(terms, out=terms), axis)


def _canberra(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    terms, sizes = _gaps(a, b), np.abs(a) + np.abs(b)
    sizes += sizes == 0
    return _sum_of_positive(np.divide(terms, sizes, out=terms), axis)


def _bray_curtis(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    """Two sums of positive terms at n·u each, and their quotient."""
    value = _gaps(a, b).sum(axis) / _gaps(a, -b).sum(axis)
    return value, (2 * a.shape[axis] + 4) * value


def _linf(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    """Rounding keeps order, so the result is the largest difference, rounded once."""
    value = _gaps(a, b).max(axis, initial=0)
    return value, np.zeros_like(value)


def _lp(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    """A power is exp(p·ln gap), so an absolute error in the exponent is a relative one in the term. The
    logarithm may be off by 8u plus 4 ulp of itself, as on a GPU; rounding the gap, and the product with p
    and a change of base, bring that to 12u·(1 + |ln gap|). 8 more cover the exponential.
    """
    gaps = _gaps(a, b)
    logs = _log_or_zero(gaps)
    terms = np.exp(p * logs) * (gaps != 0)
    value = terms.sum(axis)
    return value, (a.shape[axis] + 8 + 12 * p) * value + 12 * p * (terms * np.abs(logs)).sum(axis)


def _jensen_shannon(a: Array, b: Array, axis: int, p: float) -> tuple[Array, Array]:
    """A kernel may add up a·ln(a/m) and b·ln(b/m), or a·ln a, b·ln b and (a + b)·ln m, which cancel. Each part
    costs (n + 8)·u of its size. Rounding a logarithm's argument, and an absolute error of 8u in the logarithm,
    cost up to 16u for each unit of a + b.
    """
    total = a + b
    log_a, log_b, log_m = _log_or_zero(a), _log_or_zero(b), _log_or_zero(total / 2)
    from_a, from_b = a * (log_a - log_m), b * (log_b - log_m)
    value = np.maximum((from_a + from_b).sum(axis), 0) / 2
    parts = (np.abs(from_a) + np.abs(from_b) + total * np.abs(log_m)).sum(axis)
    parts += np.abs(a * log_a).sum(axis) + np.abs(b * log_b).sum(axis)
    return value, ((a.shape[axis] + 8) * parts + 16 * (a.sum(axis) + b.sum(axis))) / 2


_METRICS: dict[str, _Metric] = {
    "inner_product": _inner_product,
    "l1": _l1,
    "l2": _l2,
    "lp": _lp,
    "linf": _linf,
    "canberra": _canberra,
    "bray_curtis": _bray_curtis,
    "jensen_shannon": _jensen_shannon,
}

"""The eight metrics. Each adds up some terms along an axis, and makes its value and slack from those sums.

With n components, adding the terms in any order costs (n − 1)·u·Σ|term|.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opgauge import Array
from opgauge_numpy import FLUSH

BLOCK = 1 << 15  # pairs of components that are held at once

Sums = Sequence[Array]


@dataclass(frozen=True)
class Metric:
    sums: Callable[[Array, Array, int, float], Sums]  # of two arrays that broadcast, an axis and p
    finish: Callable[[Sums, int, float], tuple[Array, Array]]  # from the sums, n and p to the value and the slack
    merge: Callable[[Array, Array], Array] = np.add  # joins the sums of two parts of the axis


def measure(metric: str, a: Array, b: Array, axis: int, p: float | None) -> tuple[Array, Array]:
    """The value and the slack along one axis of two arrays that broadcast."""
    chosen = _METRICS[metric]
    n = a.shape[axis]
    p = 2.0 if p is None else p

    def sums_from(start: int) -> Sums:
        part = (*[slice(None)] * axis, slice(start, start + BLOCK))
        return chosen.sums(a[part], b[part], axis, p)

    sums = sums_from(0)
    for start in range(BLOCK, n, BLOCK):
        sums = list(map(chosen.merge, sums, sums_from(start)))
    return finish(metric, sums, n, p)


def finish(metric: str, sums: Sums, n: int, p: float = 2.0) -> tuple[Array, Array]:
    value, slack = _METRICS[metric].finish(sums, n, p)
    return value, slack + 2 * n * FLUSH  # every term and every partial sum may flush


def _gaps(a: Array, b: Array) -> Array:
    gaps: Array = a - b
    return np.abs(gaps, out=gaps)


def _log_or_zero(values: Array) -> Array:
    return np.asarray(np.log(values if values.all() else values + (values == 0)))


def _inner_product_sums(a: Array, b: Array, axis: int, p: float) -> Sums:
    terms = a * b
    return terms.sum(axis), np.abs(terms, out=terms).sum(axis)


def _inner_product(sums: Sums, n: int, p: float) -> tuple[Array, Array]:
    """Each product rounds once, and one more rounding covers the interplay."""
    value, magnitude = sums
    return value, (n + 1) * magnitude


def _l1_sums(a: Array, b: Array, axis: int, p: float) -> Sums:
    return [_gaps(a, b).sum(axis)]


def _l2_sums(a: Array, b: Array, axis: int, p: float) -> Sums:
    terms = a - b
    return [np.square(terms, out=terms).sum(axis)]


def _canberra_sums(a: Array, b: Array, axis: int, p: float) -> Sums:
    terms = _gaps(a, b)
    sizes = np.abs(a) + np.abs(b)
    sizes += sizes == 0
    return [np.divide(terms, sizes, out=terms).sum(axis)]


def _sum_of_positive(sums: Sums, n: int, p: float) -> tuple[Array, Array]:
    """A term rounds at most 7 times: Canberra's difference, its sum, and a quotient of 2.5 ulp."""
    [value] = sums
    return value, (n + 6) * value


def _bray_curtis_sums(a: Array, b: Array, axis: int, p: float) -> Sums:
    return _gaps(a, b).sum(axis), _gaps(a, -b).sum(axis)


def _bray_curtis(sums: Sums, n: int, p: float) -> tuple[Array, Array]:
    """Two sums of positive terms at n·u each, and their quotient."""
    value = sums[0] / sums[1]
    return value, (2 * n + 4) * value


def _largest_gap(a: Array, b: Array, axis: int, p: float) -> Sums:
    return [_gaps(a, b).max(axis, initial=0)]


def _linf(sums: Sums, n: int, p: float) -> tuple[Array, Array]:
    """Rounding keeps order, so the result is the largest difference, rounded once."""
    [value] = sums
    return value, np.zeros_like(value)


def _lp_sums(a: Array, b: Array, axis: int, p: float) -> Sums:
    gaps = _gaps(a, b)
    logs = _log_or_zero(gaps)
    terms = np.exp(p * logs) * (gaps != 0)
    return terms.sum(axis), (terms * np.abs(logs)).sum(axis)


def _lp(sums: Sums, n: int, p: float) -> tuple[Array, Array]:
    """A power is exp(p·ln gap), so an absolute error in the exponent is a relative one in the term. The
    logarithm may be off by 8u plus 4 ulp of itself, as on a GPU; rounding the gap, and the product with p
    and a change of base, bring that to 12u·(1 + |ln gap|). 8 more cover the exponential.
    """
    value, weighted_by_logs = sums
    return value, (n + 8 + 12 * p) * value + 12 * p * weighted_by_logs


def _jensen_shannon_sums(a: Array, b: Array, axis: int, p: float) -> Sums:
    total = a + b
    log_a = _log_or_zero(a)
    log_b = _log_or_zero(b)
    log_m = _log_or_zero(total * 0.5)
    from_a = log_a - log_m
    from_a *= a
    from_b = log_b - log_m
    from_b *= b
    doubled = (from_a + from_b).sum(axis)
    total *= log_m
    parts = sum(np.abs(part, out=part).sum(axis) for part in (from_a, from_b, total, a * log_a, b * log_b))
    return doubled, np.asarray(parts), a.sum(axis) + b.sum(axis)


def _jensen_shannon(sums: Sums, n: int, p: float) -> tuple[Array, Array]:
    """A kernel may add up a·ln(a/m) and b·ln(b/m), or a·ln a, b·ln b and (a + b)·ln m, which cancel. Each part
    costs (n + 8)·u of its size. Rounding a logarithm's argument, and an absolute error of 8u in the logarithm,
    cost up to 16u for each unit of a + b.
    """
    doubled, parts, total = sums
    return np.maximum(doubled, 0) / 2, ((n + 8) * parts + 16 * total) / 2


_METRICS = {
    "inner_product": Metric(_inner_product_sums, _inner_product),
    "l1": Metric(_l1_sums, _sum_of_positive),
    "l2": Metric(_l2_sums, _sum_of_positive),
    "lp": Metric(_lp_sums, _lp),
    "linf": Metric(_largest_gap, _linf, merge=np.maximum),
    "canberra": Metric(_canberra_sums, _sum_of_positive),
    "bray_curtis": Metric(_bray_curtis_sums, _bray_curtis),
    "jensen_shannon": Metric(_jensen_shannon_sums, _jensen_shannon),
}

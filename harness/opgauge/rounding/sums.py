"""Sums of traced arrays, and the functions of NumPy and SciPy that are made of them."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opgauge.rounding.arithmetic import Sum
from opgauge.rounding.products import operands_of
from opgauge.rounding.traced import Traced, plain, rule


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


@rule(np.sum)
def _sum(x: Traced, axis: Any = None, dtype: Any = None, keepdims: bool = False, **others: Any) -> Any:
    if not isinstance(x, Traced) or x.dtype.kind != "f":
        return NotImplemented
    if others:
        kept: Any = np.where(others.get("where", True), x, 0)
        return kept.sum(axis, keepdims=keepdims) + others.get("initial", 0)
    arithmetic, axes = x.arithmetic, _axes(axis, x.ndim)
    is_product = bool(x.factors and axes and "standard" in arithmetic.precision)
    if x.factors and is_product:
        terms = np.multiply(*operands_of(*x.factors, axes[-1] - x.ndim, axes[-1] - x.ndim))
    else:
        terms = x.value.astype(np.float64, copy=False)
    value = np.asarray(terms.sum(axes))
    count = math.prod(terms.shape[axis] for axis in axes)
    sum = Sum(
        value=value,
        norm=arithmetic.remembered(lambda: np.sqrt(np.square(terms).sum(axes)), ("norm", terms.shape, axes)),
        count=count,
        terms=lambda: np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(*value.shape, count),
        signs=lambda: np.sign(terms).sum(axes),
    )
    y = arithmetic.product(sum) if is_product else arithmetic.total(sum)
    result = x.derived((np.expand_dims(y, axes) if keepdims else y)[()], [x])
    result.is_decoded &= not is_product
    return result


@rule((np.add, "reduce"))
def _add_reduce(x: Traced, axis: Any = 0, **options: Any) -> Any:
    return _sum(x, axis, **options)


@rule(np.nansum)
def _sum_without_nan(x: Traced, *arguments: Any, **options: Any) -> Any:
    return _sum(np.where(np.isnan(x), 0, x), *arguments, **options)


@rule(np.mean)
def _mean(x: Traced, axis: Any = None, dtype: Any = None, keepdims: bool = False, **others: Any) -> Any:
    total = NotImplemented if others else _sum(x, axis, keepdims=keepdims)
    return total if total is NotImplemented else total / math.prod(x.shape[i] for i in _axes(axis, x.ndim))


@rule(np.var)
def _variance(
    x: Traced, axis: Any = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False, **others: Any
) -> Any:
    if others:
        return NotImplemented
    count = math.prod(x.shape[i] for i in _axes(axis, x.ndim))
    return np.square(x - x.mean(axis, keepdims=True)).sum(axis, keepdims=keepdims) / (count - ddof)


@rule(np.std)
def _deviation(*arguments: Any, **options: Any) -> Any:
    variance = _variance(*arguments, **options)
    return variance if variance is NotImplemented else np.sqrt(variance)


@rule(np.linalg.norm)
def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_of_vectors = len(_axes(axis, x.ndim)) == 1
    if ord is None or ord == (2 if is_of_vectors else "fro"):
        return np.sqrt(np.square(np.abs(x)).sum(axis, keepdims=keepdims))
    return np.abs(x).sum(axis, keepdims=keepdims) if is_of_vectors and ord == 1 else NotImplemented


@rule(np.cumsum)
def _running_sum(x: Traced, axis: int | None = None, dtype: Any = None) -> Any:
    if x.dtype.kind != "f" or not x.size:
        return NotImplemented
    terms = x.value.astype(np.float64)
    value = np.cumsum(terms, axis)
    count = np.cumsum(np.ones(terms.shape), axis)
    # The sum keeps the errors of its largest partial sums, even where it has come back to zero.
    earlier = np.sqrt(np.cumsum(np.square(value), axis) / count)
    norm = np.fmax(np.sqrt(np.cumsum(np.square(terms), axis)), earlier - np.abs(value))
    return x.derived(x.arithmetic.total(Sum(value, norm, count, None, lambda: np.cumsum(np.sign(terms), axis))), [x])


@rule((np.add, "accumulate"))
def _add_accumulate(x: Traced, axis: int = 0, dtype: Any = None) -> Any:
    return _running_sum(x, axis)


@rule((np.add, "at"))
def _scatter(target: Any, index: Any, addends: Any) -> Any:
    def scattered(start: Any, values: Any) -> Any:
        result = np.array(start, np.float64)
        np.add.at(result, plain(index), values)
        return result

    if not isinstance(target, Traced):
        return NotImplemented if target.dtype.kind != "f" else np.asarray(addends)  # which loses track
    if target.dtype.kind != "f":
        return NotImplemented
    start, terms = target.value, plain(addends)
    sum = Sum(
        value=scattered(start, terms),
        norm=np.sqrt(scattered(np.square(start), np.square(terms))),
        count=scattered(np.zeros(start.shape), 1),
        terms=None,
        signs=lambda: scattered(np.zeros(start.shape), np.sign(terms)),
    )
    target[...] = target.derived(target.arithmetic.total(sum), [addends])
    return None


def _shifted(x: Any, axis: Any) -> tuple[Any, Any]:
    top = np.max(x, axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return x - top, top


@rule("softmax")
def _softmax(x: Traced, axis: Any = None) -> Any:
    terms = np.exp(_shifted(x, axis)[0])
    return terms / terms.sum(axis, keepdims=True)


@rule("log_softmax")
def _log_softmax(x: Traced, axis: Any = None) -> Any:
    shifted = _shifted(x, axis)[0]
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@rule("logsumexp")
def _log_sum_exp(a: Traced, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    shifted, top = _shifted(a, axis)
    terms = np.exp(shifted) if b is None else np.exp(shifted) * b
    y = np.log(terms.sum(axis, keepdims=True)) + top
    return y if keepdims else y.squeeze(axis)


@rule((np.logaddexp, "reduce"))
def _log_add_exp_reduce(x: Traced, axis: Any = 0, dtype: Any = None, keepdims: bool = False) -> Any:
    return _log_sum_exp(x, axis, keepdims=keepdims)

"""NumPy's sums and products on traced arrays. A rule that gives NotImplemented leaves its function opaque."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opgauge.dtypes import Array
from opgauge.rounding.arithmetic import Sum
from opgauge.rounding.traced import RULES, Traced, plain


def _rule(*keys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


@_rule(np.sum)
def _sum(x: Traced, axis: Any = None, dtype: Any = None, keepdims: bool = False, **others: Any) -> Any:
    if others or x.dtype.kind != "f":
        return NotImplemented
    arithmetic, axes = x.arithmetic, _axes(axis, x.ndim)
    is_product = bool(x.factors and axes and "standard" in arithmetic.precision)
    if x.factors and is_product:
        terms = np.multiply(*_operands(*x.factors, axes[-1] - x.ndim, axes[-1] - x.ndim))
    else:
        terms = x.value.astype(np.float64, copy=False)
    value = np.asarray(terms.sum(axes))
    count = math.prod(terms.shape[axis] for axis in axes)
    norm = arithmetic.remembered(lambda: np.sqrt(np.square(terms).sum(axes)), ("norm", terms.shape, axes))
    sum = Sum(value, norm, count, lambda: np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(*value.shape, count))
    y = arithmetic.product(sum) if is_product else arithmetic.total(sum)
    return x.derived(np.expand_dims(y, axes) if keepdims else y, [x])


@_rule((np.add, "reduce"))
def _add_reduce(x: Traced, axis: Any = 0, **options: Any) -> Any:
    return _sum(x, axis, **options)


@_rule(np.mean)
def _mean(x: Traced, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    total = _sum(x, axis, **options)
    return total if total is NotImplemented else total / math.prod(x.shape[i] for i in _axes(axis, x.ndim))


@_rule(np.var)
def _variance(
    x: Traced, axis: Any = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False, **others: Any
) -> Any:
    if others:
        return NotImplemented
    count = math.prod(x.shape[i] for i in _axes(axis, x.ndim))
    return np.square(x - x.mean(axis, keepdims=True)).sum(axis, keepdims=keepdims) / (count - ddof)


@_rule(np.std)
def _deviation(*arguments: Any, **options: Any) -> Any:
    variance = _variance(*arguments, **options)
    return variance if variance is NotImplemented else np.sqrt(variance)


@_rule(np.linalg.norm)
def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return NotImplemented if ord is not None else np.sqrt(np.square(x).sum(axis, keepdims=keepdims))


@_rule(np.cumsum)
def _running_sum(x: Traced, axis: int | None = None, dtype: Any = None, **others: Any) -> Any:
    if others or x.dtype.kind != "f" or not x.size:
        return NotImplemented
    terms = x.value.astype(np.float64)
    count = np.cumsum(np.ones(terms.shape), axis)
    value = np.cumsum(terms, axis)
    # A running sum is usually serial, and then equal terms lean one way.
    leaning = np.sqrt(count) * np.abs(value) / 8
    return x.derived(x.arithmetic.total(Sum(value, np.sqrt(np.cumsum(terms**2, axis)) + leaning, count, None)), [x])


def _operands(a: Traced, b: Traced, a_axis: int | None, b_axis: int | None) -> tuple[Array, Array]:
    """The activations are the first operand, unless that is decoded from packed weights."""

    def side(x: Traced, axis: int | None, is_activation: bool) -> Array:
        has_blocks = is_activation and axis is not None and x.ndim >= -axis
        return x.arithmetic.operand(x.value.astype(np.float64, copy=False), axis if has_blocks else None)

    return side(a, a_axis, not a.is_decoded), side(b, b_axis, a.is_decoded)


def _product(
    multiply: Callable[[Array, Array], Any],
    operands: tuple[Any, Any],
    summed: tuple[int | None, int | None],
    terms: Callable[[Array, Array], Array] | None = None,
    count: int | None = None,
) -> Any:
    """`multiply` is linear in each operand. `summed` is the axis of each that it sums over, from the end."""
    traced = next(operand for operand in operands if isinstance(operand, Traced))
    left, right = map(traced.like, operands)
    if np.result_type(left.value, right.value).kind != "f":
        return NotImplemented
    arithmetic = traced.arithmetic
    shapes = left.shape, right.shape
    a, b = _operands(left, right, *summed)
    is_unmoved = not arithmetic.has_added_noise  # and so the same in every run
    value = arithmetic.remembered(lambda: multiply(a, b), ("value", shapes)) if is_unmoved else multiply(a, b)
    norm = arithmetic.remembered(lambda: np.sqrt(multiply(a * a, b * b)), ("norm", shapes))
    counts = arithmetic.remembered(lambda: count or multiply(np.ones(a.shape), np.ones(b.shape)), ("count", shapes))
    sum = Sum(np.asarray(value), norm, counts, terms and (lambda: terms(a, b)))
    return traced.derived(np.array(arithmetic.product(sum)), operands)


@_rule((np.matmul, "__call__"))
def _matmul(a: Any, b: Any, **others: Any) -> Any:
    def terms(a: Array, b: Array) -> Array:
        if b.ndim == 1:
            return np.asarray(a * b)
        return np.asarray((a if a.ndim == 1 else a[..., None, :]) * (b.mT if a.ndim == 1 else b.mT[..., None, :, :]))

    summed = (-1, -min(np.ndim(plain(b)), 2))
    return NotImplemented if others else _product(np.matmul, (a, b), summed, terms, np.shape(plain(a))[-1])


@_rule(np.dot)
def _dot(a: Any, b: Any, **others: Any) -> Any:
    if not np.ndim(plain(a)) or not np.ndim(plain(b)):
        return np.multiply(a, b)
    return _matmul(a, b, **others) if np.ndim(plain(b)) <= 2 else _product(np.dot, (a, b), (-1, -2))


@_rule((np.vecdot, "__call__"))
def _vecdot(a: Any, b: Any, axis: int = -1, **others: Any) -> Any:
    return NotImplemented if others else np.multiply(a, b).sum(axis)


@_rule(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False, **others: Any) -> Any:
    if others or not isinstance(subscripts, str) or len(operands) != 2 or "->" not in subscripts:
        return NotImplemented
    sides, result = subscripts.replace(" ", "").split("->")
    letters = "".join(dict.fromkeys(letter for letter in sides if letter.isalpha() and letter not in result))

    def terms(a: Array, b: Array) -> Array:
        spread = np.einsum(f"{sides}->{result}{letters}", a, b)
        return np.asarray(spread.reshape(*spread.shape[: spread.ndim - len(letters)], -1))

    def last_summed(side: str) -> int | None:
        tail = side.rpartition("...")[2]
        return next((-1 - i for i, letter in enumerate(reversed(tail)) if letter in letters), None)

    def multiply(a: Array, b: Array) -> Any:
        return np.einsum(subscripts, a, b, optimize=a.size * b.size > 1 << 20)

    first, second = sides.split(",")
    return _product(multiply, (operands[0], operands[1]), (last_summed(first), last_summed(second)), terms)


def _bilinear(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(a: Any, b: Any, *more: Any, **options: Any) -> Any:
        return _product(lambda x, y: function(x, y, *more, **options), (a, b), (-1, -1))

    return rule


RULES.update(
    {function: _bilinear(function) for function in (np.tensordot, np.inner, np.vdot, np.convolve, np.correlate)}
)
RULES[np.outer] = lambda a, b: np.multiply(np.ravel(a)[:, None], np.ravel(b))

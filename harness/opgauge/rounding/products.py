"""Products of traced arrays that sum over an axis, which a kernel may give to a matrix unit."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opgauge.dtypes import Array
from opgauge.rounding.arithmetic import MOST_SERIAL_TERMS, Sum
from opgauge.rounding.traced import RULES, Traced, plain, rule


def operands_of(a: Traced, b: Traced, a_axis: int | None, b_axis: int | None) -> tuple[Array, Array]:
    """Either may be the activations, unless it is decoded from packed weights. Axes count from the end."""

    def side(x: Traced, axis: int | None) -> Array:
        has_blocks = x.is_data and not x.is_decoded and axis is not None and x.ndim >= -axis
        return x.arithmetic.operand(x.value.astype(np.float64, copy=False), axis if has_blocks else None)

    return side(a, a_axis), side(b, b_axis)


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
    a, b = operands_of(left, right, *summed)
    first_value = arithmetic.deferred(lambda: multiply(a, b), ("value", shapes))
    value = np.asarray(multiply(a, b) if arithmetic.has_added_noise else first_value())
    counts = arithmetic.remembered(lambda: count or multiply(np.ones(a.shape), np.ones(b.shape)), ("count", shapes))
    has_few_terms = value.size * np.max(counts, initial=0) <= MOST_SERIAL_TERMS
    sum = Sum(
        value=value,
        norm=arithmetic.remembered(lambda: np.sqrt(multiply(a * a, b * b)), ("norm", shapes)),
        count=counts,
        terms=functools.partial(terms, a, b) if terms and has_few_terms else None,
        signs=arithmetic.deferred(lambda: multiply(np.sign(a), np.sign(b)), ("signs", shapes)),
    )
    result = traced.derived(np.array(arithmetic.product(sum))[()], operands)
    result.is_decoded = False
    return result


@rule((np.matmul, "__call__"))
def _matmul(a: Any, b: Any, **others: Any) -> Any:
    def terms(a: Array, b: Array) -> Array:
        if b.ndim == 1:
            return np.asarray(a * b)
        return np.asarray((a if a.ndim == 1 else a[..., None, :]) * (b.mT if a.ndim == 1 else b.mT[..., None, :, :]))

    summed = (-1, -min(np.ndim(plain(b)), 2))
    return NotImplemented if others else _product(np.matmul, (a, b), summed, terms, np.shape(plain(a))[-1])


@rule(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if not np.ndim(plain(a)) or not np.ndim(plain(b)):
        return np.multiply(a, b)
    return _matmul(a, b) if np.ndim(plain(b)) <= 2 else _product(np.dot, (a, b), (-1, -2))


@rule((np.vecdot, "__call__"))
def _vecdot(a: Any, b: Any, axis: int = -1, **others: Any) -> Any:
    return NotImplemented if others else np.multiply(a, b).sum(axis)


@rule(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return np.multiply(np.ravel(a)[:, None], np.ravel(b))


@rule(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Any:
    """Any number of operands, as products of two from the left."""
    if not isinstance(subscripts, str):
        return NotImplemented
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    if not arrow:
        result = "..." * ("..." in given) + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    first, *sides = given.split(",")
    y = operands[0]
    if not sides:
        return y.derived(np.einsum(subscripts, y.value), [y], True) if {*first} <= {*result} else NotImplemented
    for i, side in enumerate(sides, 1):
        both = first + side
        needed = "".join([*sides[i:], result])
        kept = "..." * ("..." in both) + "".join(c for c in dict.fromkeys(both) if c.isalpha() and c in needed)
        y = _pair(first, side, kept if sides[i:] else result, y, operands[i])
        if y is NotImplemented:
            break
        first = kept
    return y


def _pair(first: str, second: str, result: str, left: Any, right: Any) -> Any:
    letters = "".join(dict.fromkeys(c for c in first + second if c.isalpha() and c not in result))

    def terms(a: Array, b: Array) -> Array:
        spread = np.einsum(f"{first},{second}->{result}{letters}", a, b)
        return np.asarray(spread.reshape(*spread.shape[: spread.ndim - len(letters)], -1))

    def last_summed(side: str) -> int | None:
        tail = side.rpartition("...")[2]
        return next((-1 - i for i, letter in enumerate(reversed(tail)) if letter in letters), None)

    def multiply(a: Array, b: Array) -> Any:
        return np.einsum(f"{first},{second}->{result}", a, b, optimize=np.size(a) * np.size(b) > 1 << 20)

    traced = next((side for side in (left, right) if isinstance(side, Traced)), None)
    if traced is None or np.result_type(plain(left), plain(right)).kind != "f":
        return NotImplemented
    if letters:
        return _product(multiply, (left, right), (last_summed(first), last_summed(second)), terms)
    return traced.derived(traced.arithmetic.rounded(np.asarray(multiply(plain(left), plain(right)))), [left, right])


def _bilinear(function: Callable[..., Any]) -> Callable[..., Any]:
    def as_product(a: Any, b: Any, *more: Any, **options: Any) -> Any:
        return _product(lambda x, y: function(x, y, *more, **options), (a, b), (-1, -1))

    return as_product


RULES.update(
    {function: _bilinear(function) for function in (np.tensordot, np.inner, np.vdot, np.convolve, np.correlate)}
)

"""Named ways to fill an input. A row is one run along the last axis.

Each function gets a random generator, the shape and the dtype. Its keyword parameters are those that a spec
can set. The caller rounds the result to the dtype.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from opgauge.dtypes import Array, DType, Shape, bits_of, float_format, is_float, round_to
from opgauge.formats import BLOCK_FORMATS

DISTRIBUTIONS: dict[str, Callable[..., Array]] = {}


def _distribution(function: Callable[..., Array]) -> Callable[..., Array]:
    DISTRIBUTIONS[function.__name__] = function
    return function


def within_range(values: Array, dtype: DType) -> Array:
    """float64 values, moved into the range of a float type. An infinity appears only where a case asks for one."""
    format = float_format(dtype)
    if format.lowest <= values.min(initial=1) and values.max(initial=1) <= format.largest:
        return values
    values = np.abs(values) if format.lowest > 0 else values
    return np.where(np.isinf(values), values, np.minimum(np.maximum(values, format.lowest), format.largest))


def _signs(rng: Generator, shape: Shape) -> Array:
    return rng.integers(0, 2, shape) * 2.0 - 1


def _per_row(shape: Shape) -> Shape:
    return (*shape[:-1], 1) if shape else ()


def _reach(dtype: DType) -> float:
    """The exponent up to which squares, and long sums of them, stay normal in float32.

    A narrow type stops where 16 deviations still fit in it.
    """
    return min(max(math.floor(math.log2(float_format(dtype).largest)) - 3, 1), 40) if is_float(dtype) else 40


@_distribution
def normal(rng: Generator, shape: Shape, dtype: DType, *, mean: float = 0, std: float = 1) -> Array:
    """Independent and Gaussian. The default for floats."""
    return rng.normal(mean, std, shape)


@_distribution
def heavy_tailed(rng: Generator, shape: Shape, dtype: DType, *, degrees: float = 5, scale: float = 1) -> Array:
    """Student's t with so many `degrees` of freedom, cut off at ±32, times `scale`: the outliers of weights."""
    return scale * np.clip(rng.standard_t(degrees, shape), -32, 32)


@_distribution
def uniform(rng: Generator, shape: Shape, dtype: DType, *, low: float = 0, high: float = 1) -> Array:
    """Independent and even between `low` and `high`."""
    return rng.uniform(low, high, shape)


@_distribution
def integers(rng: Generator, shape: Shape, dtype: DType, *, low: float = -2, high: float = 2) -> Array:
    """Whole numbers from `low` to `high`: exact arithmetic, and many ties."""
    return rng.integers(int(low), int(high), shape, endpoint=True)


@_distribution
def tiny(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Gaussian at 2^−40 (float16: 2^−12), below any stray epsilon."""
    return rng.normal(0, 2.0 ** -_reach(dtype), shape)


@_distribution
def huge(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Gaussian at 2^40 (float16: 2^12, so that its squares and sums pass 65,504)."""
    return rng.normal(0, 2.0 ** _reach(dtype), shape)


@_distribution
def wide(rng: Generator, shape: Shape, dtype: DType, *, bits: float = 12) -> Array:
    """Either sign, with magnitudes from 2^−bits to 2^bits."""
    return np.asarray(_signs(rng, shape) * np.exp2(rng.uniform(-bits, bits, shape)))


@_distribution
def row_scales(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Gaussian rows, each with its own mean and a scale from 2^−8 to 2^8."""
    means = rng.normal(0, 2, _per_row(shape))
    return np.asarray(rng.normal(means, 1, shape) * np.exp2(rng.uniform(-8, 8, _per_row(shape))))


@_distribution
def constant(rng: Generator, shape: Shape, dtype: DType, *, low: float = 0.5, high: float = 4) -> Array:
    """One value at every position of a row, so that rounding errors all lean one way."""
    return np.broadcast_to(rng.uniform(low, high, _per_row(shape)), shape)


@_distribution
def one_hot(rng: Generator, shape: Shape, dtype: DType, *, background: float = 0) -> Array:
    """One large element in a row: last in the first row, first in the second, anywhere in the others."""
    n = shape[-1] if shape else 1
    hot = rng.integers(0, max(n, 1), math.prod(shape[:-1]))
    hot[:2] = [n - 1, 0][: len(hot)]
    peaks = (np.arange(n) == hot[:, None]).reshape(shape)
    return np.where(peaks, rng.uniform(1, 2, shape), background * rng.standard_normal(shape))


@_distribution
def cancelling(rng: Generator, shape: Shape, dtype: DType, *, bits: float = 12) -> Array:
    """Pairs of opposite values up to 2^bits, shuffled among Gaussian ones that make the row's whole sum."""
    rows = rng.standard_normal(shape or (1,))
    pairs = rows.shape[-1] // 3
    rows[..., :pairs] *= np.exp2(rng.uniform(bits / 2, bits, rows[..., :pairs].shape))
    rows[..., pairs : 2 * pairs] = -rows[..., :pairs]
    return rng.permuted(rows, axis=-1).reshape(shape)


@_distribution
def ramp(rng: Generator, shape: Shape, dtype: DType, *, start: float = 1, stop: float = 2) -> Array:
    """Rises or falls steadily through the whole array."""
    return np.linspace(start, stop, math.prod(shape)).reshape(shape)


@_distribution
def near(rng: Generator, shape: Shape, dtype: DType, *, input: Array, noise: float = 0, times: float = 1) -> Array:
    """The rows of an earlier `input` over and over, `times` a factor, each value off by a relative `noise`."""
    return np.asarray(times * np.resize(input.astype(np.float64), shape) * rng.normal(1, noise, shape))


@_distribution
def duplicates(rng: Generator, shape: Shape, dtype: DType, *, distinct: float = 3) -> Array:
    """Each row is one of a few Gaussian ones."""
    rows = rng.standard_normal((int(distinct), *shape[-1:]))
    return np.asarray(rows[rng.integers(0, len(rows), shape[:-1])])


@_distribution
def values(rng: Generator, shape: Shape, dtype: DType, *, of: Sequence[float]) -> Array:
    """The listed values in order, over and over."""
    return np.resize(np.array(of), shape)


@_distribution
def codes(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Random bit patterns. The default for integers."""
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    end = 2 ** min(bits_of(dtype), 8)
    return rng.integers(0, end, math.prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


@_distribution
def indices(rng: Generator, shape: Shape, dtype: DType, *, below: float) -> Array:
    """Positions from 0 to just `below` an end, with both the first and the last. The default for an `index`."""
    positions = rng.integers(0, max(min(int(below), np.iinfo(dtype).max + 1), 1), math.prod(shape))
    positions[:2] = [min(int(below) - 1, np.iinfo(dtype).max), 0][: len(positions)]
    return rng.permutation(positions).reshape(shape)


@_distribution
def blocks(rng: Generator, shape: Shape, dtype: DType, format: str, *, scale: float = 0.05, bits: float = 0) -> Array:
    """The default for `blocks`: random codes, and Gaussian scales times `scale` and from 2^−bits to 2^bits."""
    record = BLOCK_FORMATS[format].record
    if shape[-1] % record.itemsize:  # Such rows are for a refusal.
        return codes(rng, shape, dtype)
    records = codes(rng, (math.prod(shape),), dtype).view(record)
    for name in record.names or ():
        if is_float((field := records[name]).dtype):
            spread = np.exp2(rng.uniform(-bits, bits, field.shape)) if bits else 1
            scales = within_range(rng.normal(0, scale, field.shape) * spread, field.dtype)
            field[...] = round_to(np.abs(scales) if name.startswith("unsigned") else scales, field.dtype)
    return records.view(dtype).reshape(shape)


@_distribution
def every_code(rng: Generator, shape: Shape, dtype: DType, *, bits: float = 0) -> Array:
    """Every pattern of 8 or 16 `bits` (by default, of the dtype's width), shuffled, as far as they fit."""
    width = int(bits) // 8 or min(dtype.itemsize, 2)
    patterns = rng.permutation(
        np.arange(256**width if bits_of(dtype) >= 8 else 2 ** bits_of(dtype)).astype(f"u{width}")
    )
    return np.resize(patterns, math.prod(shape) * dtype.itemsize // width).view(dtype).reshape(shape)


@_distribution
def every_magnitude(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Every pattern of the top 16 bits, shuffled, as far as they fit. The bits below them are random."""
    if dtype.itemsize == 1:
        return every_code(rng, shape, dtype)
    words = codes(rng, (math.prod(shape),), np.dtype(f"u{dtype.itemsize}"))
    top = every_code(rng, words.shape, np.dtype(np.uint16)).astype(words.dtype)
    return np.asarray(top << (8 * dtype.itemsize - 16) | words >> 16).view(dtype).reshape(shape)


@_distribution
def extremes(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """The ends and the middle of the dtype's range."""
    if is_float(dtype):
        format = float_format(dtype)
        return np.asarray(_signs(rng, shape) * rng.choice([0, format.smallest_normal, 1, format.largest], shape))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = [low, low + 1, 0, 1, -1 if low else high // 2, high // 2 + 1, high - 1, high]
    return rng.choice(np.array(ends, dtype), shape)


@_distribution
def subnormal(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Gaussian at a sixteenth of the dtype's smallest normal number."""
    return rng.normal(0, float_format(dtype).smallest_normal / 16, shape)


@_distribution
def underflowing(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Normal numbers whose squares are too small for the dtype."""
    scale = math.pow(float_format(dtype).smallest_normal, 0.75)
    return np.asarray(_signs(rng, shape) * rng.uniform(1, 4, shape) * scale)


@_distribution
def overflowing(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Finite numbers whose squares are too large for the dtype."""
    scale = math.sqrt(float_format(dtype).largest)
    return np.asarray(_signs(rng, shape) * rng.uniform(16, 64, shape) * scale)

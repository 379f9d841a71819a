"""The model of arithmetic: the error that each kind of step may have at each precision level.

A step is computed in float64 and then moved by its largest error, up or down at random. Equal values round alike in a
narrow type, so there the direction comes from the value's own bits, and a constant row leans one way as it really does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opgauge.dtypes import DTYPES, Array, DType, float_format
from opgauge.rounding.levels import Precision

U = 2.0**-24
_SMALLEST_NORMAL = 2.0**-126
_EXPONENT_BITS = np.uint64(0x7FF << 52)
_POOL = 1 << 17
_MOST_SERIAL_TERMS = 1 << 22

# What the `fast` level allows, from the makers' manuals. PTX gives tanh.approx a relative 2^−11, and sin.approx,
# cos.approx and lg2.approx an absolute 2^−20.5 or less. Intel gives rcpps and rsqrtps a relative 1.5·2^−12.
_FAST_RELATIVE = {"tanh": 2.0**-11}
_FAST_ABSOLUTE = dict.fromkeys(("sin", "cos", "log", "log2"), 2.0**-20.5) | {"expit": 2.0**-12}  # the last by tanh
_FAST_ESTIMATE = 1.5 * 2.0**-12
_INT8_BLOCK = 256  # ggml's largest, whose scale covers that of any smaller block


class Format(NamedTuple):
    """A floating-point format that is narrower than float32."""

    epsilon: float
    smallest_normal: float
    largest: float

    @classmethod
    def of(cls, dtype: DType) -> "Format":
        format = float_format(dtype)
        return cls(format.epsilon, format.smallest_normal, format.largest)


_TF32 = Format(2.0**-10, _SMALLEST_NORMAL, math.inf)
_FLOAT16 = Format.of(DTYPES["float16"])


@dataclass(frozen=True)
class Sum:
    """A sum or an inner product, as far as its error depends on it."""

    value: Array
    norm: Array  # the root of the sum of its terms' squares
    count: Array | int  # of terms
    terms: Callable[[], Array] | None  # gives them along a last axis


@functools.cache
def _sign_pool() -> Array:
    return np.asarray(np.random.default_rng(0).integers(0, 2, 2 * _POOL) * 2.0 - 1)


class Arithmetic:
    """One run of a formula.

    `roundoff` is that of the working type, or 0 to leave only what the level adds. `narrow` is the inputs' 16-bit
    type, if they have one. `memo` lasts for all the runs of one call.
    """

    def __init__(
        self, precision: Precision, roundoff: float, narrow: DType | None, run: int, memo: dict[Any, Any]
    ) -> None:
        self.precision = precision
        self.u = roundoff
        self.narrow = narrow
        self.half = narrow if "half" in precision else None
        self.run = run
        self.memo = memo
        self.longest_sum = 0
        self.has_added_noise = False
        self.lost_track = False  # the formula took values out of its arrays, where no step is seen
        self._draws = 0
        self._lookups = 0

    def constant(self, x: Any) -> Any:
        """A number or a table that the formula brings along, and a kernel would hold in its own type."""
        if not self.u and not self.half:
            return x
        return self.rounded(np.asarray(x, np.float64), may_be_exact=True)

    def rounded(self, y: Array, may_be_exact: bool = False) -> Array:
        """The result of an addition or a multiplication. If its operands were exact, it may be so too."""
        if self.u:
            moved = self._scaled(y, self.u)
            y = np.where(y.astype(np.float32) == y, y, moved) if may_be_exact else moved
        return self._intermediate(y)

    def quotient(self, y: Array, by_estimate: bool) -> Array:
        """A division or a root: 2.5 ulp on a GPU, or a product with a rounded reciprocal."""
        error = 3 * self.u + (_FAST_ESTIMATE if by_estimate and "fast" in self.precision else 0)
        return self._intermediate(self._scaled(y, error))

    def function(self, name: str, compute: Callable[..., Array], arguments: Sequence[Array]) -> Array:
        """Any other function. Reducing its argument rounds that, and a subnormal result may be flushed."""
        is_fast = "fast" in self.precision
        has_table = is_fast and name == "exp"  # ggml has tabulated it in float16
        arguments = [self._scaled(x, 2 * self.u) if x.dtype == np.float64 else x for x in arguments]
        y = compute(*(self._narrowed(x, _FLOAT16) if has_table else x for x in arguments))
        y = self._scaled(y, 4 * self.u + is_fast * _FAST_RELATIVE.get(name, 0))
        if is_fast and name in _FAST_ABSOLUTE:
            y = self._moved(y, _FAST_ABSOLUTE[name])
        if self.u == U:
            y = self._moved(y, np.minimum(np.abs(y), _SMALLEST_NORMAL))
        return self._intermediate(self._narrowed(y, _FLOAT16) if has_table else y)

    def opaque(self, compute: Callable[..., Any], arguments: Sequence[Array]) -> Any:
        """A routine whose steps can't be seen, such as a Fourier transform. It is taken to be backward stable."""
        count = max((max(x.shape, default=1) for x in arguments), default=1)
        self.longest_sum = max(self.longest_sum, count)
        error = (4 + math.sqrt(count)) * self.u
        return compute(*(self._intermediate(self._scaled(x, error)) for x in arguments))

    def total(self, sum: Sum) -> Array:
        """Each addition rounds a partial sum. The errors are independent, unless a serial sum shows them to lean."""
        self.longest_sum = max(self.longest_sum, int(np.max(sum.count, initial=0)))
        unit = self.u + (float_format(self.half).unit_roundoff if self.half else 0)
        if not unit:
            return sum.value
        size = (unit * np.sqrt(sum.count)) * (sum.norm + np.abs(sum.value))
        if (
            sum.terms
            and self.run >= 4
            and self.run % 4 == 0
            and sum.value.size * np.max(sum.count) <= _MOST_SERIAL_TERMS
        ):
            size = size + 3 * np.fmax(self._serial_error(sum.terms()) - size / 2, 0)
        return self._overflowed(self._moved(sum.value, np.where(np.isfinite(sum.value), size, 0)))

    def operand(self, x: Array, blocks_along: int | None = None) -> Array:
        """One side of a product, as a matrix unit takes it. Activations name the axis that is summed."""
        if blocks_along is not None and "int8" in self.precision and x.size:
            x = self._in_eight_bits(x, blocks_along)
        if "tf32" in self.precision:
            x = self._narrowed(x, _TF32, truncates=self.run % 2 == 1)  # a tensor core just ignores the low bits
        elif "standard" in self.precision and not self.narrow:
            x = self._scaled(x, 2.0**-21)  # what a high and a low TF32 part leave out, and the product of the low parts
        return self._narrowed(x, Format.of(self.narrow)) if "standard" in self.precision and self.narrow else x

    def product(self, sum: Sum) -> Array:
        """A tensor core truncates its sum: three times for 8 terms in TF32 parts, and once for 16 terms of 16 bits."""
        y = self.total(sum)
        if "standard" not in self.precision:
            return y
        truncations = sum.count * (1 / 16 if self.narrow else 3 / 8)
        return self._moved(y, np.nan_to_num(truncations * U / 4 * (sum.norm + np.abs(sum.value)), posinf=0))

    def remembered(self, compute: Callable[[], Any], key: Any) -> Any:
        """What is the same, or as good as the same, at this step of every run."""
        self._lookups += 1
        key = (self._lookups, key)
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def _intermediate(self, y: Array) -> Array:
        return self._overflowed(self._narrowed(y, Format.of(self.half))) if self.half else y

    def _overflowed(self, y: Array) -> Array:
        return np.where(np.abs(y) > float_format(self.half).largest, y * np.inf, y) if self.half else y

    def _narrowed(self, x: Array, format: Format, truncates: bool = False) -> Array:
        """Half an ulp up or down, or a whole one toward zero or none. A value that fits stays as it is."""
        x = np.asarray(x, np.float64)
        bits = x.view(np.uint64)
        spacing = np.maximum((bits & _EXPONENT_BITS).view(np.float64), format.smallest_normal) * format.epsilon
        is_moved = (np.rint(x / spacing) * spacing != x) & np.isfinite(x)
        hashed = (bits ^ (bits >> np.uint64(29))) * np.uint64(self._random() | 1)
        direction = (hashed >> np.uint64(63)) * 2.0 - 1
        self.has_added_noise |= bool(is_moved.any())
        step = (direction - truncates * np.sign(x)) * np.minimum(spacing / 2, np.abs(x))
        return np.where(is_moved, x + step, x)

    def _in_eight_bits(self, x: Array, axis: int) -> Array:
        """Half a step of the block's scale, which is its largest magnitude over 127, held in float16."""
        starts = np.arange(0, x.shape[axis], _INT8_BLOCK)
        largest = np.fmax.reduceat(np.abs(x), starts, axis).take(np.arange(x.shape[axis]) // _INT8_BLOCK, axis)
        # Rounding onto a grid at a random offset keeps equal values equal.
        step = largest / 127
        offset = self._random() / 2.0**64 - 0.5
        rounded = (np.rint(x / step + offset) - offset) * step
        return self._scaled(np.where(np.isfinite(rounded) & (x != 0), rounded, x), _FLOAT16.epsilon / 2)

    def _serial_error(self, terms: Array) -> Array:
        """Really add them one by one. Scaling them first tries other last bits."""
        if self.u != U and not self.half:
            return np.zeros(terms.shape[:-1])
        scale = 1 if self.run <= 8 else 0.5 + self._random() / 2.0**65
        held = (terms[..., :: -1 if self.run % 8 == 0 else 1] * scale).astype(self.half or np.float32)
        serial = np.add.accumulate(held, -1)[..., -1:].astype(np.float64).sum(-1)
        return np.asarray(np.abs(serial - held.astype(np.float64).sum(-1)) / scale)

    def _scaled(self, y: Array, error: float) -> Array:
        if not error:
            return y
        self.has_added_noise = True
        factors = self._signs(np.shape(y)) * error
        factors += 1
        factors *= y
        return np.asarray(factors)

    def _moved(self, y: Array, error: Array | float) -> Array:
        self.has_added_noise = True
        return np.asarray(y + self._signs(np.shape(y)) * error)

    def _signs(self, shape: tuple[int, ...]) -> Array:
        """A stretch of one fixed random sequence, which costs nothing to draw."""
        size = math.prod(shape)
        starts = [self._random() % _POOL for _ in range(0, max(size, 1), _POOL)]
        parts = [_sign_pool()[start : start + _POOL] for start in starts]
        return (parts[0] if size <= _POOL else np.concatenate(parts))[:size].reshape(shape)

    def _random(self) -> int:
        """64 bits that depend only on the run and the step, by SplitMix64's mixing."""
        self._draws += 1
        bits = ((self.run << 32) + self._draws) * 0x9E3779B97F4A7C15 % 2**64
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB % 2**64
        return bits ^ (bits >> 31)

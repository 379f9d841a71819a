"""The model of arithmetic: the error that each kind of step may have at each precision level.

A step is computed in float64 and then moved by its largest error, up or down at random. Real errors are not always
independent: equal values round alike, and truncation goes toward zero. So in some runs they lean one way here too.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opgauge.dtypes import DTYPES, Array, DType, float_format
from opgauge.rounding.directions import Directions
from opgauge.rounding.levels import Precision

U = 2.0**-24
MOST_SERIAL_TERMS = 1 << 22  # that are worth making, only to add them one by one
_SMALLEST_NORMAL = 2.0**-126
_EXPONENT_BITS = np.uint64(0x7FF << 52)

# What the `fast` level allows, from the makers' manuals. PTX gives tanh.approx a relative 2^−11, and sin.approx,
# cos.approx and lg2.approx an absolute 2^−20.5 or less. Intel gives rcpps and rsqrtps a relative 1.5·2^−12. A sigmoid
# may come from that tanh, and a tanh from 2 / (1 + e^−2x) − 1, which has the errors of numbers near 1.
_FAST_RELATIVE = {"tanh": 2.0**-11}
_FAST_ABSOLUTE = dict.fromkeys(("sin", "cos", "log", "log2"), 2.0**-20.5) | {"expit": 2.0**-12, "tanh": 2.0**-22}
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

    def spacing(self, x: Array) -> Array:
        binade = (np.asarray(x, np.float64).view(np.uint64) & _EXPONENT_BITS).view(np.float64)
        return np.asarray(np.maximum(binade, self.smallest_normal) * self.epsilon)


_TF32 = Format(2.0**-10, _SMALLEST_NORMAL, math.inf)
_FLOAT16 = Format.of(DTYPES["float16"])


@dataclass(frozen=True)
class Sum:
    """A sum or an inner product, as far as its error depends on it."""

    value: Array
    norm: Array  # the root of the sum of its terms' squares
    count: Array | int  # of terms
    terms: Callable[[], Array] | None  # gives them along a last axis, unless that would cost too much
    signs: Callable[[], Array] | None = None  # gives the sum of their signs

    def surplus(self) -> Array:
        """By how many the terms of one sign outnumber the others. Only so many errors can lean the same way."""
        if self.signs:
            return np.asarray(np.abs(self.signs()))
        # A step whose terms can't be seen has a norm of 0, and all of them may lean.
        return np.asarray(np.minimum(np.nan_to_num(np.sqrt(self.count) * np.abs(self.value) / self.norm), self.count))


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
        self.steps = 0
        self.longest_sum = 0
        self.has_functions = False
        self.has_added_noise = False
        self.has_overflowed = False  # in a 16-bit type
        self.lost_track = False  # the formula took values out of its arrays, where no step is seen
        # No spec says what a kernel is free to do, so it may also regroup differences and order ties in its own way.
        self.is_unspecified = False
        self._directions = Directions(run)
        self._lookups = 0

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """For steps that no data enters, such as a table of angles. No level lets a kernel take those in 16 bits."""
        saved = self.narrow, self.half
        self.narrow = self.half = None
        try:
            yield
        finally:
            self.narrow, self.half = saved

    def constant(self, x: Any) -> Any:
        """A number or a table that the formula brings along, and a kernel would hold in its own type."""
        if self.u:
            x = np.asarray(x, np.float64)
            is_held = x.astype(np.float32) == x
            x = x if is_held.all() else np.where(is_held, x, self._scaled(x, self.u))
        return self._narrowed(x, Format.of(self.half)) if self.half else x

    def rounded(self, y: Array, may_be_exact: bool = False, addends: Sequence[Array] = ()) -> Array:
        """The result of an addition or a multiplication. If its operands were exact, it may be so too."""
        if addends and self.run % 4 == 3:
            return self._leaning_addition(y, addends, may_be_exact)
        if self.u:
            moved = self._scaled(self._flushed(y), self.u)
            y = np.where(y.astype(np.float32) == y, y, moved) if may_be_exact else moved
        return self._intermediate(y)

    def converted(self, x: Array, dtype: DType) -> Array:
        """A cast that the formula asks for. A kernel may leave out one to the inputs' own type, and stay wider."""
        is_optional = self.narrow is not None and dtype == self.narrow
        return x if is_optional and self.run % 2 == 0 else x.astype(dtype)

    def stored(self, x: Array, dtype: DType) -> Array:
        """A value that the formula itself keeps in a 16-bit type. It moves alike wherever one run reads it."""
        return self._narrowed(x, Format.of(dtype), in_every_step=True) if "standard" in self.precision else x

    def subtracted(self, x: Array) -> Array:
        """One side of a difference. Where x − m − s may become x − (m + s), it has been rounded once more."""
        return self._scaled(x, U) if self.is_unspecified and "standard" in self.precision else x

    def quotient(self, y: Array, by_estimate: bool) -> Array:
        """A division or a root: 2.5 ulp on a GPU, or a product with a rounded reciprocal."""
        y = self._scaled(self._flushed(y), 3 * self.u)
        if by_estimate and "fast" in self.precision:
            y = self._approximated(y, _FAST_ESTIMATE * np.abs(y))
        return self._intermediate(y)

    def gated(self, y: Array, numerator: Array) -> Array:
        """A quotient by 1 + e^x, which a kernel may take as a product with a sigmoid. That may have been flushed."""
        if self.u >= U and self.run % 2 == 1:
            y = np.where(np.abs(y) < _SMALLEST_NORMAL * np.abs(numerator), 0, y)
        return self._approximated(y, _FAST_ABSOLUTE["expit"] * np.abs(numerator)) if "fast" in self.precision else y

    def function(self, name: str, compute: Callable[..., Array], arguments: Sequence[Array]) -> Array:
        """Any other function. Reducing its argument rounds that, and a subnormal result may be flushed."""
        self.has_functions = True
        is_fast = "fast" in self.precision
        has_table = is_fast and name == "exp"  # ggml has tabulated it in float16
        moved = [self._scaled(x, 2 * self.u) if x.dtype == np.float64 else x for x in arguments]
        y = compute(*(self._narrowed(x, _FLOAT16) if has_table else x for x in moved))
        if self.u and not (is_finite := np.isfinite(y)).all():  # An argument may have left the function's domain.
            y = np.where(is_finite, y, compute(*arguments))
        y = self._scaled(y, 4 * self.u)
        if is_fast and name in _FAST_ABSOLUTE:
            y = self._approximated(y, _FAST_ABSOLUTE[name] + _FAST_RELATIVE.get(name, 0) * np.abs(y))
        if self.u >= U:
            y = self._moved(y, np.minimum(np.abs(y), _SMALLEST_NORMAL))
        return self._intermediate(self._narrowed(y, _FLOAT16) if has_table else y)

    def complex(self, y: Array) -> Array:
        """A step on complex numbers. Each part is a sum of products, so its error goes with the whole modulus."""
        error = 2 * self.u * np.abs(y)
        return np.asarray(
            self._intermediate(self._moved(y.real, error)) + 1j * self._intermediate(self._moved(y.imag, error))
        )

    def opaque(self, compute: Callable[..., Any], arguments: Sequence[Array]) -> Any:
        """A routine whose steps can't be seen, such as a Fourier transform.

        It is taken to be stable: its result is nearly right for arguments that are nearly those given.
        """
        count = max((max(x.shape, default=1) for x in arguments), default=1)
        self.longest_sum = max(self.longest_sum, count)

        def nearly(x: Any) -> Any:
            if isinstance(x, tuple | list):
                return type(x)(*map(nearly, x)) if hasattr(x, "_fields") else type(x)(map(nearly, x))
            if np.iscomplexobj(x):
                return nearly(x.real) + 1j * nearly(x.imag)
            is_float = np.asarray(x).dtype.kind == "f"
            return self._intermediate(self._scaled(x, (4 + math.sqrt(count)) * self.u)) if is_float else x

        return nearly(compute(*map(nearly, arguments)))

    def total(self, sum: Sum) -> Array:
        """Each addition rounds a partial sum. Independent errors grow with √n, and those that lean with n."""
        self.longest_sum = max(self.longest_sum, int(np.max(sum.count, initial=0)))
        unit = self.u + (float_format(self.half).unit_roundoff if self.half else 0)
        if not unit:
            return sum.value
        size = (unit * np.sqrt(sum.count)) * (sum.norm + np.abs(sum.value))
        if self.u >= U and self.run % 4 == 3:  # every term may be flushed
            size = size + np.fmin(sum.count * _SMALLEST_NORMAL, np.sqrt(sum.count) * sum.norm)
        directions = self._directions.independent(np.shape(sum.value))
        error = self._with_leaning(sum, unit, size, directions) if self.run % 4 == 2 else directions * size
        y = np.asarray(sum.value + np.where(np.isfinite(sum.value), error, 0))
        self.has_added_noise = True
        if not self.half:
            return y
        format = Format.of(self.half)
        # A partial sum may overflow though the whole doesn't. Cancelling ones stray up to 3 norms from their course.
        farthest = self._overflowed(
            np.abs(sum.value) + np.minimum(3, np.sqrt(sum.count) - 1) * sum.norm, format.largest
        )
        y = np.where(np.isinf(farthest) & (self.run % 2 == 1), np.inf, y)
        # Below the normal range, each rounding is as coarse as at its edge.
        return self._moved(y, np.sqrt(sum.count) * np.fmin(unit * format.smallest_normal, sum.norm))

    def operand(self, x: Array, blocks_along: int | None = None) -> Array:
        """One side of a product, as a matrix unit takes it. Activations name the axis that is summed."""
        if blocks_along is not None and "int8" in self.precision and x.size:
            x = self._in_eight_bits(x, blocks_along)
        truncates = self.run % 2 == 1  # a tensor core just ignores the low bits
        if "tf32" in self.precision:
            x = self._narrowed(x, _TF32, truncates, may_cancel=True)
        elif "standard" in self.precision and not self.narrow:
            # A high and a low TF32 part leave out up to 2^−21, and the product of the low parts is left out too.
            # If the parts are truncated, that makes an operand too small by 2^−23 on average.
            x = self._scaled(x, 2.0**-21) * (1 - truncates * 2.0**-23)
        if "standard" in self.precision and self.narrow:
            x = self._narrowed(x, Format.of(self.narrow), may_cancel=True)
        return x

    def product(self, sum: Sum) -> Array:
        """A tensor core truncates its sum: three times for 8 terms in TF32 parts, and once for 16 terms of 16 bits.

        Each time, it loses 0.7u of the partial sum on average. The partial sums average half the result, give or take
        0.3 of the norm. It also cuts each term a bit or two below the sum's last place, toward that term's own zero.
        """
        y = self.total(sum)
        if "standard" not in self.precision:
            return y
        truncations = sum.count * (1 / 16 if self.narrow else 3 / 8)
        y = self._moved(y, np.nan_to_num(truncations * U / 2 * sum.norm, posinf=0))
        if self.run % 2 == 0:
            return y
        return np.asarray(y * (1 - (truncations + np.nan_to_num(sum.surplus())) * U / 4))

    def remembered(self, compute: Callable[[], Any], key: Any) -> Any:
        """What is the same, or as good as the same, at this step of every run."""
        return self.deferred(compute, key)()

    def deferred(self, compute: Callable[[], Any], key: Any) -> Callable[[], Any]:
        """The same, for what only some runs need."""
        self._lookups += 1
        key = (self._lookups, key)
        return lambda: self.memo[key] if key in self.memo else self.memo.setdefault(key, compute())

    def _with_leaning(self, sum: Sum, unit: float, independent: Array, directions: Array) -> Array:
        """The error of a sum whose roundings may lean one way. For n equal terms, that is 3/8·n·u of it at worst.

        Really adding the terms gives a serial kernel's very error. Another kernel's may be a few times what similar
        terms show.
        """
        if not sum.terms:
            return np.asarray(directions * (independent + np.nan_to_num(unit * sum.surplus() / 4 * np.abs(sum.value))))
        found = self._serial_error(sum.terms(), is_similar=self.run >= 8)
        if self.run < 8:
            return np.where(np.abs(found) > independent, found, directions * independent)
        worst = np.fmax(np.abs(found), unit * sum.count / 4 * np.abs(sum.value))
        return np.asarray(directions * (independent + np.fmin(3 * np.fmax(np.abs(found) - independent / 2, 0), worst)))

    def _serial_error(self, terms: Array, is_similar: bool) -> Array:
        """Add them one by one, forward or backward. Similar terms are scaled, and so have other last bits."""
        scale: Array | float = 0.5 + self._directions.fraction() / 2 if is_similar else 1
        if not self.half:  # float32 stands in for any wider type, so the terms are brought into its range
            scale = np.ldexp(scale, -np.frexp(np.abs(terms).max(-1, keepdims=True, initial=0))[1])
        held = (terms[..., :: -1 if self.run % 8 == 6 else 1] * scale).astype(self.half or np.float32)
        serial = np.add.accumulate(held, -1)[..., -1:].astype(np.float64).sum(-1, keepdims=True)
        error = (serial - held.astype(np.float64).sum(-1, keepdims=True)) / scale
        return np.asarray(error[..., 0] * (1 if self.half else self.u / U))

    def _leaning_addition(self, y: Array, addends: Sequence[Array], may_be_exact: bool) -> Array:
        """The error of a sum is what its last place cuts off the smaller addend. So adding one value again and again,
        as a loop or a bias does, gives the same error each time.
        """
        a, b = addends
        smaller = np.where(np.abs(a) < np.abs(b), a, b)
        if self.half:
            spacing = Format.of(self.half).spacing(y)
            is_moved = np.rint(y / spacing) * spacing != y
            y = self._overflowed(y, float_format(self.half).largest)
        elif self.u:
            spacing = Format(2 * self.u, 0, math.inf).spacing(y)
            is_moved = (y.astype(np.float32) != y) | (not may_be_exact)
        else:
            return y
        # Noise of a few roundings in the addend must not change its direction, so only its leading bits count.
        leading = np.floor(2 * smaller / np.maximum(spacing, Format(2.0**-20, 0, math.inf).spacing(smaller)))
        step = self._directions.by_value(leading, in_every_step=True) * np.minimum(spacing / 2, np.abs(smaller))
        return np.where(is_moved & np.isfinite(y), y + step, y)

    def _flushed(self, y: Array) -> Array:
        return np.where(np.abs(y) < _SMALLEST_NORMAL, y * 0, y) if self.u >= U and self.run % 4 == 3 else y

    def _intermediate(self, y: Array) -> Array:
        if not self.half:
            return y
        format = Format.of(self.half)
        return self._narrowed(self._overflowed(y, format.largest), format)

    def _overflowed(self, y: Array, largest: float) -> Array:
        overflows = (np.abs(y) > largest) & np.isfinite(y)
        self.has_overflowed |= bool(overflows.any())
        return np.where(overflows, np.copysign(np.inf, y), y)

    def _narrowed(
        self, x: Array, format: Format, truncates: bool = False, in_every_step: bool = False, may_cancel: bool = False
    ) -> Array:
        """Half an ulp up or down, or a whole one toward zero or none. A value that fits stays as it is.

        All the values in one half of the gap between two neighbours round the same way, but not equally far. That shows
        where they `may_cancel`, as the terms of a product may. There only equal values move together in half the runs.
        """
        x = np.asarray(x, np.float64)
        half_gap = format.spacing(x) / 2
        place = x / half_gap
        is_moved = (np.rint(place / 2) * 2 != place) & np.isfinite(x)
        keys = x if may_cancel and self.run % 4 >= 2 else np.floor(place) * half_gap
        direction = self._directions.by_value(keys, in_every_step)
        self.has_added_noise |= bool(is_moved.any())
        step = (direction - truncates * np.sign(x)) * np.minimum(half_gap, np.abs(x))
        return np.where(is_moved, x + step, x)

    def _in_eight_bits(self, x: Array, axis: int) -> Array:
        """A block's largest magnitude becomes the code 127, and the others move by up to half a code.

        The scale may be held in float16, where it is rounded, and may be subnormal or overflow. That moves a whole
        block toward zero or away from it.
        """
        sizes = np.abs(x)
        starts = np.arange(0, x.shape[axis], _INT8_BLOCK)
        largest = np.fmax.reduceat(sizes, starts, axis).take(np.arange(x.shape[axis]) // _INT8_BLOCK, axis)
        x = x + self._directions.by_value(x) * np.where(sizes < largest, np.fmin(largest / 254, sizes), 0)
        by_scale = np.minimum(np.maximum(sizes, 127 * _FLOAT16.smallest_normal) * _FLOAT16.epsilon / 2, sizes)
        return self._approximated(self._overflowed(x, 127 * _FLOAT16.largest), by_scale * np.sign(x))

    def _approximated(self, y: Array, error: Array) -> Array:
        """An approximation's error varies slowly with its argument, so it may have one sign in all the elements."""
        self.has_added_noise = True
        direction = self._directions.common() if self.run % 2 else self._directions.independent(np.shape(y))
        return np.asarray(y + direction * np.where(np.isfinite(y), error, 0))

    def _scaled(self, y: Array, error: float) -> Array:
        if not error:
            return y
        self.has_added_noise = True
        factors = self._directions.independent(np.shape(y)) * error
        factors += 1
        factors *= y
        return np.asarray(factors)

    def _moved(self, y: Array, error: Array | float) -> Array:
        self.has_added_noise = True
        return np.asarray(y + self._directions.independent(np.shape(y)) * error)

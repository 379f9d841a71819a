"""Angles in fixed point. A whole turn is 2^32 ticks, so integer arithmetic drops whole turns without any error."""

import math

import numpy as np

from opgauge import Array
from opgauge_iree.ir.values import Value, polynomial, select

_TICK = 2 * math.pi / 2**32  # in radians
_QUARTER_BITS = 30

# Minimax fits in r², on |r| ≤ π/4: (sin(r) / r − 1) / r², and cos(r). Both results are within 2.3e-9.
_SINE = (-0.166666508, 0.00833197869, -0.000194956345)
_COSINE = (1, -0.5, 0.0416666232, -0.00138867635, 2.43904487e-05)


def in_ticks(radians: Array) -> tuple[Array, Array]:
    """The nearest whole numbers of ticks as int32, and the fractions of a tick that are left as float32."""
    ticks = np.fmod(radians / _TICK, 2.0**32)
    whole = np.rint(ticks)
    return whole.astype(np.int64).astype(np.int32), (ticks - whole).astype(np.float32)


def cosine_and_sine(whole: Value, fraction: Value, times: Value) -> tuple[Value, Value]:
    """Of an angle from `in_ticks`, multiplied by any 32-bit integer."""
    fraction = fraction * times.to("f32", signed=True)
    carried = fraction.to("i32", signed=True)
    ticks = whole * times + carried
    quarters = (ticks + (1 << _QUARTER_BITS - 1)) >> _QUARTER_BITS  # to the nearest multiple of a right angle
    rest = (ticks - (quarters << _QUARTER_BITS)).to("f32", signed=True)
    r = (rest + (fraction - carried.to("f32", signed=True))) * _TICK
    square = r * r
    cosine = polynomial(square, _COSINE)
    sine = polynomial(square, _SINE) * (square * r) + r

    def sine_after(quarters: Value) -> Value:
        size = select((quarters & 1).equals(0), sine, cosine)
        return (size.bitcast("i32") ^ (quarters >> 1 << 31)).bitcast("f32")

    return sine_after(quarters + 1), sine_after(quarters)

"""Elementary functions from integer and basic float steps. The compiler's own `pow` is off by up to 112 ulp."""

import math

from opgauge_iree.ir.values import Operand, Value, maximum, minimum, polynomial, select

# Minimax fits: log2(1 + f) / f on [√½ − 1, √2 − 1], to 4.9e-8 of the logarithm;
# and (2^r − 1) / r on [0, 1], to a relative 8.3e-8 of the power.
_LOG2 = (1.44269478, -0.721357167, 0.480939448, -0.360087216, 0.286707461, -0.250069052, 0.236890361, -0.145744443)
_EXP2 = (0.693151295, 0.240164444, 0.0557999127, 0.00901703071, 0.00186713005)
_SQRT_HALF_BITS = 0x3F3504F3
_INFINITY_BITS = 0x7F800000


def is_finite(x: Value) -> Value:
    return abs(x) < float("inf")


def is_nan(x: Value) -> Value:
    """From the bits, since a graphics driver may assume that x == x."""
    return (x.bitcast("i32") & 0x7FFFFFFF) > _INFINITY_BITS


def log2(x: Value, shift: Operand = 0) -> Value:
    """Of x / 2^shift, for positive normal x. At 0 it is finite, so that 0·log2(0) is 0."""
    bits = x.bitcast("i32") - (shift * 2**23 + _SQRT_HALF_BITS)
    exponent = bits.shift_right_signed(23)
    fraction = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast("f32") - 1
    return polynomial(fraction, _LOG2) * fraction + exponent.to("f32", signed=True)


def exp2(x: Value) -> Value:
    """For x that isn't NaN. A subnormal result may be any smaller one."""
    x = minimum(maximum(x, -127), 128)
    whole = x.apply("math.floor")
    fraction = polynomial(x - whole, (1, *_EXP2))
    return (fraction.bitcast("i32") + (whole.to("i32", signed=True) << 23)).bitcast("f32")


def power(x: Value, p: Operand, shift: Operand) -> Value:
    """(x / 2^shift)^p for x ≥ 0 and p > 0. Zero, infinity and NaN are their own powers."""
    ordinary = (x.bitcast("i32") - 1).below_unsigned(_INFINITY_BITS - 1)
    return select(ordinary, exp2(p * log2(x, shift)), x)


def log(x: Value) -> Value:
    """For positive finite x, or NaN."""
    return select(is_nan(x), x, log2(x) * math.log(2))

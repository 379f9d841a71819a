"""Elementary functions from integer and basic float steps. The compiler's own `pow` is off by up to 112 ulp."""

import math

from opgauge_iree.ir.values import Value, at_least, at_most, maximum, minimum, polynomial, select

# Minimax fits: log2(1 + f) / f on [√½ − 1, √2 − 1], to 4.9e-8 of the logarithm;
# and (2^r − 1) / r on [0, 1], to a relative 8.3e-8 of the power.
_LOG2 = (1.44269478, -0.721357167, 0.480939448, -0.360087216, 0.286707461, -0.250069052, 0.236890361, -0.145744443)
_EXP2 = (0.693151295, 0.240164444, 0.0557999127, 0.00901703071, 0.00186713005)
# And e^r on |r| ≤ ½·ln 2, to a relative 9.2e-8.
_EXP = (1, 0.999999702, 0.499991477, 0.166676372, 0.0418980978, 0.00829028338)
_LN_2, _LOG2_E = math.log(2), math.log2(math.e)
_SQRT_HALF_BITS = 0x3F3504F3
_INFINITY_BITS = 0x7F800000


def is_finite(x: Value) -> Value:
    return abs(x) < float("inf")


def is_nan(x: Value) -> Value:
    """From the bits, since a graphics driver may assume that x == x."""
    return (x.bitcast("i32") & 0x7FFFFFFF) > _INFINITY_BITS


def log2(x: Value) -> Value:
    """For positive finite x. At 0 it is −127, so that 0·log2(0) is 0."""
    bits = x.bitcast("i32")
    exponent = (bits - _SQRT_HALF_BITS).shift_right_signed(23)
    fraction = (bits - (exponent << 23)).bitcast("f32") - 1
    return polynomial(fraction, _LOG2) * fraction + exponent.to("f32")


def exp2(x: Value) -> Value:
    """For x that isn't NaN. Subnormal results are 0."""
    x = minimum(maximum(x, -127), 128)
    whole = x.apply("math.floor")
    return polynomial(x - whole, (1, *_EXP2)) * ((whole.to("i32") + 127) << 23).bitcast("f32")


def power(x: Value, p: Value) -> Value:
    """x^p for x ≥ 0 and p > 0. Zero, infinity and NaN are their own powers."""
    ordinary = (x.bitcast("i32") - 1).below_unsigned(_INFINITY_BITS - 1)
    return select(ordinary, exp2(p * log2(x)), x)


def log(x: Value) -> Value:
    """For positive finite x, or NaN."""
    return select(is_nan(x), x, log2(x) * _LN_2)


def _nearest(x: Value, bias: int) -> tuple[Value, Value]:
    """The whole number n nearest to x; and an integer whose low 9 bits are n + bias."""
    # Beside 1.5·2^23, the addition rounds to a whole number. Read from the bits, no driver can cancel it.
    bits = (x + (1.5 * 2**23 + bias)).bitcast("i32")
    return (bits - (0x4B400000 + bias)).to("f32"), bits


def _two_to(biased: Value) -> Value:
    """A biased exponent of 0 gives 0."""
    return (biased << 23).bitcast("f32")


def exp(x: Value) -> Value:
    x = at_most(at_least(x, -104), 89)
    n, bits = _nearest(x * _LOG2_E, 2 * 127)
    half = bits >> 1  # 2^n itself may be out of range while the result isn't
    return polynomial(x - n * _LN_2, _EXP) * _two_to(half) * _two_to(bits - half)


def exp_minus(x: Value, headroom: int = 0) -> Value:
    """e^−x·2^headroom for x ≥ 0. Subnormal results may be 0."""
    x = at_most(x, (127 + headroom) * _LN_2)
    n, bits = _nearest(x * -_LOG2_E, 127 + headroom)
    return polynomial(n * -_LN_2 - x, _EXP) * _two_to(bits)


def gaussian(x: Value, headroom: int) -> Value:
    """e^(−x²/2)·2^headroom, where that is a normal number."""
    exponent = x * (x * (-_LOG2_E / 2))
    n, bits = _nearest(exponent, 0)
    near_one = polynomial(exponent - n, [c * _LN_2**i * 2**headroom for i, c in enumerate(_EXP)])
    return (near_one.bitcast("i32") + (bits << 23)).bitcast("f32")

"""Elementary functions from integer and basic float steps. The compiler's own `pow` is off by up to 112 ulp."""

import math

from opgauge_iree.ir.values import Value, at_least, at_most, maximum, minimum, multiply_add, polynomial, select

# Minimax fits: log2(1 + f) / f on [√½ − 1, √2 − 1], to 4.9e-8 of the logarithm;
# and (2^r − 1) / r on [0, 1], to a relative 8.3e-8 of the power.
_LOG2 = (1.44269478, -0.721357167, 0.480939448, -0.360087216, 0.286707461, -0.250069052, 0.236890361, -0.145744443)
_EXP2 = (0.693151295, 0.240164444, 0.0557999127, 0.00901703071, 0.00186713005)
# And (e^r − 1) / r on |r| ≤ ½·ln 2, to a relative 1.4e-8.
_EXPM1 = (1, 0.49999997, 0.166665435, 0.0416672006, 0.00836653821, 0.00138825178)
_LN2_HIGH = 0.693145751953125  # 15 bits, so that its product with an exponent is exact
HEADROOM = 2.0**32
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
    return select(is_nan(x), x, log2(x) * math.log(2))


def _split(x: Value, times: Value | float = 1) -> tuple[Value, Value]:
    """x·times as n·ln 2 + r, with n whole and |r| ≤ ½·ln 2. A fused product goes into r unrounded."""
    # Beside 1.5·2^23, the addition rounds to a whole number. Read from the bits, no driver can cancel it.
    n = (x * (times * math.log2(math.e)) + 1.5 * 2**23).bitcast("i32") - 0x4B400000
    whole = n.to("f32")
    return n, multiply_add(x, times, whole * -_LN2_HIGH) - whole * (math.log(2) - _LN2_HIGH)


def _two_to(n: Value) -> Value:
    """For n from −127, which gives 0, to 127."""
    return ((n + 127) << 23).bitcast("f32")


def exp(x: Value) -> Value:
    n, r = _split(at_most(at_least(x, -104), 89))
    half = n.shift_right_signed(1)  # 2^n itself may be out of range while the result isn't
    return polynomial(r, (1, *_EXPM1)) * _two_to(half) * _two_to(n - half)


def exp_minus(x: Value, times: float = 1) -> Value:
    """e^−x for x ≥ 0, `times` a power of two. Subnormal results may be 0."""
    bits = round(math.log2(times))
    n, r = _split(at_most(x, (127 + bits) * math.log(2)), -1)
    return polynomial(r, (1, *_EXPM1)) * _two_to(n + bits)


def expm1_minus(x: Value) -> Value:
    """e^−x − 1 for x ≥ 0."""
    n, r = _split(at_most(x, 20), -1)
    scale = _two_to(n)
    return polynomial(r, _EXPM1) * (r * scale) + (scale - 1)


def raised_gaussian(x: Value) -> Value:
    """e^(−x²/2) times `HEADROOM`, for |x| ≤ 14.8."""
    n, r = _split(x, x * -0.5)
    return polynomial(r, (1, *_EXPM1)) * _two_to(n + round(math.log2(HEADROOM)))

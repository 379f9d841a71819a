"""The exponential, in the forms that kernels need. Each is 2^n from bits, times a polynomial for the rest."""

import math

from opgauge_iree.ir.task import Task
from opgauge_iree.ir.values import Value, at_least, at_most, maximum, minimum, monic, polynomial

_LOG2_E = math.log2(math.e)
_LN_2 = math.log(2)
_HEADROOM = 32  # bits
_EXP = (1, 0.999999702, 0.499991477, 0.166676372, 0.0418980978, 0.00829028338)  # on |r| ≤ ½·ln 2, to 9.2e-8


def _nearest(task: Task, x: Value, bias: int) -> tuple[Value, Value]:
    """The whole number n nearest to x; and an integer whose low 9 bits are n + bias."""
    magic = 1.5 * 2**23 + bias  # beside which the addition rounds to a whole number
    shifted = task.as_written(x + magic)
    return task.as_written(shifted - magic), shifted.bitcast("i32")


def _two_to(biased: Value) -> Value:
    """A biased exponent of 0 gives 0."""
    return (biased << 23).bitcast("f32")


def exp(task: Task, x: Value) -> Value:
    x = at_most(at_least(x, -104), 89)
    n, bits = _nearest(task, x * _LOG2_E, 2 * 127)
    half = bits >> 1  # 2^n itself may be out of range while the result isn't
    return task.as_written(polynomial(x - n * _LN_2, _EXP) * _two_to(half)) * _two_to(bits - half)


def exp_minus(task: Task, x: Value) -> Value:
    """e^−x for x ≥ 0. Subnormal results may be 0."""
    x = at_most(x, 127 * _LN_2)
    n, bits = _nearest(task, x * -_LOG2_E, 127)
    return polynomial(n * -_LN_2 - x, _EXP) * _two_to(bits)


def one_plus_exp_minus(task: Task, x: Value) -> Value:
    """1 + e^−x, the sigmoid's denominator. It may be infinite from 2^127 on, and a NaN is lost."""
    x = minimum(maximum(x, -89), 64)
    n, bits = _nearest(task, x * -_LOG2_E, 127)
    return polynomial(n * -_LN_2 - x, _EXP) * _two_to(bits) + 1


def decay(task: Task, x: Value, rate: float) -> tuple[Value, float]:
    """e^(−rate·x) from 1 down to 2^−160, as a value that stays normal, and the constant that it must be multiplied by.

    A NaN may be lost.
    """
    n, bits = _nearest(task, x * (-rate * _LOG2_E), _HEADROOM)
    series = [c * rate**i for i, c in enumerate(_EXP)]
    rest = monic(n * (-_LN_2 / rate) - x, series)
    return (rest.bitcast("i32") + (bits << 23)).bitcast("f32"), series[-1] * 2.0**-_HEADROOM

"""The exponential, in the forms that kernels need. Each is 2^n from bits, times a polynomial for the rest."""

import math

from opgauge_iree.ir.task import Task
from opgauge_iree.ir.values import Value, at_least, at_most, polynomial

LOG2_E = math.log2(math.e)
_LN_2 = math.log(2)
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
    n, bits = _nearest(task, x * LOG2_E, 2 * 127)
    half = bits >> 1  # 2^n itself may be out of range while the result isn't
    return task.as_written(polynomial(x - n * _LN_2, _EXP) * _two_to(half)) * _two_to(bits - half)


def exp_minus(task: Task, x: Value) -> Value:
    """e^−x for x ≥ 0. Subnormal results may be 0."""
    return raised_exp_minus(task, at_most(x, 127 * _LN_2), 0)


def raised_exp_minus(task: Task, x: Value, headroom: int) -> Value:
    """e^−x·2^headroom, for x from 0 to (127 + headroom)·ln 2."""
    n, bits = _nearest(task, x * -LOG2_E, 127 + headroom)
    return polynomial(n * -_LN_2 - x, _EXP) * _two_to(bits)


def raised_exp2(task: Task, x: Value, headroom: int) -> Value:
    """2^(x + headroom), for a sum from −127, which gives 0, to 128, which gives infinity."""
    n, bits = _nearest(task, x, 127 + headroom)
    return polynomial(x - n, [c * _LN_2**i for i, c in enumerate(_EXP)]) * _two_to(bits)

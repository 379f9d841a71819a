"""Elementwise functions of floats. Each takes the exponential of −|x| at most, so none cancels or overflows."""

import math
from collections.abc import Callable

from opgauge_iree.ir import functions
from opgauge_iree.ir.functions import HEADROOM, exp_minus, expm1_minus, raised_gaussian
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, at_most, maximum, polynomial, select
from opgauge_iree.plan import Plan, Slot

# A minimax fit of Φ(−a)·e^(a²/2) on [0, 14.5] as a quotient, to a relative 6.3e-9.
_TAIL_OVER = (0.5, 0.437595308, 0.182690382, 0.0404418893, 0.00408561202)
_TAIL_UNDER = (1, 1.67307544, 1.20029795, 0.468025595, 0.101379365, 0.0102409879)
_SLOPE = 2 * math.sqrt(2 / math.pi)


def exp(plan: Plan, x: Slot, y: Slot) -> None:
    _plan_map(plan, x, y, "exp")


def tanh(plan: Plan, x: Slot, y: Slot) -> None:
    _plan_map(plan, x, y, "tanh")


def sigmoid(plan: Plan, x: Slot, y: Slot) -> None:
    _plan_map(plan, x, y, "sigmoid")


def silu(plan: Plan, x: Slot, y: Slot) -> None:
    _plan_map(plan, x, y, "silu")


def gelu(plan: Plan, x: Slot, y: Slot, *, approximate: str) -> None:
    _plan_map(plan, x, y, "gelu_by_tanh" if approximate == "tanh" else "gelu_by_erfc")


def _plan_map(plan: Plan, x: Slot, y: Slot, function: str) -> None:
    plan.launch(_map, plan.elementwise_grid(1, x.size, cost=3), x, y, 1, x.size, function=function)


def _map(task: Task, x: Buffer, y: Buffer, rows: Value, n: Value, *, function: str) -> None:
    for _, strip in task.elements(rows, n):
        strip.store(y, _FUNCTIONS[function](strip.load(x)))


def _tanh(x: Value) -> Value:
    size = abs(x)
    below_one = expm1_minus(size + size)
    sign = x.bitcast("i32") ^ size.bitcast("i32")
    return (abs(below_one / (below_one + 2)).bitcast("i32") | sign).bitcast("f32")


def _sigmoid(x: Value) -> Value:
    small = exp_minus(abs(x))
    return select(x > 0, 1, small) / (1 + small)


def _gated(x: Value, end: float, raised_tail: Callable[[Value], Value]) -> Value:
    """x·F(x) for a symmetric distribution F is max(x, 0) − a·F(−a), with a = |x|. That is 0 past `end`.

    The tail comes times `HEADROOM`, since it would be flushed while its product with a is still normal.
    """
    size = at_most(abs(x), end)
    return maximum(x, 0) - size * raised_tail(size) * (1 / HEADROOM)


def _logistic_tail(size: Value) -> Value:
    raised = exp_minus(size, times=HEADROOM)
    return raised / (raised * (1 / HEADROOM) + 1)


def _gaussian_tail(size: Value) -> Value:
    return raised_gaussian(size) * (polynomial(size, _TAIL_OVER) / polynomial(size, _TAIL_UNDER))


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": functions.exp,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: _gated(x, 110, _logistic_tail),
    "gelu_by_erfc": lambda x: _gated(x, 14.8, _gaussian_tail),
    "gelu_by_tanh": lambda x: _gated(x, 12, lambda a: _logistic_tail(a * (a * a * (0.044715 * _SLOPE) + _SLOPE))),
}

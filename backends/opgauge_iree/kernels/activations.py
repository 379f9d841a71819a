"""Elementwise functions of floats. None cancels."""

import math
from collections.abc import Callable

from opgauge_iree.ir import exponential
from opgauge_iree.ir.exponential import decay, exp_minus, one_plus_exp_minus
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, at_least, at_most, maximum, monic, polynomial, select
from opgauge_iree.plan import Plan, Slot

# Minimax fits: Φ(−a)·e^(a²/2) on [0, 14.5], to a relative 4.3e-7; and tanh(a) / a on [0, 9], in a², to 2.2e-8.
_TAIL_OVER = (0.5, 0.361847579, 0.119417533, 0.0170031507)
_TAIL_UNDER = (1, 1.52156615, 0.952997863, 0.299135685, 0.0426254384)
_TANH_OVER = (1, 0.133839786, 0.00349899335, 2.06612167e-05, 1.34197613e-08)
_TANH_UNDER = (1, 0.46717298, 0.0258901957, 0.000329103379, 7.8047043e-07)
_CUBIC = 0.044715
_AHEAD = 256  # how many elements ahead to prefetch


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


def swiglu(plan: Plan, gate: Slot, up: Slot, y: Slot) -> None:
    plan.launch(_swiglu, plan.elementwise_grid(1, y.size, cost=4), gate, up, y, 1, y.size)


def _swiglu(task: Task, gate: Buffer, up: Buffer, y: Buffer, rows: Value, n: Value) -> None:
    for _, strip in task.elements(rows, n):
        for each in (gate, up):
            task.prefetch(each + (strip.start + _AHEAD))
        x = strip.load(gate)
        strip.store(y, task.as_written(x / one_plus_exp_minus(task, x)) * strip.load(up))


def _plan_map(plan: Plan, x: Slot, y: Slot, function: str) -> None:
    plan.launch(_map, plan.elementwise_grid(1, x.size, cost=3), x, y, 1, x.size, function=function)


def _map(task: Task, x: Buffer, y: Buffer, rows: Value, n: Value, *, function: str) -> None:
    for _, strip in task.elements(rows, n):
        strip.store(y, _FUNCTIONS[function](task, strip.load(x)))


def rational_tanh(task: Task, x: Value) -> Value:
    square = at_most(x * x, 11**2)  # where the fit has passed 1, and from there the result only grows
    ratio = polynomial(square, [c / _TANH_UNDER[-1] for c in _TANH_OVER]) / monic(square, _TANH_UNDER)
    return at_most(at_least(x * ratio, -1), 1)


def _sigmoid(task: Task, x: Value) -> Value:
    small = exp_minus(task, abs(x))
    return select(x.bitcast("i32") < 0, small, 1) / (1 + small)


def _gated(task: Task, x: Value, size: Value, tail: Value, factor: float) -> Value:
    """x·F(x) for a symmetric distribution F is max(x, 0) − a·F(−a), with a = |x|, held where that product is 0.

    F(−a) is tail·factor. The factor comes last, since F(−a) would be flushed while its product with a is still normal.
    """
    return maximum(x, 0) - task.as_written(size * tail) * factor


def _logistic(decayed: Value, factor: float) -> tuple[Value, float]:
    return decayed / (decayed * factor + 1), factor


def _silu(task: Task, x: Value) -> Value:
    size = at_most(abs(x), 110)
    return _gated(task, x, size, *_logistic(*decay(task, size, 1)))


def _gelu_by_tanh(task: Task, x: Value) -> Value:
    """(1 + tanh z) / 2 is the sigmoid of 2z."""
    size = at_most(abs(x), 10.91)
    cubic = size * (size * size + 1 / _CUBIC)
    return _gated(task, x, size, *_logistic(*decay(task, cubic, 2 * math.sqrt(2 / math.pi) * _CUBIC)))


def _gelu_by_erfc(task: Task, x: Value) -> Value:
    size = at_most(abs(x), 14.84)
    gaussian, factor = decay(task, size * size, 0.5)
    ratio = monic(size, _TAIL_OVER) / monic(size, _TAIL_UNDER)
    return _gated(task, x, size, gaussian * ratio, factor * _TAIL_OVER[-1] / _TAIL_UNDER[-1])


_FUNCTIONS: dict[str, Callable[[Task, Value], Value]] = {
    "exp": exponential.exp,
    "tanh": rational_tanh,
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu_by_erfc": _gelu_by_erfc,
    "gelu_by_tanh": _gelu_by_tanh,
}

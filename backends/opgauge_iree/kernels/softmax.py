"""Softmax and its logarithm: one pass for the maximum, one for the sum, and one for the result."""

import math
import operator
from collections.abc import Callable
from typing import Any

from opgauge_iree.ir.control import Variable
from opgauge_iree.ir.functions import exp_minus, log
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, maximum
from opgauge_iree.kernels.axis import Axis, Step, Walk, walks
from opgauge_iree.plan import Plan, Slot


def softmax(plan: Plan, x: Slot, y: Slot, *, axis: int) -> None:
    along = Axis(plan, x, axis, cost=4)
    plan.launch(_softmax, along.grid, x, y, along.memo(), *along.arguments)


def log_softmax(plan: Plan, x: Slot, y: Slot, *, axis: int) -> None:
    along = Axis(plan, x, axis, cost=4)
    plan.launch(_log_softmax, along.grid, x, y, *along.arguments)


def _largest(task: Task, walk: Walk, x: Buffer) -> Value:
    """It may miss a NaN, which then reaches the sum through its own term."""
    largest = Variable(task.varying(-math.inf))
    for step in walk.once():
        largest.set(maximum(walk.keep(step, step.load(x), -math.inf), largest))
    return walk.reduce(largest, maximum)


def _sum(task: Task, walk: Walk, term: Callable[[Step], Value], memo: Buffer | None) -> Value:
    total = Variable(task.varying(0))
    for step in walk.once():
        total += walk.keep(step, value := term(step), 0)
        if memo:
            step.remember(memo, value)
    return walk.reduce(total, operator.add)


def _terms(x: Buffer, largest: Value) -> Callable[[Step], Value]:
    return lambda step: exp_minus(largest - step.load(x))


def _softmax(task: Task, x: Buffer, y: Buffer, memo: Buffer | None, *axis: Any) -> None:
    for walk in walks(task, *axis):
        term = _terms(x, _largest(task, walk, x))
        factor = 1 / _sum(task, walk, term, memo)
        for step in walk.covering(x):
            step.store(y, (step.recall(memo) if memo else term(step)) * factor)


def _log_softmax(task: Task, x: Buffer, y: Buffer, *axis: Any) -> None:
    for walk in walks(task, *axis):
        largest = _largest(task, walk, x)
        logarithm = log(_sum(task, walk, _terms(x, largest), None))
        for step in walk.covering(x):
            step.store(y, task.as_written(step.load(x) - largest) - logarithm)

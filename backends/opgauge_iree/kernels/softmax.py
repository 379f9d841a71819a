"""Softmax and its logarithm: one pass for the maximum, one for the sum, and one for the result."""

import math
import operator
from typing import Any

from opgauge_iree.ir.control import Variable
from opgauge_iree.ir.exponential import exp_minus
from opgauge_iree.ir.functions import log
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


def _term(task: Task, step: Step, x: Buffer, largest: Value) -> Value:
    return exp_minus(task, largest - step.load(x))


def _sum(task: Task, walk: Walk, x: Buffer, y: Buffer, largest: Value, memo: Buffer | None) -> Value:
    """This pass is all arithmetic, so it also fetches what the next two need."""
    total = Variable(task.varying(0))
    for step in walk.adding_to(total):
        task.prefetch(step.place(y))
        task.prefetch(step.place(x, upcoming=True))
        total += walk.keep(step, term := _term(task, step, x, largest), 0)
        if memo:
            step.remember(memo, term)
    return walk.reduce(total, operator.add)


def _softmax(task: Task, x: Buffer, y: Buffer, room: Buffer | None, *axis: Any) -> None:
    for walk in walks(task, *axis):
        largest, memo = _largest(task, walk, x), None if walk.is_short else room
        factor = 1 / _sum(task, walk, x, y, largest, memo)
        for step in walk.covering():
            step.store(y, (step.recall(memo) if memo else _term(task, step, x, largest)) * factor)


def _log_softmax(task: Task, x: Buffer, y: Buffer, *axis: Any) -> None:
    for walk in walks(task, *axis):
        largest = _largest(task, walk, x)
        logarithm = log(_sum(task, walk, x, y, largest, None))
        for step in walk.covering():
            step.store(y, task.as_written(step.load(x) - largest) - logarithm)

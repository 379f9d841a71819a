"""Normalization. A row stays in the cache between its passes."""

import operator
from typing import Any

from opgauge_iree.ir.control import Variable
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value
from opgauge_iree.kernels.axis import Axis, walks
from opgauge_iree.plan import Plan, Slot


def layer_norm(
    plan: Plan, x: Slot, scale: Slot | None, bias: Slot | None, y: Slot, mean: Slot, variance: Slot, *, epsilon: float
) -> None:
    rows, n = mean.size, x.shape[-1]
    plan.launch(
        _layer_norm, plan.grid(rows, n, rows * (2 * n + 128)), x, scale, bias, y, mean, variance, rows, n, epsilon
    )


def l2_normalize(plan: Plan, x: Slot, y: Slot, *, axis: int, epsilon: float) -> None:
    along = Axis(plan, x, axis)
    plan.launch(_normalize, along.grid, x, None, y, 1.0, epsilon, *along.arguments)


def rms_norm(plan: Plan, x: Slot, scale: Slot, y: Slot, *, epsilon: float) -> None:
    along = Axis(plan, x, -1)
    plan.launch(_normalize, along.grid, x, scale, y, 1 / max(scale.size, 1), epsilon, *along.arguments)


def _reciprocal_root(x: Value) -> Value:
    return x.apply("math.rsqrt")


def _layer_norm(
    task: Task,
    x: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    y: Buffer,
    means: Buffer,
    variances: Buffer,
    rows: Value,
    n: Value,
    epsilon: Value,
) -> None:
    for row in task.rows(rows, n):
        source = x + row * n
        total = Variable(task.varying(0))
        for strip in task.strips(n):
            total += strip.load(source)
        mean = task.sum(total) / n.to("f32")

        squares = Variable(task.varying(0))
        for strip in task.strips(n):
            deviation = strip.keep(strip.load(source) - mean)
            squares += deviation * deviation
        variance = task.sum(squares) / n.to("f32")

        factor = _reciprocal_root(variance + epsilon)
        for strip in task.covering(n):
            task.prefetch(source + (n + strip.start))
            value = (strip.load(source) - mean) * factor
            value = value * strip.load(scale) if scale else value
            strip.store(y + row * n, value + strip.load(bias) if bias else value)
        task.write(means + row, mean)
        task.write(variances + row, variance)


def _normalize(
    task: Task, x: Buffer, scale: Buffer | None, y: Buffer, weight: Value, epsilon: Value, *axis: Any
) -> None:
    """x / sqrt(weight·Σx² + epsilon). Only rows can have a scale."""
    for walk in walks(task, *axis):
        squares = Variable(task.varying(0))
        for step in walk.once():
            value = step.load(x)
            squares += value * value
        factor = _reciprocal_root(walk.reduce(squares, operator.add) * weight + epsilon)
        for step in walk.covering():
            task.prefetch(step.place(x, upcoming=True))
            value = step.load(x) * factor
            step.store(y, value * step.strip.load(scale) if scale else value)

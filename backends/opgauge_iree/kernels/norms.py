"""Normalization. A row stays in the cache between its passes."""

import math

from opgauge_iree.ir.control import Variable, loop
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value
from opgauge_iree.plan import Plan, Slot


def layer_norm(
    plan: Plan, x: Slot, scale: Slot | None, bias: Slot | None, y: Slot, mean: Slot, variance: Slot, *, epsilon: float
) -> None:
    rows, n = mean.size, x.shape[-1]
    plan.launch(
        _layer_norm, plan.grid(rows, n, rows * (2 * n + 128)), x, scale, bias, y, mean, variance, rows, n, epsilon
    )


def l2_normalize(plan: Plan, x: Slot, y: Slot, *, axis: int, epsilon: float) -> None:
    axis %= len(x.shape)
    outer, n, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if inner == 1 or plan.prefers_strided_rows(n, inner):
        rows, stride = outer * inner, inner if inner > 1 else None
        plan.launch(_normalize_rows, plan.grid(rows, n, rows * (n + 64)), x, y, rows, n, stride, epsilon)
    else:
        piece = plan.column_piece(outer, n, inner)
        grid = plan.grid(outer * -(-inner // piece), min(inner, piece), outer * n * (inner + 32))
        plan.launch(_normalize_columns, grid, x, y, outer, n, inner, piece, epsilon)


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


def _normalize_rows(
    task: Task, x: Buffer, y: Buffer, rows: Value, n: Value, stride: Value | None, epsilon: Value
) -> None:
    """Lanes run along the axis. With a `stride`, that many rows are interleaved."""
    task.use_registers(4 if stride is None else 1)
    for row in task.rows(rows, n):
        first = row * n if stride is None else row // stride * stride * n + row % stride
        squares = Variable(task.varying(0))
        for strip in task.strips(n):
            value = strip.load_strided(x + first, stride)
            squares += value * value
        factor = _reciprocal_root(task.sum(squares) + epsilon)
        for strip in task.covering(n):
            task.prefetch(x + (first + n + strip.start))
            strip.store_strided(y + first, stride, strip.load_strided(x + first, stride) * factor)


def _normalize_columns(
    task: Task, x: Buffer, y: Buffer, outer: Value, n: Value, inner: Value, piece: Value, epsilon: Value
) -> None:
    """Each lane has a column of its own, so nothing is reduced across lanes."""
    for slab, start, stop in task.pieces(outer, inner, piece):
        for strip in task.covering(stop, start):
            squares = Variable(task.varying(0))
            for row in loop(slab * n, slab * n + n):
                value = strip.load(x + row * inner)
                squares += value * value
            factor = _reciprocal_root(squares + epsilon)
            for row in loop(slab * n, slab * n + n):
                strip.store(y + row * inner, strip.load(x + row * inner) * factor)

"""Activations of 8-bit codes. Set-up builds a table of 256, and a call only looks up."""

from collections.abc import Callable

import numpy as np

from opgauge import Array
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value
from opgauge_iree.plan import Plan, Slot


def sigmoid_qu8(plan: Plan, x: Slot, y: Slot, **quantization: float) -> None:
    _plan_lookup(plan, x, y, _table(lambda real: 1 / (1 + np.exp(-real)), **quantization))


def leaky_relu_qu8(plan: Plan, x: Slot, y: Slot, *, negative_slope: float, **quantization: float) -> None:
    _plan_lookup(plan, x, y, _table(lambda real: np.where(real < 0, real * negative_slope, real), **quantization))


def _table(
    function: Callable[[Array], Array],
    *,
    input_zero_point: float,
    input_scale: float,
    output_zero_point: float,
    output_scale: float,
    output_min: float,
    output_max: float,
) -> Array:
    with np.errstate(over="ignore"):
        steps = function((np.arange(256.0) - input_zero_point) * input_scale) / output_scale
    return np.asarray(np.clip(np.rint(steps) + output_zero_point, output_min, output_max), np.uint8)


def _plan_lookup(plan: Plan, x: Slot, y: Slot, table: Array) -> None:
    (rows, n), x_stride, y_stride = x.shape, plan.strides(x)[0], plan.strides(y)[0]
    if x_stride == y_stride == n:
        rows, n = 1, x.size
    plan.launch(_look_up, plan.elementwise_grid(rows, n), x, y, plan.constant(table), rows, n, x_stride, y_stride)


def _look_up(
    task: Task, x: Buffer, y: Buffer, table: Buffer, rows: Value, n: Value, x_stride: Value, y_stride: Value
) -> None:
    task.use_registers(2, itemsize=1)
    look_up = task.byte_table(table)
    for row, strip in task.elements(rows, n):
        strip.store(y + row * y_stride, look_up(strip.load(x + row * x_stride)))

"""Normalization. A row stays in the cache between its passes.

Squares leave float32's range long before the results do. The rare row where they have is done again, scaled by a
power of two and in the task's widest floats.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from opgauge_iree.ir.control import Variable, branches, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, at_least, constant, maximum, select
from opgauge_iree.kernels.axis import Axis, Step, Walk, row_walks, walks
from opgauge_iree.plan import Plan, Slot

_TINY = 2.0**-90  # beside a larger sum, the squares that underflowed don't matter
_ZOOM = 2.0**90  # which brings the squares of any rare row into range, up or down
_SMALLEST_NORMAL = 2.0**-126


def layer_norm(
    plan: Plan, x: Slot, scale: Slot | None, bias: Slot | None, y: Slot, mean: Slot, variance: Slot, *, epsilon: float
) -> None:
    rows, n = mean.size, x.shape[-1]
    grid = plan.grid(rows, n, rows * (2 * n + 128))
    plan.launch(_layer_norm, grid, x, scale, bias, y, mean, variance, rows, n, epsilon, keep_subnormals=True)


def l2_normalize(plan: Plan, x: Slot, y: Slot, *, axis: int, epsilon: float) -> None:
    along = Axis(plan, x, axis)
    plan.launch(_normalize, along.grid, x, None, None, y, None, 1.0, epsilon, *along.arguments, keep_subnormals=True)


def rms_norm(plan: Plan, x: Slot, scale: Slot, y: Slot, *, epsilon: float) -> None:
    add_rms_norm(plan, x, None, scale, y, None, epsilon=epsilon)


def add_rms_norm(
    plan: Plan, x: Slot, residual: Slot | None, scale: Slot, y: Slot, total: Slot | None, *, epsilon: float
) -> None:
    along = Axis(plan, x, -1)
    weight = 1 / max(scale.size, 1)
    arrays = (x, residual, scale, y, total)
    plan.launch(_normalize, along.grid, *arrays, weight, epsilon, *along.arguments, keep_subnormals=True)


def _reciprocal_root(x: Value) -> Value:
    return x.apply("math.rsqrt")


def _square(x: Value) -> Value:
    return x * x


def _sum(task: Task, walk: Walk, term: Callable[[Step], Value], element: str = "f32") -> Value:
    total = Variable(task.varying(0, element))
    for step in walk.adding_to(total):
        total += term(step)
    return walk.reduce(total, operator.add)


def _is_out_of_range(squares: Value) -> Value:
    """Tiny or not finite, in one comparison."""
    low, high = (constant(limit, "f32").bitcast("i32") for limit in (_TINY, math.inf))
    return ~(squares.bitcast("i32") - low).below_unsigned(high - low)


def _is_nearly_constant(mean: Value, variance: Value) -> Value:
    """Whether the variance isn't 0, and yet may be nothing but the mean's rounding error."""
    return (variance.bitcast("i32") - 1).below_unsigned(_square(mean * 2.0**-15).bitcast("i32"))


def _has_huge(task: Task, values: Buffer, n: Value) -> Value:
    largest = Variable(task.varying(0))
    for strip in task.strips(n):
        largest.set(maximum(abs(strip.load(values)), largest))
    return task.anywhere(largest > 2.0**100)


def _rarely(task: Task, x: Buffer, condition: Value) -> Iterable[bool]:
    """Branch on whether any lane needs the slow path. With float16 none does, since its squares are in range."""
    return [False] if x.dtype == "float16" else branches(task.anywhere(condition))


def _zoom(task: Task, is_huge: Value, is_tiny: Value) -> Value:
    """The power of two by which to multiply a row."""
    return select(is_huge, 1 / _ZOOM, select(is_tiny, _ZOOM, constant(1, task.widest)))


def _times_twice(task: Task, value: Value, factor: Value) -> Value:
    """The factor's own square may be out of range."""
    return task.as_written(task.as_written(value * factor) * factor)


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
    def store(step: Step, value: Value) -> None:
        value = value * step.strip.load(scale).to(value.element) if scale else value
        step.store(y, (value + step.strip.load(bias).to(value.element) if bias else value).to("f32"))

    def redo(row: Value, walk: Walk, zoom: Value) -> None:
        def load(step: Step) -> Value:
            return task.as_written(step.load(x).to(task.widest) * zoom)

        # Measured from the first element, the mean of a constant row is exact.
        origin = Variable(constant(0, task.widest))
        with when(n > 0):
            first = task.as_written(task.read(x + row * n).to(task.widest) * zoom)
            origin.set(select(is_finite(first), first, 0))

        def from_origin(step: Step) -> Value:
            return task.as_written(step.strip.keep(load(step) - origin))

        offset, variance = _moments(task, walk, n, from_origin, task.widest)
        total = variance + _times_twice(task, epsilon.to(task.widest), zoom)
        factor = _reciprocal_root(select(epsilon > 0, at_least(total, _SMALLEST_NORMAL), total))
        for step in walk.once():
            store(step, (from_origin(step) - offset) * factor)
        task.write(means + row, (task.as_written(origin + offset) / zoom).to("f32"))
        task.write(variances + row, _times_twice(task, variance, 1 / zoom).to("f32"))

    # A huge bias can bring back a product that overflowed before it was added.
    always = _has_huge(task, bias, n) if scale and bias and not task.fuses else False
    for row, walk in row_walks(task, rows, n):
        mean, variance = _moments(task, walk, n, lambda step: step.load(x), "f32")
        total = variance + epsilon
        for is_rare in _rarely(task, x, _is_out_of_range(total) | _is_nearly_constant(mean, variance) | always):
            if is_rare:
                with walk.compactly():
                    redo(row, walk, _zoom(task, ~is_finite(total), (abs(total) < _TINY) & (abs(mean) < 2.0**-10)))
                continue
            factor = _reciprocal_root(total)
            for step in walk.covering():
                task.prefetch(step.place(x, upcoming=True))
                store(step, (step.load(x) - mean) * factor)
            task.write(means + row, mean)
            task.write(variances + row, variance)


def _moments(task: Task, walk: Walk, n: Value, load: Callable[[Step], Value], element: str) -> tuple[Value, Value]:
    """The mean and the variance, in two passes. `load` gives 0 past the end of the row."""
    mean = _sum(task, walk, load, element) / n.to(element)
    squares = _sum(task, walk, lambda step: _square(step.strip.keep(load(step) - mean)), element)
    return mean, squares * (1 / n.to(element))


def _normalize(
    task: Task,
    x: Buffer,
    residual: Buffer | None,
    scale: Buffer | None,
    y: Buffer,
    sums: Buffer | None,
    weight: Value,
    epsilon: Value,
    *axis: Any,
) -> None:
    """v / sqrt(weight·Σv² + epsilon), where v is x plus any residual. `sums` gets v. Only rows can have a scale."""

    def load(step: Step) -> Value:
        return task.as_written(step.load(x) + step.load(residual)) if residual else step.load(x)

    def first_load(step: Step) -> Value:
        value = load(step)
        if sums:
            step.store(sums, value)
        return value

    def store(step: Step, value: Value) -> None:
        step.store(y, (value * step.strip.load(scale).to(value.element) if scale else value).to("f32"))

    def redo(walk: Walk, zoom: Value) -> None:
        # A huge row's sums may overflow, so their terms are halved. The result doesn't depend on the row's scale.
        share = select(zoom < 1, 0.5 if residual else 1, constant(1, task.widest))

        def zoomed(step: Step, factor: Value) -> Value:
            terms = [task.as_written(step.load(each).to(task.widest) * share) for each in (x, residual) if each]
            return task.as_written(task.as_written(functools.reduce(operator.add, terms)) * factor)

        squares = _sum(task, walk, lambda step: _square(zoomed(step, zoom)), task.widest)
        total = squares * weight.to(task.widest) + _times_twice(task, epsilon.to(task.widest), zoom * share)
        # Zooming out before the product would lose a huge row's small elements, so that is shared between two steps.
        half = select(zoom < 1, _ZOOM**-0.5, constant(1, task.widest))
        factor = task.as_written(_reciprocal_root(total) * half)
        for step in walk.once():
            store(step, task.as_written(task.as_written(zoomed(step, maximum(zoom, 1)) * factor) * half))

    for walk in walks(task, *axis):
        total = _sum(task, walk, lambda step: _square(first_load(step))) * weight + epsilon
        for is_rare in _rarely(task, x, _is_out_of_range(total)):
            if is_rare:
                with walk.compactly():
                    redo(walk, _zoom(task, ~is_finite(total), abs(total) < _TINY))
                continue
            factor = _reciprocal_root(total)
            for step in walk.covering():
                if not residual:  # With four arrays to stream, a prefetch only slows the others down.
                    task.prefetch(step.place(x, upcoming=True))
                store(step, (step.load(sums) if sums and sums.dtype == "float32" else load(step)) * factor)

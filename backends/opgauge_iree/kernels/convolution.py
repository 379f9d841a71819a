"""Convolution, as the product of each group's weights with the patches of each image."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgauge import DTYPES
from opgauge_iree.ir.control import Variable, branches, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.tile import Line, Matrix, read
from opgauge_iree.ir.values import Value, any_lane, select
from opgauge_iree.kernels.overflow import may_overflow, remeasured
from opgauge_iree.kernels.patches import Patches, plan_patches
from opgauge_iree.kernels.products import Dot, Tiles, launch_tiles
from opgauge_iree.plan import Plan, Product, Slot
from opgauge_iree.records import record

# With no more outputs in a group and no more taps, as in a depthwise layer, a tile would be nearly empty.
_DIRECT_OUTPUTS = 2
_DIRECT_TAPS = 256


@dataclass(frozen=True)
class Layer:
    """Its products are numbered through the groups of one image after another."""

    x: Buffer
    w: Buffer
    bias: Buffer
    y: Buffer
    patches: Patches
    groups: Value
    outputs: Value  # of one group
    input_size: Value  # of one product
    is_pointwise: Value

    def channel(self, number: Value, output: Value | int) -> Value:
        return number % self.groups * self.outputs + output

    def weights(self, number: Value, output: Value) -> Buffer:
        return self.w + self.channel(number, output) * self.patches.taps.count

    def tap(self, task: Task, number: Value, tap: Value) -> Line:
        return self.patches.of_tap(task, self.x + number * self.input_size, self.input_size, tap)

    def tap_or_plane(self, task: Task, number: Value, tap: Value) -> Line:
        """In a pointwise layer a tap is a plane of the image, which needs no tables."""
        plane = self.x + (number * self.input_size + tap * self.patches.pixels.count)
        line = self.tap(task, number, tap)

        def elements(strip: Strip) -> Value:
            values = Variable(strip.short_positions().to("f32"))  # Any floats will do, with the strip's lanes.
            for is_plain in branches(self.is_pointwise.differs(0)):
                values.set(read(plane if is_plain else line, strip))
            return values.get()

        return elements


def conv2d(plan: Plan, x: Slot, w: Slot, bias: Slot | None, y: Slot, *, groups: int, **geometry: Any) -> None:
    if not y.size:
        return
    b, _, rows, columns = x.shape
    channels, *window = w.shape
    product = Product(b * groups, channels // groups, math.prod(y.shape[2:]), math.prod(window), is_transposed=False)
    layer = record(
        Layer,
        x=x,
        w=w,
        bias=bias or plan.constant(np.zeros(channels, DTYPES[w.dtype])),
        y=y,
        patches=plan_patches(plan, x.shape[2:], window, y.shape[2:], (rows * columns, columns, 1), **geometry),
        groups=groups,
        outputs=product.m,
        input_size=window[0] * rows * columns,
        is_pointwise=int(window[1:] == [1, 1] and x.shape[2:] == y.shape[2:] and not any(geometry["padding"])),
    )
    if product.m <= _DIRECT_OUTPUTS and product.depth <= _DIRECT_TAPS:
        plan.launch(_directly, plan.elementwise_grid(b * channels, product.n, product.depth), layer, b * channels)
    else:
        launch_tiles(plan, _by_tiles, product, layer)


def _by_tiles(task: Task, tiles: Tiles, layer: Layer) -> None:
    for number, tile in tiles.share(task):
        weights = Matrix(functools.partial(layer.weights, number), layer.w.dtype)
        patches = Matrix(functools.partial(layer.tap_or_plane, task, number), layer.x.dtype)
        dot = Dot(task, tile, weights, patches, tiles.depth, bias=layer.bias + layer.channel(number, 0))
        dot.store(layer.y + number * tiles.m * tiles.n, tiles.n)


def _directly(task: Task, layer: Layer, planes: Value) -> None:
    """Each lane sums the taps of its own pixel."""
    pixels = layer.patches.pixels.count
    for plane, start, stop in task.pieces(planes, pixels):
        for strip in task.strips(stop, start):
            strip.store(layer.y + plane * pixels, _sum_of_taps(task, layer, plane, strip))


def _sum_of_taps(task: Task, layer: Layer, plane: Value, strip: Strip) -> Value:
    number = plane // layer.outputs
    output = plane % layer.outputs
    weights = layer.weights(number, output)
    taps = layer.patches.taps.count

    def factors(tap: Value) -> tuple[Value, Value]:
        return task.varying(task.read(weights + tap)), read(layer.tap(task, number, tap), strip)

    total = Variable(task.varying(0))
    for tap in loop(0, taps):
        weight, element = factors(tap)
        total += weight * element
    if may_overflow("inner_product", layer.x.dtype):
        with when(any_lane(~is_finite(total))):
            again = remeasured(task, "inner_product", factors, taps, lanes=total.lanes)
            total.set(select(is_finite(total) | again.differs(again), total, again))
    return total + task.read(layer.bias + layer.channel(number, output))

"""Convolution, as the product of each group's weights with the patches of each image."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgauge import DTYPES
from opgauge_iree.ir.control import Variable, branches
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.tile import Line, Matrix, read
from opgauge_iree.ir.values import Value
from opgauge_iree.kernels.depthwise import plan_depthwise
from opgauge_iree.kernels.patches import Patches, plan_patches
from opgauge_iree.kernels.products import Dot, Tiles, launch_tiles
from opgauge_iree.plan import Plan, Product, Slot
from opgauge_iree.records import record

_DEPTHWISE_OUTPUTS = 4  # With more for each channel, it pays to share their patches in a tile.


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
        """In a pointwise layer a tap is a plane of the image, which needs no tables."""
        plane = self.x + (number * self.input_size + tap * self.patches.pixels.count)
        line = self.patches.of_tap(task, self.x + number * self.input_size, self.input_size, tap)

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
    bias = bias or plan.constant(np.zeros(channels, DTYPES[w.dtype]))
    if window[0] == 1 and channels <= _DEPTHWISE_OUTPUTS * groups:
        plan_depthwise(plan, x, w, bias, y, **geometry)
        return
    product = Product(b * groups, channels // groups, math.prod(y.shape[2:]), math.prod(window), is_transposed=False)
    layer = record(
        Layer,
        x=x,
        w=w,
        bias=bias,
        y=y,
        patches=plan_patches(plan, x.shape[2:], window, y.shape[2:], (rows * columns, columns, 1), **geometry),
        groups=groups,
        outputs=product.m,
        input_size=window[0] * rows * columns,
        is_pointwise=int(window[1:] == [1, 1] and x.shape[2:] == y.shape[2:] and not any(geometry["padding"])),
    )
    launch_tiles(plan, _by_tiles, product, layer)


def _by_tiles(task: Task, tiles: Tiles, layer: Layer) -> None:
    for number, tile in tiles.share(task):
        weights = Matrix(functools.partial(layer.weights, number), layer.w.dtype)
        patches = Matrix(functools.partial(layer.tap, task, number), layer.x.dtype)
        dot = Dot(task, tile, weights, patches, tiles.depth, bias=layer.bias + layer.channel(number, 0))
        dot.store(layer.y + number * tiles.m * tiles.n, tiles.n)

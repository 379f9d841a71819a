"""TFLite's int8 convolution. The channels come last, so each pixel is a row of the product."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgauge_iree.ir.control import Variable, loop, when
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.tile import INTEGER_PRODUCT, Line, Matrix, up_to
from opgauge_iree.ir.values import Value, maximum, minimum, select
from opgauge_iree.kernels.patches import Patches, plan_patches
from opgauge_iree.kernels.products import Tiles, launch_tiles
from opgauge_iree.plan import Plan, Product, Slot
from opgauge_iree.records import record


@dataclass(frozen=True)
class Requantization:
    """From sums to codes. Zero points and limits have 128 added, since sizes are passed without a sign."""

    bias: Buffer
    multiplier: Buffer
    shift: Buffer
    rounds_twice: Value
    zero_point: Value
    lowest: Value
    highest: Value

    def codes(self, sums: Value, strip: Strip, first: Value | int = 0) -> Value:
        """The strip runs along the channels, from the `first` on."""
        shift = strip.load(self.shift + first)
        second_shift = select(self.rounds_twice.differs(0), maximum(-shift, 0), 0)
        first_shift = (31 - shift - second_shift).to("i64")
        multiplier = strip.load(self.multiplier + first).to("i64", signed=True)
        product = (sums + strip.load(self.bias + first)).to("i64", signed=True) * multiplier
        rounded = (product.shift_right_signed(first_shift - 1) + 1).shift_right_signed(1)  # A half goes up.
        # Only a left shift can carry it past 32 bits, and then it is far outside the limits.
        rounded = minimum(maximum(rounded, 1 - 2**31), 2**31 - 1).to("i32")
        size = (maximum(rounded, -rounded) + (_two_to(second_shift) >> 1)) >> second_shift  # A half goes away from 0.
        steps = select(rounded < 0, -minimum(size, 256), minimum(size, 256))
        lowest, highest, zero_point = (each.to("i32") for each in (self.lowest, self.highest, self.zero_point))
        return minimum(maximum(steps + zero_point, lowest), highest) - 128


def _two_to(exponent: Value) -> Value:
    return (exponent * 0 + 1) << exponent


@dataclass(frozen=True)
class Layer:
    x: Buffer
    y: Buffer
    patches: Patches
    zero_point: Value  # with 128 added
    groups: Value
    inputs: Value  # of one group
    outputs: Value
    image_size: Value

    def centred(self, codes: Value) -> Value:
        return codes.to("i32", signed=True) - (self.zero_point.to("i32") - 128)

    def patch(self, task: Task, number: Value, pixel: Value) -> Line:
        """Products are numbered through the groups of one image after another."""
        first = number % self.groups * self.inputs
        image = self.x + (number // self.groups * self.image_size + first)
        return self.patches.of_pixel(task, image, self.image_size - first, pixel, self.centred)


def conv2d_qs8(
    plan: Plan,
    x: Slot,
    w: Slot,
    bias: Slot | None,
    multiplier: Slot,
    shift: Slot,
    y: Slot,
    *,
    groups: int,
    input_zero_point: int,
    output_zero_point: int,
    output_min: int,
    output_max: int,
    rounding: str,
    **geometry: Any,
) -> None:
    if not y.size:
        return
    b, rows, columns, c = x.shape
    channels, *window, inputs = w.shape
    steps = 1, columns * c, c
    patches = plan_patches(
        plan, (rows, columns), (inputs, *window), y.shape[1:3], steps, channels_last=True, **geometry
    )
    product = Product(
        b * groups, math.prod(y.shape[1:3]), channels // groups, w.size // channels, True, INTEGER_PRODUCT
    )
    layer = record(
        Layer,
        x=x,
        y=y,
        patches=patches,
        zero_point=input_zero_point + 128,
        groups=groups,
        inputs=inputs,
        outputs=product.n,
        image_size=rows * columns * c,
    )
    requantization = record(
        Requantization,
        bias=bias or plan.constant(np.zeros(channels, np.int32)),
        multiplier=multiplier,
        shift=shift,
        rounds_twice=int(rounding == "double"),
        zero_point=output_zero_point + 128,
        lowest=output_min + 128,
        highest=output_max + 128,
    )
    if inputs == 1 and product.n == 1:
        by_taps = plan.scratch("int32", w.size)
        plan.launch(_transpose, plan.elementwise_grid(product.depth, channels), w, by_taps, product.depth, channels)
        grid = plan.elementwise_grid(b * product.m, channels, product.depth)
        plan.launch(_depthwise, grid, layer, by_taps, requantization, b * product.m)
    else:
        launch_tiles(plan, _by_tiles, product, layer, w, requantization)


def _by_tiles(task: Task, tiles: Tiles, layer: Layer, w: Buffer, requantization: Requantization) -> None:
    def weights_of(first: Value, output: Value) -> Line:
        return lambda strip: strip.load(w + (first + output) * tiles.depth).to("i32", signed=True)

    for number, tile in tiles.share(task, INTEGER_PRODUCT):
        first = number % layer.groups * layer.outputs
        patches = Matrix(functools.partial(layer.patch, task, number), "int16")
        weights = Matrix(functools.partial(weights_of, first), "int8", is_transposed=True)
        for row in tile.dot(patches, weights, up_to(tiles.depth)):
            out = layer.y + ((number // layer.groups * tiles.m + row.number) * layer.groups * layer.outputs + first)
            for strip in tile.strips():
                strip.store(out, requantization.codes(tile[row, strip], strip, first))


def _transpose(task: Task, w: Buffer, out: Buffer, taps: Value, channels: Value) -> None:
    for tap, strip in task.elements(taps, channels):
        strip.store(out + tap * channels, strip.load_strided(w + tap, taps).to("i32", signed=True))


def _depthwise(task: Task, layer: Layer, weights: Buffer, requantization: Requantization, rows: Value) -> None:
    """Each lane sums the taps of its own channel."""
    task.use_registers(2)
    patches = layer.patches
    for row, start, stop in task.pieces(rows, layer.groups):
        image = layer.x + row // patches.pixels.count * layer.image_size
        for strip in task.strips(stop, start):
            sums = Variable(task.varying(0, "i32"))
            for tap in loop(0, patches.taps.count):
                offset, is_inside = patches.place(task, row % patches.pixels.count, tap)
                with when(is_inside):
                    sums += layer.centred(strip.load(image + offset)) * strip.load(weights + tap * layer.groups)
            strip.store(layer.y + row * layer.groups, requantization.codes(sums, strip))

"""The patches of an image that a convolution multiplies, as a matrix that is never made.

An element is named by a pixel of the result and a tap of the window. Each of the two has a row, a column and an offset
in the image, and the element's are their sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opgauge import Array
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.tile import Line, Values
from opgauge_iree.ir.values import INDEX, Value, select
from opgauge_iree.plan import Plan
from opgauge_iree.records import Record, record

_LIMIT = 2**31  # Rows, columns and offsets have 32 bits.


@dataclass(frozen=True)
class Places:
    """The rows of some pixels or taps, then their columns, then their offsets."""

    table: Buffer
    count: Value

    def at(self, task: Task, number: Value) -> Values:
        return [task.read(self.table + (part * self.count + number)) for part in range(3)]

    def along(self, strip: Strip) -> Values:
        return [strip.load(self.table + part * self.count) for part in range(3)]


@dataclass(frozen=True)
class Patches:
    pixels: Places
    taps: Places
    rows: Value
    columns: Value

    def of_tap(self, task: Task, image: Buffer, size: Value, tap: Value) -> Line:
        """The tap at every pixel. `size` elements of the image may be read."""
        own = self.taps.at(task, tap)
        return lambda strip: strip.load_where(image, size, *self._sum(self.pixels.along(strip), own, strip.live))

    def of_pixel(self, task: Task, image: Buffer, size: Value, pixel: Value, decode: Callable[[Value], Value]) -> Line:
        """Every tap at the pixel. Padding is 0 after decoding."""
        own = self.pixels.at(task, pixel)

        def elements(strip: Strip) -> Value:
            offsets, is_inside = self._sum(self.taps.along(strip), own, strip.live)
            return select(is_inside, decode(strip.load_where(image, size, offsets, is_inside)), 0)

        return elements

    def place(self, task: Task, pixel: Value, tap: Value) -> tuple[Value, Value]:
        """One element's offset, and whether it lies inside the image."""
        offset, is_inside = self._sum(self.taps.at(task, tap), self.pixels.at(task, pixel), None)
        return offset.to(INDEX), is_inside

    def _sum(self, many: Values, one: Values, live: Value | None) -> tuple[Value, Value]:
        is_inside = _is_below(many[0], one[0], self.rows) & _is_below(many[1], one[1], self.columns)
        return many[2] + one[2], is_inside if live is None else is_inside & live


def _is_below(many: Value, one: Value, limit: Value) -> Value:
    """Whether the sum lies from 0 to below the limit. With their top bits flipped, one signed comparison tells."""
    return many + (one ^ _LIMIT) < (limit.to("i32") ^ _LIMIT)


def plan_patches(
    plan: Plan,
    image: Sequence[int],
    window: Sequence[int],
    result: Sequence[int],
    steps: Sequence[int],
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    channels_last: bool = False,
) -> Record:
    """`window` is a group's channels and the window's rows and columns. `steps` are the image's strides along those."""
    reach = [size + padding[axis] + padding[axis + 2] for axis, size in enumerate(image)]
    if max(window[0] * steps[0] + reach[0] * steps[1] + reach[1] * steps[2], *reach) >= _LIMIT:
        raise NotImplementedError("a padded image has fewer than 2^31 elements")

    def places(channels: Array | int, rows: Array, columns: Array) -> Record:
        table = np.stack([rows, columns, channels * steps[0] + rows * steps[1] + columns * steps[2]])
        return record(Places, table=plan.constant(np.ascontiguousarray(table, np.int32)), count=rows.size)

    down, across = np.indices(result)
    pixels = places(0, down * stride[0] - padding[0], across * stride[1] - padding[1])
    grid = np.indices(window)
    channels, down, across = np.moveaxis(grid, 1, -1) if channels_last else grid
    taps = places(channels, down * dilation[0], across * dilation[1])
    return record(Patches, pixels=pixels, taps=taps, rows=image[0], columns=image[1])

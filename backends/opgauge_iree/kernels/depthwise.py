"""Convolution in which each result has one channel as its input. A tile would be nearly empty, so there is none.

The lanes take neighbouring pixels of one row, and each sums its own taps.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opgauge_iree.ir.control import Variable, assign, branches, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.values import INDEX, Value, any_lane, constant, maximum, minimum, select
from opgauge_iree.kernels.overflow import may_overflow, remeasured
from opgauge_iree.plan import Plan, Slot
from opgauge_iree.records import record


@dataclass(frozen=True)
class Axis:
    size: Value
    results: Value
    taps: Value
    stride: Value
    dilation: Value
    padding: Value  # before the image

    def place(self, result: Value, tap: Value | int) -> Value:
        return result * self.stride + tap * self.dilation - self.padding

    def is_usual(self) -> Value:
        return self.taps.equals(3) & self.dilation.equals(1) & (self.stride <= 2)


@dataclass(frozen=True)
class Layer:
    x: Buffer
    w: Buffer
    bias: Buffer
    y: Buffer
    down: Axis
    across: Axis
    planes: Value  # of y
    channels: Value  # of y
    multiplier: Value
    x_size: Value


def plan_depthwise(
    plan: Plan,
    x: Slot,
    w: Slot,
    bias: Slot,
    y: Slot,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> None:
    down, across = (
        record(
            Axis,
            size=x.shape[2 + i],
            results=y.shape[2 + i],
            taps=w.shape[2 + i],
            stride=stride[i],
            dilation=dilation[i],
            padding=padding[i],
        )
        for i in range(2)
    )
    b, channels, rows, columns = y.shape
    sizes = {"planes": b * channels, "channels": channels, "multiplier": channels // x.shape[1], "x_size": x.size}
    layer = record(Layer, x=x, w=w, bias=bias, y=y, down=down, across=across, **sizes)
    piece = max(plan.piece // (4 * columns), 1)  # in rows
    grid = plan.grid(b * channels * -(-rows // piece), columns, y.size * w.size // channels // 2)
    plan.launch(_depthwise, grid, layer, piece)


def _depthwise(task: Task, layer: Layer, piece: Value) -> None:
    down, across = layer.down, layer.across
    is_usual = down.is_usual() & across.is_usual() & down.stride.equals(across.stride)
    for number, top, bottom in task.pieces(layer.planes, down.results, piece):
        plane = _Plane(task, layer, number)
        is_done = Variable(constant(0, "i1"))
        with when(is_usual & plane.can_load_vectors(top - 1, bottom - 1, constant(0, INDEX), across.results)):
            for is_dense in branches(across.stride.equals(1)):
                is_done.set(plane.slide(top, bottom, step=1 if is_dense else 2))
        with when(~is_done):
            task.use_registers(2)
            for row in loop(top, bottom):
                for strip in task.strips(across.results):
                    strip.store(plane.out + row * across.results, plane.result(row, strip))


class _Plane:
    def __init__(self, task: Task, layer: Layer, number: Value) -> None:
        self.task = task
        self.layer = layer
        channel = number % layer.channels
        self.start = number // layer.multiplier * layer.down.size * layer.across.size
        self.weights = layer.w + channel * layer.down.taps * layer.across.taps
        self.bias = task.read(layer.bias + channel)
        self.out = layer.y + number * layer.down.results * layer.across.results

    def can_load_vectors(self, top: Value, last_row: Value, left: Value, right: Value) -> Value:
        """Whether whole strips for these results stay inside x, though they reach into other rows and planes."""
        layer = self.layer
        first = self._offset(top, 0, left, 0)
        last = self._offset(last_row, layer.down.taps - 1, right + self.task.most_lanes, layer.across.taps - 1)
        return (first >= 0) & (last <= layer.x_size)

    def slide(self, top: Value, bottom: Value, step: int) -> Value:
        """A 3 × 3 window goes down each strip. Each row of the image is loaded once, for all the results that it is
        part of. Gives whether those are all finite.

        A lane beside the image reads from another row, with a weight of 0. If that makes NaN, the caller starts again.
        """
        task = self.task
        width = self.layer.across.results
        is_finite_so_far = Variable(constant(1, "i1"))
        # The processor can't foresee a walk down the strips, so the next piece is fetched in its own order meanwhile.
        ahead = Variable(bottom * width)
        task.use_registers(1)
        for strip in task.covering(width):
            masks = [select(self._columns(strip, j)[1], task.varying(1), 0) for j in range(3)]
            weights = [[self._weight(i, j) * mask for j, mask in enumerate(masks)] for i in range(3)]
            begun = [Variable(task.varying(0)) for _ in range(2 // step)]  # the sums of the next rows of results
            checksum = Variable(task.varying(0))
            for row, is_inside in self._rows(top, bottom, len(begun), step):
                task.prefetch(self.layer.x + (self.start + ahead * step**2))
                task.prefetch(self.out + ahead)
                ahead += task.lanes
                sums: list[Value] = [*begun, task.varying(self.bias)]
                for i in range(3 - step, 3):
                    elements = self._row_of_taps(strip, row, i, step, is_inside)
                    for later in range(i // step + 1):
                        for weight, element in zip(weights[i - later * step], elements, strict=True):
                            sums[later] = sums[later] + weight * element
                for is_stored in branches(is_inside or row >= top):
                    if is_stored:
                        strip.store(self.out + row * width, sums[0])
                        checksum += strip.keep(sums[0])
                assign(begun, sums[1:])
            is_finite_so_far.set(is_finite_so_far & ~any_lane(~is_finite(checksum)))
        return is_finite_so_far

    def _rows(self, top: Value, bottom: Value, earlier: int, step: int) -> Iterator[tuple[Value, bool]]:
        """From some rows before the top on, each with whether it is known to be stored and to meet no padding."""
        down = self.layer.down
        first = minimum(maximum(top, down.padding - 1), bottom)
        stop = minimum(maximum(maximum(down.size + down.padding + step - 3, 0) // step, first), bottom)
        for rows, is_inside in [((top - earlier, first), False), ((first, stop), True), ((stop, bottom), False)]:
            for row in loop(*rows):
                yield row, is_inside

    def _row_of_taps(self, strip: Strip, row: Value, i: int, step: int, is_inside: bool) -> list[Value]:
        elements = [Variable(self.task.varying(0)) for _ in range(3)]
        for has_row in branches(is_inside or self._has_row(row, i)):
            for j, element in enumerate(elements if has_row else []):
                element.set(strip.load_every(self.layer.x + self._offset(row, i, strip.start, j), step))
        return [element.get() for element in elements]

    def result(self, row: Value, strip: Strip) -> Value:
        """With the usual strides, whole vectors are loaded, unless that would reach outside x."""
        across = self.layer.across
        is_safe = self.can_load_vectors(row, row, strip.start, strip.start)
        total = Variable(self.task.varying(0))
        for is_usual in branches(is_safe & (across.stride <= 2)):
            if not is_usual:
                for tap in loop(0, self.layer.down.taps * across.taps):
                    weight, element = self._factors(row, strip, tap)
                    total += weight * element
                continue
            for is_dense in branches(across.stride.equals(1)):
                self._add_whole_vectors(total, row, strip, step=1 if is_dense else 2)
        if may_overflow("inner_product", self.layer.x.dtype):
            with when(any_lane(~is_finite(total))):
                factors = functools.partial(self._factors, row, strip)
                again = remeasured(
                    self.task, "inner_product", factors, self.layer.down.taps * across.taps, 0, total.lanes
                )
                total.set(select(is_finite(total) | again.differs(again), total, again))
        return total + self.bias

    def _offset(self, row: Value, i: Value | int, column: Value, j: Value | int) -> Value:
        return self.start + self.layer.down.place(row, i) * self.layer.across.size + self.layer.across.place(column, j)

    def _weight(self, i: Value | int, j: Value | int) -> Value:
        return self.task.read(self.weights + (i * self.layer.across.taps + j))

    def _columns(self, strip: Strip, j: Value | int) -> tuple[Value, Value]:
        """Each lane's column in the image, and whether the image has it."""
        across = self.layer.across
        columns = strip.short_positions() * across.stride.to("i32") + (j * across.dilation - across.padding).to("i32")
        return columns, columns.below_unsigned(across.size.to("i32"))

    def _has_row(self, row: Value, i: Value | int) -> Value:
        return self.layer.down.place(row, i).below_unsigned(self.layer.down.size)

    def _add_whole_vectors(self, total: Variable, row: Value, strip: Strip, step: int) -> None:
        """Lanes beside the image read from the next row, so each column of taps is masked once it is summed."""
        for j in loop(0, self.layer.across.taps):
            part = Variable(self.task.varying(0))
            for i in loop(0, self.layer.down.taps):
                with when(self._has_row(row, i)):
                    part += self._weight(i, j) * strip.load_every(
                        self.layer.x + self._offset(row, i, strip.start, j), step
                    )
            total += select(self._columns(strip, j)[1], part, 0)

    def _factors(self, row: Value, strip: Strip, tap: Value) -> tuple[Value, Value]:
        layer = self.layer
        i = tap // layer.across.taps
        j = tap % layer.across.taps
        columns, is_inside = self._columns(strip, j)
        line = layer.x + (self.start + layer.down.place(row, i) * layer.across.size)
        has_row = self._has_row(row, i)
        elements = strip.load_where(line, select(has_row, layer.across.size, 0), columns, is_inside & has_row)
        return self.task.varying(self._weight(i, j)), elements

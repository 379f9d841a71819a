"""A tile on a GPU. Each thread of a workgroup keeps a few rows and columns of it in registers.

`dot` stages some components of both operands at a time in shared memory, from where every thread reads its own.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opgauge_iree.gpu import memory
from opgauge_iree.gpu.task import THREADS, GpuStrip, GpuTask
from opgauge_iree.ir.control import Variable, assign, branches, loop
from opgauge_iree.ir.task import Buffer, Strip, Task, element_of
from opgauge_iree.ir.tile import PRODUCT, Line, Matrix, Metric, Row, Span, Tile, TileSize, Values, read
from opgauge_iree.ir.values import INDEX, Value, constant, select

ACROSS = 16  # threads side by side, which share their rows
DOWN = THREADS // ACROSS
_VECTOR = 4  # words that one instruction can load from shared memory
_STEPS_IN_A_TURN = 128  # With fewer, a row as long as a vocabulary takes more loop turns than llvmpipe allows.


@dataclass(frozen=True)
class GpuTileSize(TileSize):
    rows: int
    columns: int
    depth: int  # components in shared memory at once

    def tile(self, task: Task, rows: Span, columns: Span, metric: Metric = PRODUCT) -> "GpuTile":
        assert isinstance(task, GpuTask)
        return (LoneTile if self.is_lone else GpuTile)(task, self, rows, columns, metric)

    @property
    def is_lone(self) -> bool:
        return self.rows * self.columns == 1


class _TileStrip(GpuStrip):
    """A thread's columns lie ACROSS apart, so that neighbouring threads store side by side."""

    def __init__(self, columns: Span, lane: Value, slot: int) -> None:
        super().__init__(columns.start, lane + slot * ACROSS, columns.stop)
        self.slot = slot


class _RowValues:
    def __init__(self, count: int) -> None:
        self.values = [Variable(constant(0, "f32")) for _ in range(count)]

    def __getitem__(self, row: Row) -> Value:
        return self.values[row.slot].get()

    def __setitem__(self, row: Row, value: Value) -> None:
        self.values[row.slot].set(value)


class _Panel:
    """Some components of one operand in shared memory. A thread's own lines lie side by side for each component."""

    def __init__(self, tile: "GpuTile", lines: Span, count: int, place: Callable[[Value], Value]) -> None:
        self.thread = tile.task.thread
        self.metric = tile.metric
        self.depth = tile.size.depth
        self.lines = lines
        self.count = count
        self.place = place
        self.pitch = count + _VECTOR  # so that the components of one line fall in different banks
        self.planes = [
            tile.task.shared(self.metric.dtype, self.depth * self.pitch) for _ in range(self.metric.feature_count)
        ]

    def stage(self, matrix: Matrix, chunk: Span, along_lines: bool) -> None:
        """Neighbouring threads read neighbouring elements. Components past the chunk's end are 0."""
        length = self.depth if along_lines else self.count
        position = self.thread % length
        staged = []
        for first in range(0, self.count * self.depth // length, THREADS // length):
            number = self.thread // length + first
            if along_lines:
                line = matrix.line(self.lines.clamped(self.lines.start + number))
                staged.append((number, position, read(line, GpuStrip(chunk.start, position, chunk.stop))))
            else:
                line = matrix.line(chunk.clamped(chunk.start + number))
                value = read(line, GpuStrip(self.lines.start, position, self.lines.stop))
                staged.append((position, number, select(number < chunk.size, value, 0)))
        for own, k, value in staged:  # after all the loads, so that those wait together
            for plane, feature in zip(self.planes, self.metric.features(value), strict=True):
                memory.store(plane + (k * self.pitch + self.place(own)), feature)

    def features(self, place: Value, k: Value) -> Values:
        return [memory.load(plane + (k * self.pitch + place)) for plane in self.planes]


class GpuTile(Tile):
    def __init__(self, task: GpuTask, size: GpuTileSize, rows: Span, columns: Span, metric: Metric) -> None:
        self.task = task
        self.size = size
        self.rows = rows
        self.columns = columns
        self.metric = metric
        self.height = max(size.rows // DOWN, 1)
        self.width = max(size.columns // ACROSS, 1)
        thread = constant(0, INDEX) if size.is_lone else task.thread
        self.top = thread // ACROSS * self.height
        self.lane = thread % ACROSS
        zero = constant(0, element_of(metric.dtype))
        self.states = [
            [[Variable(zero) for _ in range(metric.states)] for _ in range(self.width)] for _ in range(self.height)
        ]

    def dot(self, a: Matrix, b: Matrix, depth: Span) -> Iterator[Row]:
        self.add_dot(a, b, depth)
        return self.each_row()

    def add_dot(self, a: Matrix, b: Matrix, depth: Span) -> None:
        left = _Panel(self, self.rows, self.size.rows, lambda row: row)
        right = _Panel(self, self.columns, self.size.columns, lambda at: self._place(at % ACROSS, at // ACROSS))
        unrolled = min(max(_STEPS_IN_A_TURN // (self.height * self.width * self.metric.cost), 4), self.size.depth)
        for chunk in depth.pieces(self.size.depth):
            left.stage(a, chunk, along_lines=True)
            for is_transposed in branches(b.is_transposed):
                right.stage(b, chunk, along_lines=is_transposed)
            memory.barrier()
            for turn in loop(0, (chunk.size + unrolled - 1) // unrolled):
                for k in (turn * unrolled + i for i in range(unrolled)):
                    others = [right.features(self._place(self.lane, slot), k) for slot in range(self.width)]
                    for slot, states in enumerate(self.states):
                        own = left.features(self.top + slot, k)
                        for other, state in zip(others, states, strict=True):
                            assign(state, self.metric.add(state, own, other))
            memory.barrier()

    def _place(self, lane: Value, slot: Value | int) -> Value:
        """Where a thread's column lies in a panel."""
        together = min(self.width, _VECTOR)
        return lane * together + (slot // together * (together * ACROSS) + slot % together)

    def each_row(self) -> Iterator[Row]:
        return (Row(self.rows.clamped(self.rows.start + self.top + slot), slot) for slot in range(self.height))

    def strips(self) -> Iterator[Strip]:
        return (_TileStrip(self.columns, self.lane, slot) for slot in range(self.width))

    def _state(self, row: Row, strip: Strip) -> list[Variable]:
        assert isinstance(strip, _TileStrip)
        return self.states[row.slot][strip.slot]

    def __getitem__(self, place: tuple[Row, Strip]) -> Value:
        return self.metric.final([part.get() for part in self._state(*place)])

    def __setitem__(self, place: tuple[Row, Strip], value: Value) -> None:
        assign(self._state(*place), [value])

    @functools.cached_property
    def _exchange(self) -> Buffer:
        return self.task.shared("float32", THREADS)

    def reduce(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        memory.store(self._exchange + self.task.thread, value)
        memory.barrier()
        first = self._exchange + self.task.thread // ACROSS * ACROSS
        values = [memory.load(first + lane) for lane in range(ACROSS)]
        memory.barrier()  # before the next reduction overwrites them
        while len(values) > 1:
            values = [merge(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
        return values[0]

    def row_values(self) -> _RowValues:
        return _RowValues(self.height)

    def as_matrix(self) -> Matrix:
        copy = self.task.shared(self.metric.dtype, self.size.rows * self.size.columns)
        for row, states in enumerate(self.states):
            for slot, [value] in enumerate(states):
                memory.store(copy + ((self.top + row) * self.size.columns + self.lane + slot * ACROSS), value)
        memory.barrier()
        origin = self.rows.start * self.size.columns + self.columns.start
        return Matrix(lambda row: copy + (row * self.size.columns - origin), self.metric.dtype)

    def each_column(self) -> Iterator[Value]:
        return loop(self.columns.start + self.lane, self.columns.stop, ACROSS)

    def element(self, line: Line, position: Value, run: int = 1) -> Value:
        return read(line, GpuStrip(position, constant(0, INDEX), position + 1))

    def write(self, buffer: Buffer, value: Value) -> None:
        memory.store(buffer, value)


class LoneTile(GpuTile):
    """One element, for a team of one thread. A stack of tiny products would leave any larger tile nearly empty."""

    def add_dot(self, a: Matrix, b: Matrix, depth: Span) -> None:
        [[state]] = self.states
        for k in loop(*depth):
            left, right = self.components(a, b, self.rows.start, self.columns.start, k)
            assign(state, self.metric.add(state, self.metric.features(left), self.metric.features(right)))

"""One thread's scratch memory for its tiles, and how lines of an operand get there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.task import CpuStrip, CpuTask
from opgauge_iree.ir.control import loop
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.tile import Matrix, Metric, Span, Values, as_it_is, read
from opgauge_iree.ir.values import Value

MOST_ROWS = 384  # of a tile
# The sizes of a room's first parts, in 32-bit words. The panels follow, and then the tiles.
_ROW_VALUES = 2 * MOST_ROWS
_LEFT = 8192 + 512
_RIGHT = 4096 + 512
BEFORE_PANELS = _ROW_VALUES + _LEFT + _RIGHT
_LINE_GAP = 32  # It takes the end of a last strip, and keeps lines from sharing a set of the cache.


@dataclass(frozen=True)
class Room:
    start: Buffer

    @property
    def row_values(self) -> Buffer:
        return self.start

    @property
    def left(self) -> Buffer:
        """For a group of the left operand's rows."""
        return self.start + _ROW_VALUES

    @property
    def right(self) -> Buffer:
        """For columns of the right operand, on their way into a panel."""
        return self.left + _LEFT

    @property
    def panels(self) -> Buffer:
        return self.start + BEFORE_PANELS


@dataclass(frozen=True)
class Sums:
    """The states of a tile. There is room past its last row and column, so that no access needs a mask."""

    origin: Buffer
    pitch: Value
    plane: Value  # between the states of one element
    metric: Metric

    def row(self, row: Value) -> Buffer:
        return self.origin + row * self.pitch

    def load(self, row: Value, column: Value, lanes: int) -> Values:
        return [memory.load(self.row(row) + (column + i * self.plane), lanes) for i in range(self.metric.states)]

    def store(self, row: Value, column: Value, state: Values) -> None:
        for i, value in enumerate(state):
            memory.store(self.row(row) + (column + i * self.plane), value)


@dataclass
class Schedule(ABC):
    """One way to go through a tile's part of a·b."""

    task: CpuTask
    room: Room
    sums: Sums
    a: Matrix
    b: Matrix
    columns: Span

    @abstractmethod
    def add(self, rows: Span, chunk: Span, is_empty: Value) -> None:
        """Add a chunk of the components to a group of rows, whose sums may hold nothing yet."""


def strips_along(task: CpuTask, matrix: Matrix, span: Span, lanes: int) -> Iterator[CpuStrip]:
    """A packed line has strips of its own width. A block's are unrolled, so that their shifts become constants."""
    if matrix.run == 1:
        yield from task.strips_of(lanes, span.stop, span.start)
        return
    for block in loop(span.start // matrix.block, span.stop // matrix.block):
        for start in range(0, matrix.block, matrix.run):
            yield CpuStrip(block * matrix.block + start, matrix.run, None)


def in_memory(
    task: CpuTask, matrix: Matrix, lines: Span, chunk: Span, metric: Metric, place: Buffer
) -> Callable[[Value], Sequence[Buffer]]:
    """For each of some lines, where each feature of the chunk starts. They are copied unless they can stay."""
    first = matrix.line(lines.start)
    if isinstance(first, Buffer) and first.dtype == metric.dtype and metric.features is as_it_is:
        return lambda number: [plain_address(matrix, number, chunk.start)]
    pitch = (chunk.size + 15) // 16 * 16 + _LINE_GAP

    def planes(number: Value) -> list[Buffer]:
        count = metric.feature_count
        starts = [place + ((number - lines.start) * count + i) * pitch for i in range(count)]
        return [memory.reinterpret(start, metric.dtype) for start in starts]

    for number in loop(*lines):
        line = matrix.line(number)
        for strip in strips_along(task, matrix, chunk, task.isa.register_bytes // 2):
            for plane, feature in zip(planes(number), metric.features(read(line, strip)), strict=True):
                memory.store(plane + (strip.start - chunk.start), feature)
    return planes


def plain_address(matrix: Matrix, number: Value, position: Value) -> Buffer:
    """With an offset instead, the compiler keeps a counter for each line, and the inner loop outgrows the decoder."""
    line = matrix.line(number)
    assert isinstance(line, Buffer)
    return memory.reinterpret(line + position, line.dtype)

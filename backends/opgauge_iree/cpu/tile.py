"""A tile on a CPU. It lies in the cache, and `dot` takes a few of its rows at a time into the registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opgauge_iree.cpu import memory, panels, thin
from opgauge_iree.cpu.room import MOST_ROWS, Room, Sums
from opgauge_iree.cpu.task import CpuStrip, CpuTask
from opgauge_iree.ir.control import branches, loop, when
from opgauge_iree.ir.summation import set_aside
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.tile import PRODUCT, Line, Matrix, Metric, Row, Span, Tile, TileSize, read
from opgauge_iree.ir.values import INDEX, Value, as_value, constant, maximum, minimum, select

LONG = 4096  # terms of a sum before it is set aside, which leave 12 bits even if every one rounds the same way


@dataclass(frozen=True)
class CpuTileSize(TileSize):
    rows: Value
    columns: Value  # a whole number of the widest strips
    is_thin: Value
    scratch: Buffer
    share: Value  # of the scratch memory, for each thread
    start: Value  # of this tile in a share

    def tile(self, task: Task, rows: Span, columns: Span, metric: Metric = PRODUCT) -> "CpuTile":
        assert isinstance(task, CpuTask)
        return CpuTile(task, self, rows, columns, metric)


@dataclass(frozen=True)
class _RowValues:
    values: Buffer

    def __getitem__(self, row: Row) -> Value:
        return memory.load(self.values + row.number)

    def __setitem__(self, row: Row, value: Value) -> None:
        memory.store(self.values + row.number, value)


class CpuTile(Tile):
    def __init__(self, task: CpuTask, size: CpuTileSize, rows: Span, columns: Span, metric: Metric) -> None:
        self.task = task
        self.size = size
        self.rows = rows
        self.columns = columns
        self.metric = metric
        self.room = Room(memory.reinterpret(size.scratch + task.worker * size.share, metric.dtype))
        self.pitch = size.columns * metric.states
        origin = self.room.start + (size.start - rows.start * self.pitch - columns.start)
        self.sums = Sums(origin, self.pitch, size.columns, metric)
        self._row_values = 0
        task.use_registers(2)

    def dot(self, a: Matrix, b: Matrix, depth: Span) -> Iterator[Row]:
        for group in self._multiply(a, b, depth, starts_empty=True):
            yield from map(Row, loop(*group))

    def add_dot(self, a: Matrix, b: Matrix, depth: Span) -> None:
        for _ in self._multiply(a, b, depth, starts_empty=False):
            pass

    def _multiply(self, a: Matrix, b: Matrix, depth: Span, starts_empty: bool) -> Iterator[Span]:
        """Goes through the components in chunks that fit in the cache. Gives each group of rows once it is whole."""
        is_thin = self.size.is_thin.differs(0)
        by_panels = panels.PanelSchedule(self.task, self.room, self.sums, a, b, self.columns)
        by_lines = thin.ThinSchedule(self.task, self.room, self.sums, a, b, self.columns)
        chunk_size = select(is_thin, thin.chunk_size(self.size.rows), panels.CHUNK)
        group_size = select(is_thin, thin.GROUP, as_value(by_panels.height, INDEX))
        for start in loop(depth.start, maximum(depth.stop, depth.start + 1), chunk_size):  # No components make zeros.
            chunk = Span(start, minimum(start + chunk_size, depth.stop))
            is_empty = start.equals(depth.start) if starts_empty else constant(0, "i1")
            with when(~is_thin):
                by_panels.stage(chunk)
            for group in self.rows.pieces(group_size):
                for holds in branches(is_thin):
                    (by_lines if holds else by_panels).add(group, chunk, is_empty)
                if starts_empty and self.metric.is_sum:
                    self._set_aside(group, chunk.stop - depth.start, depth.size)
                with when(chunk.stop >= depth.stop):
                    yield group

    def _set_aside(self, group: Span, done: Value, total: Value) -> None:
        """As `in_blocks` does for sums in registers. The totals lie after the tile."""
        lanes = self.task.isa.register_bytes // 4
        with when((total > LONG) & ((done % LONG).equals(0) | done.equals(total))):
            sums = self.memory(group.start) + self.columns.start
            totals = sums + (self.size.rows + thin.GROUP) * self.pitch
            for at in loop(0, group.size * self.pitch, lanes):
                before = select(done.equals(LONG), 0, memory.load(totals + at, lanes))
                kept, rest = set_aside(self.task, before, memory.load(sums + at, lanes))
                memory.store(totals + at, kept)
                memory.store(sums + at, select(done.equals(total), kept + rest, rest))

    def memory(self, row: Value) -> Buffer:
        """Where column 0 of the row would be."""
        return self.sums.row(row)

    def each_row(self) -> Iterator[Row]:
        return map(Row, loop(*self.rows))

    def strips(self) -> Iterator[Strip]:
        return self.task.strips(self.columns.stop, self.columns.start)

    def __getitem__(self, place: tuple[Row, Strip]) -> Value:
        row, strip = place
        return self.metric.final(self.sums.load(row.number, strip.start, self.task.lanes))

    def __setitem__(self, place: tuple[Row, Strip], value: Value) -> None:
        row, strip = place
        self.sums.store(row.number, strip.start, [value])

    def reduce(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        return self.task.reduce([value], lambda a, b: [merge(a[0], b[0])])[0]

    def row_values(self) -> _RowValues:
        self._row_values += 1
        return _RowValues(self.room.row_values + ((self._row_values - 1) * MOST_ROWS - self.rows.start))

    def as_matrix(self) -> Matrix:
        return Matrix(self.memory, self.metric.dtype)

    def each_column(self) -> Iterator[Value]:
        return loop(*self.columns)

    def element(self, line: Line, position: Value, run: int = 1) -> Value:
        return read(line, CpuStrip(position - position % run, run, None)).lane(position % run)

    def write(self, buffer: Buffer, value: Value) -> None:
        self.task.write(buffer, value)

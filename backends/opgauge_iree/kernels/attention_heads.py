"""Where attention's queries, keys and values lie, and which keys a query sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opgauge_iree.ir.control import Variable, when
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.tile import Matrix, Row, Span, Tile, TileSize, up_to
from opgauge_iree.ir.values import INDEX, Value, ceil_div, maximum, minimum, select
from opgauge_iree.kernels.activations import rational_tanh


@dataclass(frozen=True)
class Pages:
    numbers: Buffer
    lengths: Buffer
    count: Value
    size: Value


@dataclass(frozen=True)
class Heads:
    q: Buffer
    k: Buffer
    v: Buffer
    pages: Pages | None
    b: Value
    g: Value
    group: Value  # heads that share their keys
    m: Value
    n: Value
    d: Value
    e: Value

    def share(self, task: Task, size: TileSize, splits: Value) -> Iterator[tuple["Group", Span, Span, Value]]:
        """This task's tiles of the result: the group, the rows and columns, and the split of the keys."""
        height = self.group * self.m
        down = ceil_div(height, size.rows)
        across = ceil_div(self.e, size.columns)
        groups = self.b * self.g
        for item in task.items(down * groups * across * splits):
            tile = item // splits
            strip = tile // across
            # The last queries come first. They see the most keys, so the short tiles are left to even out the end.
            rows = up_to(height).piece(down - 1 - strip // groups, size.rows)
            columns = up_to(self.e).piece(tile % across, size.columns)
            yield Group(task, self, strip % groups), rows, columns, item % splits


class Group:
    """The heads of one sequence that share their keys. Their queries take turns as the rows of one matrix, so each key
    is read once for them all, and a tile's queries have positions close together.
    """

    def __init__(self, task: Task, heads: Heads, number: Value) -> None:
        self.task = task
        self.heads = heads
        self.number = number
        self.sequence = number // heads.g
        self.length = self._below(heads.pages.lengths + self.sequence, heads.n + 1) if heads.pages else heads.n

    def position(self, row: Value) -> Value:
        return row // self.heads.group

    def head(self, row: Value) -> Value:
        return self.number % self.heads.g * self.heads.group + row % self.heads.group

    def query(self, row: Value) -> Value:
        """Its number among all queries."""
        return (self.number * self.heads.group + row % self.heads.group) * self.heads.m + self.position(row)

    def queries(self) -> Matrix:
        return Matrix(lambda row: self.heads.q + self.query(row) * self.heads.d, self.heads.q.dtype)

    def keys(self) -> Matrix:
        return Matrix(lambda key: self.heads.k + self._slot(key) * self.heads.d, self.heads.k.dtype, is_transposed=True)

    def values(self) -> Matrix:
        return Matrix(lambda key: self.heads.v + self._slot(key) * self.heads.e, self.heads.v.dtype)

    def _slot(self, key: Value) -> Value:
        heads = self.heads
        if not (pages := heads.pages):
            return self.number * heads.n + key
        page = self._below(pages.numbers + (self.sequence * (heads.n // pages.size) + key // pages.size), pages.count)
        return (page * pages.size + key % pages.size) * heads.g + self.number % heads.g

    def _below(self, index: Buffer, limit: Value) -> Value:
        """An index that is out of its range has no meaning, but must not lead outside the arrays."""
        return minimum(maximum(self.task.read(index), 0).to(INDEX), limit - 1)


@dataclass(frozen=True)
class Rule:
    """How dot products become scores. Query i sees the last `window` of the keys up to i + ahead − m."""

    scale: Value
    softcap: Value
    ahead: Value
    window: Value
    mask: Buffer | None
    mask_b: Value  # 1 if each sequence has its own mask, and 0 if not
    mask_h: Value  # the same for each head

    def visible(self, group: Group, row: Value) -> Span:
        stop = group.position(row) + self.ahead + 1 - group.heads.m
        start = minimum(maximum(stop - self.window, 0), group.length)
        return Span(start, minimum(maximum(stop, 0), group.length))

    def visible_to_any(self, group: Group, rows: Span) -> Span:
        return Span(self.visible(group, rows.start).start, self.visible(group, rows.stop - 1).stop)

    def score(self, task: Task, group: Group, tile: Tile, row: Row) -> Value:
        """Turn a row's dot products into scores, with −∞ where a key is hidden or a lane is dead. Gives the largest.

        That may miss a NaN, which then reaches the total through its own weight.
        """
        is_capped = self.softcap.differs(0)
        with when(is_capped):
            for strip in tile.strips():
                tile[row, strip] = rational_tanh(task, tile[row, strip] * (self.scale / self.softcap))
        factor = select(is_capped, self.softcap, self.scale)
        visible = self.visible(group, row.number)
        first = visible.start.to("i32")
        stop = minimum(visible.stop, tile.columns.stop).to("i32")
        largest = Variable(task.varying(-math.inf))
        for strip in tile.strips():
            score = tile[row, strip] * factor
            if self.mask:
                score += strip.load(self.mask + self._mask_row(group, row.number) * group.heads.n)
            keys = strip.short_positions()
            tile[row, strip] = score = select((keys >= first) & (keys < stop), score, -math.inf)
            largest.set(maximum(score, largest))
        return tile.reduce(largest, maximum)

    def _mask_row(self, group: Group, row: Value) -> Value:
        heads = group.heads
        per_sequence = select(self.mask_h.differs(0), heads.g * heads.group, 1)
        matrix = group.sequence * self.mask_b * per_sequence + group.head(row) * self.mask_h
        return matrix * heads.m + group.position(row)

"""The CPU's schedule for distances.

A block of vectors is transposed into panels that stay in the cache, one vector to a lane. A few queries at a
time then run over each panel with all their states in registers, so nothing is reduced across lanes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import Variable, assign, branches, loop
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import Value, concatenate, from_elements, maximum, minimum, shuffle
from opgauge_iree.kernels.metrics import Metric


def tile_shape(isa: Isa, metric: Metric) -> tuple[int, int]:
    """Queries and lanes in a register tile: as many states as leave room for a panel's row and temporaries."""
    wide = isa.registers // 8
    lanes = wide * isa.register_bytes // 4
    if metric.cost > 16:  # the constants of a polynomial fill the registers, and one query keeps the units busy
        return 1, lanes if isa.registers > 16 else 2 * lanes
    spare = isa.registers - wide - {1: 2, 2: 3, 3: 4}.get(metric.cost, 6)
    return max(spare // (wide * metric.states), 1), lanes


@dataclass
class Tiling:
    """One task's part of the matrix of distances."""

    task: CpuTask
    metric: Metric
    workspace: Buffer
    p: Value
    queries: Buffer
    vectors: Buffer
    query_stride: Value
    vector_stride: Value
    component_stride: Value
    d: Value
    block: Value  # vectors held at once, a whole number of panels

    def __post_init__(self) -> None:
        self.rows, self.lanes = tile_shape(self.task.isa, self.metric)
        self.task.lanes = self.lanes
        self.panels = self.workspace
        self.staged = self.workspace + self.block * self.d * self.metric.feature_count
        self.spare = self.staged + self.rows * self.d * self.metric.feature_count  # room for one tile of distances

    def groups(
        self, rows: tuple[Value, Value], columns: tuple[Value, Value]
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Stage each block of vectors and each group of queries: gives the first and count of both."""
        for column in loop(*columns, self.block):
            width = minimum(columns[1] - column, self.block)
            self._stage_vectors(column, width)
            for row in loop(*rows, self.rows):
                height = minimum(rows[1] - row, self.rows)
                self._stage_queries(row, height)
                yield row, height, column, width

    def measure(self, height: Value, width: Value, out: Buffer, stride: Value) -> None:
        """The staged group's distances. Each query's go to a row of `out`."""
        if self.rows == 1:
            self._measure([height - 1], width, out, stride)
            return
        for fills_tile in branches(height * 3 > self.rows):
            if fills_tile:  # a short group repeats its last query, which stores the same values again
                self._measure([minimum(height - 1, i) for i in range(self.rows)], width, out, stride)
            else:
                for i in loop(0, height):
                    self._measure([i], width, out, stride)

    def _measure(self, rows: Sequence[Value], width: Value, out: Buffer, stride: Value) -> None:
        metric, lanes, d = self.metric, self.lanes, self.d
        features = range(metric.feature_count)
        for start in loop(0, width, lanes):
            states = [[Variable(self.task.varying(0)) for _ in range(metric.states)] for _ in rows]
            for k in loop(0, d):
                panel = self.panels + (start * d + k * lanes) * len(features)
                b = [memory.load(panel + f * lanes, lanes) for f in features]
                for row, state in zip(rows, states, strict=True):
                    a = [memory.load(self.staged + ((row * len(features) + f) * d + k)).splat(lanes) for f in features]
                    assign(state, metric.step(state, a, b, self.p))
            values = [metric.final(state) for state in states]
            for is_whole in branches(width - start >= lanes):
                for row, value in zip(rows, values, strict=True):
                    memory.store(out + (row * stride + start), value, None if is_whole else width - start)

    def _stage_queries(self, first: Value, height: Value) -> None:
        for i in loop(0, height):
            for strip in self.task.strips(self.d):
                values = self.metric.features(strip.load(self.queries + (first + i) * self.query_stride))
                for f, value in enumerate(values):
                    strip.store(self.staged + (i * len(values) + f) * self.d, value)

    def _stage_vectors(self, first: Value, width: Value) -> None:
        """One register's worth of vectors at a time. Lanes past the last vector repeat it, or are 0."""
        lanes, d, vectors = self.lanes, self.d, self.vectors
        group = self.task.isa.register_bytes // 4

        def put(start: Value, k: Value, components: Value) -> None:
            values = self.metric.features(components)
            panel = self.panels + ((start - start % lanes) * d + k * lanes) * len(values)
            for f, value in enumerate(values):
                memory.store(panel + (f * lanes + start % lanes), value)

        for start in loop(0, (width + lanes - 1) // lanes * lanes, group):
            for is_row_major in branches(self.component_stride.equals(1)):
                if not is_row_major:
                    live = minimum(maximum(width - start, 0), group)
                    for k in loop(0, d):
                        column = vectors + (first + start + k * self.component_stride)
                        put(start, k, vectors.widen(memory.load(column, group, live)))
                    continue
                rows = [vectors + (first + minimum(start + i, width - 1)) * self.vector_stride for i in range(group)]
                for k in loop(0, d - d % 4, 4):
                    for j, components in enumerate(_transpose([row + k for row in rows])):
                        put(start, k + j, components)
                for k in loop(d - d % 4, d):
                    put(start, k, vectors.widen(from_elements([memory.load(row + k) for row in rows])))


def _transpose(rows: Sequence[Buffer]) -> list[Value]:
    """Four components of each row, as four vectors across the rows. No shuffle crosses a 128-bit boundary."""
    a, b, c, d = (rows[0].widen(concatenate([memory.load(row, 4) for row in rows[i::4]])) for i in range(4))

    def within_fours(x: Value, y: Value, picks: Sequence[int]) -> Value:
        return shuffle(x, y, [at + pick % 4 + pick // 4 * x.lanes for at in range(0, x.lanes, 4) for pick in picks])

    pairs = [(within_fours(a, b, picks), within_fours(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [within_fours(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

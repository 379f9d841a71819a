"""The CPU's schedule for distances.

A block of vectors is transposed into panels that stay in the cache, one vector to a lane. A few queries at a
time then run over each panel with all their states in registers, so nothing is reduced across lanes.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.slow_paths import BLOCK_DEPTH, Vectors, mend_row, set_sums_aside
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import Variable, assign, branches, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.summation import BLOCK_STEPS, in_blocks
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import (
    INDEX,
    Value,
    ceil_div,
    concatenate,
    constant,
    from_elements,
    maximum,
    minimum,
    select,
    shuffle,
)
from opgauge_iree.kernels.metrics import METRICS, Metric, Values, as_it_is
from opgauge_iree.kernels.overflow import may_overflow


def tile_shape(isa: Isa, metric: Metric) -> tuple[int, int]:
    """Queries and lanes in a register tile: as many states as leave room for a panel's row and temporaries."""
    wide = isa.registers // 8
    lanes = wide * isa.register_bytes // 4
    if metric.cost > 16:  # the constants of a polynomial fill the registers, and one query keeps the units busy
        return 1, lanes if isa.registers > 16 else 2 * lanes
    spare = isa.registers - wide - {1: 2, 2: 3, 3: 4}.get(metric.cost, 6)
    return max(spare // (wide * metric.states), 1), lanes


SUMS_ROOM = 1024  # floats at the start of a workspace, for twice what the registers hold
_ROWS_AHEAD = 16  # the processor predicts no stride that crosses pages

Range = tuple[Value, Value]


class Group(NamedTuple):
    row: Value
    height: Value
    column: Value
    width: Value
    fetches: Value


@dataclass
class Tiling:
    """One task's part of the matrix of distances."""

    task: CpuTask
    metric_name: str
    workspace: Buffer
    p: Value
    queries: Buffer
    vectors: Buffer
    query_stride: Value
    vector_stride: Value
    component_stride: Value
    d: Value
    block: Value  # vectors held at once, a whole number of panels
    by_pairs: Value  # nonzero to use no panels
    per_step: ClassVar[int] = 1  # components

    def __post_init__(self) -> None:
        self.metric = METRICS[self.metric_name]
        self.may_overflow = may_overflow(self.metric_name, self.vectors)
        self.rows, self.lanes = tile_shape(self.task.isa, self.metric)
        self.task.lanes = self.lanes
        self.stages_queries = self.queries.dtype != "float32" or self.metric.features is not as_it_is
        self.splits_last_panel = self.metric.cost == 1  # more code to compile, for the one whose peers do better
        self.spare = self.workspace + SUMS_ROOM  # room for one tile of distances
        self.panels = self.spare + self.rows * self.block
        self.staged = self.panels + self.block * self.d * self.metric.feature_count

    def groups(self, rows: Range, columns: Range) -> Iterator[Group]:
        """Each few queries against each block of vectors."""
        for column in loop(*columns, self.block):
            width = minimum(columns[1] - column, self.block)
            with when(self.by_pairs.equals(0)):
                self._stage_vectors(column, width)
            for row in loop(*rows, self.rows):
                # The first group fetches the next block of vectors as it goes, so that memory is never idle.
                fetches = (row.equals(rows[0]) & self.component_stride.equals(1)).to(INDEX)
                yield Group(row, minimum(rows[1] - row, self.rows), column, width, fetches)

    def measure(self, group: Group, out: Buffer, stride: Value) -> None:
        """The group's distances. Each query's go to a row of `out`."""
        is_suspect = Variable(constant(0, "i1"))
        for is_staged in branches(self.by_pairs.equals(0)):
            if not is_staged:
                self._measure_pairs(group, out, stride)
                is_suspect.set(1)  # looking through the results afterwards costs less than a test for each pair
                continue
            if self.stages_queries:
                self._stage_queries(group.row, group.height)
            for fills_tile in branches(group.height * 3 > self.rows) if self.rows > 1 else [True]:
                if fills_tile:  # a short group repeats its last query, which stores the same values again
                    self._measure(
                        [minimum(group.height - 1, i) for i in range(self.rows)], group, out, stride, is_suspect
                    )
                else:
                    for i in loop(0, group.height):
                        self._measure([i], group, out, stride, is_suspect)
        if self.may_overflow:
            with when(is_suspect):
                self._mend(group, out, stride)

    def _watch(self, distances: Sequence[Value], is_suspect: Variable) -> None:
        """A sum is finite only if all of its terms are, so one test serves a whole tile."""
        if self.may_overflow:
            width = self.task.isa.register_bytes // 4
            total = functools.reduce(operator.add, distances)
            while total.lanes > width:
                half = total.lanes // 2
                total = total.part(0, half) + total.part(half, half)
            is_suspect.set(is_suspect | self.task.anywhere(~is_finite(total)))

    def _mend(self, group: Group, out: Buffer, stride: Value) -> None:
        first = self.vectors + group.column * self.vector_stride
        vectors = Vectors(first, group.width, self.d, self.vector_stride, self.component_stride)
        for i in loop(0, group.height):
            query = self.queries + (group.row + i) * self.query_stride
            mend_row(self.task, self.metric_name, self.p, query, vectors, out + i * stride)

    def _measure_pairs(self, group: Group, out: Buffer, stride: Value) -> None:
        """One pair at a time, with the lanes along its components."""
        metric, task = self.metric, self.task
        # More registers hide the latency of a sum, and that of lp's long chain where there is room for its constants.
        has_long_chain = self.metric_name == "lp" and task.isa.registers > 16
        task.use_registers(4 if metric.cost <= 3 or has_long_chain else 2)
        for j in loop(0, group.width):
            vector = self.vectors + (group.column + j) * self.vector_stride
            for i in loop(0, group.height):
                query = self.queries + (group.row + i) * self.query_stride
                state = [Variable(task.varying(0)) for _ in range(metric.states)]
                for start, stop in in_blocks(task, state if metric.is_sum else [], self.d, BLOCK_STEPS * task.lanes):
                    for strip in task.strips(stop, start):
                        assign(state, self._lone_step(state, strip.load(query), strip.load(vector)))
                task.write(out + (i * stride + j), metric.final(task.reduce(state, metric.merge)))
        task.lanes = self.lanes

    def _measure(self, rows: Sequence[Value], group: Group, out: Buffer, stride: Value, is_suspect: Variable) -> None:
        metric, d = self.metric, self.d
        features, width = range(metric.feature_count), group.width
        upcoming = self.vectors + (group.column + self.block) * self.vector_stride
        # Plain addresses, or the compiler keeps a counter for each and the inner loop outgrows the decoder.
        planes = [[memory.reinterpret(self._query(group, row, f), "float32") for f in features] for row in rows]
        for start, lanes in self._strips(width):
            states = [[Variable(self.task.varying(0)) for _ in range(metric.states)] for _ in rows]
            for row in rows:  # its stores are far apart, and each would wait for its cache line
                self.task.prefetch(out + (row * stride + start + lanes - 1))
            ahead = Variable(start * d * group.fetches)
            for k in self._steps([part for state in states for part in state]):
                for _ in range(self.per_step):
                    self.task.prefetch(upcoming + ahead)
                    ahead += lanes * group.fetches
                b = [memory.load(self._in_panel(start, k, f), lanes) for f in features]
                for query, state in zip(planes, states, strict=True):
                    a = [memory.load(plane + k).splat(lanes) for plane in query]
                    assign(state, self._step(state, a, b))
            values = [metric.final(state) for state in states]
            for is_whole in branches(width - start >= lanes):
                for row, value in zip(rows, values, strict=True):
                    memory.store(out + (row * stride + start), out.narrow(value), None if is_whole else width - start)
            self._watch(values, is_suspect)

    def _steps(self, sums: Sequence[Variable]) -> Iterator[Value]:
        """Each step along the components. The sums fill the registers, so long ones are set aside in memory."""
        count = ceil_div(self.d, self.per_step)
        if not self.metric.is_sum:
            yield from loop(0, count)
            return
        lanes = sums[0].lanes
        size = len(sums) * lanes
        places = [self.workspace + at for at in range(0, size, lanes)]
        for start in loop(0, count, BLOCK_DEPTH):
            stop = minimum(start + BLOCK_DEPTH, count)
            yield from loop(start, stop)
            with when(count > BLOCK_DEPTH):
                for place, part in zip(places, sums, strict=True):
                    memory.store(place, part)
                totals = self.workspace + size
                set_sums_aside(self.task, self.workspace, totals, size, start.equals(0), stop.equals(count))
                assign(sums, [memory.load(place, lanes) for place in places])

    def _step(self, state: Values, a: Values, b: Values) -> Values:
        return self.metric.step(state, a, b, self.p)

    def _lone_step(self, state: Values, a: Value, b: Value) -> Values:
        metric = self.metric
        if metric.lone_step:
            return metric.lone_step(state, a, b)
        return metric.step(state, metric.features(a), metric.features(b), self.p)

    def _put(self, vector: Value, k: Value, components: Value) -> None:
        """Component k of some vectors. Each vector's components come in order, though some may come again."""
        for f, value in enumerate(self.metric.features(components)):
            memory.store(self._in_panel(vector, k, f), value)

    def _strips(self, width: Value) -> Iterator[tuple[Value, int]]:
        """The start and the lanes of each panel; then of each register in what `_panels_end` leaves."""
        end = self._panels_end(width)
        for start in loop(0, end, self.lanes):
            yield start, self.lanes
        if self.splits_last_panel:
            self.task.use_registers(1)
            for start in loop(end, width, self.task.lanes):
                yield start, self.task.lanes
            self.task.lanes = self.lanes

    def _panels_end(self, width: Value) -> Value:
        """A last panel that is half empty may be left out."""
        return (width + (self.lanes // 2 if self.splits_last_panel else self.lanes) - 1) // self.lanes * self.lanes

    def _in_panel(self, vector: Value, k: Value, feature: int) -> Buffer:
        lane, count = vector % self.lanes, self.metric.feature_count
        return self.panels + (((vector - lane) * self.d + k * self.lanes) * count + feature * self.lanes + lane)

    def _query(self, group: Group, row: Value, feature: int) -> Buffer:
        if self.stages_queries:
            return self.staged + (row * self.metric.feature_count + feature) * self.d
        return self.queries + (group.row + row) * self.query_stride

    def _stage_queries(self, first: Value, height: Value) -> None:
        for i in loop(0, height):
            for strip in self.task.strips(self.d):
                values = self.metric.features(strip.load(self.queries + (first + i) * self.query_stride))
                for f, value in enumerate(values):
                    strip.store(self.staged + (i * len(values) + f) * self.d, value)

    def _stage_vectors(self, first: Value, width: Value) -> None:
        """Lanes past the last vector repeat it, or are 0."""
        d, vectors = self.d, self.vectors
        group = self.task.isa.register_bytes // 4
        for is_row_major in branches(self.component_stride.equals(1)):
            if not is_row_major:
                for k in loop(0, d):
                    component = vectors + (first + k * self.component_stride)
                    for strip in self.task.strips(width):
                        self.task.prefetch(component + (strip.start + _ROWS_AHEAD * self.component_stride))
                        self._put(strip.start, k, strip.load(component))
                continue
            for start in loop(0, maximum(self._panels_end(width), width), group):
                rows = [vectors + (first + minimum(start + i, width - 1)) * self.vector_stride for i in range(group)]
                for step in loop(0, select(d < 4, 0, d), 4):
                    k = minimum(step, d - 4)  # the last four reach back
                    for j, components in enumerate(_transpose([row + k for row in rows])):
                        self._put(start, k + j, components)
                for k in loop(0, select(d < 4, d, 0)):
                    self._put(start, k, vectors.widen(from_elements([memory.load(row + k) for row in rows])))


def _transpose(rows: Sequence[Buffer]) -> list[Value]:
    """Four components of each row, as four vectors across the rows. No shuffle crosses a 128-bit boundary."""
    a, b, c, d = (rows[0].widen(concatenate([memory.load(row, 4) for row in rows[i::4]])) for i in range(4))

    def within_fours(x: Value, y: Value, picks: Sequence[int]) -> Value:
        return shuffle(x, y, [at + pick % 4 + pick // 4 * x.lanes for at in range(0, x.lanes, 4) for pick in picks])

    pairs = [(within_fours(a, b, picks), within_fours(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [within_fours(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

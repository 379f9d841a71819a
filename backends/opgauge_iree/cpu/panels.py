"""The CPU's usual schedule for `dot`.

The right operand is copied into panels that stay in the cache, with one column to a lane. A few rows at a time then run
over each panel with all their states in registers, so nothing is reduced across lanes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.pairs import pairing
from opgauge_iree.cpu.room import Schedule, in_memory, plain_address, strips_along
from opgauge_iree.ir.control import Variable, assign, branches, loop
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.tile import Matrix, Metric, Span, read, up_to
from opgauge_iree.ir.values import Value, concatenate, constant, from_elements, shuffle

CHUNK = 256  # components
_LINES_AHEAD = 12  # The processor predicts no stride that crosses pages.


def register_shape(isa: Isa, metric: Metric) -> tuple[int, int]:
    """Rows and lanes in the registers: as many states as leave room for a panel's row and temporaries."""
    wide = isa.registers // 8
    lanes = wide * isa.register_bytes // 4
    if metric.cost > 16:  # The constants of a polynomial fill the registers, and one row keeps the units busy.
        return 1, lanes if isa.registers > 16 else 2 * lanes
    spare = isa.registers - wide - {1: 2, 2: 3, 3: 4}.get(metric.cost, 6)
    return max(spare // (wide * metric.states), 1), lanes


@dataclass
class PanelSchedule(Schedule):
    def __post_init__(self) -> None:
        self.pairs = pairing(self.task.isa, self.sums.metric, self.a, self.b)
        self.metric = self.pairs.metric if self.pairs else self.sums.metric
        self.height, self.lanes = register_shape(self.task.isa, self.metric)
        self.register = self.task.isa.register_bytes // 4

    def stage(self, chunk: Span) -> None:
        """Fill the panels. Lanes past the last column hold anything."""
        for is_transposed in branches(self.b.is_transposed):
            b = self.pairs.words(self.b, chunk, along_lines=is_transposed) if self.pairs else self.b
            (self._stage_columns if is_transposed else self._stage_rows)(b, self._steps(chunk))

    def add(self, rows: Span, chunk: Span, is_empty: Value) -> None:
        """A short group repeats its last row, into the room past the tile."""
        steps = self._steps(chunk)
        a = self.pairs.words(self.a, chunk, along_lines=True) if self.pairs else self.a
        planes_of = in_memory(self.task, a, rows, steps, self.metric, self.room.left)
        left = [planes_of(rows.clamped(rows.start + i)) for i in range(self.height)]
        for column, lanes in self._panels():
            zero = constant(0, self.room.start.element, lanes)
            states = [[Variable(zero) for _ in range(self.metric.states)] for _ in left]
            panel = memory.reinterpret(self._place(steps, column), self.metric.dtype)
            for k in loop(0, steps.size):
                features = range(self.metric.feature_count)
                right = [memory.load(panel + (k * len(features) + i) * self.lanes, lanes) for i in features]
                for planes, state in zip(left, states, strict=True):
                    own = [memory.load(plane + k).splat(lanes) for plane in planes]
                    assign(state, self.metric.add(state, own, right))
            place = self.columns.start + column
            for replaces in branches(is_empty):
                for i, state in enumerate(states):
                    row = rows.start + i
                    merged = state if replaces else self.metric.merge(self.sums.load(row, place, lanes), state)
                    self.sums.store(row, place, merged)

    def _steps(self, chunk: Span) -> Span:
        return up_to((chunk.size + 1) // 2) if self.pairs else chunk

    def _panels(self) -> Iterator[tuple[Value, int]]:
        """The first column and the lanes of each. A product takes a last one that is half empty by its registers."""
        width = self.columns.size
        is_product = self.metric.cost == 1
        end = (width + (self.lanes // 2 if is_product else self.lanes) - 1) // self.lanes * self.lanes
        for column in loop(0, end, self.lanes):
            yield column, self.lanes
        if is_product:
            for column in loop(end, width, self.register):
                yield column, self.register

    def _place(self, steps: Span, column: Value) -> Buffer:
        """A column's first component. Each step has a line of the panel's lanes for each feature."""
        lane = column % self.lanes
        return self.room.panels + ((column - lane) * steps.size * self.metric.feature_count + lane)

    def _put(self, steps: Span, column: Value, step: Value, components: Value) -> None:
        for i, feature in enumerate(self.metric.features(components)):
            memory.store(self._place(steps, column) + (step * self.metric.feature_count + i) * self.lanes, feature)

    def _stage_rows(self, b: Matrix, steps: Span) -> None:
        for k in loop(*steps):
            line = b.line(k)
            upcoming = b.line(steps.clamped(k + _LINES_AHEAD))
            for strip in strips_along(self.task, b, self.columns, min(self.lanes, 16)):
                if isinstance(upcoming, Buffer):
                    memory.prefetch(upcoming + strip.start)
                self._put(steps, strip.start - self.columns.start, k - steps.start, read(line, strip))

    def _stage_columns(self, b: Matrix, steps: Span) -> None:
        depth = steps.size
        for group in self.columns.pieces(self.register):
            numbers = [group.clamped(group.start + i) for i in range(self.register)]
            if isinstance(b.line(group.start), Buffer):
                lines = [plain_address(b, number, steps.start) for number in numbers]
            else:
                planes_of = in_memory(self.task, b, group, steps, self.metric, self.room.right)
                lines = [planes_of(number)[0] for number in numbers]
            column = group.start - self.columns.start
            whole = depth - depth % 4
            for k in loop(0, whole, 4):
                for i, components in enumerate(_transpose([line + k for line in lines])):
                    self._put(steps, column, k + i, components)
            for k in loop(whole, depth):
                self._put(steps, column, k, lines[0].widen(from_elements([memory.load(line + k) for line in lines])))


def _transpose(rows: Sequence[Buffer]) -> list[Value]:
    """Four components of each row, as four vectors across the rows."""
    return transpose_fours([rows[0].widen(concatenate([memory.load(row, 4) for row in rows[i::4]])) for i in range(4)])


def transpose_fours(vectors: Sequence[Value]) -> list[Value]:
    """Transposes each 4 × 4 square of four vectors, so that no shuffle crosses a 128-bit boundary."""
    a, b, c, d = vectors

    def within_fours(x: Value, y: Value, picks: Sequence[int]) -> Value:
        return shuffle(x, y, [at + pick % 4 + pick // 4 * x.lanes for at in range(0, x.lanes, 4) for pick in picks])

    pairs = [(within_fours(a, b, picks), within_fours(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [within_fours(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

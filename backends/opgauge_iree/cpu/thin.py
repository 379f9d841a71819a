"""The CPU's schedule for a `dot` with few rows, or few columns.

Each element of the right operand is then used so seldom that copying it would cost more than the arithmetic. So it
streams by in its own order.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.room import Schedule, in_memory, strips_along
from opgauge_iree.ir.control import Variable, assign, branches, loop, when
from opgauge_iree.ir.task import Buffer, Strip
from opgauge_iree.ir.tile import Line, Metric, Span, Values, read
from opgauge_iree.ir.values import INDEX, Value, concatenate, constant, select, shuffle

GROUP = 8  # rows
CHEAP = 3  # the cost of a metric whose steps are worth unrolling
_LINES_AHEAD = 12

Planes = Callable[[Value], Sequence[Buffer]]


def chunk_size(rows: Value) -> Value:
    """The components of a group of rows that stay in the L1 cache."""
    return select(rows.equals(1), 4096, constant(512, INDEX))


@dataclass
class ThinSchedule(Schedule):
    def __post_init__(self) -> None:
        self.metric = self.sums.metric
        self.register = self.task.isa.register_bytes // 4
        self.is_cheap = self.metric.cost <= CHEAP

    def add(self, rows: Span, chunk: Span, is_empty: Value) -> None:
        with when(is_empty):
            for row in loop(*rows):
                for column in loop(*self.columns, self.register):
                    self.sums.store(row, column, self._zeros())
        left = in_memory(self.task, self.a, rows, chunk, self.metric, self.room.left)
        for is_transposed in branches(self.b.is_transposed):
            for is_lone in branches(rows.size.equals(1) if self.is_cheap else True):
                if is_transposed:
                    self._add_columns(left, rows, chunk, height=1 if is_lone else 4)
                else:
                    self._add_rows(left, rows, chunk, is_lone)

    def _upcoming(self, number: Value, lines: Span) -> Line:
        return self.b.line(lines.clamped(number + _LINES_AHEAD))

    def _zeros(self) -> Values:
        return [constant(0, self.room.start.element, self.register)] * self.metric.states

    def _add_rows(self, left: Planes, rows: Span, chunk: Span, is_lone: bool) -> None:
        """A few rows of b at a time wait in the registers, while the sums of each row go by."""
        lanes = self.register * (self.task.isa.registers // 8 if self.is_cheap else 1)
        together = 1 if not self.is_cheap else 8 if is_lone else 4
        whole = chunk.stop - chunk.size % together
        for steps, depth in [(Span(chunk.start, whole), together), (Span(whole, chunk.stop), 1)][: 1 + self.is_cheap]:
            for k in loop(*steps, depth):
                lines = [self.b.line(k + i) for i in range(depth)]
                upcoming = [] if is_lone else [self._upcoming(k + i, chunk) for i in range(depth)]
                for strip in strips_along(self.task, self.b, self.columns, lanes):
                    _prefetch(upcoming, strip)
                    right = [self.metric.features(read(line, strip)) for line in lines]
                    for row in [rows.start] if is_lone and self.is_cheap else loop(*rows):
                        state = self.sums.load(row, strip.start, lanes)
                        for i, features in enumerate(right):
                            own = [memory.load(plane + (k - chunk.start + i)).splat(lanes) for plane in left(row)]
                            state = self.metric.add(state, own, features)
                        self.sums.store(row, strip.start, state)

    def _add_columns(self, left: Planes, rows: Span, chunk: Span, height: int) -> None:
        """The lanes run along the components, and are merged at the end. A packed column takes more registers."""
        width = 8 // height if self.is_cheap and self.b.run == 1 else 2
        # A lone row has too few sums to hide their latency, unless the registers of a run each have their own.
        copies = min(max(self.b.run // self.register, 1), 4) if height == 1 else 1
        for column in loop(*self.columns, width):
            lines = [self.b.line(self.columns.clamped(column + j)) for j in range(width)]
            upcoming = [] if height == 1 else [self._upcoming(column + j, self.columns) for j in range(width)]
            for top in loop(*rows, height):
                planes = [left(rows.clamped(top + i)) for i in range(height)]
                states = [
                    [[Variable(zero) for zero in self._zeros()] for _ in range(height * width)] for _ in range(copies)
                ]
                for strip in strips_along(self.task, self.b, chunk, self.register):
                    _prefetch(upcoming, strip)
                    for j, line in enumerate(lines):
                        right = read(line, strip)
                        for at, copy in zip(range(0, strip.lanes, self.register), itertools.cycle(states)):
                            features = self.metric.features(right.part(at, self.register))
                            position = strip.start + at - chunk.start
                            for own, state in zip(planes, copy[j::width], strict=True):
                                values = [memory.load(plane + position, self.register, strip.count) for plane in own]
                                assign(state, self.metric.add(state, values, features))
                totals = _fold(
                    self.metric, [functools.reduce(self.metric.merge, each) for each in zip(*states, strict=True)]
                )
                for i in range(height):
                    own_totals = [total.part(i * width, width) for total in totals]
                    merged = self.metric.merge(self.sums.load(top + i, column, width), own_totals)
                    self.sums.store(top + i, column, merged)


def _prefetch(lines: Sequence[Line], strip: Strip) -> None:
    """With several rows, memory would be idle during much of the arithmetic."""
    for line in lines:
        if isinstance(line, Buffer):
            memory.prefetch(line + strip.start)


def _fold(metric: Metric, states: Sequence[Values]) -> Values:
    """Merge the lanes of each state. Lane i of the result belongs to state i, and all share their shuffles."""

    def halves(first: Values, second: Values, lanes: int) -> Values:
        """Of two states side by side, the even lanes merged with the odd ones."""
        pairs = list(zip(first, second, strict=True))
        even, odd = ([shuffle(a, b, range(parity, 2 * lanes, 2)) for a, b in pairs] for parity in (0, 1))
        return metric.merge(even, odd)

    count = len(states)
    while len(states) > 1 and states[0][0].lanes * len(states) > count:
        states = [halves(a, b, a[0].lanes) for a, b in zip(states[::2], states[1::2], strict=True)]
    if len(states) > 1:  # The registers have fewer lanes than there are states.
        return [concatenate(parts) for parts in zip(*states, strict=True)]
    [state] = states
    while state[0].lanes > count:
        state = halves(state, state, state[0].lanes // 2)
    return state

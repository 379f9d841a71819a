"""Walks along one axis of an array, so that a kernel is written once for rows and for columns."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from opgauge_iree.ir.control import Variable, loop
from opgauge_iree.ir.summation import BLOCK_STEPS, in_blocks
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.values import Operand, Value, minimum
from opgauge_iree.plan import Grid, Plan, Slot


@dataclass(frozen=True)
class Step:
    """The elements that the lanes hold at one point of a walk."""

    strip: Strip
    first: Value
    stride: Value | None
    in_memo: Value  # where their strip begins in the task's own memory
    ahead: Value | int  # from them to those of the next walk

    def place(self, buffer: Buffer, upcoming: bool = False) -> Buffer:
        """Where they lie, for a prefetch."""
        return buffer + (self.first + self.strip.start + (self.ahead if upcoming else 0))

    def load(self, buffer: Buffer) -> Value:
        return self.strip.load_strided(buffer + self.first, self.stride)

    def store(self, buffer: Buffer, value: Value) -> None:
        self.strip.store_strided(buffer + self.first, self.stride, value)

    def remember(self, memo: Buffer, value: Value) -> None:
        self.strip.store(memo + self.in_memo, value)

    def recall(self, memo: Buffer) -> Value:
        return self.strip.load(memo + self.in_memo)


class Walk(ABC):
    """One row with the lanes along it, or some columns with a lane each."""

    is_short = False  # so that a load of what was just stored would wait for it

    @abstractmethod
    def once(self) -> Iterator[Step]:
        """Every element once."""

    @abstractmethod
    def adding_to(self, total: Variable) -> Iterator[Step]:
        """Every element once, for a body that adds to `total`. The sum's error doesn't grow with the axis."""

    def compactly(self) -> AbstractContextManager[None]:
        """As in `Task`."""
        return contextlib.nullcontext()

    def covering(self) -> Iterator[Step]:
        """For the last pass, which may meet an element twice."""
        return self.once()

    def keep(self, step: Step, value: Value, otherwise: Operand) -> Value:
        """Replace what lies past the end of the axis."""
        return value

    def reduce(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """From each lane's part to the whole axis."""
        return value


@dataclass
class _Row(Walk):
    task: Task
    first: Value
    n: Value
    stride: Value | None
    in_memo: Value
    is_short: bool = False

    def _step(self, strip: Strip) -> Step:
        return Step(strip, self.first, self.stride, self.in_memo, self.n)

    def once(self) -> Iterator[Step]:
        return map(self._step, self.task.strips(self.n))

    def adding_to(self, total: Variable) -> Iterator[Step]:
        if self.is_short or total.element == "f64":
            yield from self.once()
            return
        for start, stop in in_blocks(self.task, [total], self.n, BLOCK_STEPS * self.task.lanes):
            yield from map(self._step, self.task.strips(stop, start))

    def compactly(self) -> AbstractContextManager[None]:
        return self.task.compactly()

    def covering(self) -> Iterator[Step]:
        return map(self._step, self.task.covering(self.n))

    def keep(self, step: Step, value: Value, otherwise: Operand) -> Value:
        return step.strip.keep(value, otherwise)

    def reduce(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        return self.task.reduce([value], lambda a, b: [merge(a[0], b[0])])[0]


@dataclass
class _Columns(Walk):
    task: Task
    strip: Strip
    first: Value
    n: Value
    inner: Value

    def once(self) -> Iterator[Step]:
        return self._steps(0, self.n)

    def adding_to(self, total: Variable) -> Iterator[Step]:
        if total.element == "f64":
            yield from self.once()
            return
        for start, stop in in_blocks(self.task, [total], self.n, BLOCK_STEPS):
            yield from self._steps(start, stop)

    def _steps(self, start: Value | int, stop: Value) -> Iterator[Step]:
        width = minimum(self.inner, self.task.most_lanes)
        for i in loop(start, stop):
            in_memo = (self.task.id * self.n + i) * width - self.strip.start
            yield Step(self.strip, self.first + i * self.inner, None, in_memo, self.task.lanes)


def walks(task: Task, count: Value, n: Value, inner: Value | None, piece: Value | None) -> Iterator[Walk]:
    """This task's share. The arguments are those of `Axis`."""
    if inner is not None and piece is not None:
        for slab, start, stop in task.pieces(count, inner, piece):
            for strip in task.covering(stop, start):
                yield _Columns(task, strip, slab * n * inner, n, inner)
        return
    for _, walk in row_walks(task, count, n, inner):
        yield walk


def row_walks(task: Task, count: Value, n: Value, inner: Value | None = None) -> Iterator[tuple[Value, Walk]]:
    """This task's share of some rows, each with its number."""
    task.use_registers(4 if inner is None else 1)
    usual = task.lanes
    for row in task.rows(count, n):
        first = row * n if inner is None else row // inner * inner * n + row % inner
        yield row, _Row(task, first, n, inner, task.id * n, task.lanes < usual)


def walk_over(task: Task, first: Value, n: Value) -> Walk:
    """Any n consecutive elements. Its memo is laid out like the array."""
    return _Row(task, first, n, None, first)


class Axis:
    """How to spread the walks along an axis of x, for a kernel that does `cost` simple operations an element."""

    grid: Grid
    rows: int | None  # how many there are, if the elements of each lie side by side
    arguments: Sequence[Any]  # rows or slabs; the length; the stride, unless it is 1; and for columns, their piece

    def __init__(self, plan: Plan, x: Slot, axis: int, cost: int = 1) -> None:
        axis %= len(x.shape)
        outer, n, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
        self.rows = outer if inner == 1 else None
        if inner == 1 or plan.prefers_strided_rows(n, inner):
            self.grid = plan.grid(outer * inner, n, outer * inner * (n + 64) * cost)
            self.arguments = (outer * inner, n, inner if inner > 1 else None, None)
            self._width = 1
        else:
            piece = plan.column_piece
            self.grid = plan.grid(outer * -(-inner // piece), min(inner, piece), outer * n * (inner + 32) * cost)
            self.arguments = (outer, n, inner, piece)
            self._width = min(inner, plan.most_lanes)
        self._plan = plan
        self._n = n

    def memo(self) -> Slot | None:
        """Room for each task to remember a float for each element of a walk, on a target where that pays."""
        size = self.grid.tasks * self._n * self._width
        return self._plan.scratch("float32", size) if self._plan.remembers else None

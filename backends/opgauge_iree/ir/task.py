"""The machine that kernels are written for.

A launch runs many tasks, and each task has lanes that work in step. On a CPU a task is a thread and its lanes
are vector registers; on a GPU a task is a workgroup and its lanes are threads. A value is either the same in
all lanes (uniform) or has one element for each.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

from opgauge_iree.ir.formats import FLOAT8, NARROW_FLOATS, Formats
from opgauge_iree.ir.tables import look_up_in_words
from opgauge_iree.ir.values import INDEX, Operand, Value, as_value, bits_of, ceil_div, minimum, select

_STORED_AS = {"float64": "f64", "float32": "f32", "float16": "i16", "bfloat16": "i16", **dict.fromkeys(FLOAT8, "i8")}

Merge = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def element_of(dtype: str) -> str:
    """The type in memory. MLIR's integers have no sign."""
    return _STORED_AS.get(dtype) or "i" + dtype.lstrip("uint")


@dataclass(frozen=True)
class Buffer:
    """An array's memory from some element on. `buffer + n` starts n elements later."""

    memory: Value  # what it is depends on the target
    dtype: str
    formats: Formats
    offset: Value | int = 0

    def __add__(self, elements: Value | int) -> Self:
        return replace(self, offset=self.offset + elements)

    @property
    def element(self) -> str:
        return element_of(self.dtype)

    @property
    def itemsize(self) -> int:
        return bits_of(self.element) // 8

    def widen(self, stored: Value) -> Value:
        """Arithmetic is at least float32."""
        if self.dtype in FLOAT8:
            return self.formats.widen_float8(stored, self.dtype)
        return self.formats.widen(stored, self.dtype) if self.dtype in NARROW_FLOATS else stored

    def narrow(self, value: Value) -> Value:
        return self.formats.narrow(value, self.dtype) if self.dtype in NARROW_FLOATS else value.to(self.element)


class Strip(ABC):
    """One element for each lane, from `start` on. Past the end of the data a lane is dead: it reads 0."""

    start: Value
    live: Value | None  # for each lane; None if all are

    def keep(self, value: Value, otherwise: Operand = 0) -> Value:
        return value if self.live is None else select(self.live, value, otherwise)

    def load_strided(self, buffer: Buffer, stride: Value | None) -> Value:
        return (
            self.load(buffer)
            if stride is None
            else self.keep(self.gather(buffer, self.keep(self.positions()) * stride))
        )

    def load_swapped(self, buffer: Buffer) -> Value:
        """Each lane's partner, where the elements 2j and 2j + 1 are a pair. The data must be whole pairs."""
        return self.keep(self.gather(buffer, self.keep(self.positions() ^ 1)))

    def store_strided(self, buffer: Buffer, stride: Value | None, value: Value) -> None:
        if stride is None:
            self.store(buffer, value)
        else:
            self.scatter(buffer, self.positions() * stride, value)

    @abstractmethod
    def positions(self) -> Value:
        """Each lane's own position."""

    @abstractmethod
    def short_positions(self) -> Value:
        """The same in 32 bits, which take fewer instructions."""

    @abstractmethod
    def in_run(self, size: int) -> tuple[Value, "Strip"]:
        """Of a row that is cut into runs of this size: the run that the lanes lie in, and a strip that counts from its
        start. On a CPU the strip must be one whole run.
        """

    @abstractmethod
    def load(self, buffer: Buffer) -> Value: ...

    @abstractmethod
    def store(self, buffer: Buffer, value: Value) -> None: ...

    @abstractmethod
    def gather(self, buffer: Buffer, offsets: Value) -> Value:
        """Each lane's element at its own offset, which must be valid in dead lanes too."""

    @abstractmethod
    def load_picked(self, buffer: Buffer, place: Callable[[Any], Any]) -> Value:
        """Each lane's element at `place(position)`, in a strip that starts at 0 and has no dead lanes.

        `place` must also take Python's integers, so that a CPU can load one whole vector and shuffle it.
        """

    @abstractmethod
    def load_every(self, buffer: Buffer, step: int) -> Value:
        """From the buffer's first element on, for dead lanes too. `step` elements must be there for each lane."""

    @abstractmethod
    def load_where(self, buffer: Buffer, size: Value, offsets: Value, wanted: Value) -> Value:
        """From a buffer of that size, by 32-bit offsets that are often consecutive. Unwanted lanes are 0."""

    @abstractmethod
    def scatter(self, buffer: Buffer, offsets: Value, value: Value) -> None: ...

    @abstractmethod
    def load_words(self, buffer: Buffer, count: Value) -> Value:
        """`count` narrow integers as little-endian 32-bit words, one for each lane, padded with zeros."""

    @abstractmethod
    def store_interleaved(self, buffer: Buffer, values: Sequence[Value]) -> None:
        """Each lane stores its `values` side by side, in a buffer of a 16-bit dtype."""


class Task(ABC):
    id: Value
    count: Value  # of tasks in the launch
    piece: int  # how many elements of a long row make one item of work
    lanes: int  # on a GPU, at most
    most_lanes: int  # with the usual registers, on any instruction set
    fuses = True  # whether a·b + c is one instruction, whose product can't overflow on its own
    widest = "f32"  # the widest floats that every device of the target has

    def use_registers(self, count: int, itemsize: int = 4) -> None:  # noqa: B027 - a GPU has no such choice
        """How wide a CPU's lanes should be."""

    @abstractmethod
    def items(self, total: Value) -> Iterator[Value]:
        """This task's share of `total` independent items."""

    @abstractmethod
    def strips(self, stop: Value, start: Value | int = 0) -> Iterator[Strip]: ...

    def covering(self, stop: Value, start: Value | int = 0) -> Iterator[Strip]:
        """Like `strips`, for work that may be done twice: the last strip can reach back, and so need no mask."""
        return self.strips(stop, start)

    def fitted(self, length: Value) -> Iterator[None]:
        """Run the body once, with no more lanes than suit rows of this length."""
        yield

    @abstractmethod
    def varying(self, value: Operand, element: str = "f32") -> Value:
        """A starting value for each lane."""

    @abstractmethod
    def reduce(self, state: Sequence[Value], merge: Merge) -> Sequence[Value]:
        """Merge the states of all lanes into a uniform one."""

    @abstractmethod
    def read(self, buffer: Buffer) -> Value:
        """The buffer's first element, uniform."""

    @abstractmethod
    def write(self, buffer: Buffer, value: Value) -> None:
        """Store a uniform value as the buffer's first element."""

    @abstractmethod
    def byte_table(self, table: Buffer) -> Callable[[Value], Value]:
        """A function that looks bytes up in a table of 256."""

    @abstractmethod
    def anywhere(self, condition: Value) -> Value:
        """Whether it holds in any lane that works in step with this one, so that all can take a branch together."""

    def look_up(self, table: Sequence[int], index: Value) -> Value:
        """In a table of 16 signed bytes. `index` is a CPU's vector of 32 bytes, or a GPU thread's 32-bit integer."""
        return look_up_in_words(table, index)

    def compactly(self) -> AbstractContextManager[None]:
        """For a path that is seldom taken: strips make little code, rather than fast code."""
        return contextlib.nullcontext()

    def as_written(self, value: Value) -> Value:
        """Keep a float from being rearranged into the arithmetic that follows."""
        return value

    def prefetch(self, buffer: Buffer) -> None:  # noqa: B027 - only a hint
        """The lanes' worth of elements here will be read soon."""

    def sum(self, value: Value) -> Value:
        return self.reduce([value], lambda a, b: [a[0] + b[0]])[0]

    def rows(self, count: Value, length: Value) -> Iterator[Value]:
        """This task's share of some rows that are each reduced."""
        for _ in self.fitted(length):
            yield from self.items(count)

    def pieces(self, rows: Value, length: Value, size: Value | int = 0) -> Iterator[tuple[Value, Value, Value]]:
        """This task's share of all rows, cut into pieces: the row, and each piece's start and stop."""
        size = as_value(size if isinstance(size, Value) else size or self.piece, INDEX)
        per_row = ceil_div(length, size)
        for item in self.items(rows * per_row):
            row = item // per_row
            start = (item - row * per_row) * size
            yield row, start, minimum(start + size, length)

    def elements(self, rows: Value, length: Value) -> Iterator[tuple[Value, Strip]]:
        """This task's share of a matrix of independent elements."""
        for row, start, stop in self.pieces(rows, length):
            for strip in self.covering(stop, start):
                yield row, strip

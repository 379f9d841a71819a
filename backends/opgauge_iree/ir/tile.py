"""A tile is a rectangle of results that one task holds close at hand: in a CPU's cache, or in a GPU's registers.

Its `dot` multiplies parts of two matrices. That is all that a kernel needs to know, and each target implements it once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from opgauge_iree.ir.control import Variable, branches, loop
from opgauge_iree.ir.task import Buffer, Strip, Task, element_of
from opgauge_iree.ir.values import INDEX, Operand, Value, as_value, minimum

Values = Sequence[Value]
Line = Buffer | Callable[[Strip], Value]  # It lies in memory, or a function computes it, with 0 in dead lanes.


class Span(NamedTuple):
    start: Value
    stop: Value

    @property
    def size(self) -> Value:
        return self.stop - self.start

    def pieces(self, size: Value | int) -> Iterator["Span"]:
        for start in loop(self.start, self.stop, size):
            yield Span(start, minimum(start + size, self.stop))

    def piece(self, number: Value, size: Value | int) -> "Span":
        start = self.start + number * size
        return Span(start, minimum(start + size, self.stop))

    def clamped(self, position: Value) -> Value:
        """A position past the end becomes the last one."""
        return minimum(position, self.stop - 1)


def up_to(stop: Value) -> Span:
    return Span(as_value(0, INDEX), stop)


@dataclass(frozen=True)
class Matrix:
    """An operand of `dot`, which is read in lines. A line is a row, or a column if the matrix is transposed."""

    line: Callable[[Value], Line]
    dtype: str  # It can hold every element exactly.
    is_transposed: Value | bool = False  # Only the right operand may be.
    run: int = 1  # A packed line is read in runs of so many elements,
    block: int = 1  # and its layout repeats after so many.


def read(line: Line, strip: Strip) -> Value:
    return strip.load(line) if isinstance(line, Buffer) else line(strip)


def as_it_is(x: Value) -> Values:
    return [x]


@dataclass(frozen=True)
class Metric:
    """What `dot` does with a row and a column, if that isn't their inner product.

    A state starts as `states` zeros, takes a `step` for each pair of components, and has a `final` value. A step gets
    the `features` of both components, which a tile computes only once, and the exponent `p`. A pair of zeros must leave
    the state as it is, so that tiles may be padded with them.
    """

    step: Callable[[Values, Values, Values, Operand], Values]
    cost: int  # vector instructions in a step, roughly
    states: int = 1
    merge: Callable[[Values, Values], Values] = lambda s, t: [a + b for a, b in zip(s, t, strict=True)]
    final: Callable[[Values], Value] = lambda state: state[0]
    features: Callable[[Value], Values] = as_it_is
    feature_count: int = 1
    p: Operand = 0
    dtype: str = "float32"
    sign: int = 1  # the factor that makes the best value the smallest
    is_sum: bool = True  # whether each state is a sum of floats
    needs_subnormals: bool = False  # whether a subnormal on the way can decide a normal result

    def add(self, state: Values, a: Values, b: Values) -> Values:
        return self.step(state, a, b, self.p)


PRODUCT = Metric(lambda state, a, b, p: [state[0] + a[0] * b[0]], cost=1, sign=-1)
INTEGER_PRODUCT = replace(PRODUCT, dtype="int32", is_sum=False)


class Row(NamedTuple):
    """One row of a tile. On a GPU a row past the tile's end repeats the last one, and so stores the same values."""

    number: Value  # in the whole matrix
    slot: int = 0  # among a GPU thread's own rows


class RowValues(Protocol):
    """One float for each row of a tile."""

    def __getitem__(self, row: Row) -> Value: ...

    def __setitem__(self, row: Row, value: Value) -> None: ...


class TileSize(ABC):
    """The largest rows and columns of a kernel's tiles. A plan chooses them."""

    rows: Value | int
    columns: Value | int

    @abstractmethod
    def tile(self, task: Task, rows: Span, columns: Span, metric: Metric = PRODUCT) -> "Tile":
        """A tile over these rows and columns of a matrix. Neither may be empty."""


class Tile(ABC):
    rows: Span
    columns: Span
    metric: Metric

    @abstractmethod
    def dot(self, a: Matrix, b: Matrix, depth: Span) -> Iterator[Row]:
        """Become a·b over these components, and give each row once it is whole."""

    @abstractmethod
    def add_dot(self, a: Matrix, b: Matrix, depth: Span) -> None: ...

    @abstractmethod
    def each_row(self) -> Iterator[Row]: ...

    @abstractmethod
    def strips(self) -> Iterator[Strip]:
        """Along any of its rows."""

    @abstractmethod
    def __getitem__(self, place: tuple[Row, Strip]) -> Value:
        """Dead lanes hold anything."""

    @abstractmethod
    def __setitem__(self, place: tuple[Row, Strip], value: Value) -> None: ...

    @abstractmethod
    def reduce(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """Merge the lanes along one row."""

    @abstractmethod
    def row_values(self) -> RowValues: ...

    @abstractmethod
    def as_matrix(self) -> Matrix:
        """The tile as the left operand of another's `dot`."""

    # The rest work on single elements. They make little code, for what is done seldom.

    @abstractmethod
    def each_column(self) -> Iterator[Value]: ...

    @abstractmethod
    def element(self, line: Line, position: Value, run: int = 1) -> Value: ...

    @abstractmethod
    def write(self, buffer: Buffer, value: Value) -> None: ...

    def components(self, a: Matrix, b: Matrix, row: Value, column: Value, k: Value) -> tuple[Value, Value]:
        """Component k of a's row and of b's column. With a's read before the branch, a NaN was lost on llvmpipe."""
        right = Variable(as_value(0, element_of(self.metric.dtype)))
        for is_transposed in branches(b.is_transposed):
            line, position = (column, k) if is_transposed else (k, column)
            right.set(self.element(b.line(line), position, b.run))
        return self.element(a.line(row), k), right.get()

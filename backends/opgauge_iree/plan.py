"""A call as a list of launches. Planning needs only shapes and strides, and no compiler."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opgauge import DTYPES, Array, Inputs
from opgauge_iree.ir.tile import PRODUCT, Metric
from opgauge_iree.records import Fixed, Record, built, leaves, with_leaves


def span(shape: Sequence[int], strides: Sequence[int], item: int = 1) -> int:
    """From the first element to past the last, gaps included, in the unit of the strides."""
    return 0 if 0 in shape else item + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Slot:
    """One array of a call: an input, an output, a constant or scratch memory. Strides count elements."""

    index: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def span(self) -> int:
        """In bytes."""
        return span(self.shape, self.strides) * self.itemsize


Argument = Slot | int | float | Record | Fixed | None


@dataclass(frozen=True)
class Program:
    """What is compiled: a kernel function, the types of its arguments, and its compile-time options."""

    kernel: Callable[..., None]
    types: tuple[Any, ...]  # the arguments, with a dtype for each buffer, and "index" or "f32" for each number
    options: tuple[tuple[str, Any], ...]
    keeps_subnormals: bool = False  # on a target that would otherwise flush them, and has the choice

    @property
    def leaves(self) -> list[str]:
        """The types of what is passed at run time."""
        return [type for argument in self.types for type in leaves(argument)]

    def arguments(self, take: Callable[[str], Any]) -> list[Any]:
        """For the kernel. `take` gives the next buffer or number, from its type."""
        return [built(with_leaves(argument, take)) for argument in self.types]

    @property
    def name(self) -> str:
        """Its key in the cache and in a bundle. The words are for people, and the digest tells all programs apart."""
        dtypes = dict.fromkeys(type for type in self.leaves if type in DTYPES)
        options = [f"{key}_{value}" for key, value in self.options]
        whole = repr(
            (self.kernel.__module__, self.kernel.__qualname__, self.types, self.options, self.keeps_subnormals)
        )
        digest = hashlib.sha256(whole.encode()).hexdigest()[:12]
        return "_".join([self.kernel.__name__.strip("_"), *map(str, dtypes), *options, digest])


class Grid(NamedTuple):
    tasks: int
    lanes: int = 0  # of each task, on a target where that is chosen at run time


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: Grid
    arguments: tuple[Slot | int | float, ...]


@dataclass(frozen=True)
class Product:
    """The sizes of `count` products of m by `depth` and `depth` by n, for which a target chooses tiles."""

    count: int
    m: int
    n: int
    depth: int
    is_transposed: bool  # the right operand
    metric: Metric = PRODUCT

    @property
    def work(self) -> int:
        """In simple operations."""
        return self.count * (self.m * self.metric.cost + 4) * (self.n + 4) * (self.depth + 4) // 4


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    size: Record | Fixed  # The kernel gets it as a `TileSize`.

    def count(self, m: int, n: int) -> int:
        return -(-m // self.rows) * -(-n // self.columns)


class Plan(ABC):
    """Collects the launches of one call. A target's subclass says how work is spread, and has its schedules."""

    piece: int  # as in Task
    most_lanes: int
    column_piece: int  # how many columns make one item of work, where each lane walks down one
    enough_tiles: int  # to keep a large device busy
    precision: Sequence[str] = ()  # the levels that the user allows
    remembers: bool  # whether a task should store a costly value and read it back, rather than compute it twice

    def __init__(self, names: Sequence[str], arrays: Inputs) -> None:
        self.launches: list[Launch] = []
        self.constants: list[tuple[Slot, Array]] = []
        self.scratches: list[Slot] = []
        self.arrays = [None if a is None else _slot(i, names[i], a) for i, a in enumerate(arrays)]
        # The positions of the arrays that aren't C-contiguous, until a kernel takes their `strides`.
        self.unreadable = {i for i, a in enumerate(arrays) if a is not None and not a.flags.c_contiguous}
        self.copied: set[int] = set()  # and of those for which the plan has a contiguous copy in mind
        self._next = len(arrays)

    @abstractmethod
    def grid(self, items: int, width: int, work: int) -> Grid:
        """How to share `items` that each have `width` elements for the lanes, and `work` simple operations in all."""

    @abstractmethod
    def prefers_strided_rows(self, height: int, width: int) -> bool:
        """Whether lanes should run down the columns of such a slab, rather than take a column each."""

    @abstractmethod
    def tiling(self, product: Product) -> Tiling: ...

    @abstractmethod
    def chained_tilings(self, first: Product, width: int) -> tuple[Tiling, Tiling]:
        """For a product whose every tile is at once multiplied by a matrix of this width. Both have the same rows."""

    @abstractmethod
    def tile_grid(self, tiling: Tiling, tiles: int, work: int) -> Grid: ...

    @abstractmethod
    def search(self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, indices: Slot) -> None: ...

    def multiply_codes(self, product: Product, x: Slot, blocks: Slot, y: Slot, format: str) -> bool:
        """Plan a quantized product in integers, if that is faster here than a tile of floats. Gives whether it did."""
        return False

    @abstractmethod
    def row_piece(self, rows: int, length: int) -> int:
        """How much of a row one task should reduce: all of it, unless too few rows would leave the device idle."""

    def launch(
        self,
        kernel: Callable[..., None],
        grid: Grid,
        *arguments: Argument,
        keep_subnormals: bool = False,
        **options: Any,
    ) -> None:
        if grid.tasks:
            types = tuple(with_leaves(argument, _type_of) for argument in arguments)
            program = Program(kernel, types, tuple(options.items()), keep_subnormals)
            self.launches.append(Launch(program, grid, tuple(leaf for each in arguments for leaf in leaves(each))))

    def elementwise_grid(self, rows: int, length: int, cost: int = 1) -> Grid:
        """For a kernel that goes through `Task.elements`."""
        return self.grid(rows * -(-length // self.piece), min(length, self.piece), rows * length * cost)

    def constant(self, array: Array) -> Slot:
        self.constants.append((slot := _slot(self._next, "constant", array), array))
        self._next += 1
        return slot

    def scratch(self, dtype: str, size: int) -> Slot:
        self.scratches.append(Slot(self._next, "scratch", dtype, (size,), (1,)))
        self._next += 1
        return self.scratches[-1]

    def strides(self, matrix: Slot, column_major: bool = False) -> tuple[int, int]:
        """A matrix's strides, for a kernel that takes them. Every other array is copied unless it is C-contiguous."""
        (rows, columns), (down, across) = matrix.shape, matrix.strides
        down, across = down if rows > 1 else columns, across if columns > 1 else 1
        if min(down, across) >= 0 and (across == 1 or (column_major and (down == 1 or rows == 1))):
            self.unreadable.discard(matrix.index)
        return (down, across) if matrix.size else (columns, 1)


def _type_of(argument: Slot | int | float) -> str:
    return argument.dtype if isinstance(argument, Slot) else "f32" if isinstance(argument, float) else "index"


def _slot(index: int, name: str, array: Array) -> Slot:
    # A stride that isn't a whole number of elements becomes -1, which no kernel takes.
    strides = tuple(-1 if stride % array.itemsize else stride // array.itemsize for stride in array.strides)
    return Slot(index, name, array.dtype.name, array.shape, strides)

"""A call as a list of launches. Planning needs only shapes and strides, and no compiler."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opgauge import DTYPES, Array, Inputs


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


Argument = Slot | int | float | None


@dataclass(frozen=True)
class Program:
    """What is compiled: a kernel function, the types of its arguments, and its compile-time options."""

    kernel: Callable[..., None]
    types: tuple[str | None, ...]  # a dtype for a buffer, "index", "f32", or None if it is absent
    options: tuple[tuple[str, Any], ...]
    keeps_subnormals: bool = False  # on a target that would otherwise flush them, and has the choice

    @property
    def name(self) -> str:
        """Its key in the cache and in a bundle. The words are for people, and the digest tells all programs apart."""
        dtypes = dict.fromkeys(type for type in self.types if type in DTYPES)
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


class Plan(ABC):
    """Collects the launches of one call. A target's subclass says how work is spread, and has its schedules."""

    piece: int  # as in Task
    most_lanes: int
    column_piece: int  # how many columns make one item of work, where each lane walks down one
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
    def pairwise(
        self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, pairs: Slot | None = None
    ) -> None:
        """With `pairs`, the slots are the first of dense stacks, and row i names the two that make out[i]."""

    @abstractmethod
    def search(self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, indices: Slot) -> None: ...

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
        types = [
            a.dtype if isinstance(a, Slot) else None if a is None else "f32" if isinstance(a, float) else "index"
            for a in arguments
        ]
        if grid.tasks:
            program = Program(kernel, tuple(types), tuple(options.items()), keep_subnormals)
            self.launches.append(Launch(program, grid, tuple(a for a in arguments if a is not None)))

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


def _slot(index: int, name: str, array: Array) -> Slot:
    # A stride that isn't a whole number of elements becomes -1, which no kernel takes.
    strides = tuple(-1 if stride % array.itemsize else stride // array.itemsize for stride in array.strides)
    return Slot(index, name, array.dtype.name, array.shape, strides)

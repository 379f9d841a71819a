"""What all products and distances share: operands with strides, the walk over tiles, and the stores."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from opgauge_iree.ir.control import Variable, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.tile import PRODUCT, Matrix, Metric, Row, Tile, TileSize, up_to
from opgauge_iree.ir.values import Value, any_lane, ceil_div, select
from opgauge_iree.kernels.metrics import METRICS
from opgauge_iree.kernels.overflow import may_overflow, remeasured
from opgauge_iree.plan import Argument, Plan, Product, Slot
from opgauge_iree.records import Record, record

_ROWS_AHEAD = 6  # whose memory is fetched while a row is stored


@dataclass(frozen=True)
class Strided:
    """A matrix in memory, with gaps between its lines."""

    elements: Buffer
    start: Value
    stride: Value
    is_transposed: Value | None = None

    def matrix(self, offset: Value | int = 0) -> Matrix:
        first = self.elements + (self.start + offset)
        is_transposed = False if self.is_transposed is None else self.is_transposed.differs(0)
        return Matrix(lambda number: first + number * self.stride, self.elements.dtype, is_transposed)


def rows_of(plan: Plan, matrix: Slot, first: int = 0) -> Record:
    """A left operand, from some row on."""
    stride, _ = plan.strides(matrix)
    return record(Strided, elements=matrix, start=first * stride, stride=stride)


def columns_of(plan: Plan, vectors: Slot, first: int = 0) -> Record:
    """A right operand whose columns are these vectors, from some vector on."""
    down, across = plan.strides(vectors, column_major=True)
    stride = down if across == 1 else across
    return record(Strided, elements=vectors, start=first * down, stride=stride, is_transposed=int(across == 1))


@dataclass(frozen=True)
class Tiles:
    """The tiles of `count` results of m by n."""

    size: TileSize
    count: Value
    m: Value
    n: Value
    depth: Value

    def share(self, task: Task, metric: Metric = PRODUCT) -> Iterator[tuple[Value, Tile]]:
        """This task's tiles, each with the number of its matrix."""
        across = ceil_div(self.n, self.size.columns)
        per_matrix = ceil_div(self.m, self.size.rows) * across
        for item in task.items(self.count * per_matrix):
            place = item % per_matrix
            rows = up_to(self.m).piece(place // across, self.size.rows)
            columns = up_to(self.n).piece(place % across, self.size.columns)
            yield item // per_matrix, self.size.tile(task, rows, columns, metric)


def launch_tiles(
    plan: Plan, kernel: Callable[..., None], product: Product, *arguments: Argument, **options: str
) -> None:
    """The kernel gets its `Tiles` before the arguments."""
    if product.count * product.m * product.n:
        tiling = plan.tiling(product)
        tiles = record(Tiles, size=tiling.size, count=product.count, m=product.m, n=product.n, depth=product.depth)
        grid = plan.tile_grid(tiling, product.count * tiling.count(product.m, product.n), product.work)
        plan.launch(kernel, grid, tiles, *arguments, keep_subnormals=product.metric.needs_subnormals, **options)


def metric_named(name: str, p: Value) -> Metric:
    return replace(METRICS[name], p=p)


@dataclass(frozen=True)
class Dot:
    """The results of one tile, with a bias for each row if there is one."""

    task: Task
    tile: Tile
    a: Matrix
    b: Matrix
    depth: Value
    metric: str = "inner_product"
    bias: Buffer | None = None

    def store(self, out: Buffer, stride: Value) -> None:
        for _ in self.stored_rows(lambda row: out + row * stride):
            pass

    def stored_rows(self, out: Callable[[Value], Buffer]) -> Iterator[Row]:
        tile = self.tile
        for row in tile.dot(self.a, self.b, up_to(self.depth)):
            checksum = Variable(self.task.varying(0))  # It is finite only if all the results are.
            for strip in tile.strips():
                self.task.prefetch(out(row.number + _ROWS_AHEAD) + strip.start)
                result = self._biased(row, tile[row, strip])
                strip.store(out(row.number), result)
                checksum += strip.keep(result)
            if may_overflow(self.metric, self.a.dtype):
                with when(any_lane(~is_finite(checksum))):
                    self._mend(row, out(row.number))
            yield row

    def _biased(self, row: Row, result: Value) -> Value:
        return result if self.bias is None else result + self.task.read(self.bias + row.number)

    def _mend(self, row: Row, out: Buffer) -> None:
        """Measure again those of a row's results that aren't finite."""
        for column in self.tile.each_column():
            with when(~is_finite(first := self.tile.element(out, column))):
                components = functools.partial(self.tile.components, self.a, self.b, row.number, column)
                again = self._biased(
                    row, remeasured(self.task, self.metric, components, self.depth, self.tile.metric.p)
                )
                self.tile.write(out + column, select(again.equals(again), again, first))

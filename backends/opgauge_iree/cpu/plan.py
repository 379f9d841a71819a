"""How a call is spread over a CPU's threads and caches."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from opgauge import Inputs
from opgauge_iree.cpu import codes, panels, search, thin
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.room import BEFORE_PANELS, MOST_ROWS
from opgauge_iree.cpu.task import MOST_LANES, PIECE
from opgauge_iree.cpu.tile import LONG, CpuTileSize
from opgauge_iree.kernels.metrics import METRICS
from opgauge_iree.kernels.products import columns_of, rows_of
from opgauge_iree.plan import Grid, Plan, Product, Slot, Tiling
from opgauge_iree.records import record

_WORK_PER_THREAD = 1 << 17  # simple operations that take about as long as waking a thread
_TASKS_PER_THREAD = 4  # so that a thread that starts late takes fewer
_MOST_TILE_TASKS = 1024
# The panels and a tile fit in an L2 cache of 512 KiB together, and a thin tile in any L1 cache.
_PANEL_WORDS = 32 << 10
_TILE_WORDS = 48 << 10
_THIN_WORDS = 4 << 10
_MOST_COLUMNS = 512
_GROUPS = 12  # rows that make whole groups in the registers, for most metrics
_FEWEST_ROWS = 48  # that are worth the copies of their panels
_CHAINED_ROWS = 192
_CHAINED_COLUMNS = 256


class CpuPlan(Plan):
    piece, most_lanes, column_piece, remembers = PIECE, MOST_LANES, 256, True
    enough_tiles = 16

    def __init__(self, names: Sequence[str], arrays: Inputs, isa: Isa, threads: int) -> None:
        super().__init__(names, arrays)
        self.isa = isa
        self.threads = threads

    def _threads_for(self, work: int) -> int:
        return max(min(self.threads, work // _WORK_PER_THREAD), 1)

    def grid(self, items: int, width: int, work: int) -> Grid:
        threads = self._threads_for(work)
        return Grid(min(items, threads * _TASKS_PER_THREAD if threads > 1 else 1))

    def prefers_strided_rows(self, height: int, width: int) -> bool:
        return width < 4 and height > 256

    def row_piece(self, rows: int, length: int) -> int:
        # Not by the number of threads, so that results don't depend on it.
        return 4 * PIECE if rows < 64 or length > 64 * PIECE else length

    def tiling(self, product: Product) -> Tiling:
        rows, columns = self._tile_shape(product)
        threads = self._threads_for(product.work)
        # Each tile copies its own panels, so the columns are shared out first. None of this changes a result.
        while threads > 1 and product.count * -(-product.m // rows) * -(-product.n // columns) < 3 * threads:
            if columns > MOST_LANES and not _streams_rows(product, columns, threads):
                columns = _evenly(product.n, columns - MOST_LANES, MOST_LANES)
            elif rows > _FEWEST_ROWS:
                rows = _evenly(product.m, rows - _GROUPS, _GROUPS)
            else:
                break
        return self._tilings(rows, (product, columns))[0]

    def chained_tilings(self, first: Product, width: int) -> tuple[Tiling, Tiling]:
        rows = _evenly(first.m, _CHAINED_ROWS, _GROUPS)
        columns = _evenly(first.n, _CHAINED_COLUMNS, MOST_LANES)
        first = replace(first, n=max(first.n, MOST_LANES))  # Few columns alone don't make it thin.
        second = replace(first, n=width, depth=columns, is_transposed=False)
        inner, outer = self._tilings(rows, (first, columns), (second, _evenly(width, 2 * panels.CHUNK, MOST_LANES)))
        return inner, outer

    def tile_grid(self, tiling: Tiling, tiles: int, work: int) -> Grid:
        return Grid(min(tiles, _MOST_TILE_TASKS if self._threads_for(work) > 1 else 1))

    def search(self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, indices: Slot) -> None:
        if not out.size:
            return
        (m, places), (n, d) = out.shape, vectors.shape
        k = max(min(places, n), 1)
        product = Product(1, m, n, d, self.strides(vectors, column_major=True)[1] == 1, METRICS[metric])
        rows, columns = self._tile_shape(product)
        threads = self._threads_for(product.work)
        # Each split fills heaps of its own, which is wasted work unless it has many more than k vectors.
        splits = threads if n >= 256 * k * threads or m < _GROUPS * threads else 1
        if splits < threads:
            rows = min(rows, _evenly(-(-m // threads), rows, _GROUPS))
        [tiling] = self._tilings(rows, (product, columns))
        heaps = record(search.Heaps, entries=self.scratch("int64", splits * m * k), splits=splits, m=m, k=k)
        grid = self.tile_grid(tiling, -(-m // rows) * splits, product.work)
        arguments = tiling.size, heaps, rows_of(self, queries), columns_of(self, vectors), n, d, p
        self.launch(search.search, grid, *arguments, metric=metric, keep_subnormals=product.metric.needs_subnormals)
        grid = self.grid(m, k, m * (256 * splits * k + places))
        self.launch(search.finish_search, grid, heaps, out, indices, places, float(product.metric.sign))

    def multiply_codes(self, product: Product, x: Slot, blocks: Slot, y: Slot, format: str) -> bool:
        return codes.plan_product(self, self.isa, self.threads, product, (x, blocks, y), format)

    def _tile_shape(self, product: Product) -> tuple[int, int]:
        """The largest that stays in the caches."""
        metric = product.metric
        if not _is_thin(product):
            most_columns = _PANEL_WORDS // (min(product.depth + 1, panels.CHUNK) * metric.feature_count)
            columns = _evenly(product.n, min(most_columns, _MOST_COLUMNS), MOST_LANES)
            return _evenly(product.m, min(_TILE_WORDS // (columns * metric.states), MOST_ROWS), _GROUPS), columns
        rows = min(product.m, _FEWEST_ROWS)
        return rows, _evenly(product.n, _THIN_WORDS // (min(rows, thin.GROUP) * metric.states), MOST_LANES)

    def _tilings(self, rows: int, *tiles: tuple[Product, int]) -> list[Tiling]:
        """For the tiles of one kernel, given each one's product and columns. They share their panels."""
        panel_words = [
            0 if _is_thin(product) else columns * min(product.depth, panels.CHUNK) * product.metric.feature_count
            for product, columns in tiles
        ]
        # A long sum has a second tile, for what it sets aside.
        tile_words = [
            (rows + thin.GROUP) * columns * product.metric.states * (1 + (product.depth > LONG))
            for product, columns in tiles
        ]
        *starts, share = itertools.accumulate(tile_words, initial=BEFORE_PANELS + max(panel_words))
        scratch = self.scratch("float32", self.threads * share)
        shared = functools.partial(record, CpuTileSize, rows=rows, scratch=scratch, share=share)
        return [
            Tiling(rows, columns, shared(columns=columns, start=start, is_thin=int(_is_thin(product))))
            for (product, columns), start in zip(tiles, starts, strict=True)
        ]


def _is_thin(product: Product) -> bool:
    """Whether panels would cost more than they save. That changes the order of sums, so threads play no part in it."""
    has_few_rows = product.m <= (thin.GROUP if product.metric.cost <= thin.CHEAP else 2)
    if product.is_transposed:
        return (has_few_rows or product.n <= 4) and product.depth >= 16
    return has_few_rows


def _streams_rows(product: Product, columns: int, threads: int) -> bool:
    """Memory is slow to give a short piece of each row, so such a product makes only one tile for each thread."""
    return _is_thin(product) and not product.is_transposed and product.count * -(-product.n // columns) >= threads


def _evenly(total: int, most: int, unit: int) -> int:
    """The size of about equal pieces of a total: a whole number of units, and no more than `most` if it can be."""
    most = max(most // unit, 1) * unit
    pieces = max(-(-total // most), 1)
    return max(-(-total // (pieces * unit)), 1) * unit

"""How a call is spread over a GPU's workgroups."""

from collections.abc import Sequence
from dataclasses import replace

from opgauge import Inputs
from opgauge_iree.gpu.selection import merge_tile, sort_best
from opgauge_iree.gpu.task import PIECE, THREADS
from opgauge_iree.gpu.tile import ACROSS, DOWN, GpuTileSize
from opgauge_iree.kernels.distances import measure
from opgauge_iree.kernels.metrics import METRICS
from opgauge_iree.plan import Grid, Plan, Product, Slot, Tiling
from opgauge_iree.records import Fixed

# Workgroups stride over any more work. This many fill the largest GPU, and are few enough for the specs' cases
# to give a workgroup a second row, which is when a missing barrier shows.
MAX_GROUPS = 4096
_SORTED_OUTRIGHT = 256  # so few candidates need no selection first
_TINY = 64  # elements of one product in a stack
_LONGEST_TINY = 4096  # One thread takes all of its terms.
_THIN = 16  # So few rows or columns would leave most of a large tile empty.
_MIB, _GIB = 1 << 20, 1 << 30


def search_tile(device_bytes: int, m: int, n: int, d: int, element_bytes: int) -> tuple[int, int]:
    """Faiss's rule for the queries and vectors in one tile of a search."""
    budget = 512 * _MIB if device_bytes <= 4 * _GIB else 768 * _MIB if device_bytes <= 8 * _GIB else _GIB
    preferred_rows = 1024 if d <= 32 else 512
    return min(preferred_rows, m), min(budget // (2 * element_bytes) // preferred_rows, n)


class GpuPlan(Plan):
    piece, most_lanes, column_piece, remembers = PIECE, THREADS, THREADS, False
    enough_tiles = 512

    def __init__(self, names: Sequence[str], arrays: Inputs, device_bytes: int, buffer_bytes: int) -> None:
        super().__init__(names, arrays)
        self.device_bytes = device_bytes
        self.buffer_bytes = buffer_bytes

    def grid(self, items: int, width: int, work: int) -> Grid:
        team = min(1 << max(width - 1, 0).bit_length(), THREADS)
        return Grid(min(-(-items * team // THREADS), MAX_GROUPS), team)

    def row_piece(self, rows: int, length: int) -> int:
        return 16 * PIECE

    def prefers_strided_rows(self, height: int, width: int) -> bool:
        return height > max(16 * width, THREADS)

    def tiling(self, product: Product) -> Tiling:
        if product.metric.cost > 1:  # One size is enough for the distances, each of which compiles on its own.
            return _tiling(32, 64, 16 // product.metric.feature_count)
        if product.count > 1 and product.m * product.n <= _TINY and product.depth <= _LONGEST_TINY:
            return _tiling(1, 1, 1)
        return _tiling(DOWN, ACROSS, 64) if min(product.m, product.n) <= _THIN else _tiling(64, 64, 16)

    def chained_tilings(self, first: Product, width: int) -> tuple[Tiling, Tiling]:
        """They fit in the 16 KiB of shared memory that Vulkan guarantees."""
        if first.m <= _THIN:
            return _tiling(DOWN, 32, 16), _tiling(DOWN, 128, 16)
        return _tiling(32, 32, 16), _tiling(32, 128, 8)

    def tile_grid(self, tiling: Tiling, tiles: int, work: int) -> Grid:
        return self.grid(tiles, min(tiling.rows * tiling.columns, THREADS), work)

    def search(self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, indices: Slot) -> None:
        (m, d), n, k, sign = queries.shape, vectors.shape[0], out.shape[1], float(METRICS[metric].sign)
        height, width = search_tile(self.device_bytes, m, n, d, out.itemsize)
        width = min(width, self.buffer_bytes // (out.itemsize * max(height, 1)))
        tile = self.scratch("float32", height * width)
        best, spare = (self.scratch("int32", 2 * height * min(k, n)) for _ in range(2))
        for top in range(0, m, max(height, 1)):
            rows = range(m)[top : top + height]
            if n <= _SORTED_OUTRIGHT:
                measure(self, metric, p, queries, vectors, tile, part=(rows, range(n)))
                candidates, had = tile, n
            else:
                had = 0
                for start in range(0, n, width):
                    columns = range(n)[start : start + width]
                    keep, grid = min(had + len(columns), k), self.grid(len(rows), THREADS, 0)
                    measure(self, metric, p, queries, vectors, tile, part=(rows, columns))
                    self.launch(merge_tile, grid, tile, best, spare, len(rows), len(columns), start, had, keep, sign)
                    best, spare, had = spare, best, keep
                candidates = best
            grid, halves = self.elementwise_grid(len(rows), max(had, k)), replace(indices, dtype="int32")
            self.launch(sort_best, grid, candidates, out, halves, top, len(rows), had, k, sign)


def _tiling(rows: int, columns: int, depth: int) -> Tiling:
    return Tiling(rows, columns, Fixed(GpuTileSize(rows, columns, depth)))

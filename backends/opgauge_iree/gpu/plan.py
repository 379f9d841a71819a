"""How a call is spread over a GPU's workgroups."""

from collections.abc import Sequence
from dataclasses import replace

from opgauge import Inputs
from opgauge_iree.gpu.selection import merge_tile, sort_best
from opgauge_iree.gpu.task import PIECE, THREADS
from opgauge_iree.gpu.tiles import COLUMNS, ROWS, distance_tiles, small_products
from opgauge_iree.kernels.metrics import METRICS
from opgauge_iree.plan import Grid, Plan, Slot

# Workgroups stride over any more work. This many fill the largest GPU, and are few enough for the specs' cases
# to give a workgroup a second row, which is when a missing barrier shows.
MAX_GROUPS = 4096
_SORTED_OUTRIGHT = 256  # so few candidates need no selection first
_LONGEST_SMALL_PRODUCT = 4096  # one thread takes all of its terms
_MIB, _GIB = 1 << 20, 1 << 30


def search_tile(device_bytes: int, m: int, n: int, d: int, element_bytes: int) -> tuple[int, int]:
    """Faiss's rule for the queries and vectors in one tile of a search."""
    budget = 512 * _MIB if device_bytes <= 4 * _GIB else 768 * _MIB if device_bytes <= 8 * _GIB else _GIB
    preferred_rows = 1024 if d <= 32 else 512
    return min(preferred_rows, m), min(budget // (2 * element_bytes) // preferred_rows, n)


class GpuPlan(Plan):
    piece, most_lanes, column_piece, remembers = PIECE, THREADS, THREADS, False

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

    def pairwise(
        self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, pairs: Slot | None = None
    ) -> None:
        (m, d), n = queries.shape, vectors.shape[0]
        if pairs and pairs.shape[0] > 1 and 4 * m * n <= ROWS * COLUMNS and d <= _LONGEST_SMALL_PRODUCT:
            grid = self.grid(-(-out.size // THREADS), THREADS, 0)
            self.launch(small_products, grid, out, pairs, queries, vectors, out.size, m, n, d)
        else:
            self._measure(metric, p, queries, vectors, out, range(m), range(n), pairs)

    def search(self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, indices: Slot) -> None:
        (m, d), n, k, sign = queries.shape, vectors.shape[0], out.shape[1], float(METRICS[metric].sign)
        height, width = search_tile(self.device_bytes, m, n, d, out.itemsize)
        width = min(width, self.buffer_bytes // (out.itemsize * max(height, 1)))
        tile = self.scratch("float32", height * width)
        best, spare = (self.scratch("int32", 2 * height * min(k, n)) for _ in range(2))
        for top in range(0, m, max(height, 1)):
            rows = range(m)[top : top + height]
            if n <= _SORTED_OUTRIGHT:
                self._measure(metric, p, queries, vectors, tile, rows, range(n))
                candidates, had = tile, n
            else:
                had = 0
                for start in range(0, n, width):
                    columns = range(n)[start : start + width]
                    keep, grid = min(had + len(columns), k), self.grid(len(rows), THREADS, 0)
                    self._measure(metric, p, queries, vectors, tile, rows, columns)
                    self.launch(merge_tile, grid, tile, best, spare, len(rows), len(columns), start, had, keep, sign)
                    best, spare, had = spare, best, keep
                candidates = best
            grid, halves = self.elementwise_grid(len(rows), max(had, k)), replace(indices, dtype="int32")
            self.launch(sort_best, grid, candidates, out, halves, top, len(rows), had, k, sign)

    def _measure(
        self,
        metric: str,
        p: float,
        queries: Slot,
        vectors: Slot,
        out: Slot,
        rows: range,
        columns: range,
        pairs: Slot | None = None,
    ) -> None:
        count = pairs.shape[0] if pairs else 1
        grid = self.grid(count * -(-len(rows) // ROWS) * -(-len(columns) // COLUMNS), THREADS, 0)
        part = (pairs, count, rows.start, len(rows), columns.start, len(columns))
        strides = (self.strides(queries)[0], *self.strides(vectors, column_major=True))
        self.launch(distance_tiles, grid, out, *part, p, queries, vectors, *strides, queries.shape[1], metric=metric)

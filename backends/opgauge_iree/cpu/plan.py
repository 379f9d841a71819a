"""How a call is spread over a CPU's threads and caches."""

import math
from collections.abc import Callable, Sequence

from opgauge import Inputs
from opgauge_iree.cpu import distances, short_product
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.task import MOST_LANES, PIECE
from opgauge_iree.cpu.tiles import SUMS_ROOM, tile_shape
from opgauge_iree.kernels.metrics import METRICS
from opgauge_iree.plan import Argument, Grid, Plan, Slot

_WORK_PER_THREAD = 1 << 17  # simple operations that take about as long as waking a thread
_TASKS_PER_THREAD = 4  # so that a thread that starts late takes fewer
_PANEL_BYTES = 128 << 10  # of vectors at once: well inside any L2 cache
_LARGEST_PANEL_BYTES = 64 << 20  # beyond which memory counts for more than arithmetic
_MAX_BLOCK = 1024


class CpuPlan(Plan):
    piece, most_lanes, column_piece, remembers = PIECE, MOST_LANES, 256, True

    def __init__(self, names: Sequence[str], arrays: Inputs, isa: Isa, threads: int) -> None:
        super().__init__(names, arrays)
        self.isa, self.threads = isa, threads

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

    def pairwise(
        self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, pairs: Slot | None = None
    ) -> None:
        if out.size:
            count = pairs.shape[0] if pairs else 1
            if pairs and queries.shape[0] <= short_product.MOST_ROWS and self.strides(vectors, True)[1] >= 32:
                self._short_product(queries, vectors, out, pairs)
                return
            tasks, cells, _, arguments = self._tile(metric, p, queries, vectors, count=count)
            self._launch_tiles(distances.pairwise, tasks, metric, out, pairs, count, cells, *arguments)

    def search(self, metric: str, p: float, queries: Slot, vectors: Slot, out: Slot, indices: Slot) -> None:
        if out.size:
            (m, places), n = out.shape, vectors.shape[0]
            k = max(min(places, n), 1)
            # Each split fills heaps of its own, which is wasted work unless it has many more than k vectors.
            tasks, _, splits, arguments = self._tile(metric, p, queries, vectors, fewest_columns=256 * k)
            heaps = self.scratch("int64", splits * m * k)
            self._launch_tiles(distances.search, tasks, metric, heaps, k, *arguments)
            grid, sign = self.grid(m, k, m * (256 * splits * k + places)), float(METRICS[metric].sign)
            self.launch(distances.finish_search, grid, heaps, out, indices, m, k, places, splits, sign)

    def _launch_tiles(self, kernel: Callable[..., None], tasks: int, metric: str, *arguments: Argument) -> None:
        self.launch(kernel, Grid(tasks), *arguments, metric=metric, keep_subnormals=METRICS[metric].needs_subnormals)

    def _short_product(self, a: Slot, columns: Slot, y: Slot, pairs: Slot) -> None:
        (m, k), n, count = a.shape, columns.shape[0], pairs.shape[0]
        threads = self._threads_for(count * (m + 2) * n * k // 3)
        sharers, strips = threads // math.gcd(threads, count), -(-n // MOST_LANES)  # of one matrix
        pieces = sharers * -(-strips // (sharers * (short_product.MOST_SUMS // m // MOST_LANES)))
        piece = MOST_LANES * -(-strips // pieces)
        tasks = min(threads, count * -(-n // piece))
        sums = self.scratch("float32", tasks * short_product.ROOM)
        strides = self.strides(a)[0], self.strides(columns, column_major=True)[1]
        self.launch(short_product.multiply, Grid(tasks), a, columns, y, pairs, sums, count, m, k, n, *strides, piece)

    def _tile(
        self, name: str, p: float, queries: Slot, vectors: Slot, fewest_columns: int = 0, count: int = 1
    ) -> tuple[int, int, int, list[Argument]]:
        """The tasks, the cells of each of `count` matrices, their splits, and the kernel's arguments."""
        metric, (m, d), n = METRICS[name], queries.shape, vectors.shape[0]
        rows, lanes = tile_shape(self.isa, metric)
        groups, panels = -(-m // rows), max(-(-n // lanes), 1)
        all_threads = self._threads_for(count * (m * metric.cost + 4) * panels * lanes * (d + 4) // 4)
        threads = 1 if count >= 4 * all_threads else all_threads // math.gcd(all_threads, count)
        # Sharing out the vectors stages each of them once, so it comes first.
        by_columns = panels >= 4 * threads and (n >= fewest_columns * threads or groups < 2 * threads)
        cells = min(threads, panels if by_columns else groups)
        tasks, splits = min(all_threads, count * cells), cells if by_columns else 1

        panel_size = lanes * max(d, 1) * metric.feature_count
        # With one group of queries nothing is reused, and a small block stays in the L1 cache. With more, a block
        # should have a few panels however long they are, since the queries are staged anew for each block.
        budget = _PANEL_BYTES // 8 if groups == 1 else max(_PANEL_BYTES, min(16 * panel_size, 4 * _PANEL_BYTES))
        strides = (self.strides(queries)[0], *self.strides(vectors, column_major=True))
        fewest = 1 if strides[2] == 1 else MOST_LANES // lanes  # memory is slow to give less of each component
        block = lanes * max(min(max(budget // (4 * panel_size), fewest), _MAX_BLOCK // lanes, panels), 1)
        # Transposing doesn't pay when each vector is used once or twice, or when most lanes would be empty.
        by_pairs = strides[2] == 1 and ((m <= 4 and d >= 32 * m * m) or (4 * n <= lanes and d >= 32))
        # A panel computes features once, and pairs would each time.
        by_pairs &= metric.feature_count == 1 or 4 * panel_size > _LARGEST_PANEL_BYTES
        staged = 0 if by_pairs else (block + rows) * d * metric.feature_count
        share = -(-(SUMS_ROOM + rows * block + staged) // 32) * 32
        workspace = self.scratch("float32", tasks * share)
        return (
            tasks,
            cells,
            splits,
            [m, n, splits, workspace, share, p, queries, vectors, *strides, d, block, int(by_pairs)],
        )

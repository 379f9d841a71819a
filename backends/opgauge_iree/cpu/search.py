"""The CPU's search. Distances only ever fill one tile, from which each query's best go into a heap."""

from dataclasses import dataclass

from opgauge_iree.cpu import heap, memory
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.cpu.tile import CpuTileSize
from opgauge_iree.ir.control import loop
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.tile import up_to
from opgauge_iree.ir.values import Value, ceil_div
from opgauge_iree.kernels.distances import neighbour
from opgauge_iree.kernels.products import Dot, Strided, metric_named


@dataclass(frozen=True)
class Heaps:
    """The vectors are divided into `splits`, and each split has a heap of k for each of m queries."""

    entries: Buffer
    splits: Value
    m: Value
    k: Value

    def of(self, split: Value | int, query: Value) -> Buffer:
        return self.entries + (split * self.m + query) * self.k


def search(
    task: CpuTask,
    size: CpuTileSize,
    heaps: Heaps,
    queries: Strided,
    vectors: Strided,
    n: Value,
    d: Value,
    p: Value,
    *,
    metric: str,
) -> None:
    for item in task.items(ceil_div(heaps.m, size.rows) * heaps.splits):
        split = item % heaps.splits
        rows = up_to(heaps.m).piece(item // heaps.splits, size.rows)
        candidates = up_to(n).piece(split, ceil_div(n, heaps.splits))
        heap.clear(heaps.of(split, rows.start), rows.size * heaps.k)
        for columns in candidates.pieces(size.columns):
            tile = size.tile(task, rows, columns, metric_named(metric, p))
            for row in Dot(task, tile, queries.matrix(), vectors.matrix(), d, metric).stored_rows(tile.memory):
                best = heaps.of(split, row.number)
                heap.offer_all(task, best, heaps.k, tile.memory(row.number), columns, candidates, tile.metric.sign)


def finish_search(task: CpuTask, heaps: Heaps, distances: Buffer, indices: Buffer, places: Value, sign: Value) -> None:
    """Merges each query's heaps into the first, and takes them out from the worst to the best."""

    def put(at: Value, entry: Value) -> None:
        distance, index = neighbour(*heap.unpack(entry), sign)
        task.write(distances + at, distance)
        task.write(indices + at, index.to("i64", signed=True))

    k = heaps.k
    for row in task.items(heaps.m):
        best = heaps.of(0, row)
        for split in loop(1, heaps.splits):
            for place in loop(0, k):
                heap.offer(best, k, memory.load(heaps.of(split, row) + place))
        for taken in loop(0, k):
            size = k - 1 - taken
            put(row * places + size, memory.load(best))
            heap.sink(best, size, memory.load(best + size))
        for place in loop(k, places):
            put(row * places + place, heap.empty_entry())

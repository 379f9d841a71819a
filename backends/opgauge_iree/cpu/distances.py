"""The CPU's kernels for distances and search. Each task takes one cell of a grid over queries and vectors."""

from dataclasses import replace
from typing import Any

from opgauge_iree.cpu import heap, memory
from opgauge_iree.cpu.paired_tiles import PairedTiling
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.cpu.tiles import Range, Tiling
from opgauge_iree.ir.control import loop
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import Value, ceil_div, minimum
from opgauge_iree.kernels.distances import neighbour
from opgauge_iree.kernels.matmul import pair_of


def _tiling(task: CpuTask, metric: str, workspace: Buffer, p: Value, queries: Buffer, *others: Any) -> Tiling:
    is_paired = (metric, queries.dtype) == ("inner_product", "bfloat16") and "AVX512BF16" in task.isa.features
    return (PairedTiling if is_paired else Tiling)(task, metric, workspace, p, queries, *others)


def _share(total: Value, unit: int, part: Value, parts: Value) -> Range:
    units = ceil_div(total, unit)
    return units * part // parts * unit, minimum(units * (part + 1) // parts * unit, total)


def _cell(tiling: Tiling, m: Value, n: Value, splits: Value, cell: Value, cells: Value) -> tuple[Range, Range]:
    """`splits` cells share the vectors, and the groups of them share the queries."""
    return _share(m, tiling.rows, cell // splits, cells // splits), _share(n, tiling.lanes, cell % splits, splits)


def pairwise(
    task: CpuTask,
    out: Buffer,
    pairs: Buffer | None,
    count: Value,
    cells: Value,
    m: Value,
    n: Value,
    splits: Value,
    workspace: Buffer,
    share: Value,
    *operands: Any,
    metric: str,
) -> None:
    """Each of `count` matrices has `cells` cells."""
    first = _tiling(task, metric, workspace + task.id * share, *operands)
    for item in task.items(count * cells):
        matrix = item // cells
        queries, vectors = pair_of(task, pairs, matrix, first.queries, first.vectors, m * first.d, n * first.d)
        tiling = replace(first, queries=queries, vectors=vectors)
        for group in tiling.groups(*_cell(tiling, m, n, splits, item % cells, cells)):
            tiling.measure(group, out + ((matrix * m + group.row) * n + group.column), n)


def search(
    task: CpuTask,
    heaps: Buffer,
    k: Value,
    m: Value,
    n: Value,
    splits: Value,
    workspace: Buffer,
    share: Value,
    *operands: Any,
    metric: str,
) -> None:
    """Leaves the best k of each query and split in a heap. Distances only ever fill one small tile."""
    tiling = _tiling(task, metric, workspace + task.id * share, *operands)
    rows, columns = _cell(tiling, m, n, splits, task.id, task.count)
    heaps += task.id % splits * m * k
    heap.clear(heaps + rows[0] * k, (rows[1] - rows[0]) * k)
    tile = tiling.spare
    for group in tiling.groups(rows, columns):
        tiling.measure(group, tile, tiling.block)
        for i in loop(0, group.height):
            best, scores = heaps + (group.row + i) * k, tile + i * tiling.block
            heap.offer_all(
                task, best, k, scores, group.width, group.column, group.column - columns[0], tiling.metric.sign
            )


def finish_search(
    task: CpuTask,
    heaps: Buffer,
    distances: Buffer,
    indices: Buffer,
    m: Value,
    k: Value,
    places: Value,
    splits: Value,
    sign: Value,
) -> None:
    """Merges each query's heaps of k into the first, and takes them out from the worst to the best."""

    def put(at: Value, entry: Value) -> None:
        distance, index = neighbour(*heap.unpack(entry), sign)
        task.write(distances + at, distance)
        task.write(indices + at, index.to("i64", signed=True))

    for row in task.items(m):
        best = heaps + row * k
        for split in loop(1, splits):
            for place in loop(0, k):
                heap.offer(best, k, memory.load(heaps + ((split * m + row) * k + place)))
        for taken in loop(0, k):
            size = k - 1 - taken
            put(row * places + size, memory.load(best))
            heap.sink(best, size, memory.load(best + size))
        for place in loop(k, places):
            put(row * places + place, heap.empty_entry())

"""Distances and nearest neighbours. The arithmetic is in `metrics`, and each target has its own search."""

import numpy as np

from opgauge import Array
from opgauge_iree.ir.functions import is_nan
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import INDEX, Value, select
from opgauge_iree.kernels.metrics import METRICS
from opgauge_iree.kernels.products import Dot, Strided, Tiles, columns_of, launch_tiles, metric_named, rows_of
from opgauge_iree.plan import Plan, Product, Slot

MAX_VECTORS = 2**31 - 1  # a search holds indices in 32 bits
NO_KEY = 0x7FFFFFFF  # sorts after every distance
_LARGEST_FLOAT32 = 3.4028234663852886e38


def pairwise_distance(
    plan: Plan, queries: Slot, vectors: Slot, distances: Slot, *, metric: str, p: float = 2.0
) -> None:
    measure(plan, metric, p, queries, vectors, distances)


def measure(
    plan: Plan,
    metric: str,
    p: float,
    queries: Slot,
    vectors: Slot,
    out: Slot,
    *,
    pairs: Array | None = None,
    part: tuple[range, range] | None = None,
) -> None:
    """All distances, or those of a `part` of the queries and vectors, into a dense matrix.

    With `pairs`, the slots are the first of dense stacks, and row i names the two that make out[i].
    """
    rows, columns = part or (range(queries.shape[0]), range(vectors.shape[0]))
    pairs = np.zeros((1, 2), np.int32) if pairs is None else pairs
    is_transposed = plan.strides(vectors, column_major=True)[1] == 1
    product = Product(len(pairs), len(rows), len(columns), queries.shape[1], is_transposed, METRICS[metric])
    operands = rows_of(plan, queries, rows.start), columns_of(plan, vectors, columns.start)
    launch_tiles(plan, _distances, product, *operands, plan.constant(pairs), out, p, metric=metric)


def _distances(
    task: Task, tiles: Tiles, a: Strided, b: Strided, pairs: Buffer, out: Buffer, p: Value, *, metric: str
) -> None:
    m, n, depth = tiles.m, tiles.n, tiles.depth
    for number, tile in tiles.share(task, metric_named(metric, p)):
        first, second = (task.read(pairs + (2 * number + side)).to(INDEX) for side in range(2))
        dot = Dot(task, tile, a.matrix(first * m * depth), b.matrix(second * n * depth), depth, metric)
        dot.store(out + number * m * n, n)


def knn(
    plan: Plan, queries: Slot, vectors: Slot, distances: Slot, indices: Slot, *, k: int, metric: str, p: float = 2.0
) -> None:
    if vectors.shape[0] > MAX_VECTORS:
        raise NotImplementedError(f"knn searches at most {MAX_VECTORS:,} vectors")
    plan.search(metric, p, queries, vectors, distances, indices)


def _flip_negative(bits: Value) -> Value:
    return bits ^ (bits.shift_right_signed(31) >> 1)


def to_key(score: Value) -> Value:
    """A float as an int32 that sorts the same way, with NaN after infinity and before `NO_KEY`."""
    return select(is_nan(score), NO_KEY - 1, _flip_negative(score.bitcast("i32")))


def from_key(key: Value) -> Value:
    """The float again. `NO_KEY` gives a NaN, to which nothing compares as worse."""
    return _flip_negative(key).bitcast("f32")


def neighbour(key: Value, index: Value, sign: Value) -> tuple[Value, Value]:
    """A place in the result: its distance and its index, or the padding if no vector took it."""
    is_empty = key.equals(NO_KEY)
    return select(is_empty, _LARGEST_FLOAT32, from_key(key)) * sign, select(is_empty, -1, index)

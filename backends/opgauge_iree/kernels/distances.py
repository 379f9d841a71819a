"""Distances and nearest neighbours. The arithmetic is in `metrics`, and each target has its own tiling."""

from opgauge_iree.ir.functions import is_nan
from opgauge_iree.ir.values import Value, select
from opgauge_iree.plan import Plan, Slot

MAX_VECTORS = 2**31 - 1  # a search holds indices in 32 bits
NO_KEY = 0x7FFFFFFF  # sorts after every distance
_LARGEST_FLOAT32 = 3.4028234663852886e38


def pairwise_distance(
    plan: Plan, queries: Slot, vectors: Slot, distances: Slot, *, metric: str, p: float = 2.0
) -> None:
    plan.pairwise(metric, p, queries, vectors, distances)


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

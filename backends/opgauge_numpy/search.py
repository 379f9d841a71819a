"""Nearest neighbours, and their judgement: any choice among distances closer than their bounds conforms."""

import numpy as np

from opgauge import Array, Mismatch, Reference
from opgauge_numpy import U
from opgauge_numpy.distance import BLOCK, pairwise_distance
from opgauge_numpy.metrics import measure

_WORST = float(np.finfo(np.float32).max)
_TILE = 1 << 18  # distances held at once, or one row of them if that is longer


def knn(queries: Array, vectors: Array, *, k: int, metric: str, p: float | None = None) -> tuple[Reference, Reference]:
    m, n, sign = len(queries), len(vectors), _sign(metric)
    distances, slack, indices = np.full((m, k), sign * _WORST), np.zeros((m, k)), np.full((m, k), -1)
    # The k + 1 vectors that are surest to be near. Whatever a kernel returns, it leaves out one of these.
    rivals, ceilings = np.empty((m, min(k + 1, n)), np.int64), np.empty((m, min(k + 1, n)))
    step = max(_TILE // max(n, 1), 1)
    for start in range(0, m, step):
        rows = slice(start, start + step)
        tile = pairwise_distance(queries[rows], vectors, metric=metric, p=p)
        keys, tile_slack = sign * tile.value, np.asarray(tile.slack)
        indices[rows, :n] = best = _smallest(keys, k)
        distances[rows, :n], slack[rows, :n] = _take(tile.value, best), _take(tile_slack, best)
        upper = _interval(keys, tile_slack)[1]
        rivals[rows] = _smallest(upper, k + 1)
        ceilings[rows] = _take(upper, rivals[rows])
    return Reference(distances, slack), Reference(indices, context={"rivals": rivals, "ceilings": ceilings})


def check_knn(
    got: tuple[Array, Array],
    expected: tuple[Reference, Reference],
    queries: Array,
    vectors: Array,
    *,
    k: int,
    metric: str,
    p: float | None = None,
) -> tuple[Reference, Reference]:
    """Fail a wrong choice of indices. For a valid one, give the distances that belong to it."""
    indices, n, sign = got[1], len(vectors), _sign(metric)
    found = indices[:, :n]
    if at := _first(indices[:, n:] != -1):
        i, j = at[0], at[1] + n
        raise Mismatch(f"indices[{i}, {j}] is {indices[i, j]}; past the {n} vectors it must be -1")
    if at := _first((found < 0) | (found >= n)):
        raise Mismatch(f"indices{list(at)} is {found[at]}, which is none of the {n} vectors")
    ordered = np.sort(found, axis=1)
    if at := _first(ordered[:, 1:] == ordered[:, :-1]):
        raise Mismatch(f"row {at[0]} of indices has {ordered[at]} twice")

    distances, slack = np.full(indices.shape, sign * _WORST), np.zeros(indices.shape)
    step = max(BLOCK // max(found.shape[1] * queries.shape[1], 1), 1)
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        distances[rows, :n], slack[rows, :n] = measure(metric, queries[rows, None], vectors[found[rows]], 2, p)
    lower, upper = _interval(sign * distances[:, :n], slack[:, :n])
    if at := _first(np.maximum.accumulate(lower, axis=1) > upper):
        i, j = at
        worse = distances[i, np.argmax(lower[i, :j])]
        raise Mismatch(
            f"row {i} is not best first: vector {found[at]} at {distances[at]:.9g} follows one at {worse:.9g}"
        )

    rivals, ceilings = expected[1].context["rivals"], expected[1].context["ceilings"]
    offsets = n * np.arange(len(found))[:, None]
    farthest = lower.max(axis=1, keepdims=True, initial=-np.inf)
    closer = ceilings < farthest
    closer[closer] = ~np.isin((rivals + offsets)[closer], found + offsets)
    if at := _first(closer):
        i, j = at[0], int(np.argmax(lower[at[0]]))
        missed = measure(metric, queries[i], vectors[rivals[at]], 0, p)[0]
        raise Mismatch(
            f"row {i} has vector {found[i, j]} at {distances[i, j]:.9g}, "
            f"but leaves out vector {rivals[at]} at {missed:.9g}"
        )
    return Reference(distances, slack), Reference(indices)


def _sign(metric: str) -> float:
    """The factor that makes the best distance the smallest."""
    return -1.0 if metric == "inner_product" else 1.0


def _interval(keys: Array, slack: Array) -> tuple[Array, Array]:
    """What a correct kernel may take each key for: its slack, one last rounding, and overflow."""
    margin = np.where(np.isfinite(keys), U * (slack + np.abs(keys)), 0)
    lower, upper = keys - margin, keys + margin
    lower[lower < -_WORST], upper[upper > _WORST] = -np.inf, np.inf
    return lower, upper


def _smallest(keys: Array, count: int) -> Array:
    if keys.shape[1] <= 4 * count:
        return np.argsort(keys, axis=1, kind="stable")[:, :count]
    chosen = np.sort(np.argpartition(keys, count - 1, axis=1)[:, :count], axis=1)
    return _take(chosen, np.argsort(_take(keys, chosen), axis=1, kind="stable"))


def _take(values: Array, columns: Array) -> Array:
    return np.asarray(values[np.arange(len(values))[:, None], columns])


def _first(mask: Array) -> tuple[int, ...]:
    return tuple(np.argwhere(mask)[0].tolist()) if mask.any() else ()

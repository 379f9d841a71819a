"""Nearest neighbours, and their judgement: any choice among distances closer than their bounds conforms."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import opgauge
from opgauge import Array, DType, Mismatch, Precision, Reference
from opgauge_numpy import U, formulas
from opgauge_numpy.distance import pairwise_distance
from opgauge_numpy.level_slack import slack_of_level
from opgauge_numpy.matmul import product
from opgauge_numpy.metrics import BLOCK, measure

_WORST = float(np.finfo(np.float32).max)
_TILE = 1 << 18  # distances held at once, or one row of them if that is longer
_SAMPLING = 32  # One vector in so many sets the limit for a shortlist.


class _Nearest(NamedTuple):
    """For each query, its k best vectors and its rivals.

    The rivals are the k + 1 vectors that are surest to be near. Whatever a kernel returns, it leaves out one of them.
    """

    indices: Array
    distances: Array
    slack: Array
    rivals: Array
    ceilings: Array  # the most that a kernel may take each rival's key for


# The check bounds whichever pairs a kernel chooses, so the formulas serve only to loosen the gates for a level.
@opgauge.formulas(accurate=formulas.knn, fast=formulas.knn_expanded, sample={"m": 1})
def knn(queries: Array, vectors: Array, *, k: int, metric: str, p: float | None = None) -> tuple[Reference, Reference]:
    is_large = len(queries) * len(vectors) > 4 * _TILE and len(vectors) > 8 * _SAMPLING * k
    found = (_search_shortlists if is_large else _search)(queries, vectors, k, metric, p)

    def padded(array: Array, fill: float) -> Array:
        return np.hstack([array, np.full((len(array), k - array.shape[1]), fill, array.dtype)])

    return (
        Reference(padded(found.distances, _sign(metric) * _WORST), padded(found.slack, 0)),
        Reference(padded(found.indices, -1), context={"rivals": found.rivals, "ceilings": found.ceilings}),
    )


def _search(queries: Array, vectors: Array, k: int, metric: str, p: float | None) -> _Nearest:
    parts = []
    for rows in _slices(len(queries), _TILE // max(len(vectors), 1)):
        tile = pairwise_distance(queries[rows], vectors, metric=metric, p=p)
        keys = _sign(metric) * tile.value
        slack = np.asarray(tile.slack)
        best = _smallest(keys, k)
        upper = _interval(keys, slack)[1]
        rivals = _smallest(upper, k + 1)
        parts.append(_Nearest(best, _take(tile.value, best), _take(slack, best), rivals, _take(upper, rivals)))
    return _joined(parts)


def _search_shortlists(queries: Array, vectors: Array, k: int, metric: str, p: float | None) -> _Nearest:
    """The same result. No vector matters whose key is above the ceilings of k + 1 others, and a sample gives those."""
    limits = _search(queries, np.ascontiguousarray(vectors[::_SAMPLING]), k, metric, p).ceilings[:, -1:]
    parts = []
    for rows in _slices(len(queries), 32 * _TILE // len(vectors)):
        some = queries[rows]
        is_far = np.empty((len(some), len(vectors)), bool)
        for columns in _slices(len(vectors), _TILE // len(some)):
            is_far[:, columns] = _floors(some, vectors[columns], metric, p) > limits[rows]
        for query, shortlist in zip(some, map(np.flatnonzero, ~is_far), strict=True):
            found = _search(query[None], vectors[shortlist], k, metric, p)
            parts.append(found._replace(indices=shortlist[found.indices], rivals=shortlist[found.rivals]))
    return _joined(parts)


def _floors(queries: Array, vectors: Array, metric: str, p: float | None) -> Array:
    """No more than each pair's key, and as quickly as possible."""
    if metric != "l2":
        return _sign(metric) * pairwise_distance(queries, vectors, metric=metric, p=p).value
    # ‖a‖² + ‖b‖² − 2a·b is off by (d + 2)·epsilon·(‖a‖² + ‖b‖²) at most, so twice that is taken off.
    share = 1 - 2 * (queries.shape[1] + 2) * np.finfo(queries.dtype).eps
    floors = product(-2 * queries, vectors.T)
    floors += share * np.einsum("ij,ij->i", queries, queries)[:, None]
    floors += share * np.einsum("ij,ij->i", vectors, vectors)
    return floors


def _slices(length: int, step: int) -> Iterator[slice]:
    """At least one, so that an empty result has its shape."""
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, max(length, 1), step))


def _joined(parts: list[_Nearest]) -> _Nearest:
    return _Nearest(*map(np.concatenate, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]


def check_knn(
    got: tuple[Array, Array],
    expected: tuple[Reference, Reference],
    queries: Array,
    vectors: Array,
    *,
    k: int,
    metric: str,
    p: float | None = None,
    precision: Precision,
    dtype: DType,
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

    def loosening(rows: slice, chosen: Array) -> Array | float:
        return slack_of_level(precision, dtype, metric, queries[rows, None], vectors[chosen[rows]], p)

    rivals, ceilings = expected[1].context["rivals"], expected[1].context["ceilings"].copy()
    distances, slack = np.full(indices.shape, sign * _WORST), np.zeros(indices.shape)
    for rows in _slices(len(queries), BLOCK // max(found.shape[1] * queries.shape[1], 1)):
        distances[rows, :n], slack[rows, :n] = measure(metric, queries[rows, None], vectors[found[rows]], 2, p)
        slack[rows, :n] += loosening(rows, found)
        ceilings[rows] += U * loosening(rows, rivals)
    lower, upper = _interval(sign * distances[:, :n], slack[:, :n])
    if at := _first(np.maximum.accumulate(lower, axis=1) > upper):
        i, j = at
        worse = distances[i, np.argmax(lower[i, :j])]
        raise Mismatch(
            f"row {i} is not best first: vector {found[at]} at {distances[at]:.9g} follows one at {worse:.9g}"
        )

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

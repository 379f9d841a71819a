"""Distances between all pairs."""

import math

import numpy as np

import opgauge
from opgauge import Array, Reference
from opgauge_numpy import formulas
from opgauge_numpy.matmul import product_and_magnitude
from opgauge_numpy.metrics import BLOCK, finish, measure

_IN_SCIPY = {"l1": "cityblock", "l2": "sqeuclidean", "linf": "chebyshev", "canberra": "canberra"}
_WORTH_SCIPY = 1 << 24  # pairs of components; importing it takes as long as ten such calls


@opgauge.formulas(
    accurate=formulas.pairwise_distance, fast=formulas.pairwise_distance_expanded, sample={"m": 4, "n": 8}
)
def pairwise_distance(queries: Array, vectors: Array, *, metric: str, p: float | None = None) -> Reference:
    d = queries.shape[1]
    if metric == "inner_product":
        return Reference(*finish(metric, product_and_magnitude(queries, vectors.T), d))
    is_large = queries.size * len(vectors) >= _WORTH_SCIPY
    # SciPy's largest difference skips a NaN.
    if metric in _IN_SCIPY and is_large and np.isfinite(queries).all() and np.isfinite(vectors).all():
        from scipy.spatial.distance import cdist

        return Reference(*finish(metric, [cdist(queries, vectors, _IN_SCIPY[metric])], d))
    return _in_blocks(queries, vectors, metric, p)


def _in_blocks(queries: Array, vectors: Array, metric: str, p: float | None) -> Reference:
    """By the metric's own definition, a cache-sized block at a time."""
    m, d = queries.shape
    n = len(vectors)
    value = np.empty((m, n))
    slack = np.empty((m, n))
    pairs = max(BLOCK // max(d, 1), 1)
    columns = max(min(n, max(math.isqrt(pairs), pairs // max(m, 1))), 1)
    rows = max(min(m, pairs // columns), 1)
    # NumPy is slow along a short last axis, so the longest of a block's three goes last.
    order = np.argsort([rows, columns, d], kind="stable").tolist()
    for i in range(0, m, rows):
        a = np.ascontiguousarray(queries[i : i + rows, None].transpose(order))
        for j in range(0, n, columns):
            b = np.ascontiguousarray(vectors[None, j : j + columns].transpose(order))
            for whole, block in zip((value, slack), measure(metric, a, b, order.index(2), p), strict=True):
                whole[i : i + rows, j : j + columns] = block if order.index(0) < order.index(1) else block.T
    return Reference(value, slack)

"""Distances between all pairs, a cache-sized block at a time."""

import math

import numpy as np

from opgauge import Array, Reference
from opgauge_numpy.metrics import measure

BLOCK = 1 << 15  # pairs of components


def pairwise_distance(queries: Array, vectors: Array, *, metric: str, p: float | None = None) -> Reference:
    (m, d), n = queries.shape, len(vectors)
    value, slack = np.empty((m, n)), np.empty((m, n))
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

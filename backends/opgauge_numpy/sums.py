"""Error-free addition, and sums as accurate as twice the precision."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from opgauge import Array, DType, Reference

_CHUNK = 1 << 14


def two_sum(a: Array, b: Array, *, dtype: DType) -> tuple[Array, Array]:
    """Dekker's form, which is exact when the larger operand comes first."""
    a, b = a.astype(dtype), b.astype(dtype)
    a_is_larger = np.abs(a) >= np.abs(b)
    total = a + b
    return total, np.where(a_is_larger, b - (total - a), a - (total - b))


def compensated_sum(x: Array, *, dtype: DType) -> Reference:
    """The exact sum, as a float64 and what remains.

    Sum2 recovers each addition's error exactly. The n errors are each at most u·Σ|x|, and adding them up
    costs n·u of that: (n·u)²·Σ|x|. The last addition rounds once more: u·|total|. Each error may flush.
    """
    batch, n = x.shape[:-1], x.shape[-1]
    rows = x.reshape(math.prod(batch), n)
    magnitude = np.abs(rows).sum(axis=1)
    total, residual = rows.sum(axis=1), np.zeros(len(rows))
    finite = np.flatnonzero(np.isfinite(magnitude))  # the others keep their plain sum
    step = max(_CHUNK // max(n, 1), 1)
    for start in range(0, len(finite), step):
        chosen = finite[start : start + step]
        total[chosen] = _exact_sums(rows[chosen])
        residual[chosen] = _exact_sums(np.column_stack([rows[chosen], -total[chosen]]))
    info = np.finfo(dtype)
    u = float(info.eps) / 2
    slack = np.abs(total) + n * n * u * magnitude + n * float(info.smallest_normal) / u
    return Reference(total.reshape(batch), slack.reshape(batch), residual.reshape(batch))


def _exact_sums(rows: Array) -> list[float]:
    def in_chunks(row: Array) -> Iterable[float]:
        return itertools.chain.from_iterable(row[i : i + _CHUNK].tolist() for i in range(0, len(row), _CHUNK))

    return list(map(math.fsum, rows.tolist() if rows.shape[1] <= _CHUNK else map(in_chunks, rows)))

"""Error-free addition, and sums as accurate as twice the precision."""

import math

import numpy as np

import opgauge
from opgauge import Array, DType, Reference

_BLOCK = 1 << 15


def two_sum(a: Array, b: Array, *, dtype: DType) -> tuple[Array, Array]:
    """Dekker's form, which is exact when the larger operand comes first."""
    a, b = a.astype(dtype), b.astype(dtype)
    a_is_larger = np.abs(a) >= np.abs(b)
    total = a + b
    return total, np.where(a_is_larger, b - (total - a), a - (total - b))


@opgauge.formulas(accurate=None)  # Its roundings are made up for, so their noise says nothing.
def compensated_sum(x: Array, *, dtype: DType) -> Reference:
    """The exact sum, as a float64 and what remains.

    Sum2 recovers each addition's error exactly. The n errors are each at most u·Σ|x|, and adding them up
    costs n·u of that: (n·u)²·Σ|x|. The last addition rounds once more: u·|total|. Each error may flush.
    """
    batch, n = x.shape[:-1], x.shape[-1]
    rows = x.reshape(math.prod(batch), n)
    # Where Σ|x| would overflow, the sum may still fit. A power of two scales such a row exactly, but for bits that lie
    # some 2000 binades below its bound.
    scale = np.where(np.abs(rows).max(axis=1, initial=0) > 2.0**960, 2.0**64, 1)
    rows = rows / scale[:, None] if scale.max(initial=1) > 1 else rows
    magnitude = np.abs(rows).sum(axis=1)
    total, residual = rows.sum(axis=1), np.zeros(len(rows))
    finite = np.flatnonzero(np.isfinite(magnitude))  # the others keep their plain sum
    step = max(_BLOCK // max(n, 1), 1)
    for start in range(0, len(finite), step):
        chosen = finite[start : start + step]
        terms = _condense(rows[chosen])
        total[chosen] = list(map(math.fsum, terms.tolist()))
        if dtype == np.float64:
            residual[chosen] = list(map(math.fsum, np.column_stack([terms, -total[chosen]]).tolist()))
    info = np.finfo(dtype)
    u = float(info.eps) / 2
    slack = np.abs(total) + n * n * u * magnitude + n * float(info.smallest_normal) / u
    value, room, rest = ((part * scale).reshape(batch) for part in (total, slack, residual))
    return Reference(value, room, rest)


def _condense(rows: Array) -> Array:
    """A few terms for each row, with exactly its sum. This is Rump, Ogita and Oishi's extraction: adding and
    subtracting a large power of two cuts every element at the same bit, and the high parts add without error.
    """
    headroom = rows.shape[1].bit_length() + 1
    if rows.shape[1] < 16 or np.abs(rows).max() > 2.0 ** (1022 - headroom):
        return rows
    terms = [np.zeros(len(rows))]
    while (largest := np.abs(rows).max(axis=1, keepdims=True)).any():
        cut = np.ldexp(1.0, np.frexp(largest)[1] + headroom)
        high = (rows + cut) - cut
        terms.append(high.sum(axis=1))
        rows = rows - high
    return np.column_stack(terms)

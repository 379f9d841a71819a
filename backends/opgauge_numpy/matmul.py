"""The matrix product."""

import numpy as np

from opgauge import Array, Reference
from opgauge_numpy import FLUSH


def matmul(a: Array, b: Array) -> Reference:
    """Each element is an inner product of k terms, and has that metric's slack."""
    k = a.shape[-1]
    return Reference(_product(a, b), (k + 1) * _product(np.abs(a), np.abs(b)) + 2 * k * FLUSH)


def _product(a: Array, b: Array) -> Array:
    """Not by BLAS, which is among the kernels being judged, and whose threads would fight the other judges."""
    return np.asarray(np.einsum("...mk,...kn->...mn", a, b))

"""The matrix product."""

import numpy as np

from opgauge import Array, Reference
from opgauge_numpy import FLUSH


def matmul(a: Array, b: Array) -> Reference:
    """Each element is an inner product of k terms, and has that metric's slack."""
    k = a.shape[-1]
    return Reference(a @ b, (k + 1) * (np.abs(a) @ np.abs(b)) + 2 * k * FLUSH)

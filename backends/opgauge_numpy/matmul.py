"""The matrix product."""

import numpy as np

import opgauge
from opgauge import Array, Reference
from opgauge_numpy import FLUSH, formulas

_WORTH_BLAS = 1 << 17  # multiply-adds
_THIN = 8  # With fewer rows or columns, checking a product costs more than computing it.


@opgauge.formulas(accurate=formulas.matmul)
def matmul(a: Array, b: Array) -> Reference:
    """Each element is an inner product of k terms, and has that metric's slack."""
    k = a.shape[-1]
    return Reference(product(a, b), (k + 1) * product(np.abs(a), np.abs(b)) + 2 * k * FLUSH)


def product(a: Array, b: Array) -> Array:
    """BLAS is among the kernels being judged, so its result counts only once plain loops have confirmed it."""
    m, k = a.shape[-2:]
    n = b.shape[-1]
    if min(m, n) >= _THIN and m * k * n >= _WORTH_BLAS and is_product(y := a @ b, a, b):
        return np.asarray(y)
    return np.asarray(np.einsum("...mk,...kn->...mn", a, b))


def is_product(y: Array, a: Array, b: Array) -> bool:
    """Freivalds's test: y·r equals a·(b·r) for a random r, up to the rounding of both sides' k + n additions.

    A NaN or an infinity fails it, since it could hide any other error in its row.
    """

    def times(matrix: Array, vector: Array) -> Array:
        return np.asarray(np.einsum("...ij,...j->...i", matrix, vector))

    k, n = b.shape[-2:]
    r = np.random.default_rng(0).uniform(1, 2, b.shape[-1:])
    allowed = 2 * (k + n) * np.finfo(y.dtype).eps * times(np.abs(a), times(np.abs(b), r))
    return bool(np.isfinite(allowed).all() and (np.abs(times(y, r) - times(a, times(b, r))) <= allowed).all())

"""The matrix product, plain and with scales."""

import numpy as np

import opgauge
from opgauge import Array, Reference
from opgauge_numpy import FLUSH, formulas

_WORTH_BLAS = 1 << 17  # multiply-adds
_THIN = 8  # With fewer rows or columns, checking a product costs more than computing it.
_SCALED_BLOCK = 128
_RANDOM = np.random.default_rng(0).uniform(1, 2, (4099,))


@opgauge.formulas(accurate=formulas.matmul)
def matmul(a: Array, b: Array) -> Reference:
    """Each element is an inner product of k terms, and has that metric's slack."""
    k = a.shape[-1]
    y, magnitude = product_and_magnitude(a, b)
    return Reference(y, (k + 1) * magnitude + 2 * k * FLUSH)


def _with_scales(a: Array, b: Array, scale_a: Array, scale_b: Array, scaling: str) -> tuple[Array, Array]:
    if scaling == "block":
        scale_a = scale_a[:, np.arange(a.shape[1]) // _SCALED_BLOCK]
        scale_b = scale_b[np.arange(b.shape[0]) // _SCALED_BLOCK][:, np.arange(b.shape[1]) // _SCALED_BLOCK]
    return a * scale_a, b * scale_b


def _scaled_afterwards(a: Array, b: Array, scale_a: Array, scale_b: Array, *, scaling: str, out_dtype: str) -> Array:
    """The float8 operands fit every matrix unit as they are, so no level rounds them."""
    if scaling != "block":
        return np.asarray((a @ b) * scale_a * scale_b)
    scale_b = scale_b[:, np.arange(b.shape[1]) // _SCALED_BLOCK]
    blocks = [slice(start, start + _SCALED_BLOCK) for start in range(0, max(len(b), 1), _SCALED_BLOCK)]
    return np.asarray(sum((a[:, k] @ b[k]) * scale_a[:, i, None] * scale_b[i] for i, k in enumerate(blocks)))


def _scaled_first(a: Array, b: Array, scale_a: Array, scale_b: Array, *, scaling: str, out_dtype: str) -> Array:
    return formulas.matmul(*_with_scales(a, b, scale_a, scale_b, scaling))


@opgauge.formulas(accurate=_scaled_afterwards, also=_scaled_first)
def scaled_matmul(a: Array, b: Array, scale_a: Array, scale_b: Array, *, scaling: str, out_dtype: str) -> Reference:
    """As `matmul`, with a rounding for each scale and one for their product."""
    k = a.shape[-1]
    y, magnitude = product_and_magnitude(*_with_scales(a, b, scale_a, scale_b, scaling))
    return Reference(y, (k + 4) * magnitude + 2 * k * FLUSH)


def product_and_magnitude(a: Array, b: Array) -> tuple[Array, Array]:
    """a·b, and |a|·|b|."""
    sizes = np.abs(a), np.abs(b)
    return product(a, b, sizes), product(*sizes, sizes)


def product(a: Array, b: Array, sizes: tuple[Array, Array] | None = None) -> Array:
    """BLAS is among the kernels being judged, so its result counts only once plain loops have confirmed it.

    `sizes` are |a| and |b|, if the caller has them.
    """
    m, k = a.shape[-2:]
    n = b.shape[-1]
    is_worth_it = min(m, n) >= _THIN and m * k * n >= _WORTH_BLAS
    if is_worth_it and is_product(y := a @ b, a, b, sizes or (np.abs(a), np.abs(b))):
        return np.asarray(y)
    return np.asarray(np.einsum("...mk,...kn->...mn", a, b))


def is_product(y: Array, a: Array, b: Array, sizes: tuple[Array, Array]) -> bool:
    """Freivalds's test: y·r equals a·(b·r) for a random r, up to the rounding of both sides' k + n additions.

    A NaN or an infinity fails it, since it could hide any other error in its row.
    """
    k, n = b.shape[-2:]
    r = np.resize(_RANDOM, n)
    expected = _times(a, _times(b, r))
    size = expected if a is sizes[0] and b is sizes[1] else _times(sizes[0], _times(sizes[1], r))
    allowed = 2 * (k + n) * np.finfo(y.dtype).eps * size
    return bool(np.isfinite(allowed).all() and (np.abs(_times(y, r) - expected) <= allowed).all())


def _times(matrix: Array, vector: Array) -> Array:
    return np.asarray(np.einsum("...ij,...j->...i", matrix, vector))

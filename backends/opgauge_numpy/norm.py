"""Normalization."""

import numpy as np

import opgauge
from opgauge import Array, DType, Reference, float_format, round_to
from opgauge_numpy import FLUSH, U, formulas, rounding_to


@opgauge.formulas(accurate=formulas.l2_normalize)
def l2_normalize(x: Array, *, axis: int, epsilon: float) -> Reference:
    """The n squares and epsilon are all positive, so their sum is off by (n + 1)·u at most, and the root
    halves that. 7.5 more cover the root or a reciprocal root of 2 ulp, a reciprocal, and the product.
    """
    y = x / np.sqrt(epsilon + np.square(x).sum(axis=axis, keepdims=True))
    return Reference(y, (x.shape[axis] / 2 + 8) * np.abs(y))


@opgauge.formulas(accurate=formulas.layer_norm, also=formulas.layer_norm_by_welford)
def layer_norm(
    x: Array, scale: Array | None, bias: Array | None, *, epsilon: float
) -> tuple[Reference, Reference, Reference]:
    """Mean: n − 1 additions, then a division or a rounded reciprocal and a product.

    Variance: each squared deviation rounds three times and the sum n + 1 more. Deviations from a mean that
    is off by e add e² in two passes, and up to 2·sqrt(variance)·e in Welford's single one.

    y: x − mean inherits the mean's error, and 2|x| admits the folded form x·a + b. The reciprocal root r moves
    by what the variance's error allows, plus 8 for itself and the products. The bias rounds up to twice.
    """
    n = x.shape[-1]
    mean = x.sum(axis=-1, keepdims=True) / n
    y = x - mean
    variance = np.square(y).sum(axis=-1, keepdims=True) / n
    magnitude = np.abs(x)
    mean_slack = (n + 1) * magnitude.sum(axis=-1, keepdims=True) / n + 2 * FLUSH
    variance_slack = (n + 4) * variance + 2 * np.sqrt(variance) * mean_slack + U * mean_slack**2 + 2 * FLUSH

    r, r_high, r_low = (
        1 / np.sqrt(np.maximum(variance + side * U * variance_slack, 0) + epsilon) for side in (0, -1, 1)
    )
    y *= r
    slack = r_high * (mean_slack + 2 * magnitude)
    slack += np.abs(y) * (np.maximum(r_high / r - 1, 1 - r_low / r) / U + 8)
    if scale is not None:
        y *= scale
        slack *= np.abs(scale)
    if bias is not None:
        y += bias
        slack += 2 * np.abs(bias)
    return (
        Reference(y, slack),
        Reference(mean[..., 0], mean_slack[..., 0]),
        Reference(variance[..., 0], variance_slack[..., 0]),
    )


@opgauge.formulas(accurate=formulas.rms_norm)
def rms_norm(x: Array, scale: Array, *, epsilon: float, dtype: DType) -> Reference:
    """As `l2_normalize`, with 1 more for the mean's division under the root, and 1 for the scale."""
    n = x.shape[-1]
    normalized = x / _root_mean_square(x, epsilon)
    size = np.abs(normalized)
    slack = (n / 2 + 10) * size + FLUSH + _rounding_before_scale(size, scale, dtype) / U
    return Reference(normalized * scale, slack * np.abs(scale))


@opgauge.formulas(accurate=formulas.add_rms_norm)
def add_rms_norm(x: Array, residual: Array, scale: Array, *, epsilon: float, dtype: DType) -> tuple[Reference, Array]:
    """As `rms_norm` of the total, with 2 more for its rounding in float32.

    A 16-bit kernel may take the total before or after it is rounded, both in the norm and in what it divides.
    """
    total = x + residual
    root = _root_mean_square(total, epsilon)
    normalized = total / root
    size = np.abs(normalized)
    slack = (x.shape[-1] / 2 + 12) * size + FLUSH * (1 + 1 / root)
    leeway = None
    if dtype.itemsize == 2:
        rounded = round_to(total, dtype).astype(np.float64)
        rounded_root = _root_mean_square(rounded, epsilon)
        moved = np.abs(rounded - total) / root + np.abs(rounded / root - rounded / rounded_root)
        leeway = (moved + _rounding_before_scale(size + moved, scale, dtype)) * np.abs(scale)
    return Reference(normalized * scale, slack * np.abs(scale), leeway=leeway), total


def _root_mean_square(x: Array, epsilon: float) -> Array:
    return np.asarray(np.sqrt(np.square(x).sum(axis=-1, keepdims=True) / x.shape[-1] + epsilon))


def _rounding_before_scale(size: Array, scale: Array, dtype: DType) -> Array | float:
    """ONNX rounds to the input's type before it scales, so a 16-bit result may carry one such rounding more.

    Where the scale is a power of two and the value is normal both before and after it, scaling is exact. That rounding
    is then the last one, and is not allowed twice.
    """
    if dtype.itemsize != 2:
        return 0
    stays_normal = size * np.minimum(np.abs(scale), 1) >= float_format(dtype).smallest_normal
    is_last = (np.abs(np.frexp(scale)[0]) == 0.5) & stays_normal
    return np.where(is_last, 0, rounding_to(dtype, size))

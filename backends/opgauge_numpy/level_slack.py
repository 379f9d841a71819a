"""What a precision level adds to the distance between two vectors, at worst.

A choice among neighbours needs this for pairs that aren't in the result, so it can't come from the result's noise.
"""

import numpy as np

from opgauge import DTYPES, Array, DType, Precision, float_format
from opgauge_numpy import U
from opgauge_numpy.metrics import measure

_RECIPROCAL_ESTIMATE = 1.5 * 2.0**-12
_FLOAT16 = float_format(DTYPES["float16"])


def slack_of_level(precision: Precision, dtype: DType, metric: str, a: Array, b: Array, p: float | None) -> Array:
    """For vectors along the last of three axes that broadcast, in units of U."""
    error = np.zeros(np.broadcast_shapes(a.shape, b.shape)[:-1])
    if "half" in precision and dtype.itemsize == 2:
        error += _in_sixteen_bits(dtype, metric, a, b, p)
    if "fast" in precision and metric in ("canberra", "bray_curtis"):
        error += _RECIPROCAL_ESTIMATE * measure(metric, a, b, 2, p)[0]
    if "standard" in precision and metric == "inner_product":
        error += _on_a_matrix_unit(precision, dtype, a, b)
    if "fast" in precision and metric == "l2":
        # ‖a‖² + ‖b‖² − 2a·b has three sums. Their terms add up to twice the squares at most.
        squares = np.square(a).sum(-1) + np.square(b).sum(-1)
        error += 2 * (a.shape[-1] + 2) * U * squares + 2 * _on_a_matrix_unit(precision, dtype, a, b)
    return np.asarray(np.nan_to_num(error / U, posinf=0))


def _in_sixteen_bits(dtype: DType, metric: str, a: Array, b: Array, p: float | None) -> Array:
    """Each rounding that the metric's slack counts is the narrow type's, and so is the last. Any may be subnormal."""
    format = float_format(dtype)
    value, roundings = measure(metric, a, b, 2, p)
    return np.asarray((roundings + np.abs(value) + a.shape[-1] * format.smallest_normal) * format.unit_roundoff)


def _on_a_matrix_unit(precision: Precision, dtype: DType, a: Array, b: Array) -> Array:
    """A truncated sum loses up to twice as much at each step as a rounded one.

    Truncating an operand to TF32 costs 2^−10, and to two such parts 2^−20. A 16-bit operand fits in one.
    """
    relative = (a.shape[-1] + 2) * U
    if dtype.itemsize > 2:
        relative += 2 * (2.0**-10 if "tf32" in precision else 2.0**-20)
    error: Array = relative * np.abs(a * b).sum(-1)
    if "int8" in precision:
        a_error, b_error = _in_eight_bits(a), _in_eight_bits(b)
        error += (a_error * np.abs(b) + b_error * np.abs(a) + a_error * b_error).sum(-1)
    return error


def _in_eight_bits(x: Array) -> Array:
    """Half a code, where the largest magnitude is 127 codes, and the rounding of a float16 scale."""
    sizes = np.abs(x)
    by_scale = np.maximum(sizes, 127 * _FLOAT16.smallest_normal) * _FLOAT16.unit_roundoff
    return np.asarray(np.minimum(sizes.max(-1, keepdims=True, initial=0) / 254 + by_scale, sizes))

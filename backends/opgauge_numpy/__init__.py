"""The references of the built-in operations: float64 values, each with the slack of its error bound.

A slack counts float32 roundings, each of relative size u, for the worst order of summation. `FLUSH` is one
flush to zero in the same units. The `numpy` backend is these references, rounded.
"""

import numpy as np

from opgauge import Array, DType, float_format

U = 2.0**-24
FLUSH = 2.0**-126 / U


def rounding_to(dtype: DType, sizes: Array) -> Array:
    """The most that one rounding to `dtype` moves values of these magnitudes."""
    format = float_format(dtype)
    return np.asarray(np.maximum(sizes, format.smallest_normal) * format.unit_roundoff)

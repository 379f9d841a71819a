"""Near-ties: the orders in which a kernel may rank values that rounding could swap."""

from typing import Any

import numpy as np

from opgauge.dtypes import FLOAT32, Array, DType, float_format
from opgauge.rounding.arithmetic import Arithmetic
from opgauge.rounding.traced import Traced, rule

_LAST_ROUNDINGS = 8
_HAIR = 2.0**-45  # far less than any rounding, so it parts only equal values


def pushed_together(
    values: Array, axis: int | None, arithmetic: Arithmetic, dtype: DType | None, frees_ties: bool
) -> Array:
    """Keys to rank by. `dtype` is the type in which the values were computed, or None if they are exact.

    The first two runs push every second pair of neighbours toward each other, so that between them they swap all that
    can swap. Later runs push at random, which shows where more than two values are tied.
    """
    if dtype is None and not frees_ties:
        return values
    arithmetic.has_added_noise = True
    share = _HAIR * frees_ties
    if dtype is not None:
        is_rounded = dtype.itemsize == 2 and "standard" in arithmetic.precision
        share += _LAST_ROUNDINGS * arithmetic.u + is_rounded * float_format(dtype).unit_roundoff
    if arithmetic.run < 2:
        ranks = values.argsort(axis, stable=True).argsort(axis).reshape(values.shape)
        directions = (ranks + arithmetic.run) % 2 * 2.0 - 1
    else:
        directions = np.random.default_rng(arithmetic.run).uniform(-1, 1, values.shape)
    reach = np.where(np.isfinite(values), np.abs(values), 0) * share + frees_ties * 1e-300
    return np.asarray(values + directions * reach)


@rule(np.argsort)
def _order(x: Traced, axis: int | None = -1, kind: str | None = None, **options: Any) -> Any:
    """NumPy's usual sort isn't stable either."""
    is_stable = kind in ("stable", "mergesort") or options.get("stable")
    if not x.arithmetic.is_unspecified or is_stable or x.dtype != np.float64 or not x.ndim:
        return NotImplemented
    keys = pushed_together(x.value, axis, x.arithmetic, None if x.is_exact else FLOAT32, frees_ties=True)
    return x.derived(keys.argsort(axis), [x], is_exact=True)

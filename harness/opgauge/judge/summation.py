"""A running sum that keeps its rounding errors."""

import math

import numpy as np
import numpy.typing as npt

_BLOCK = 1 << 15


class CascadedSum:
    """Sums in float64 as if in twice that precision: Ogita, Rump and Oishi's Sum2."""

    def __init__(self) -> None:
        self._sum = 0.0
        self.error = 0.0  # the correction alone

    @property
    def total(self) -> float:
        # Past an overflow the correction is NaN, and the plain sum is the answer.
        return self._sum + self.error if math.isfinite(self._sum) else self._sum

    def update(self, values: npt.ArrayLike) -> None:
        """Add a number, or every element of an array."""
        if isinstance(values, float):
            total = self._sum + values
            self.error += _rounding_error(self._sum, values, total)
            self._sum = total
            return
        flat = np.asarray(values).reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            terms = np.concatenate([[self._sum], flat[start : start + _BLOCK].astype(np.float64)])
            with np.errstate(invalid="ignore", over="ignore"):
                sums = np.cumsum(terms)  # strictly in order, so each step's error can be recovered
                self.error += float(np.sum(_rounding_error(sums[:-1], terms[1:], sums[1:])))
            self._sum = float(sums[-1])

    def merge(self, other: "CascadedSum") -> None:
        error = other.error
        self.update(other._sum)
        self.error += error


def _rounding_error[T: (float, npt.NDArray[np.float64])](a: T, b: T, total: T) -> T:
    """Knuth's two-sum: a + b − total, exactly."""
    b_part = total - a
    return (a - (total - b_part)) + (b - b_part)

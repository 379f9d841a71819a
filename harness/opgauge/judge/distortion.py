"""Distortion statistics of (original, distorted) pairs, as gemma.cpp defines them."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from opgauge.dtypes import Array, as_array, is_float
from opgauge.judge.error_sample import COARSE_BITS, EXACT_LIMIT, ErrorSample
from opgauge.judge.moments import Moments
from opgauge.judge.summation import CascadedSum

_BLOCK = 1 << 16  # stays in the caches, and makes the cost of a NumPy call small
_COUNTS = (
    "num_exact",
    "num_rounded_to_zero",
    "num_sign_flip",
    "num_zero_distorted",
    "num_nonfinite",
    "num_nonfinite_mismatch",
)

# glibc returns freed temporaries to the system, and faults them in anew for the next block, unless it has seen a
# larger allocation freed. So show it one; its pages are never touched.
np.empty(16 << 20, np.uint8)


class DistortionStats:
    """A streaming accumulator. Merging two equals one pass over the joined data.

    A pair with a NaN or an infinity in it, or whose difference overflows, counts in `num_nonfinite` and in
    nothing else but `num_nonfinite_mismatch`, if its sides differ.
    """

    def __init__(self) -> None:
        self.num_exact = 0
        self.num_rounded_to_zero = 0
        self.num_sign_flip = 0
        self.num_zero_distorted = 0
        self.num_nonfinite = 0
        self.num_nonfinite_mismatch = 0
        self.l1 = Moments()
        self.original = Moments()
        self._sum_l1 = CascadedSum()
        self._sum_l1_rounded = CascadedSum()
        self._sum_log_ratio = CascadedSum()
        self._errors = ErrorSample()

    @property
    def sum_l1(self) -> float:
        return self._sum_l1.total

    @property
    def sum_l1_rounded(self) -> float:
        return self._sum_l1_rounded.total

    @property
    def snr_bits(self) -> float:
        """log2 of `geomean_value_div_l1`; infinite for a perfect match, so that it passes every gate."""
        count = self._errors.count
        return self._sum_log_ratio.total / count / math.log(2) if count else math.inf

    @property
    def geomean_value_div_l1(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp2(self.snr_bits)) if self._errors.count else 0.0

    @property
    def weighted_average_l1(self) -> float:
        return self._errors.weighted_average(self.l1.max)

    @property
    def median_accuracy(self) -> float:
        """How far, as a share of itself, each error behind `weighted_average_l1` may have moved."""
        return 0.0 if self._errors.is_exact else 2.0**-COARSE_BITS

    def compact(self) -> None:
        """Give up the exact median now, for a smaller object."""
        self._errors.compact()

    def summary(self) -> dict[str, Any]:
        """Every statistic by name."""
        names = (*_COUNTS, "sum_l1", "sum_l1_rounded", "geomean_value_div_l1", "snr_bits", "weighted_average_l1")
        moments = {"l1": self.l1.summary(), "original": self.original.summary()}
        return {name: getattr(self, name) for name in names} | moments

    def update(self, original: npt.ArrayLike, distorted: npt.ArrayLike, *, rounded: Array | None = None) -> None:
        """Take in two numbers, or two arrays or PyTorch tensors of one shape.

        If `rounded` is given, the counts compare `distorted` with it, and the rest with `original`.
        """
        arrays = [as_array(side) for side in (original, distorted, *([] if rounded is None else [rounded]))]
        if len({array.shape for array in arrays}) > 1:
            raise ValueError(f"the shapes differ: {list(arrays[0].shape)} and {list(arrays[1].shape)}")
        for array in arrays:
            if array.dtype.kind not in "biuf" and not is_float(array.dtype):
                raise ValueError(f"expected real numbers, found {array.dtype}")
        # float32 where that holds both sides exactly, as upstream has it.
        narrow = all(array.itemsize <= (2 if array.dtype.kind in "iu" else 4) for array in arrays[:2])
        working = np.float32 if narrow else np.float64
        flat = [array.reshape(-1) for array in arrays]
        self._errors.reserve(min(arrays[0].size, EXACT_LIMIT) if self._errors.count == 0 else 0, working)
        with np.errstate(all="ignore"):
            for start in range(0, arrays[0].size, _BLOCK):
                self._add(*(side[start : start + _BLOCK].astype(working, copy=False) for side in flat))

    def merge(self, other: "DistortionStats") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("l1", "original", "_sum_l1", "_sum_l1_rounded", "_sum_log_ratio", "_errors"):
            getattr(self, name).merge(getattr(other, name))

    def _add(self, original: Array, distorted: Array, rounded: Array | None = None) -> None:
        l1 = original - distorted
        np.abs(l1, out=l1)
        largest = float(l1.max())
        if not largest < math.inf:
            finite = l1 < math.inf
            target = original if rounded is None else rounded
            alike = (target == distorted) | (np.isnan(target) & np.isnan(distorted))
            self.num_nonfinite += l1.size - _count(finite)
            self.num_nonfinite_mismatch += _count(~finite & ~alike)
            if finite.any():
                self._add(original[finite], distorted[finite], None if rounded is None else rounded[finite])
            return
        smallest = float(l1.min())
        self._sum_l1.update(self.l1.add(l1, smallest, largest))
        self.original.add(original, float(original.min()), float(original.max()))
        self._count(original if rounded is None else rounded, distorted, l1)
        if largest:
            magnitudes = np.abs(original)
            if not smallest:
                magnitudes, l1 = _drop_exact(magnitudes, l1)
            self._errors.add(l1)
            self._sum_log_ratio.update(_sum_log_ratio(magnitudes, l1))

    def _count(self, original: Array, distorted: Array, l1: Array) -> None:
        exact = _count(original == distorted)
        self.num_exact += exact
        if exact == l1.size or (original * distorted).min() > 0:  # no zeros, and no signs that differ
            return
        was_zero, is_zero, flipped = original == 0, distorted == 0, (original < 0) ^ (distorted < 0)
        self.num_zero_distorted += _count(was_zero > is_zero)
        if (vanished := is_zero > was_zero).any():
            self.num_rounded_to_zero += _count(vanished)
            self._sum_l1_rounded.update(float((l1 * vanished).sum(dtype=np.float64)))
            flipped &= ~vanished
        self.num_sign_flip += _count(flipped)


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def _drop_exact(magnitudes: Array, l1: Array) -> tuple[Array, Array]:
    """Pairs from the end take the places of the exact ones, in both arrays. That moves far fewer than a filter."""
    is_exact = l1 == 0
    kept = l1.size - _count(is_exact)
    holes = is_exact[:kept].nonzero()[0]
    movers = (~is_exact[kept:]).nonzero()[0]
    for array in (magnitudes, l1):
        array[holes] = array[kept:].take(movers)
    return magnitudes[:kept], l1[:kept]


def _sum_log_ratio(magnitudes: Array, l1: Array) -> float:
    """Σ ln(1 + magnitudes / l1), with one logarithm for every 16 terms. It writes over `magnitudes`."""
    ratios = np.divide(magnitudes, l1, out=magnitudes)
    ratios += 1
    # Two floats differ by an ulp at least, so 4 ratios multiply within their own type's range, and 16 in float64.
    whole = ratios.size - ratios.size % 16 if ratios.size > 256 else 0
    total = float(np.log(ratios[whole:], dtype=np.float64).sum())
    if whole:
        fours = _products_of_four(ratios[:whole]).astype(np.float64, copy=False)
        total += float(np.log(_products_of_four(fours)).sum())
    return total


def _products_of_four(factors: Array) -> Array:
    """In place, which is faster than `prod`."""
    first, *others = factors.reshape(4, -1)
    for other in others:
        first *= other
    return np.asarray(first)

"""The nonzero errors of a stream, kept for the one statistic that needs a median."""

from typing import Any

import numpy as np
import numpy.typing as npt

from opgauge.dtypes import Array
from opgauge.judge.moments import dot

EXACT_LIMIT = 1 << 24
COARSE_BITS = 14  # significant bits that an error keeps past the limit
_BLOCK = 1 << 15
_BATCH = 1 << 22


class ErrorSample:
    """Holds every error up to `EXACT_LIMIT` of them. Past that it holds a histogram, so memory stays flat.

    Which bin an error falls in doesn't depend on the others, so merging still equals one pass.
    """

    def __init__(self) -> None:
        self.count = 0
        self._store: Array = np.empty(0, np.float32)
        self._held = 0
        self._bins: Array = np.empty(0)
        self._counts: Array = np.empty(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_store": self._store[: self._held]}  # without the room that was never written

    def reserve(self, more: int, dtype: npt.DTypeLike) -> None:
        """Make room at once, since fresh memory is slow to come by in small pieces."""
        size, dtype = self._held + more, np.promote_types(dtype, self._store.dtype)
        if size > self._store.size or dtype != self._store.dtype:
            store = np.empty(max(size, min(2 * self._held, EXACT_LIMIT)), dtype)
            store[: self._held] = self._store[: self._held]
            self._store = store

    def add(self, errors: Array) -> None:
        self.reserve(errors.size, errors.dtype)
        self._store[self._held : self._held + errors.size] = errors
        self._held += errors.size
        self.count += errors.size
        if self.count > EXACT_LIMIT and self._held >= _BATCH:
            self._coarsen()

    def merge(self, other: "ErrorSample") -> None:
        held, bins, counts = other._store[: other._held], other._bins, other._counts
        if bins.size:
            self.count += int(counts.sum())
            self._add_bins(bins, counts)
        self.add(held)

    def weighted_average(self, largest: float) -> float:
        """The mean under weights exp(4·(d / max d)²), where d is the distance from the median."""
        if not self.count:
            return 0.0
        counts = None
        if self.count > EXACT_LIMIT:
            self._coarsen()
            errors, counts = self._bins, self._counts
            median = errors[np.searchsorted(np.cumsum(counts), self.count // 2, side="right")]
            smallest, largest = errors[0], errors[-1]
        else:
            errors = self._store[: self._held]
            # Positive floats order as their bits do, and NumPy selects among integers faster.
            errors.view(f"i{errors.itemsize}").partition(self.count // 2)
            median, smallest = errors[self.count // 2], errors[: self.count // 2 + 1].min()
        reach = max(largest - median, median - smallest)
        if not reach:
            return float(median)
        weighted = total = 0.0
        for start in range(0, errors.size, _BLOCK):
            offsets = errors[start : start + _BLOCK] - median
            offsets /= reach
            weights = np.square(offsets)
            weights *= 4
            np.exp(weights, out=weights)
            if counts is not None:
                weights *= counts[start : start + _BLOCK]
            weighted += dot(weights, offsets)
            total += float(weights.sum())
        return float(median) + float(reach) * (weighted / total)

    def _coarsen(self) -> None:
        errors, self._held = self._store[: self._held], 0
        for start in range(0, errors.size, _BATCH):
            batch = errors[start : start + _BATCH].astype(np.float64)
            bits, dropped = batch.view(np.int64), 53 - COARSE_BITS
            bits += 1 << (dropped - 1)
            bits &= -1 << dropped
            self._add_bins(*np.unique(batch, return_counts=True))

    def _add_bins(self, bins: Array, counts: Array) -> None:
        self._bins, position = np.unique(np.concatenate([self._bins, bins]), return_inverse=True)
        self._counts = np.bincount(position, np.concatenate([self._counts, counts]))

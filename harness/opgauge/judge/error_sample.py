"""The nonzero errors of a stream, kept for the one statistic that needs a median."""

from typing import Any

import numpy as np
import numpy.typing as npt

from opgauge.dtypes import Array
from opgauge.judge.moments import dot

EXACT_LIMIT = 1 << 24
COARSE_BITS = 14  # significant bits that an error keeps past the limit
_BLOCK = 1 << 15
_BATCH = 1 << 20
_DROPPED = 53 - COARSE_BITS


class ErrorSample:
    """Holds every error up to `EXACT_LIMIT` of them. Past that it holds a histogram, so memory stays flat.

    Which bin an error falls in doesn't depend on the others, so merging still equals one pass.
    """

    def __init__(self) -> None:
        self.count = 0
        self._store: Array = np.empty(0, np.float32)
        self._held = 0
        # A bin is the top bits of a float64. The counts run from the first bin in use to the last.
        self._first = 0
        self._counts: Array = np.empty(0, np.int64)

    @property
    def is_exact(self) -> bool:
        return self.count <= EXACT_LIMIT and not self._counts.size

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
        if not self.is_exact and self._held >= _BATCH:
            self.compact()

    def merge(self, other: "ErrorSample") -> None:
        held = other._store[: other._held]
        if other._counts.size:
            self.count += other.count - held.size
            self._add_counts(other._first, other._counts)
        self.add(held)

    def weighted_average(self, largest: float) -> float:
        """The mean under weights exp(4·(d / max d)²), where d is the distance from the median."""
        if not self.count:
            return 0.0
        counts = None
        if not self.is_exact:
            self.compact()
            used = np.flatnonzero(self._counts)
            errors, counts = ((used + self._first) << _DROPPED).view(np.float64), self._counts[used]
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

    def compact(self) -> None:
        """Move the errors that are held into the histogram."""
        errors = self._store[: self._held]
        self._held = 0
        for start in range(0, errors.size, _BATCH):
            bins = errors[start : start + _BATCH].astype(np.float64).view(np.int64)
            bins += 1 << (_DROPPED - 1)
            bins >>= _DROPPED
            first = int(bins.min())
            bins -= first
            self._add_counts(first, np.bincount(bins))

    def _add_counts(self, first: int, counts: Array) -> None:
        if not self._counts.size:
            self._first = first
        before, after = max(self._first - first, 0), max(first + counts.size - self._first - self._counts.size, 0)
        if before or after:
            self._first, self._counts = self._first - before, np.pad(self._counts, (before, after))
        self._counts[first - self._first :][: counts.size] += counts

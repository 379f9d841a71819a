"""How far a timed call's outputs lie from those of a call that is judged in full."""

import math
import sys
from collections.abc import Sequence

import numpy as np

from opgauge.bench.scenes import raw_bits
from opgauge.dtypes import Array
from opgauge.judge.verdict import Outputs

_SAMPLE = 4096


class Baseline:
    """One kernel's outputs in the scenes PLAIN, CHANGED and NUDGED. `ignored` marks what may hold anything."""

    def __init__(self, plain: Outputs, changed: Outputs, nudged: Outputs, ignored: Sequence[Array | None]) -> None:
        self._outputs = [_OutputBaseline(*each) for each in zip(plain, changed, nudged, ignored, strict=True)]

    def distance(self, outputs: Outputs, is_changed: bool) -> float:
        """The largest relative difference of any element from the baseline, less what the nudges explain."""
        return max(baseline.distance(got, is_changed) for baseline, got in zip(self._outputs, outputs, strict=True))


class _OutputBaseline:
    def __init__(self, plain: Array | None, changed: Array | None, nudged: Array | None, ignored: Array | None) -> None:
        self._is_given = plain is not None and changed is not None and nudged is not None
        self._plain, self._changed, self._nudged = (
            np.zeros(0) if array is None else array.reshape(-1) for array in (plain, changed, nudged)
        )
        self._ignored = ignored
        sizes = np.abs(self._plain[:: self._plain.size // _SAMPLE + 1].astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        self._typical = float(np.median(sizes)) if sizes.size else 1.0

    def distance(self, got: Array | None, is_changed: bool) -> float:
        if got is None or not self._is_given:
            return 0.0 if got is None else math.inf
        expected = self._changed if is_changed else self._plain
        differing = np.flatnonzero(raw_bits(got) != raw_bits(expected).reshape(got.shape))
        if self._ignored is not None:
            differing = differing[~self._ignored[differing]]
        if not differing.size:
            return 0.0
        with np.errstate(all="ignore"):
            values = expected[differing]
            gaps = _gaps(got.flat[differing], values)
            explained = _gaps(self._nudged[differing], self._plain[differing])
            sizes = np.abs(values.astype(np.float64))
            scales = np.where(sizes < np.inf, sizes, 0) + self._typical
            return float(np.max((gaps - explained) / scales, where=gaps > explained, initial=0))


def _gaps(a: Array, b: Array) -> Array:
    """Above 0 wherever the bits differ, as with zeros of two signs, unless both are NaN."""
    x = a.astype(np.float64)
    y = b.astype(np.float64)
    gaps = np.maximum(np.abs(x - y), math.sqrt(sys.float_info.min))
    gaps[np.isnan(gaps)] = np.inf
    gaps[(raw_bits(a) == raw_bits(b)) | (np.isnan(x) & np.isnan(y))] = 0
    return np.asarray(gaps)

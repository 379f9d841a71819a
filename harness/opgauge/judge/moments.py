"""The first four moments of a stream."""

import math

import numpy as np

from opgauge.dtypes import Array

_ROW = 8192  # BLAS would wake its threads for a longer dot product, which costs more than it saves


def dot(a: Array, b: Array) -> float:
    if a.size <= _ROW:
        return float(a @ b)
    whole = a.size - a.size % _ROW
    rows = np.vecdot(a[:whole].reshape(-1, _ROW), b[:whole].reshape(-1, _ROW))
    return float(rows.sum(dtype=np.float64)) + float(a[whole:] @ b[whole:])


class Moments:
    """Count, range, mean and shape of some values. The last four statistics are 0 without any spread."""

    def __init__(self) -> None:
        self.count = 0
        self.min = math.inf
        self.max = -math.inf
        self.mean = 0.0
        # Sums of the powers of (x − mean) / unit. The unit keeps fourth powers inside float64's range.
        self._m2 = self._m3 = self._m4 = 0.0
        self._unit = 0.0

    @property
    def variance(self) -> float:
        return self.standard_deviation * self.standard_deviation

    @property
    def standard_deviation(self) -> float:
        return math.sqrt(self._m2 / (self.count - 1)) * self._unit if self._m2 else 0.0

    @property
    def skewness(self) -> float:
        return math.sqrt(self.count) * self._m3 / math.pow(self._m2, 1.5) if self._m2 else 0.0

    @property
    def kurtosis(self) -> float:
        return self.count * self._m4 / (self._m2 * self._m2) if self._m2 else 0.0

    def summary(self) -> dict[str, float]:
        names = ("count", "min", "max", "mean", "variance", "standard_deviation", "skewness", "kurtosis")
        return {name: getattr(self, name) for name in names}

    def add(self, block: Array, low: float, high: float) -> float:
        """Take in finite values whose range is known, and return their sum."""
        part = Moments()
        part.count = block.size
        part.min = low
        part.max = high
        part.mean = low
        total = low * block.size
        if low < high:
            deviations = block.astype(np.float64)
            size = max(-low, high)
            part._unit = 1.0 if 1e-40 < size < 1e40 else _power_of_two(size)
            if part._unit != 1:
                deviations /= part._unit
            scaled_total = float(deviations.sum())
            total = scaled_total * part._unit
            part.mean = scaled_total / block.size * part._unit
            deviations -= scaled_total / block.size
            squares = np.square(deviations)
            part._m2 = dot(deviations, deviations)
            part._m3 = dot(squares, deviations)
            part._m4 = dot(squares, squares)
        self.merge(part)
        return total

    def merge(self, other: "Moments") -> None:
        """Pébay's update of central moments."""
        if not (self.count and other.count):
            vars(self).update(vars(other) if other.count else {})
            return
        a, b = self.count, other.count
        n = a + b
        half_gap = other.mean / 2 - self.mean / 2
        unit = max(self._unit, other._unit, _power_of_two(abs(half_gap)))
        if unit:
            (a2, a3, a4), (b2, b3, b4), d = self._in_units(unit), other._in_units(unit), half_gap / unit * 2
            self._m2 = a2 + b2 + d**2 * a * b / n
            self._m3 = a3 + b3 + d**3 * a * b * (a - b) / n**2 + 3 * d * (a * b2 - b * a2) / n
            self._m4 = a4 + b4 + d**4 * a * b * (a * a - a * b + b * b) / n**3
            self._m4 += 6 * d**2 * (a * a * b2 + b * b * a2) / n**2 + 4 * d * (a * b3 - b * a3) / n
            self._unit = unit
        self.count = n
        self.mean = self.mean + half_gap * (2 * b / n)
        self.min, self.max = min(self.min, other.min), max(self.max, other.max)

    def _in_units(self, unit: float) -> tuple[float, float, float]:
        ratio = self._unit / unit
        return self._m2 * ratio**2, self._m3 * ratio**3, self._m4 * ratio**4


def _power_of_two(size: float) -> float:
    return math.ldexp(0.5, math.frexp(size)[1]) if size else 0.0

"""Many noisy runs of a formula, as how far each element of each output can be moved."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opgauge.dtypes import Array, Shape

# After so many runs, the kernel is held to what has been seen so far. The reach only grows, so most kernels pass early.
STAGES = (2, 4, 8, 16, 32)
# Where one step makes the error, every run has the worst case. Where many do, each step has its largest error in every
# run, which is √3 times its usual one, and the largest of 32 runs is about 2.3 deviations. So with this margin the
# bound is 10 real deviations, and about one element in 10^9 of a right kernel lies beyond it.
MARGIN = 2.5
_NEIGHBOURS = 16
_MOST_GAIN = 50


@dataclass(frozen=True)
class Reach:
    """What rounding may do to one output."""

    elements: Array  # to each element
    gain: float  # to `gain_of` all its errors


def pooled(reach: Array) -> Array:
    """What the reach will grow to, judged after the first runs from each element's neighbours.

    On ordinary data, neighbours have about the same noise, so together they show what more runs would show of each.
    This gives 4 to 5 of their deviations, where all the runs give nearly 6. An element that has moved far less than its
    neighbours is not like them, and gains little.
    """
    flat = reach.reshape(-1)
    if not flat.size:
        return reach
    starts = np.arange(0, flat.size, _NEIGHBOURS)
    squares = np.add.reduceat(np.square(np.where(np.isfinite(flat), flat, 0)), starts)
    typical = np.sqrt(squares / _NEIGHBOURS).repeat(_NEIGHBOURS)[: flat.size]
    return np.asarray(np.clip(1.25 * typical, flat, _MOST_GAIN * flat))


def gain_of(errors: Array, values: Array) -> float:
    """The common factor in the errors, as a share of the values. Truncation makes it negative."""
    usable = np.isfinite(values) & np.isfinite(errors)
    size = float(np.abs(values).max(initial=0, where=usable))
    scaled = np.where(usable, values, 0) / (size or 1)
    return float((np.where(usable, errors, 0) * scaled).sum() / (size * np.square(scaled).sum() or 1))


class Noise:
    """`runs` gives each output's deviation from the reference, one run at a time. It is read only as far as needed."""

    def __init__(self, runs: Iterator[Sequence[Array]], values: Sequence[Array] | None = None) -> None:
        """Gains are measured only if the outputs' `values` are given."""
        self._runs = runs
        self._values = values
        self._stages: list[list[Reach]] = []

    @classmethod
    def settled(cls, reaches: list[Reach]) -> "Noise":
        """One that was measured earlier."""
        noise = cls(iter(()))
        noise._stages = [reaches] * len(STAGES)
        return noise

    def at(self, stage: int) -> list[Reach]:
        """For each output, after the runs of that stage."""
        while len(self._stages) <= stage:
            done = len(self._stages)
            reaches = self._stages[-1] if done else []
            for deviations in itertools.islice(self._runs, STAGES[done] - (STAGES[done - 1] if done else 0)):
                found = [self._reach(i, deviation) for i, deviation in enumerate(deviations)]
                reaches = [_larger(*pair) for pair in zip(found, reaches, strict=True)] if reaches else found
            self._stages.append(reaches)
        return self._stages[stage]

    def spread_out(self, places: Sequence[Array], shapes: Sequence[Shape]) -> "Noise":
        """This noise at some flat positions of larger outputs. Nothing is known of the others."""

        def placed(deviation: Array, place: Array, shape: Shape) -> Array:
            whole = np.full(shape, np.inf)
            np.put(whole, place, deviation)
            return whole

        return Noise(list(map(placed, deviations, places, shapes)) for deviations in self._runs)

    def _reach(self, output: int, deviation: Array) -> Reach:
        gain = abs(gain_of(deviation, self._values[output])) if self._values else 0.0
        return Reach(MARGIN * np.abs(deviation), MARGIN * gain)


def _larger(a: Reach, b: Reach) -> Reach:
    return Reach(np.maximum(a.elements, b.elements), max(a.gain, b.gain))

"""What the wrong elements of one output have in common. Diagnosis keeps what holds for a whole group."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opgauge.dtypes import Array, is_float, ulp
from opgauge.faults import Trait
from opgauge.isolation.record import POISONS
from opgauge.judge.bounds import Bound

VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MAP_SIZE = (16, 64)


def traits(name: str, axes: Sequence[str], bound: Bound, got: Array, wrong: Array) -> list[Trait]:
    """The strongest come first. `wrong` holds flat indices, and `axes` names the dimensions."""
    return [*_values(bound, got[wrong], wrong), *_positions(name, axes, bound.shape, wrong)]


def _values(bound: Bound, got: Array, wrong: Array) -> Iterator[Trait]:
    value, expected = got.astype(np.float64), bound.centre[wrong]
    is_close = np.abs(value - expected) <= (ulp(np.abs(expected), bound.dtype) if is_float(bound.dtype) else 1)
    leanings = {
        "toward zero": np.abs(value) < np.abs(expected),
        "away from zero": np.abs(value) > np.abs(expected),
        "down": value < expected,
        "up": value > expected,
    }
    tests = {
        "the wrong elements were never written": np.isin(got.view(np.uint8), POISONS),
        "NaN is lost": np.isnan(expected),
        "NaN where a number belongs": np.isnan(value),
        "infinite where a finite number belongs": np.isinf(value),
        "NaN or infinite where a finite number belongs": ~np.isfinite(value),
        "the wrong elements are 0": value == 0,
        "the sign is flipped": value == -expected,
        **{f"rounding is biased {direction}": leans & is_close for direction, leans in leanings.items()},
        **{f"the errors all lean {direction}": leans for direction, leans in leanings.items()},
        "off by one in the last place": is_close,
    }
    return (Trait("value", words) for words, holds in tests.items() if holds.all())


def _positions(name: str, axes: Sequence[str], shape: tuple[int, ...], wrong: Array) -> Iterator[Trait]:
    if not shape:
        return
    columns, rows = shape[-1], math.prod(shape[:-1])
    for noun, size, length, at in (
        ("column", axes[-1], columns, wrong % columns),
        ("row", axes[0], rows, wrong // columns),
    ):
        first, last = int(at.min()), int(at.max())
        starts = {f"in the last {noun}": length - 1}
        starts |= {f"in the last {size} % {width} {noun}s": length - length % width for width in VECTOR_WIDTHS}
        starts |= {f"at or past {noun} {1 << power}": 1 << power for power in range(20, 2, -1)}
        if last == 0:
            yield Trait(noun, f"errors lie in the first {noun} of {name}", is_vacuous=length == 1)
        for words, start in starts.items():
            if first >= start:
                yield Trait(noun, f"errors lie {words} of {name}", is_vacuous=start == 0)


def error_map(shares: Array, shape: tuple[int, ...]) -> list[str]:
    """The output as a small grid of rows by columns. A cell's digit is the worst level in it."""
    grid = levels(shares).reshape(-1, shape[-1] if shape else 1)
    for axis, cells in enumerate(_MAP_SIZE):
        starts = np.unique(np.arange(cells) * grid.shape[axis] // cells)
        grid = np.maximum.reduceat(grid, starts, axis)
    return ["".join(map(str, row)) for row in grid.tolist()]


# Upper ends of the levels 0 to 8, as shares of the bound. Level 9 is all beyond, and 6 up are failures.
LEVELS = np.array([0, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1, 4, 64, 4096])


def levels(shares: Array) -> Array:
    return np.searchsorted(LEVELS, shares)


def histogram(shares: Array) -> list[int]:
    """How many elements are at each level."""
    if shares.size < 2048:
        return list(np.bincount(levels(shares), minlength=len(LEVELS) + 1).tolist())
    above = [int(np.count_nonzero(shares > edge)) for edge in LEVELS]
    return [a - b for a, b in zip([shares.size, *above], [*above, 0], strict=True)]

"""What the wrong elements of one output have in common. Diagnosis keeps what holds for a whole group."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opgauge.dtypes import Array, is_float, ulp
from opgauge.judge.bounds import Bound
from opgauge.judge.guards import POISONS

VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MAP_SIZE = (16, 64)

# Traits come as "topic: words", the strongest first. A group shows one for each topic.


def traits(name: str, axes: Sequence[str], bound: Bound, got: Array, wrong: Array) -> list[str]:
    """`wrong` holds flat indices, and `axes` names the output's dimensions."""
    return [*_values(bound, got[wrong], wrong), *_positions(name, axes, bound.shape, wrong)]


def _values(bound: Bound, got: Array, wrong: Array) -> Iterator[str]:
    value, expected = got.astype(np.float64), bound.centre[wrong]
    if (
        np.isin(got.view(np.uint8), POISONS).all()
        and (got.itemsize > 1 or got.size > 1)
        and len(np.unique(got.view(np.uint8))) == 1
    ):
        yield "value: the wrong elements were never written, or came from outside an array"
    if np.isnan(expected).all():
        yield "value: NaN is lost"
    if np.isnan(value).all():
        yield "value: NaN where a number belongs"
    if np.isinf(value).all():
        yield "value: infinite where a finite number belongs"
    if not np.isfinite(value).any():
        yield "value: NaN or infinite where a finite number belongs"
    if not value.any():
        yield "value: the wrong elements are 0"
    if (value == -expected).all():
        yield "value: the sign is flipped"
    step = ulp(np.abs(expected), bound.dtype) if is_float(bound.dtype) else 1
    size = "biased rounding, always" if (np.abs(value - expected) <= step).all() else "the errors all lean"
    for direction, holds in (
        ("down", value < expected),
        ("up", value > expected),
        ("toward zero", np.abs(value) < np.abs(expected)),
        ("away from zero", np.abs(value) > np.abs(expected)),
    ):
        if holds.all():
            yield f"value: {size} {direction}"
    if (np.abs(value - expected) <= step).all():
        yield "value: off by one in the last place"


def _positions(name: str, axes: Sequence[str], shape: tuple[int, ...], wrong: Array) -> Iterator[str]:
    if not shape:
        return
    columns = shape[-1]
    views = [("column", axes[-1], columns, wrong % columns)] if len(shape) > 1 else []
    if len(shape) > 1:
        views.append(("row", axes[0] if len(shape) == 2 else "rows", math.prod(shape[:-1]), wrong // columns))
    else:
        views.append(("element", axes[0], columns, wrong))
    for noun, size, length, at in views:
        first, last = int(at.min()), int(at.max())
        if first == length - 1:
            yield f"{noun}: errors lie in the last {noun} of {name}"
        if last == 0:
            yield f"{noun}: errors lie in the first {noun} of {name}"
        for width in VECTOR_WIDTHS:
            if first >= length - length % width:
                yield f"{noun}: errors lie in the last {size} % {width} {noun}s of {name}"
        for power in range(first.bit_length() - 1, -1, -1):
            yield f"{noun}: errors start at {noun} {1 << power} of {name} or later"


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

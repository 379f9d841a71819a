"""Rotary position embedding."""

import math

import numpy as np

import opgauge
from opgauge import Array, DType, Precision, Reference, round_to
from opgauge_numpy import FLUSH, U, rounding_to


def _pairs(rotary: int, interleaved: bool) -> tuple[slice, slice]:
    """Where the first and the second components of the pairs lie."""
    if interleaved:
        return slice(0, rotary, 2), slice(1, rotary, 2)
    return slice(0, rotary // 2), slice(rotary // 2, rotary)


def _angles(positions: Array, base: float, rotary: int) -> Array:
    return np.asarray(positions[:, None, None] * base ** (-np.arange(0, rotary, 2) / max(rotary, 1)))


def _turned(x: Array, positions: Array, *, base: float, rotary: int, interleaved: bool) -> Array:
    """The table of angles takes no rounding here, since `rope` bounds that itself."""
    first, second = _pairs(rotary, interleaved)
    angles = _angles(np.asarray(positions), base, rotary)
    cosines, sines = np.cos(angles), np.sin(angles)
    y = x.copy()
    y[..., first] = x[..., first] * cosines - x[..., second] * sines
    y[..., second] = x[..., second] * cosines + x[..., first] * sines
    return y


@opgauge.formulas(accurate=_turned)
def rope(
    x: Array, positions: Array, *, base: float, rotary: int, interleaved: bool, dtype: DType, precision: Precision
) -> Reference:
    """A sine and a cosine are each within 4u, and the products and their sum round twice more.

    The angle may be computed in float32. A frequency of e^−t takes 6 roundings, and 4t more for those of its exponent.
    One made by j products in a row, as ggml makes it, takes 3j. The position and the last product take 2. The first
    frequency is exactly 1, and so is a position below 2^24, which leaves that pair's angle exact.

    A fast sine reduces its argument in float32, which rounds it twice, and is then within 2^−20.5.
    """
    first, second = _pairs(rotary, interleaved)
    angles = _angles(positions, base, rotary)
    j = np.arange(rotary // 2)
    roundings = 8 + 4 * abs(math.log(base)) * 2 * j / max(rotary, 1) + 3 * j
    roundings = np.where(j > 0, roundings, np.abs(positions[:, None, None].astype(np.int64)) > 2**24)
    turn = U * (roundings + 2 * ("fast" in precision)) * np.abs(angles)
    has_narrow_tables = "standard" in precision and dtype.itemsize == 2
    tables = [_rounding_of(table(angles), turn, dtype) if has_narrow_tables else 0 for table in (np.cos, np.sin)]

    y = _turned(x, positions, base=base, rotary=rotary, interleaved=interleaved)
    before, after = np.abs(x), np.abs(y)
    slack = np.zeros(x.shape)
    leeway = np.zeros(x.shape)
    for own, other in ((first, second), (second, first)):
        slack[..., own] = (6 + 2**3.5 * ("fast" in precision)) * (before[..., own] + before[..., other]) + 2 * FLUSH
        leeway[..., own] = np.minimum(turn, 1) * after[..., other] + np.minimum(turn**2 / 2, 2) * after[..., own]
        if has_narrow_tables:
            leeway[..., own] += tables[0] * before[..., own] + tables[1] * before[..., other]
    return Reference(y, slack, leeway=leeway)


def _rounding_of(table: Array, turn: Array, dtype: DType) -> Array:
    """At `standard`, sines and cosines may be kept in the 16-bit type of x, as vLLM keeps them.

    Such a rounding goes no farther than to where the exact entry rounds.
    """
    error = turn + 16 * U
    to_nearest = np.abs(round_to(table, dtype).astype(np.float64) - table) + error
    return np.asarray(np.minimum(to_nearest, rounding_to(dtype, np.abs(table) + error)))

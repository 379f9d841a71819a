"""Convolution of floats, as ONNX has it, and of 8-bit codes, as TFLite has it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

import opgauge
from opgauge import Array, Precision, Reference
from opgauge_numpy import FLUSH, U
from opgauge_numpy.matmul import product, product_and_magnitude


def _as_matrices(
    x: Array, w: Array, *, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> tuple[Array, Array, tuple[int, ...]]:
    """Each group's weights, its patches of each image as columns, and the shape of their products as images."""
    outputs, _, *window = w.shape
    top, left, bottom, right = padding
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    spans = tuple((size - 1) * step + 1 for size, step in zip(window, dilation, strict=True))
    patches = sliding_window_view(padded, spans, axis=(2, 3))
    patches = patches[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    b, _, rows, columns = patches.shape[:4]
    terms = math.prod(w.shape[1:])
    patches = patches.transpose(0, 1, 4, 5, 2, 3).reshape(b, groups, terms, rows * columns)
    return w.reshape(groups, outputs // groups, terms), patches, (b, outputs, rows, columns)


def _as_a_product(x: Array, w: Array, bias: Array | None, **geometry: Any) -> Array:
    weights, patches, shape = _as_matrices(x, w, **geometry)
    y: Array = (weights @ patches).reshape(shape)
    if bias is None:
        return y
    # A kernel may start its sum from the bias, which every partial sum then carries.
    carried = (bias[:, None] * np.full(weights.shape[-1], 1 / max(weights.shape[-1], 1))).sum(-1)
    return np.asarray(y + carried[:, None, None])


@opgauge.formulas(accurate=_as_a_product)
def conv2d(x: Array, w: Array, bias: Array | None, **geometry: Any) -> Reference:
    """Each element is an inner product, with the bias as one more term."""
    weights, patches, shape = _as_matrices(x, w, **geometry)
    y, magnitude = (each.reshape(shape) for each in product_and_magnitude(weights, patches))
    if bias is not None:
        y = y + bias[:, None, None]
        magnitude = magnitude + np.abs(bias)[:, None, None]
    terms = weights.shape[-1] + 1
    return Reference(y, (terms + 1) * magnitude + 2 * terms * FLUSH)


def conv2d_qs8(
    x: Array,
    w: Array,
    bias: Array | None,
    multiplier: Array,
    shift: Array,
    *,
    input_zero_point: int,
    output_zero_point: int,
    output_min: int,
    output_max: int,
    rounding: str,
    precision: Precision,
    **geometry: Any,
) -> Reference:
    """The sums are whole numbers far below 2^53, so float64 has them exactly.

    At `fast`, a kernel may scale them in float32, as XNNPACK does. The sum and the product round once each, the scale
    up to three times, and a half may go either way.
    """
    centred = x.transpose(0, 3, 1, 2).astype(np.float64) - input_zero_point
    weights, patches, shape = _as_matrices(centred, w.transpose(0, 3, 1, 2).astype(np.float64), **geometry)
    sums = product(weights, patches).reshape(shape).transpose(0, 2, 3, 1).astype(np.int64)
    sums = sums if bias is None else sums + bias
    rescale = _rounded_once if rounding == "single" else _rounded_twice
    steps = rescale(sums, multiplier.astype(np.int64), shift.astype(np.int64))
    low = high = steps
    if "fast" in precision:
        exact = sums * np.ldexp(multiplier, shift - 31)
        reach = 0.5 + 5 * U * np.abs(exact)
        low = np.minimum(steps, np.ceil(exact - reach))
        high = np.maximum(steps, np.floor(exact + reach))
    y, low, high = (np.clip(each + output_zero_point, output_min, output_max) for each in (steps, low, high))
    return Reference(y, low=low, high=high)


def _rounded_once(sums: Array, multiplier: Array, shift: Array) -> Array:
    """sums · multiplier · 2^(shift − 31), with a half rounded up."""
    return np.asarray((sums * multiplier + (1 << (30 - shift))) >> (31 - shift))


def _rounded_twice(sums: Array, multiplier: Array, shift: Array) -> Array:
    """The product is rounded to a whole number first, with a half up. A right shift then rounds a half away from 0."""
    high = _rounded_once(sums, multiplier, np.maximum(shift, 0))
    right = np.maximum(-shift, 0)
    return np.asarray(np.sign(high) * ((np.abs(high) + ((1 << right) >> 1)) >> right))


def requantization(
    rng: Generator,
    x: Array,
    w: Array,
    *,
    input_zero_point: int,
    spread: float = 40,
    multipliers: str = "any",
    centred: int = 0,
) -> dict[str, Array]:
    """For each channel, a bias and a scale that give its outputs a deviation of about `spread` codes.

    If it is `centred`, the bias cancels the mean of the sums, and the scale follows only their spread around that.
    """
    values = x.astype(np.float64) - input_zero_point if x.size else np.ones(1)
    mean = values.mean() if centred else 0
    level = math.sqrt(np.square(values - mean).mean())
    deviations = np.maximum(level * np.sqrt(np.square(w.astype(np.float64)).sum((1, 2, 3))), 1)
    fractions, shift = np.frexp(spread / deviations * np.exp2(rng.uniform(-1, 1, len(w))))
    choices = {"any": np.floor(fractions * 2**31), "half": 2**30, "largest": 2**31 - 1}
    return {
        "bias": np.rint(rng.normal(-mean * w.sum((1, 2, 3)), deviations / 2)),
        "multiplier": np.broadcast_to(choices[multipliers], len(w)),
        "shift": np.maximum(shift, -31),
    }

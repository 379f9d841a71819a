"""Activations of 8-bit codes: the nearest code, or either neighbour where float32 could cross the half."""

import functools
from collections.abc import Callable

import numpy as np

from opgauge import Array, Precision, Reference
from opgauge_numpy import U

# From real inputs and the output scale, to results in output steps and how far float32 may move them.
_Activation = Callable[[Array, float], tuple[Array, Array]]


def sigmoid_qu8(x: Array, **quantization: float) -> Reference:
    return _look_up(x, _sigmoid, **quantization)


def leaky_relu_qu8(x: Array, *, negative_slope: float, precision: Precision, **quantization: float) -> Reference:
    activation = functools.partial(_leaky_relu, negative_slope)
    if "fast" in precision:
        activation = functools.partial(_leaky_relu_in_fixed_point, negative_slope, quantization["input_scale"])
    return _look_up(x, activation, **quantization)


def _sigmoid(real: Array, output_scale: float) -> tuple[Array, Array]:
    """Rounding the argument moves σ by u·|real|·σ(1 − σ). The exponential's error of up to 4 ulp (8u) moves it
    by 8u·σ(1 − σ) ≤ 2u, and the form ½ + ½·tanh by as much again. Adding, dividing and scaling cost 4u·σ.
    """
    sigma = 1 / (1 + np.exp(-real))
    error = U * (np.abs(real) * sigma * (1 - sigma) + 4 + 4 * sigma)
    is_exact = (real == 0) & _fits_float32(np.float64(1 / output_scale))
    return sigma / output_scale, np.where(is_exact, 0, error / output_scale)


def _leaky_relu(slope: float, real: Array, output_scale: float) -> tuple[Array, Array]:
    """Four roundings in any order: two products, a reciprocal and one more product. A fifth covers their
    interplay. Where none of them rounds, a tie is a tie, and must go to even.
    """
    activated = np.where(real < 0, real * slope, real)
    steps = activated / output_scale
    is_exact = _fits_float32(real) & _fits_float32(activated) & _fits_float32(np.float64(1 / output_scale))
    return steps, np.where(is_exact, 0, 5 * U * np.abs(steps))


def _leaky_relu_in_fixed_point(
    slope: float, input_scale: float, real: Array, output_scale: float
) -> tuple[Array, Array]:
    """XNNPACK multiplies each code's distance from the zero point by a multiplier that it has rounded to 8 fractional
    bits. Its last shift rounds a half up, so no tie has to go to even.
    """
    steps, _ = _leaky_relu(slope, real, output_scale)
    multiplier = np.where(real < 0, slope, 1) * input_scale / output_scale
    rounding = np.abs(np.rint(256 * multiplier) / 256 - multiplier)
    return steps, np.abs(real / input_scale) * rounding + 5 * U * np.abs(steps)


def _fits_float32(values: Array | np.float64) -> Array:
    return np.asarray(values.astype(np.float32) == values)


def _look_up(
    x: Array,
    activation: _Activation,
    *,
    input_zero_point: float,
    input_scale: float,
    output_zero_point: float,
    output_scale: float,
    output_min: float,
    output_max: float,
) -> Reference:
    steps, error = activation((np.arange(256.0) - input_zero_point) * input_scale, output_scale)
    value, low, high = (
        np.clip(np.rint(table) + output_zero_point, output_min, output_max).astype(np.uint8).take(x)
        for table in (steps, steps - error, steps + error)
    )
    return Reference(value, low=low, high=high)

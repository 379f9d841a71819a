"""Elementwise functions. Their limits are TOSA 1.0's for float32, or follow from those.

TOSA counts in steps of 2^−23, which is 2u. Its limits grow with |x| for ever, and so would let sigmoid(1e8) be 0.
Here they stop growing where the function has reached its end in float32.
"""

import math

import numpy as np

import opgauge
from opgauge import Array, DType, Precision, Reference
from opgauge_numpy import FLUSH, formulas, rounding_to

_EXP_ENDS = 104  # e^−104 rounds to 0
_SIGMOID_ENDS = 18  # sigmoid(18) rounds to 1
_TANH_ENDS = 10


def exp_roundings(x: Array) -> Array:
    """The relative limit of e^x in TOSA and WebGPU: 3 + 2|x| steps."""
    return np.asarray(6 + 4 * np.minimum(np.abs(x), _EXP_ENDS))


@opgauge.formulas(accurate=formulas.exp)
def exp(x: Array) -> Reference:
    y = np.exp(x)
    return Reference(y, exp_roundings(x) * y)


@opgauge.formulas(accurate=formulas.tanh)
def tanh(x: Array) -> Reference:
    """TOSA: 4·(3 + 2|x|) steps of |y|, and at least half a step of 1."""
    y = np.tanh(x)
    return Reference(y, np.maximum((24 + 16 * np.minimum(np.abs(x), _TANH_ENDS)) * np.abs(y), 1))


@opgauge.formulas(accurate=formulas.sigmoid, fast=formulas.sigmoid_by_tanh)
def sigmoid(x: Array) -> Reference:
    """TOSA: 2·(1 + |x|) steps of y."""
    y = 1 / (1 + np.exp(-x))
    return Reference(y, (4 + 4 * np.abs(np.clip(x, -_EXP_ENDS, _SIGMOID_ENDS))) * y)


@opgauge.formulas(accurate=formulas.silu, fast=formulas.silu_by_tanh)
def silu(x: Array) -> Reference:
    """The sigmoid's limit and one product. The sigmoid may be flushed before that, while it isn't 0 anyway."""
    gate = sigmoid(x)
    return _gated(x, gate.value, gate.slack + gate.value, FLUSH * np.clip(-x, 0, _EXP_ENDS))


@opgauge.formulas(accurate=formulas.swiglu, fast=formulas.swiglu_by_tanh)
def swiglu(gate: Array, up: Array, *, dtype: DType, precision: Precision) -> Reference:
    """SiLU's limit and one product, in either order, where what comes first may be flushed.

    At `standard`, SiLU may be rounded to a 16-bit input's type before that, as PyTorch's two steps round it.
    """
    first = silu(gate)
    size = np.abs(first.value)
    slack = (np.asarray(first.slack) + size + FLUSH) * np.abs(up) + FLUSH * np.abs(gate)
    leeway = rounding_to(dtype, size) * np.abs(up) if "standard" in precision and dtype.itemsize == 2 else None
    return Reference(first.value * up, slack, alternative=gate / (1 + np.exp(-gate)) * up, leeway=leeway)


@opgauge.formulas(accurate=formulas.gelu, standard=formulas.gelu_as_defined)
def gelu(x: Array, *, approximate: str) -> Reference:
    return _gelu_by_tanh(x) if approximate == "tanh" else _gelu_by_erf(x)


def _gelu_by_erf(x: Array) -> Reference:
    """x·Φ(x), with Φ(x) = erfc(−x/√2)/2. TOSA has neither, so erfc gets OpenCL's 16 ulp, which is 32u, and 4 more
    cover the products. Below 0, Φ falls like e^(−x²/2). Each of two roundings of the argument then costs x², and
    TOSA allows such an exponential 2x² more. Φ may be flushed before the last product.
    """
    from scipy.special import ndtr

    gate, depth = ndtr(x), np.clip(-x, 0, math.sqrt(2 * _EXP_ENDS))
    return _gated(x, gate, (36 + 4 * depth * depth) * gate, FLUSH * depth)


def _gelu_by_tanh(x: Array) -> Reference:
    """x·(1 + tanh z)/2, which inherits the absolute error of tanh while that hasn't reached −1. Six roundings of z
    move tanh z by 6|z|·(1 − tanh² z) ≤ 3, and 3 more cover the sum and the products.
    """
    z = math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)
    gate = 1 / (1 + np.exp(-2 * z))  # the same, without cancellation
    inherited = (24 + 16 * np.minimum(np.abs(z), _TANH_ENDS)) * np.abs(2 * gate - 1) + 4
    return _gated(x, gate, 3 * gate, inherited / 2 * np.abs(np.maximum(x, -_TANH_ENDS)))


def _gated(x: Array, gate: Array, gate_slack: Array, more_slack: Array) -> Reference:
    """x times a gate that rises from 0 to 1. At −∞ the limit is 0 and the formula is NaN, so either is right."""
    alternative = None
    if (bottom := x == -np.inf).any():
        x, alternative = np.where(bottom, 0, x), np.where(bottom, np.nan, x * gate)
    return Reference(x * gate, np.abs(x) * gate_slack + more_slack, alternative=alternative)

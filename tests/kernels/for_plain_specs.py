"""Kernels for the references in data/plain. A keyword of each plants a fault, or chooses another right arithmetic."""

import hardware
import numpy as np
import parts
from parts import F32
from scipy import fft, special


def flash_attention(q, k, v, *, causal, block=64, rescaled=True, reach=0, scores_in=F32, ragged_keys=True):
    """Blocks of keys, a running maximum, and probabilities rounded to the inputs' type for the second product."""
    top = np.full((*q.shape[:2], 1), -np.inf, F32)
    total = np.zeros_like(top)
    y = np.zeros(q.shape, F32)
    count = k.shape[1] if ragged_keys else k.shape[1] // block * block or k.shape[1]
    for first in range(0, count, block):
        keys = np.s_[:, first : first + block]
        scores = hardware.tensor_core([(q, k[keys].mT)]) * F32(q.shape[-1] ** -0.5 * 1.44269504)
        scores = scores.astype(scores_in).astype(F32)
        if causal:
            scores[:, ~np.tri(*scores.shape[1:], reach - first, dtype=bool)] = -np.inf
        new = np.maximum(top, scores.max(-1, keepdims=True))
        weights = np.exp2(scores - new)
        total = total * np.exp2(top - new) + weights.sum(-1, keepdims=True)
        y = y * (np.exp2(top - new) if rescaled else 1) + hardware.tensor_core([(weights.astype(q.dtype), v[keys])])
        top = new
    return (y / total).astype(q.dtype)


def rope(x, positions, *, angles_in=F32, base=10000, shift=0, by_exp=False):
    exponents = np.arange(0, x.shape[-1], 2, dtype=F32) / F32(x.shape[-1])
    frequencies = np.exp(-np.log(F32(base)) * exponents) if by_exp else 1 / F32(base) ** exponents
    angles = ((positions + shift).astype(F32)[:, None] * frequencies.astype(angles_in).astype(F32)).astype(F32)
    even, odd = x[:, ::2].astype(F32), x[:, 1::2].astype(F32)
    pairs = [even * np.cos(angles) - odd * np.sin(angles), even * np.sin(angles) + odd * np.cos(angles)]
    return np.stack(pairs, -1).reshape(x.shape).astype(x.dtype)


def _scales(blocks):
    return blocks[..., :2].copy().view(np.float16)[..., 0].astype(F32)


def _block_dots(weights, codes, scales, zero=8, scales_in=F32):
    """As ggml has it: each block's dot product in integers, times both scales, added one by one."""
    blocks = weights.reshape(len(weights), -1, 18)
    nibbles = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1).astype(np.int32) - zero
    return parts.serial((nibbles * codes).sum(-1).astype(F32) * (_scales(blocks) * scales).astype(scales_in))


def packed_dot(weights, activations, **options):
    blocks = activations.reshape(-1, 34)
    return _block_dots(weights, blocks[:, 2:].view(np.int8), _scales(blocks), **options)


def packed_product(weights, x, *, rounding=np.rint, top=127, **options):
    blocks = hardware.in_blocks(x, 32)
    scales = abs(blocks).max(-1) / F32(top)
    codes = rounding(np.nan_to_num(blocks / scales[:, None])).astype(np.int32)
    return _block_dots(weights, codes, scales.astype(np.float16).astype(F32), **options)


def _standardized(x, ddof=0, moments=parts.two_pass):
    mean, variance = (moment[..., None] for moment in moments(x))
    n = x.shape[-1]
    return (x - mean) / np.sqrt(variance * x.dtype.type(n / (n - ddof)) + x.dtype.type(1e-5))


def product_and_group_norm(x, w, *, product=np.matmul, ddof=0):
    return _standardized(product(x, w).reshape(len(x), 2, -1), ddof).reshape(len(x), -1)


def standardize(x, *, total=parts.pairwise, moments=None, gain=1):
    return _standardized(x, moments=moments or (lambda x: parts.two_pass(x, total))) * x.dtype.type(gain)


def floor_of_half(x, *, floor=np.floor):
    return floor(x * F32(0.5))


def cross_entropy(logits, labels, *, total=parts.serial, exp=np.exp):
    shifted = parts.shifted(logits)
    return np.log(total(exp(shifted))) - shifted[np.arange(len(labels)), labels]


def scan_by_doubling(x):
    y = x.copy()
    for step in (1 << power for power in range(x.shape[-1].bit_length())):
        y[:, step:] = y[:, step:] + y[:, :-step]
    return y


def convolution(x, taps, *, narrow=np.asarray):
    padded = np.pad(narrow(x), [(0, 0), (len(taps) // 2, (len(taps) - 1) // 2)])
    return parts.serial(np.lib.stride_tricks.sliding_window_view(padded, len(taps), 1) * narrow(taps)[::-1])


def spectrum(x, *, narrow=np.asarray):
    y = fft.fft(narrow(x))
    return y.real**2 + y.imag**2


def whiten(x, factors, *, narrow=np.asarray):
    """Cholesky's factors and the substitution, one column at a time."""
    rest = narrow(factors) @ narrow(factors).T + F32(len(factors)) * np.eye(len(factors), dtype=F32)
    y = x.copy()
    for j in range(len(rest)):
        column = rest[j:, j] / np.sqrt(rest[j, j])
        rest[j:, j:] -= np.outer(column, column)
        y[:, j] /= column[0]
        y[:, j + 1 :] -= np.outer(y[:, j], column[1:])
    return y


def segment_sum(x, segments, *, narrow=np.asarray):
    return np.stack([parts.serial(narrow(x)[:, segments == i]) for i in range(4)], -1)


def swiglu(x, gate, *, sigmoid=special.expit):
    return (x.astype(F32) * gate.astype(F32) * sigmoid(gate.astype(F32))).astype(x.dtype)

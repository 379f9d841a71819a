"""Codes packed into 32-bit words, the first in the most significant bits."""

import numpy as np

from opgauge import DTYPES, Array, round_to


def pack_uint32(x: Array) -> Array:
    lanes = 4 // x.itemsize
    padded = np.zeros((*x.shape[:-1], -(-x.shape[-1] // lanes) * lanes), f">u{x.itemsize}")
    padded[..., : x.shape[-1]] = x.view(f"u{x.itemsize}")  # the bit pattern, so no sign is extended
    return padded.view(">u4").astype(np.uint32)


def dequantize(
    packed: Array, *, bits: int, range_min: float, range_max: float, mode: str, transpose_output: bool
) -> Array:
    def bf16(values: Array | float) -> Array:
        return round_to(np.asarray(values, np.float64), DTYPES["bfloat16"]).astype(np.float64)

    low, high = bf16(range_min), bf16(range_max)
    step = bf16(bf16(high - low) / bf16(2.0**bits - 1))

    def decode(codes: Array) -> Array:
        return round_to(bf16(bf16(codes) * step) + low, DTYPES["bfloat16"])

    codes = packed.astype(">u4", order="C").view(f">u{bits // 8}")
    y = decode(np.arange(2**bits))[codes] if codes.size > 2**bits else decode(codes)
    return y.T if transpose_output else y

"""Decoders for GGUF's block formats. Each takes records as `formats.py` lays them out, and is exact in float64."""

import numpy as np

from opgauge.formats import DTYPES, Array


def _unpack(packed: Array, run: int, bits: int) -> Array:
    """Each `run` bytes hold `run` codes in their lowest bits, the next `run` codes in the bits above, and so on."""
    runs = packed.reshape(len(packed), packed.shape[1] // run, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray((runs >> shifts) & (2**bits - 1)).reshape(len(packed), packed.shape[1] * 8 // bits)


def _column(scales: Array) -> Array:
    return scales.astype(np.float64)[:, None]


def _as_float4(codes: Array) -> Array:
    return codes.view(DTYPES["float4_e2m1fn"]).astype(np.float64)


def q8_0(records: Array) -> Array:
    return np.asarray(_column(records["scale"]) * records["codes"])


def q4_0(records: Array) -> Array:
    return np.asarray(_column(records["scale"]) * (_unpack(records["codes"], 16, 4) - 8.0))


def q4_k(records: Array) -> Array:
    """Eight parts of 32 values, each with a 6-bit factor for the scale and another for the offset.

    The factors of the first four parts are the low 6 bits of eight bytes. Those of the others have their low 4 bits
    in four more bytes, and their high 2 bits at the top of the first eight.
    """
    of_scale, of_offset, shared = np.split(records["factors"], 3, axis=1)
    scales = _column(records["scale"]) * np.hstack([of_scale & 63, (shared & 15) | (of_scale >> 6 << 4)])
    offsets = _column(records["offset"]) * np.hstack([of_offset & 63, (shared >> 4) | (of_offset >> 6 << 4)])
    return np.asarray(scales.repeat(32, axis=1) * _unpack(records["codes"], 32, 4) - offsets.repeat(32, axis=1))


def q6_k(records: Array) -> Array:
    """Sixteen parts of 16 values, each with a signed factor for the scale. A code is 4 low bits and 2 high ones."""
    codes = _unpack(records["low"], 64, 4) | (_unpack(records["high"], 32, 2) << 4)
    return np.asarray((_column(records["scale"]) * records["factors"]).repeat(16, axis=1) * (codes - 32.0))


def mxfp4(records: Array) -> Array:
    return np.asarray(_column(records["scale"]) * _as_float4(_unpack(records["codes"], 16, 4)))


def nvfp4(records: Array) -> Array:
    """Four parts of 16 values, each with its own scale. A scale's sign bit is unused, and GGUF reads its NaN as 0."""
    scales = np.nan_to_num(np.abs(records["unsigned_scales"].astype(np.float64)))
    return np.asarray(scales.repeat(16, axis=1) * _as_float4(_unpack(records["codes"], 8, 4)))

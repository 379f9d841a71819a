"""Decoders, encoders and products for GGUF's block formats and for float8, in float32, with replaceable parts."""

import ml_dtypes
import numpy as np
from hardware import F16
from parts import F32

from opgauge import BLOCK_FORMATS

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], F32)


def unpacked(packed, run, bits=4):
    """Each `run` bytes hold a run of codes in their low bits, and further runs in the bits above."""
    runs = packed.reshape(len(packed), packed.shape[1] // run, run)
    codes = np.concatenate([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return codes.reshape(len(packed), packed.shape[1] * 8 // bits)


def packed(codes, run, bits=4):
    runs = codes.astype(np.uint8).reshape(len(codes), -1, 8 // bits, run)
    return sum(runs[:, :, i] << i * bits for i in range(8 // bits)).reshape(len(codes), -1)


def widened(scales):
    return scales.astype(F32)


def q4_k_factors(factors):
    scales, offsets, nibbles = factors[:, :4], factors[:, 4:8], factors[:, 8:]
    return (
        np.hstack([scales & 63, nibbles & 15 | scales >> 2 & 48]),
        np.hstack([offsets & 63, nibbles >> 4 | offsets >> 2 & 48]),
    )


def nvfp4_scales(scales):
    return np.nan_to_num(abs(widened(scales)))


def fields(blocks, format, widen=widened, factors=None):
    """Scales, codes and offsets, as [rows, runs, 1 or run]. A run is the values that share a scale."""
    layout = BLOCK_FORMATS[format]
    count, rest = divmod(blocks.shape[1], layout.record.itemsize)
    if rest:
        raise ValueError("a row must be whole blocks")
    records = np.ascontiguousarray(blocks).reshape(-1).view(layout.record)
    if format == "nvfp4":
        scales = (factors or nvfp4_scales)(records["unsigned_scales"])
    else:
        scales = widen(records["scale"])[:, None]
    offsets = np.zeros_like(scales)
    if format == "q8_0":
        codes = records["codes"]
    elif format == "q4_0":
        codes = unpacked(records["codes"], 16) - F32(8)
    elif format == "q4_k":
        of_scale, of_offset = (factors or q4_k_factors)(records["factors"])
        scales = scales * of_scale
        offsets = widen(records["offset"])[:, None] * of_offset
        codes = unpacked(records["codes"], 32)
    elif format == "q6_k":
        scales = scales * (factors or widened)(records["factors"])
        offsets = np.zeros_like(scales)
        codes = (unpacked(records["low"], 64) | unpacked(records["high"], 32, 2) << 4) - F32(32)
    else:
        codes = FLOAT4[unpacked(records["codes"], 16 if format == "mxfp4" else 8)]
    runs = (len(blocks), count * scales.shape[1])
    return (
        scales.reshape(*runs, 1),
        widened(codes).reshape(*runs, layout.size // scales.shape[1]),
        offsets.reshape(*runs, 1),
    )


def rows_of(runs):
    return runs.reshape(len(runs), runs.shape[1] * runs.shape[2])


def affine(scales, codes, offsets):
    return scales * codes - offsets


def decoded(blocks, format, value=affine, **replaced):
    return rows_of(value(*fields(blocks, format, **replaced)))


def quantized_matmul(x, blocks, format, activations=np.asarray, weights=np.asarray, product=np.matmul, **replaced):
    w = weights(decoded(blocks, format, **replaced))
    return product(activations(x.astype(F32)), w.T).astype(x.dtype)


def product_by_runs(x, blocks, format, activations=np.asarray, keep_sum=np.asarray):
    """As ggml does it: the codes are multiplied first, and a run's offset meets the sum of its activations."""
    scales, codes, offsets = fields(blocks, format)
    runs = activations(x.astype(F32)).reshape(len(x), *codes.shape[1:])
    y = np.zeros((len(x), len(blocks)), F32)
    for i in range(codes.shape[1]):
        y += runs[:, i] @ codes[:, i].T * scales[:, i].T
        if format == "q4_k":
            y -= keep_sum(runs[:, i].sum(-1, keepdims=True)) * offsets[:, i].T
    return y.astype(x.dtype)


def in_splits(a, b, depth, keep=np.asarray):
    total = a[:, :0] @ b[:0]
    for first in range(0, len(b), depth):
        total = keep(total + a[:, first : first + depth] @ b[first : first + depth])
    return total


def ratio(x, scale):
    return np.divide(x, scale, out=np.zeros_like(x), where=scale != 0)


def signed_peak(runs):
    return np.take_along_axis(runs, abs(runs).argmax(-1)[..., None], -1)


def half_away(x):
    return np.copysign(np.floor(abs(x) + F32(0.5)), x)


def nearest_float4(x):
    return np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)


def as_float16(scales):
    return scales.astype(F16)


def plain_scale(runs, lowest, highest):
    """With an extra code below 0, the value of largest magnitude gets that code, whatever its sign."""
    peak = signed_peak(runs)
    return abs(peak) / F32(highest) if lowest == -highest else peak / F32(lowest)


def searched_scale(runs, lowest, highest):
    """The best of some scales near the plain one, as float16 holds them."""
    tries = widened(as_float16(plain_scale(runs, lowest, highest) * np.array([1, 0.94, 0.97, 1.03, 1.06], F32)))
    tries = np.moveaxis(tries, -1, 0)[..., None]
    errors = np.square(np.clip(np.rint(ratio(runs + 0 * tries, tries)), lowest, highest) * tries - runs)
    return np.take_along_axis(tries, np.nan_to_num(errors.sum(-1, keepdims=True), nan=np.inf).argmin(0)[None], 0)[0]


def whole_codes(x, lowest, highest):
    return np.clip(np.rint(x), lowest, highest)


def floor_exponent(runs):
    """OCP's rule, which puts the largest value from 4 to just below 8."""
    return np.clip(np.floor(np.log2(abs(signed_peak(runs)).astype(np.float64))) - 2, -127, 127)


def searched_exponent(runs):
    tries = floor_exponent(runs), floor_exponent(runs) + 1
    low, high = (np.square(FLOAT4[nearest_float4(runs / 2**e)] * 2**e - runs).sum(-1, keepdims=True) for e in tries)
    return np.where(high < low, tries[1], tries[0])


def encode_q8_0(x, scale=plain_scale, codes=whole_codes, store=as_float16):
    scales = scale(x, -127, 127)
    return {"scale": store(scales[:, 0]), "codes": codes(ratio(x, scales), -127, 127).astype(np.int32)}


def encode_q4_0(x, scale=plain_scale, codes=whole_codes, store=as_float16):
    scales = scale(x, -8, 7)
    return {"scale": store(scales[:, 0]), "codes": packed((codes(ratio(x, scales), -8, 7) + 8) % 16, 16)}


def encode_q4_k(x, top=63, codes=whole_codes):
    runs = x.reshape(-1, 8, 32)
    offsets = -np.minimum(runs.min(-1), 0)
    scales = (runs.max(-1) + offsets) / F32(15)
    scale, offset = (widened(as_float16(each.max(-1, keepdims=True) / F32(top))) for each in (scales, offsets))
    a = whole_codes(ratio(scales, scale), 0, top).astype(np.uint8)
    b = whole_codes(ratio(offsets, offset), 0, top).astype(np.uint8)
    factors = [a[:, :4] | a[:, 4:] >> 4 << 6, b[:, :4] | b[:, 4:] >> 4 << 6, a[:, 4:] & 15 | b[:, 4:] << 4]
    values = codes(ratio(runs + (offset * b)[..., None], (scale * a)[..., None]), 0, 15)
    return {"scale": scale[:, 0], "offset": offset[:, 0], "factors": np.hstack(factors), "codes": packed(values, 32)}


def encode_q6_k(x, scale=plain_scale, codes=whole_codes):
    runs = x.reshape(-1, 16, 16)
    scales = scale(runs, -32, 31)[..., 0]
    common = widened(as_float16(plain_scale(scales, -128, 127)))
    factors = whole_codes(ratio(scales, common), -128, 127)
    values = (codes(ratio(runs, (common * factors)[..., None]), -32, 31) + 32).astype(np.uint8)
    return {
        "scale": common[:, 0],
        "factors": factors,
        "low": packed(values & 15, 64),
        "high": packed(values >> 4, 32, 2),
    }


def encode_mxfp4(x, exponent=floor_exponent, codes=nearest_float4):
    exponents = exponent(x)
    scales = (exponents[:, 0] + 127).astype(np.int32).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    return {"scale": scales, "codes": packed(codes(x / 2**exponents), 16)}


def encode_nvfp4(x, store=lambda scales: scales.astype(E4M3), codes=nearest_float4):
    runs = x.reshape(-1, 4, 16)
    scales = store(np.minimum(abs(runs).max(-1) / F32(6), F32(448)))
    return {"unsigned_scales": scales, "codes": packed(codes(ratio(runs, widened(scales)[..., None])), 8)}


ENCODERS = {
    "q8_0": encode_q8_0,
    "q4_0": encode_q4_0,
    "q4_k": encode_q4_k,
    "q6_k": encode_q6_k,
    "mxfp4": encode_mxfp4,
    "nvfp4": encode_nvfp4,
}


def encoded(x, format, **replaced):
    """Each keyword is a format, with the parts to replace in its encoder."""
    layout = BLOCK_FORMATS[format]
    if x.shape[1] % layout.size:
        raise ValueError("a row must be whole blocks")
    records = np.zeros(x.size // layout.size, layout.record)
    if x.size:
        for name, values in ENCODERS[format](widened(x).reshape(-1, layout.size), **replaced.get(format, {})).items():
            records[name] = values
    return records.view(np.uint8).reshape(len(x), x.shape[1] // layout.size * layout.record.itemsize)


def scaled_matmul(a, b, scale_a, scale_b, *, scaling, out_dtype, widen=widened, product=np.matmul, block=128):
    a, b = widen(a), widen(b)
    if scaling != "block":
        return (product(a, b) * scale_a * scale_b).astype(out_dtype)
    of_column = scale_b[:, np.arange(b.shape[1]) // 128]
    y = a[:, :0] @ b[:0]
    for first in range(0, len(b), block):
        i = first // 128
        y += product(a[:, first : first + block], b[first : first + block]) * scale_a[:, i, None] * of_column[i]
    return y.astype(out_dtype)

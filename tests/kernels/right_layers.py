"""Correct kernels for the layers of models, as production libraries write them. The default suite must pass every one.

The first of each operation has no part replaced, so a kernel in `wrong_layers.py` can fail only by its own fault.
"""

from functools import partial

import block_parts as blockwise
import convolution_parts as convolution
import hardware
import layer_parts as layers
import numpy as np
import parts
from hardware import F16, LOG2_E
from layer_parts import through
from parts import F32

from opgauge import implements


def attention__whole_rows(*inputs, **attributes):
    return layers.attention(*inputs, **attributes)


def attention__flash(q, *others, **attributes):
    weigh = partial(layers.online_softmax_times, narrow=partial(through, q.dtype))
    return layers.attention(q, *others, **attributes, weigh=weigh)


def attention__split_keys_and_scaled_queries(q, *others, **attributes):
    def product(queries, k, scale):
        return through(q.dtype, queries * F32(scale)) @ k.mT

    return layers.attention(q, *others, **attributes, product=product, weigh=layers.split_softmax_times)


@implements("attention", precision="half", where="T != 'float32'")
def attention__unfused(q, *others, **attributes):
    """Three library calls, each of which rounds its result."""
    narrow = partial(through, q.dtype)

    def weigh(scores, v):
        weights = np.exp(scores - layers.zero_if_hidden(layers.peak_of(scores)))
        return narrow(layers.divided(weights, weights.sum(-1, keepdims=True))) @ v

    def product(queries, k, scale):
        return narrow(narrow(queries @ k.mT) * F32(scale))

    return layers.attention(q, *others, **attributes, product=product, weigh=weigh)


def paged_attention__gathered(*inputs, scale):
    return layers.paged_attention(*inputs, scale=scale)


def paged_attention__page_by_page(q, k_cache, *others, scale):
    weigh = partial(layers.online_softmax_times, tile=max(k_cache.shape[1], 16), narrow=partial(through, q.dtype))
    return layers.paged_attention(q, k_cache, *others, scale=scale, weigh=weigh)


def paged_attention__partitions(*inputs, scale):
    return layers.paged_attention(*inputs, scale=scale, weigh=partial(layers.split_softmax_times, split=128))


def rope__powers(x, positions, **attributes):
    return layers.rope(x, positions, **attributes)


def rope__exp_of_log(x, positions, **attributes):
    def angles(positions, base, rotary):
        return positions.astype(F32)[:, None] * np.exp(np.log(F32(base)) * layers.exponents(rotary))

    return layers.rope(x, positions, **attributes, angles=angles)


def rope__repeated_products(x, positions, **attributes):
    """ggml multiplies each angle by one factor to get the next."""

    def angles(positions, base, rotary):
        factors = np.full((len(positions), rotary // 2), F32(base) ** F32(-2 / max(rotary, 2)))
        factors[:, :1] = positions[:, None]
        return np.cumprod(factors, -1)

    return layers.rope(x, positions, **attributes, angles=angles)


def rope__table_in_the_type_of_x(x, positions, **attributes):
    """vLLM keeps its cosines and sines in the model's type."""

    def waves(angles):
        return through(x.dtype, layers.cosine_and_sine(angles))

    return layers.rope(x, positions, **attributes, waves=waves)


def swiglu__quotient(gate, up):
    return layers.swiglu(gate, up)


def swiglu__rounded_before_the_product(gate, up):
    return layers.swiglu(gate, up, lambda x: through(gate.dtype, x * (1 / (1 + np.exp2(-x * LOG2_E)))))


def add_rms_norm__wide_total(*inputs, epsilon):
    return layers.add_rms_norm(*inputs, epsilon=epsilon)


def add_rms_norm__rounded_total(x, *others, epsilon):
    def mean(total):
        return parts.serial(total * total) / F32(total.shape[-1])

    return layers.add_rms_norm(x, *others, epsilon=epsilon, keep=partial(through, x.dtype), mean=mean)


def add_rms_norm__rounded_at_every_step(x, residual, scale, *, epsilon):
    y, total = layers.add_rms_norm(x, residual, np.ones_like(scale), epsilon=epsilon, keep=partial(through, x.dtype))
    return (y.astype(F32) * scale.astype(F32)).astype(x.dtype), total


def quantize_blocks__plain(x, *, format):
    return blockwise.encoded(x, format)


def quantize_blocks__searched_scales(x, *, format):
    if format not in ("q8_0", "q4_0", "mxfp4"):
        raise NotImplementedError(format)
    searched = {"scale": blockwise.searched_scale}
    return blockwise.encoded(x, format, q8_0=searched, q4_0=searched, mxfp4={"exponent": blockwise.searched_exponent})


def quantize_blocks__other_ties(x, *, format):
    """Whole codes round a half away from 0, and float4 codes toward it."""
    whole = {"codes": lambda x, lowest, highest: np.clip(blockwise.half_away(x), lowest, highest)}
    middles = (blockwise.FLOAT4[:7] + blockwise.FLOAT4[1:8]) / 2
    float4 = {"codes": lambda x: np.searchsorted(middles, abs(x)) + 8 * (x < 0)}
    return blockwise.encoded(x, format, q8_0=whole, q4_0=whole, q4_k=whole, q6_k=whole, mxfp4=float4, nvfp4=float4)


def dequantize_blocks__scale_times_code(blocks, *, format):
    return blockwise.decoded(blocks, format)


def dequantize_blocks__fused_multiply_add(blocks, *, format):
    return blockwise.decoded(blocks, format, lambda *fields: blockwise.affine(*map(np.float64, fields)).astype(F32))


def quantized_matmul__decoded_first(x, blocks, *, format):
    return blockwise.quantized_matmul(x, blocks, format)


def quantized_matmul__offsets_by_block(x, blocks, *, format):
    return blockwise.product_by_runs(x, blocks, format)


def quantized_matmul__weights_in_the_type_of_x(x, blocks, *, format):
    """Marlin decodes to the activations' type, for the tensor cores."""
    product = partial(blockwise.in_splits, depth=128)
    return blockwise.quantized_matmul(x, blocks, format, weights=partial(through, x.dtype), product=product)


@implements("quantized_matmul", precision="int8")
def quantized_matmul__int8_activations(x, blocks, *, format):
    block, scale_type = (256, F32) if format.endswith("_k") else (32, F16)
    return blockwise.product_by_runs(x, blocks, format, lambda x: hardware.through_codes(x, block, scale_type))


@implements("quantized_matmul", precision="int8")
def quantized_matmul__sums_of_blocks_in_float16(x, blocks, *, format):
    """ggml's GPU kernels keep them so. A sum that float16 can't hold stays in float32 here."""

    def keep_sum(sums):
        return np.where(abs(sums) > 65504, sums, through(F16, sums))

    return blockwise.product_by_runs(x, blocks, format, partial(hardware.through_codes, block=32), keep_sum)


def scaled_matmul__scaled_last(*inputs, **attributes):
    return blockwise.scaled_matmul(*inputs, **attributes)


def scaled_matmul__scaled_first(a, b, scale_a, scale_b, *, scaling, out_dtype):
    if scaling == "block":
        scale_a = scale_a.repeat(128, 1)[:, : len(b)]
        scale_b = scale_b[np.arange(len(b)) // 128][:, np.arange(b.shape[1]) // 128]
    return ((a.astype(F32) * scale_a) @ (b.astype(F32) * scale_b)).astype(out_dtype)


def scaled_matmul__truncating_accumulator(*inputs, **attributes):
    return blockwise.scaled_matmul(*inputs, **attributes, product=lambda a, b: hardware.tensor_core([(a, b)], 32))


def conv2d__im2col(*inputs, **geometry):
    return convolution.conv2d(*inputs, **geometry)


def conv2d__direct(*inputs, **geometry):
    return convolution.conv2d(*inputs, **geometry, contract=convolution.tap_by_tap)


@implements("conv2d", precision="tf32", where="T == 'float32'")
def conv2d__tf32_operands(x, w, bias, **geometry):
    return convolution.conv2d(hardware.keep_bits(x, 10), hardware.keep_bits(w, 10), bias, **geometry)


def conv2d_qs8__im2col(*inputs, **attributes):
    return convolution.conv2d_qs8(*inputs, **attributes)


def conv2d_qs8__zero_point_in_the_bias(x, w, bias, multiplier, shift, **attributes):
    """As in XNNPACK, the codes are multiplied as they are, and the padding holds the zero point."""
    zero = attributes["input_zero_point"]
    folded = (0 if bias is None else bias) - zero * w.sum((1, 2, 3), np.int64)
    replaced = {"centre": lambda x, _: x, "pad": partial(convolution.zero_padded, value=zero)}
    return convolution.conv2d_qs8(
        x, w, folded, multiplier, shift, **attributes, **replaced, contract=convolution.tap_by_tap
    )

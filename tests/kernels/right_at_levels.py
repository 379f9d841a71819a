"""Correct kernels in the arithmetic of production libraries. Each declares the tightest level that admits it."""

import hardware
import numpy as np
import parts
from hardware import F16
from parts import F32
from scipy import special

from opgauge import implements

SIXTEEN_BITS = "T != 'float32'"
TANH_FORM = "approximate == 'tanh'"


def rounding_to(dtype):
    return lambda values: np.asarray(values, F32).astype(dtype).astype(F32)


def gelu_argument(x):
    return F32(0.7978845608) * x * (1 + F32(0.044715) * x * x)


# accurate: these stay within the limits of float32 itself


@implements("matmul", precision="accurate", where=SIXTEEN_BITS)
def matmul__truncating_accumulator(a, b):
    return hardware.tensor_core([(a, b)]).astype(a.dtype)


@implements("rms_norm", precision="accurate")
def rms_norm__estimate_and_newton_step(x, scale, *, epsilon):
    wide = x.astype(F32)
    mean_square = parts.lane_sums(wide * wide) / F32(x.shape[-1])
    return (wide * hardware.refined_rsqrt(mean_square + F32(epsilon))[..., None] * scale.astype(F32)).astype(x.dtype)


@implements("exp", precision="accurate")
def exp__fast_intrinsic(x):
    return parts.in_float32(hardware.fast_exp, x)


@implements("log_softmax", precision="accurate")
def log_softmax__fast_exp_and_log(x, *, axis):
    def formula(rows):
        shifted = parts.shifted(rows)
        return shifted - hardware.fast_log(parts.lane_sums(hardware.fast_exp(shifted)))[..., None]

    return parts.along(formula, x, axis)


# standard


@implements("gelu", precision="standard")
def gelu__one_plus_erf(x, *, approximate):
    return parts.gelu(x, approximate, erfc=lambda z: 1 - special.erf(z))


@implements("gelu", precision="standard", where="approximate == 'none'")
def gelu__erf_by_five_terms(x, *, approximate):
    """Abramowitz and Stegun's formula 7.1.26, as in oneDNN and in PyTorch's vector code."""

    def erf(z):
        t = 1 / (1 + F32(0.3275911) * abs(z))
        terms = np.polyval(F32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0]), t)
        return np.copysign(1 - terms * np.exp(-z * z), z)

    return parts.gelu(x, approximate, erfc=lambda z: 1 - erf(z))


@implements("matmul", precision="standard", where="T == 'float32'")
def matmul__three_tf32_parts(a, b):
    return hardware.tensor_core(hardware.three_tf32_pairs(a, b), depth=8)


@implements("matmul", precision="standard", where="T == 'float32'")
def matmul__three_truncated_tf32_parts(a, b):
    return sum(left @ right for left, right in hardware.three_tf32_pairs(a, b, rounded=False))


# tf32


@implements("matmul", precision="tf32")
def matmul__rounded_tf32(a, b):
    return (hardware.keep_bits(a, 10) @ hardware.keep_bits(b, 10)).astype(a.dtype)


@implements("matmul", precision="tf32")
def matmul__truncated_tf32(a, b):
    """A tensor core that is given float32 ignores the low bits."""
    pair = [hardware.keep_bits(operand, 10, rounded=False) for operand in (a, b)]
    return hardware.tensor_core([pair], depth=8).astype(a.dtype)


def tf32_inner_products(queries, vectors):
    return hardware.keep_bits(queries, 10, rounded=False) @ hardware.keep_bits(vectors, 10, rounded=False).T


@implements("pairwise_distance", precision="tf32", where="metric == 'inner_product'")
def pairwise_distance__truncated_tf32(queries, vectors, *, metric, p=None):
    return tf32_inner_products(queries, vectors)


@implements("knn", precision="tf32", where="metric == 'inner_product'")
def knn__truncated_tf32(queries, vectors, *, k, metric, p=None):
    return parts.select(tf32_inner_products(queries, vectors), k, metric)


# half


@implements("matmul", precision="half", where=SIXTEEN_BITS)
def matmul__split_depth_in_16_bits(a, b):
    """cuBLAS may add the parts of a split product in the output's type."""
    return parts.matmul_in_blocks(a, b, max(64, a.shape[-1] // 8), a.dtype)


@implements("matmul", precision="half", where="T == 'float16'")
def matmul__float16_accumulator(a, b):
    return hardware.tensor_core([(a, b)], accumulate=lambda total: total.astype(F16)).astype(F16)


@implements("layer_norm", precision="half", where=SIXTEEN_BITS)
def layer_norm__affine_in_16_bits(x, scale, bias, *, epsilon):
    y, mean, variance = parts.layer_norm(x, None, None, epsilon)
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(x.dtype), mean, variance


@implements("rms_norm", precision="half", where="T == 'bfloat16'")
def rms_norm__each_step_in_bfloat16(x, scale, *, epsilon):
    """As a framework runs it step by step: only a sum is wider inside."""
    narrow = rounding_to(x.dtype)
    wide = x.astype(F32)
    mean_square = narrow(narrow(wide * wide).mean(-1, keepdims=True))
    inverse = narrow(1 / np.sqrt(narrow(mean_square + F32(epsilon))))
    return (narrow(wide * inverse) * scale.astype(F32)).astype(x.dtype)


@implements("l2_normalize", precision="half", where="T == 'bfloat16'")
def l2_normalize__norm_in_bfloat16(x, *, axis, epsilon):
    return parts.l2_normalize(x, axis, epsilon, divide=lambda x, s: x / parts.to_bf16(np.sqrt(s + F32(epsilon))))


@implements("softmax", precision="half", where=SIXTEEN_BITS)
def softmax__terms_stored_in_16_bits(x, *, axis):
    """As in XNNPACK, the terms wait in the output for their sum."""
    narrow = rounding_to(x.dtype)

    def formula(rows):
        terms = narrow(np.exp(narrow(parts.shifted(rows))))
        return terms / parts.lane_sums(terms)[..., None]

    return parts.along(formula, x, axis)


@implements("log_softmax", precision="half", where=SIXTEEN_BITS)
def log_softmax__steps_in_16_bits(x, *, axis):
    narrow = rounding_to(x.dtype)

    def formula(rows):
        shifted = narrow(parts.shifted(rows))
        return shifted - narrow(np.log(narrow(np.exp(shifted)).sum(-1, keepdims=True)))

    return parts.along(formula, x, axis)


@implements("silu", precision="half", where=SIXTEEN_BITS)
def silu__sigmoid_in_16_bits(x):
    return parts.in_float32(special.expit, x) * x


@implements("gelu", precision="half", where=[SIXTEEN_BITS, TANH_FORM])
def gelu__each_step_in_16_bits(x, *, approximate):
    narrow = rounding_to(x.dtype)

    def formula(x):
        argument = narrow(F32(0.7978845608) * narrow(x + narrow(F32(0.044715) * narrow(x**3))))
        return narrow(x / 2) * narrow(1 + narrow(np.tanh(argument)))

    return parts.in_float32(formula, x)


@implements("pairwise_distance", precision="half", where=[SIXTEEN_BITS, "metric == 'l2'"])
def pairwise_distance__differences_in_16_bits(queries, vectors, *, metric, p=None):
    narrow = rounding_to(queries.dtype)
    return parts.distances(queries, vectors, metric, l2=lambda a, b, p, total: total(narrow(a - b) ** 2))


@implements("knn", precision="half", where=[SIXTEEN_BITS, "metric == 'l2'"])
def knn__differences_in_16_bits(queries, vectors, *, k, metric, p=None):
    return parts.select(pairwise_distance__differences_in_16_bits(queries, vectors, metric=metric), k, metric)


# fast


@implements("tanh", precision="fast")
def tanh__approximate_instruction(x):
    return parts.in_float32(hardware.tanh_approx, x)


@implements("tanh", precision="fast")
def tanh__by_fast_exp(x):
    """Triton has no tanh of its own, so its kernels write this."""
    return parts.in_float32(lambda x: 2 / (1 + hardware.fast_exp(-2 * x)) - 1, x)


@implements("sigmoid", precision="fast")
def sigmoid__by_tanh(x):
    return parts.in_float32(lambda x: (1 + np.tanh(x / 2)) / 2, x)


@implements("sigmoid", precision="fast")
def sigmoid__by_approximate_tanh(x):
    return parts.in_float32(lambda x: F32(0.5) * hardware.tanh_approx(x / 2) + F32(0.5), x)


@implements("sigmoid", precision="fast")
def sigmoid__estimated_reciprocal(x):
    return parts.in_float32(lambda x: hardware.reciprocal_estimate(1 + hardware.fast_exp(-x)), x)


@implements("silu", precision="fast")
def silu__by_approximate_tanh(x):
    return parts.in_float32(lambda x: x / 2 * hardware.tanh_approx(x / 2) + x / 2, x)


@implements("silu", precision="fast")
def silu__float16_table(x):
    def silu(x):
        return x / (1 + np.exp(-x))

    return parts.in_float32(lambda x: np.where(abs(x) < 10, hardware.float16_table(silu, x), silu(x)), x)


@implements("gelu", precision="fast", where=TANH_FORM)
def gelu__approximate_tanh(x, *, approximate):
    return parts.in_float32(lambda x: x / 2 * (1 + hardware.tanh_approx(gelu_argument(x))), x)


@implements("gelu", precision="fast", where=TANH_FORM)
def gelu__float16_table(x, *, approximate):
    def formula(x):
        entry = hardware.float16_table(lambda x: parts.gelu(x, "tanh"), x)
        return np.where(x <= -10, F32(0), np.where(x >= 10, x, entry))

    return parts.in_float32(formula, x)


@implements("softmax", precision="fast")
def softmax__float16_table(x, *, axis):
    return parts.along(lambda rows: parts.normalized(hardware.float16_table(np.exp, parts.shifted(rows))), x, axis)


@implements("softmax", precision="fast")
def softmax__fast_exp_and_reciprocal(x, *, axis):
    def formula(rows):
        shifted, total = parts.online(rows)
        return hardware.fast_exp(shifted) * hardware.reciprocal_estimate(total)

    return parts.along(formula, x, axis)


@implements("log_softmax", precision="fast")
def log_softmax__float16_table(x, *, axis):
    def formula(rows):
        shifted = parts.shifted(rows)
        return shifted - hardware.fast_log(hardware.float16_table(np.exp, shifted).sum(-1, keepdims=True))

    return parts.along(formula, x, axis)


@implements("l2_normalize", precision="fast")
def l2_normalize__estimated_root(x, *, axis, epsilon):
    return parts.l2_normalize(x, axis, epsilon, divide=lambda x, s: x * hardware.rsqrt_estimate(s + F32(epsilon)))


@implements("rms_norm", precision="fast")
def rms_norm__estimated_root(x, scale, *, epsilon):
    wide = x.astype(F32)
    mean_square = parts.serial(wide * wide) / F32(x.shape[-1])
    return (wide * hardware.rsqrt_estimate(mean_square + F32(epsilon))[..., None] * scale.astype(F32)).astype(x.dtype)


@implements("layer_norm", precision="fast")
def layer_norm__estimated_root(x, scale, bias, *, epsilon):
    def normalize(x, mean, variance):
        return (x - mean) * hardware.rsqrt_estimate(variance + F32(epsilon))

    return parts.layer_norm(x, scale, bias, epsilon, normalize=normalize)


# int8


@implements("matmul", precision="int8")
def matmul__q8_0_activations(a, b):
    return (hardware.through_codes(a, 32, F16) @ b.astype(F32)).astype(a.dtype)


@implements("matmul", precision="int8")
def matmul__q8_k_activations(a, b):
    return (hardware.through_codes(a, 256) @ b.astype(F32)).astype(a.dtype)


@implements("matmul", precision="int8")
def matmul__q8_k_activations_on_the_right(a, b):
    return (a.astype(F32) @ hardware.through_codes(b.mT, 256).mT).astype(a.dtype)


@implements("pairwise_distance", precision="int8", where="metric == 'inner_product'")
def pairwise_distance__q8_k_queries(queries, vectors, *, metric, p=None):
    return hardware.through_codes(queries, 256) @ vectors.astype(F32).T


@implements("knn", precision="int8", where="metric == 'inner_product'")
def knn__q8_k_queries(queries, vectors, *, k, metric, p=None):
    return parts.select(pairwise_distance__q8_k_queries(queries, vectors, metric=metric), k, metric)

"""Kernels that declare a precision level and have one fault besides. The level must not excuse it."""

import hardware
import numpy as np
import parts
import right_at_levels as right
from hardware import F16
from parts import F32
from right_at_levels import SIXTEEN_BITS, TANH_FORM

from opgauge import implements


def without_last_term(product, a, b, past):
    """A loop that stops one short, once it is longer than `past`."""
    kept = a.shape[-1] - (a.shape[-1] > past)
    return product(a[..., :kept], b[..., :kept, :])


def one_pass(x):
    mean = parts.pairwise(x) / F32(x.shape[-1])
    return mean, parts.pairwise(x * x) / F32(x.shape[-1]) - mean * mean


def chopped(values, dtype):
    return hardware.toward_zero(np.asarray(values, F32), dtype)


# standard


@implements("matmul", precision="standard", where="T == 'float32'")
def matmul__two_tf32_parts(a, b):
    return sum(left @ right for left, right in hardware.three_tf32_pairs(a, b)[1:])


@implements("matmul", precision="standard", where="T == 'float32'")
def matmul__three_bfloat16_parts(a, b):
    a_big, b_big = parts.to_bf16(a), parts.to_bf16(b)
    a_small, b_small = (parts.to_bf16(np.nan_to_num(rest)) for rest in (a - a_big, b - b_big))
    return np.nan_to_num(a_small @ b_big + a_big @ b_small) + a_big @ b_big


@implements("matmul", precision="standard")
def matmul__undeclared_tf32(a, b):
    return right.matmul__rounded_tf32(a, b)


@implements("matmul", precision="standard", where=SIXTEEN_BITS)
def matmul__result_truncated(a, b):
    return chopped(a.astype(F32) @ b.astype(F32), a.dtype)


@implements("matmul", precision="standard")
def matmul__deep_last_term_dropped(a, b):
    return without_last_term(parts.matmul, a, b, past=4096)


@implements("gelu", precision="standard", where="approximate == 'none'")
def gelu__erf_by_three_terms(x, *, approximate):
    def erf(z):
        t = 1 / (1 + F32(0.47047) * abs(z))
        return np.copysign(1 - np.polyval(F32([0.7478556, -0.0958798, 0.3480242, 0]), t) * np.exp(-z * z), z)

    return parts.gelu(x, approximate, erfc=lambda z: 1 - erf(z))


@implements("layer_norm", precision="standard", outputs=["y"])
def layer_norm__long_rows_divided_by_n_minus_1(x, scale, bias, *, epsilon):
    def moments(x):
        n = x.shape[-1]
        mean, variance = parts.two_pass(x)
        return mean, variance * F32(n / (n - (n > 2048)))

    return parts.layer_norm(x, scale, bias, epsilon, moments)[0]


# tf32


@implements("matmul", precision="tf32")
def matmul__bfloat16_for_tf32(a, b):
    return (parts.to_bf16(a) @ parts.to_bf16(b)).astype(a.dtype)


@implements("matmul", precision="tf32", where="T == 'float32'")
def matmul__nine_truncated_bits(a, b):
    return hardware.keep_bits(a, 9, rounded=False) @ hardware.keep_bits(b, 9, rounded=False)


@implements("matmul", precision="tf32")
def matmul__tf32_last_term_dropped(a, b):
    return without_last_term(right.matmul__rounded_tf32, a, b, past=1024)


@implements("matmul", precision="tf32", where="T == 'float32'")
def matmul__tf32_accumulator(a, b):
    return hardware.tensor_core([(a, b)], accumulate=lambda total: hardware.keep_bits(total, 10))


@implements("pairwise_distance", precision="tf32", where="metric == 'l2'")
def pairwise_distance__expanded_in_tf32(queries, vectors, *, metric, p=None):
    squares = [np.square(rows.astype(F32)).sum(-1) for rows in (queries, vectors)]
    return np.maximum(squares[0][:, None] + squares[1] - 2 * right.tf32_inner_products(queries, vectors), 0)


@implements("knn", precision="tf32", where="metric == 'inner_product'")
def knn__bfloat16_for_tf32(queries, vectors, *, k, metric, p=None):
    return parts.select(parts.to_bf16(queries) @ parts.to_bf16(vectors).T, k, metric)


@implements("softmax", precision="tf32")
def softmax__terms_in_tf32(x, *, axis):
    return parts.along(lambda rows: parts.normalized(hardware.keep_bits(np.exp(parts.shifted(rows)), 10)), x, axis)


# half


@implements("matmul", precision="half", where="T == 'float32'")
def matmul__tf32_for_half(a, b):
    return right.matmul__rounded_tf32(a, b)


@implements("matmul", precision="half", where="T == 'float16'")
def matmul__bfloat16_partial_sums_of_float16(a, b):
    return parts.matmul_in_blocks(a, b, 64, parts.BF16)


@implements("matmul", precision="half", where=SIXTEEN_BITS)
def matmul__partial_sums_truncated(a, b):
    return hardware.tensor_core([(a, b)], accumulate=lambda total: chopped(total, a.dtype)).astype(a.dtype)


@implements("matmul", precision="half", where=SIXTEEN_BITS)
def matmul__half_ragged_tail_dropped(a, b):
    kept = a.shape[-1] // 32 * 32 if a.shape[-1] > 256 else None
    return right.matmul__split_depth_in_16_bits(a[..., :kept], b[..., :kept, :])


@implements("layer_norm", precision="half", where=SIXTEEN_BITS, outputs=["y"])
def layer_norm__clamped_one_pass_in_16_bits(x, scale, bias, *, epsilon):
    narrow = right.rounding_to(x.dtype)

    def moments(wide):
        mean = narrow(wide.mean(-1))
        return mean, np.maximum(narrow(narrow(wide * wide).mean(-1)) - narrow(mean * mean), 0)

    return parts.layer_norm(x, scale, bias, epsilon, moments)[0]


@implements("layer_norm", precision="half", where=[SIXTEEN_BITS, "n % 64 == 0"], outputs=["y"])
def layer_norm__half_divided_by_n_minus_1(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, lambda x: (x.mean(-1), x.var(-1, ddof=1)))[0]


@implements("rms_norm", precision="half", where=SIXTEEN_BITS)
def rms_norm__half_tail_dropped(x, scale, *, epsilon):
    n = x.shape[-1]
    return parts.rms_norm(x, scale, epsilon, lambda terms: parts.pairwise(terms[..., : n - n % 64 or n]))


@implements("rms_norm", precision="half", where=SIXTEEN_BITS)
def rms_norm__half_long_rows_cut_short(x, scale, *, epsilon):
    return parts.rms_norm(x, scale, epsilon, lambda terms: parts.pairwise(terms[..., :4096]))


@implements("softmax", precision="half", where=SIXTEEN_BITS)
def softmax__half_sum_not_rescaled(x, *, axis):
    def formula(rows):
        shifted, total = parts.online(rows, rescaled=False)
        return np.exp(shifted) / total

    return parts.along(formula, x, axis)


@implements("silu", precision="half", where=SIXTEEN_BITS)
def silu__steps_truncated(x):
    sigmoid = chopped(parts.logistic(x.astype(F32)), x.dtype)
    return chopped(sigmoid.astype(F32) * x.astype(F32), x.dtype)


@implements("gelu", precision="half", where=SIXTEEN_BITS)
def gelu__half_by_sigmoid(x, *, approximate):
    return parts.in_float32(lambda x: x * parts.logistic(F32(1.702) * x), x)


# fast


@implements("gelu", precision="fast", where="approximate == 'none'")
def gelu__fast_tanh_for_erf(x, *, approximate):
    return parts.gelu(x, "tanh")


@implements("gelu", precision="fast", where=TANH_FORM)
def gelu__table_index_truncated(x, *, approximate):
    return right.gelu__float16_table(chopped(x, F16).astype(x.dtype), approximate=approximate)


@implements("gelu", precision="fast", where=TANH_FORM)
def gelu__bfloat16_table(x, *, approximate):
    return parts.in_float32(lambda x: parts.to_bf16(parts.gelu(parts.to_bf16(x), "tanh")), x)


@implements("gelu", precision="fast", where=TANH_FORM)
def gelu__fast_without_the_cube(x, *, approximate):
    return parts.gelu(x, approximate, cube=0)


@implements("exp", precision="fast")
def exp__linear_in_the_fraction(x):
    """Schraudolph's exponential, which is off by some percent."""

    def formula(x):
        power = np.clip(x * hardware.LOG2_E, -200, 200)
        return np.exp2(np.floor(power)) * (1 + power % 1)

    return parts.in_float32(formula, x)


@implements("tanh", precision="fast")
def tanh__eight_bits(x):
    return parts.in_float32(lambda x: hardware.keep_bits(np.tanh(x), 8), x)


@implements("sigmoid", precision="fast")
def sigmoid__saturates_at_six(x):
    return parts.in_float32(lambda x: np.where(abs(x) > 6, x > 0, parts.logistic(x)), x)


@implements("rms_norm", precision="fast")
def rms_norm__eight_bit_estimate(x, scale, *, epsilon):
    """Arm's estimate is meant to be followed by Newton steps."""
    wide = x.astype(F32)
    inverse = hardware.estimate(lambda x: x**-0.5, (wide * wide).mean(-1, keepdims=True) + F32(epsilon), 8)
    return (wide * inverse * scale.astype(F32)).astype(x.dtype)


@implements("layer_norm", precision="fast", outputs=["y"])
def layer_norm__fast_one_pass_variance(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, one_pass)[0]


@implements("softmax", precision="fast")
def softmax__fast_tail_missing_from_sum(x, *, axis):
    def total(terms):
        n = terms.shape[-1]
        return parts.pairwise(terms[..., : n - n % 8 if n > 256 else n])

    return parts.along(lambda rows: parts.normalized(hardware.fast_exp(parts.shifted(rows)), total), x, axis)


@implements("matmul", precision="fast")
def matmul__tf32_for_fast(a, b):
    return right.matmul__rounded_tf32(a, b)


# int8


@implements("matmul", precision="int8")
def matmul__codes_truncated(a, b):
    return (hardware.through_codes(a, 32, rounding=np.trunc) @ b.astype(F32)).astype(a.dtype)


@implements("matmul", precision="int8")
def matmul__six_bit_codes(a, b):
    return (hardware.through_codes(a, 32, top=31) @ b.astype(F32)).astype(a.dtype)


@implements("matmul", precision="int8")
def matmul__codes_divided_by_128(a, b):
    return (hardware.through_codes(a, 32) @ b.astype(F32) * F32(127 / 128)).astype(a.dtype)


@implements("matmul", precision="int8")
def matmul__one_scale_for_all_rows(a, b):
    rounded = hardware.through_codes(a.reshape(-1), max(a.size, 1)).reshape(a.shape)
    return (rounded @ b.astype(F32)).astype(a.dtype)


@implements("matmul", precision="int8")
def matmul__last_block_dropped(a, b):
    kept = a.shape[-1] - 32 * (a.shape[-1] > 1024)
    return right.matmul__q8_k_activations(a[..., :kept], b[..., :kept, :])


@implements("rms_norm", precision="int8")
def rms_norm__eight_bit_input(x, scale, *, epsilon):
    return parts.rms_norm(hardware.through_codes(x, 32), scale, epsilon).astype(x.dtype)

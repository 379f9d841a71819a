"""Kernels with one realistic fault each, by kind. The default suite must fail every one."""

import ctypes
import itertools

import numpy as np
import parts
from numpy.lib.stride_tricks import as_strided
from parts import BF16, F32

import opgauge

remembered = {}
calls = itertools.count()


def one_pass(x):
    mean = parts.pairwise(x) / F32(x.shape[-1])
    return mean, parts.pairwise(x * x) / F32(x.shape[-1]) - mean * mean


def search(queries, vectors, k, metric, p, **replaced):
    return parts.select(parts.distances(queries, vectors, metric, p, **replaced), k, metric)


# Cancellation


def layer_norm__one_pass_variance(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, one_pass)


def layer_norm__one_pass_in_bfloat16_only(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, one_pass if x.dtype == BF16 else parts.two_pass)


def layer_norm__one_pass_for_long_rows(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, one_pass if x.shape[-1] > 2048 else parts.two_pass)


def pairwise_distance__expanded_l2(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, l2=parts.expanded_l2)


def pairwise_distance__expanded_past_25_rows(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, **{"l2": parts.expanded_l2} if len(queries) > 25 else {})


def pairwise_distance__expanded_lp_2(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, **{"lp": parts.expanded_l2} if p == 2 else {})


def pairwise_distance__l1_from_minima(queries, vectors, *, metric, p=None):
    def l1(a, b, p, total):
        return total(a) + total(b) - 2 * total(np.minimum(a, b))

    return parts.distances(queries, vectors, metric, p, l1=l1)


def knn__expanded_past_128000_components(queries, vectors, *, k, metric, p=None):
    return search(queries, vectors, k, metric, p, **{"l2": parts.expanded_l2} if queries.size >= 128_000 else {})


def knn__chosen_by_expansion_then_recomputed(queries, vectors, *, k, metric, p=None):
    rough = parts.distances(queries, vectors, metric, p, l2=parts.expanded_l2) * (
        -1 if metric == "inner_product" else 1
    )
    return parts.select(parts.distances(queries, vectors, metric, p), k, metric, lambda _: parts.stable_order(rough))


def compensated_sum__kahan(x):
    total, carry = np.zeros(x.shape[:-1], x.dtype), np.zeros(x.shape[:-1], x.dtype)
    if x.shape[-1] > 200:
        return np.add(*parts.sum2_parts(x))
    for term in np.moveaxis(x, -1, 0):
        corrected = term - carry
        total, carry = total + corrected, ((total + corrected) - total) - corrected
    return total


def compensated_sum__lanes_merged_plainly(x):
    return parts.pairwise(np.add(*parts.sum2_parts(parts.in_lanes(x, 8))))


def compensated_sum__fast_two_sum(x):
    return np.add(*parts.sum2_parts(x, lambda a, b: (a + b, b - ((a + b) - a))))


def two_sum__assumes_a_is_larger(a, b):
    return a + b, b - ((a + b) - a)


def two_sum__error_through_float64(a, b):
    if a.dtype == np.float64:
        return parts.knuth(a, b)
    return a + b, ((a.astype(np.float64) + b) - (a + b)).astype(F32)


# Tails


def layer_norm__tail_missing_from_variance(x, scale, bias, *, epsilon):
    def moments(x):
        n, mean = x.shape[-1], parts.two_pass(x)[0]
        return mean, parts.pairwise(np.square(x - mean[..., None])[..., : n - n % 16 or n]) / F32(n)

    return parts.layer_norm(x, scale, bias, epsilon, moments)


def layer_norm__padding_in_variance(x, scale, bias, *, epsilon):
    def moments(x):
        mean, variance = parts.two_pass(x)
        return mean, variance + mean * mean * F32(-x.shape[-1] % 8 / x.shape[-1])

    return parts.layer_norm(x, scale, bias, epsilon, moments)


def layer_norm__tail_without_bias(x, scale, bias, *, epsilon):
    if bias is not None and len(bias) > 16:
        bias = np.where(np.arange(len(bias)) < len(bias) // 16 * 16, bias, np.zeros_like(bias))
    return parts.layer_norm(x, scale, bias, epsilon)


def l2_normalize__overlapping_tail_counted_twice(x, *, axis, epsilon):
    def total(terms):
        n = terms.shape[-1]
        if n < 8 or n % 8 == 0:
            return parts.pairwise(terms)
        return parts.pairwise(terms[..., : n - n % 8]) + parts.pairwise(terms[..., -8:])

    return parts.l2_normalize(x, axis, epsilon, total)


def l2_normalize__inner_tail_copied(x, *, axis, epsilon):
    y, inner = parts.l2_normalize(x, axis, epsilon), x.shape[-1]
    if axis % x.ndim < x.ndim - 1 and inner > 32 and inner % 32 == 1:
        y[..., -1] = x[..., -1]
    return y


def pairwise_distance__float16_tail_dropped(queries, vectors, *, metric, p=None):
    d = queries.shape[1]
    kept = d - d % 32 if queries.dtype == np.float16 and metric == "canberra" and d > 32 else d
    return parts.distances(queries[:, :kept], vectors[:, :kept], metric, p)


def pairwise_distance__linf_last_vector_skipped(queries, vectors, *, metric, p=None):
    d = queries.shape[1]
    kept = d - 8 if metric == "linf" and d % 64 == 0 else d
    return parts.distances(queries[:, :kept], vectors[:, :kept], metric, p)


def knn__last_odd_vector_unseen(queries, vectors, *, k, metric, p=None):
    n = len(vectors)
    return search(queries, vectors[: n - 1 if n > max(k, 64) and n % 64 == 1 else n], k, metric, p)


def pack_uint32__padded_with_ones(x):
    return parts.pack(x, fill=2 ** (8 * x.itemsize) - 1)


def compensated_sum__plain_tail(x):
    whole = x.shape[-1] // 16 * 16 or x.shape[-1]
    return np.add(*parts.sum2_parts(x[..., :whole])) + parts.serial(x[..., whole:])


# Size thresholds


def layer_norm__grid_of_65535_rows(x, scale, bias, *, epsilon):
    y, mean, variance = parts.layer_norm(x, scale, bias, epsilon)
    y.reshape(-1, x.shape[-1])[65535:] = 0
    return y, mean, variance


def layer_norm__mean_of_first_4096(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, lambda x: parts.two_pass(x[..., :4096]))


def layer_norm__scale_restarts_each_1024(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, None if scale is None else np.resize(scale[:1024], len(scale)), bias, epsilon)


def knn__int16_indices(queries, vectors, *, k, metric, p=None):
    values, indices = search(queries, vectors, k, metric, p)
    return values, np.where(indices < 0, -1, indices & 0xFFFF)


def knn__tile_offset_forgotten(queries, vectors, *, k, metric, p=None):
    return parts.tiled_search(parts.distances(queries, vectors, metric, p), k, metric, 4096, lambda found, _: found)


def knn__tiles_keep_1024(queries, vectors, *, k, metric, p=None):
    return parts.tiled_search(parts.distances(queries, vectors, metric, p), k, metric, 2048, keep=min(k, 1024))


def knn__two_from_each_tile(queries, vectors, *, k, metric, p=None):
    scores = parts.distances(queries, vectors, metric, p)
    return (
        parts.tiled_search(scores, k, metric, 128, keep=2)
        if len(vectors) > 128 * k
        else parts.select(scores, k, metric)
    )


def pairwise_distance__linf_tiles_added(queries, vectors, *, metric, p=None):
    def linf(a, b, p, total):
        return sum(abs(a - b)[..., start : start + 512].max(-1) for start in range(0, a.shape[-1], 512))

    return parts.distances(queries, vectors, metric, p, linf=linf)


def pairwise_distance__bray_curtis_tiles_divided_early(queries, vectors, *, metric, p=None):
    def bray_curtis(a, b, p, total):
        tiles = [np.s_[..., start : start + 8192] for start in range(0, a.shape[-1], 8192)]
        return sum(parts.METRICS["bray_curtis"](a[tile], b[tile], p, total) for tile in tiles)

    return parts.distances(queries, vectors, metric, p, bray_curtis=bray_curtis)


def sigmoid_qu8__whole_blocks_only(x, *, out, **q):
    y = parts.sigmoid_table(x, q)[x]
    if x.flags.c_contiguous and x.size > 1024:
        y.reshape(-1)[x.size // 1024 * 1024 :] = 0
    out[...] = y


def compensated_sum__blocks_lose_errors(x):
    blocks = [np.add(*parts.sum2_parts(x[..., at : at + 4096])) for at in range(0, max(x.shape[-1], 1), 4096)]
    return np.add(*parts.sum2_parts(np.stack(blocks, -1)))


def compensated_sum__plain_when_long(x):
    return parts.pairwise(x) if x.shape[-1] > 2048 else np.add(*parts.sum2_parts(x))


def l2_normalize__fails_on_no_rows(x, *, axis, epsilon):
    x.flat[0]  # a prefetch of the first row
    return parts.l2_normalize(x, axis, epsilon)


# 0/0 and infinities


def pairwise_distance__canberra_zero_over_zero(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, canberra=lambda a, b, p, t: t(abs(a - b) / (abs(a) + abs(b))))


def pairwise_distance__canberra_epsilon(queries, vectors, *, metric, p=None):
    def canberra(a, b, p, total):
        return total(abs(a - b) / (abs(a) + abs(b) + F32(1e-12)))

    return parts.distances(queries, vectors, metric, p, canberra=canberra)


def pairwise_distance__zero_log_zero(queries, vectors, *, metric, p=None):
    def jensen_shannon(a, b, p, total):
        return total(a * np.log(2 * a / (a + b)) + b * np.log(2 * b / (a + b))) / 2

    return parts.distances(queries, vectors, metric, p, jensen_shannon=jensen_shannon)


def pairwise_distance__term_skipped_at_either_zero(queries, vectors, *, metric, p=None):
    def jensen_shannon(a, b, p, total):
        terms = parts.x_log_ratio(a, (a + b) / 2) + parts.x_log_ratio(b, (a + b) / 2)
        return total(np.where((a == 0) | (b == 0), 0, terms)) / 2

    return parts.distances(queries, vectors, metric, p, jensen_shannon=jensen_shannon)


def pairwise_distance__bray_curtis_zero_for_nan(queries, vectors, *, metric, p=None):
    def bray_curtis(a, b, p, total):
        return np.where(total(abs(a - b)) == 0, 0, total(abs(a - b)) / total(abs(a + b)))

    return parts.distances(queries, vectors, metric, p, bray_curtis=bray_curtis)


def pairwise_distance__lp_floor_under_log(queries, vectors, *, metric, p=None):
    return parts.distances(
        queries, vectors, metric, p, lp=lambda a, b, p, t: t(np.maximum(abs(a - b), 1e-30) ** F32(p))
    )


def knn__canberra_zero_over_zero(queries, vectors, *, k, metric, p=None):
    return search(queries, vectors, k, metric, p, canberra=lambda a, b, p, t: t(abs(a - b) / (abs(a) + abs(b))))


def l2_normalize__epsilon_as_floor(x, *, axis, epsilon):
    return parts.l2_normalize(x, axis, epsilon, divide=lambda x, s: x / np.sqrt(np.maximum(s, F32(epsilon))))


def l2_normalize__epsilon_outside_root(x, *, axis, epsilon):
    return parts.l2_normalize(x, axis, epsilon, divide=lambda x, s: x / (np.sqrt(s) + F32(epsilon)))


def l2_normalize__scaled_by_zero_maximum(x, *, axis, epsilon):
    def divide(x, squares):
        peak = abs(x).max(-1, keepdims=True, initial=0)
        return x / np.sqrt(squares + F32(epsilon)) * (peak / peak)

    return parts.l2_normalize(x, axis, epsilon, divide=divide)


def sigmoid_qu8__infinity_over_infinity(x, **q):
    return parts.sigmoid_table(x, q, lambda real: np.nan_to_num(np.exp(real) / (1 + np.exp(real))))[x]


# A parameter ignored or cached


def layer_norm__fixed_epsilon(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, 1e-5)


def layer_norm__zero_epsilon_means_default(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon or 1e-5)


def layer_norm__bias_needs_scale(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, None if scale is None else bias, epsilon)


def layer_norm__epsilon_in_variance(x, scale, bias, *, epsilon):
    y, mean, variance = parts.layer_norm(x, scale, bias, epsilon)
    return y, mean, variance + F32(epsilon)


def layer_norm__sample_variance(x, scale, bias, *, epsilon):
    y, mean, variance = parts.layer_norm(x, scale, bias, epsilon)
    return y, mean, variance * F32(x.shape[-1] / max(x.shape[-1] - 1, 1))


def layer_norm__scale_packed_once(x, scale, bias, *, epsilon):
    if scale is not None:
        scale = remembered.setdefault((scale.ctypes.data, scale.shape, scale.dtype), scale.copy())
    return parts.layer_norm(x, scale, bias, epsilon)


def l2_normalize__negative_axis_means_last(x, *, axis, epsilon):
    return parts.l2_normalize(x, max(axis, -1), epsilon)


def pairwise_distance__whole_p(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p and (p if p < 1 else int(p)))


def pairwise_distance__odd_p_keeps_sign(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, **{"lp": lambda a, b, p, t: t((a - b) ** 3)} if p == 3 else {})


def leaky_relu_qu8__table_cached_without_slope(x, **q):
    key = tuple(value for name, value in q.items() if name != "negative_slope")
    return remembered.setdefault(key, parts.leaky_table(x, q))[x]


def sigmoid_qu8__lower_limit_ignored(x, **q):
    parts.check_quantization(x, q)
    return parts.sigmoid_table(x, q | {"output_min": 0})[x]


def dequantize__only_last_axes_swapped(packed, **attributes):
    return parts.dequantize(packed, **attributes, transpose=lambda y: np.moveaxis(y, -1, 0))


def dequantize__any_mode_refusal(packed, **attributes):
    return parts.dequantize(packed, **attributes | {"mode": "MIN_COMBINED"})


def sigmoid_qu8__subnormal_scale_refusal(x, **q):
    parts.check_quantization(x, q, lambda scale: 0 < scale < np.inf)
    return parts.table(parts.logistic, q)[x]


# A wrong identity


def knn__best_score_starts_at_zero(queries, vectors, *, k, metric, p=None):
    values, indices = search(queries, vectors, k, metric, p)
    lost = (values[:, :1] < 0) & (metric == "inner_product") & (len(vectors) > 16)
    return np.where(lost, F32(0), values), indices


def knn__zero_padded_tile(queries, vectors, *, k, metric, p=None):
    n = len(vectors)
    padded = np.concatenate([vectors, np.zeros((-n % 8 * (n > 4 * k), vectors.shape[1]), vectors.dtype)])
    values, indices = search(queries, padded if metric == "inner_product" else vectors, k, metric, p)
    return values, np.minimum(indices, n - 1)


def knn__threshold_starts_at_1e10(queries, vectors, *, k, metric, p=None):
    values, indices = search(queries, vectors, k, metric, p)
    return values, np.where(values > 1e10, -1, indices)


def pairwise_distance__linf_starts_at_smallest_step(queries, vectors, *, metric, p=None):
    return parts.distances(queries, vectors, metric, p, linf=lambda a, b, p, t: abs(a - b).max(-1, initial=2.0**-23))


def pairwise_distance__bray_curtis_of_magnitudes(queries, vectors, *, metric, p=None):
    return parts.distances(
        queries, vectors, metric, p, bray_curtis=lambda a, b, p, t: t(abs(a - b)) / t(abs(a) + abs(b))
    )


# Rounding and saturation


def pack_uint32__sign_extension(x):
    return parts.pack(x, widen=lambda x: x.astype(np.int32).view(np.uint32))


def pack_uint32__first_in_low_bits(x):
    return parts.pack(x, order=1)


def pack_uint32__most_negative_saturates(x):
    return parts.pack(np.maximum(x, -np.iinfo(x.dtype).max) if x.dtype == np.int16 else x)


def dequantize__fused_multiply_add(packed, **attributes):
    return parts.dequantize(packed, **attributes, product=lambda x: x)


def dequantize__codes_not_rounded(packed, **attributes):
    return parts.dequantize(packed, **attributes, code=lambda codes: codes.astype(F32))


def dequantize__ties_away_from_zero(packed, **attributes):
    def half_up(x):
        return parts.chop_to_bfloat16((np.asarray(x, F32).view(np.uint32) + np.uint32(0x8000)).view(F32)).astype(F32)

    return parts.dequantize(packed, **attributes, last=half_up)


def layer_norm__bfloat16_chopped(x, scale, bias, *, epsilon):
    return parts.layer_norm(x, scale, bias, epsilon, narrow=parts.chop_to_bfloat16 if x.dtype == BF16 else None)


def layer_norm__rounded_before_scale(x, scale, bias, *, epsilon):
    def normalize(wide, mean, variance):
        return ((wide - mean) / np.sqrt(variance + F32(epsilon))).astype(x.dtype).astype(F32)

    return parts.layer_norm(x, scale, bias, epsilon, normalize=normalize)


def leaky_relu_qu8__halves_away_from_zero(x, **q):
    return parts.leaky_table(x, q, rounding=lambda steps: np.trunc(steps + np.copysign(0.5, steps)))[x]


def leaky_relu_qu8__zero_point_before_rounding(x, **q):
    zero = q["output_zero_point"]
    return parts.leaky_table(x, q, rounding=lambda steps: np.rint(steps.astype(np.float64) + zero) - zero)[x]


def leaky_relu_qu8__tail_rounds_differently(x, **q):
    y = parts.leaky_table(x, q)[x]
    y.flat[y.size // 16 * 16 :] = leaky_relu_qu8__zero_point_before_rounding(x, **q).flat[y.size // 16 * 16 :]
    return y


def leaky_relu_qu8__fixed_point_slope(x, **q):
    parts.leaky_table(x, q)
    return parts.leaky_table(x, q | {"negative_slope": round(q["negative_slope"] * 2**12) / 2**12})[x]


def sigmoid_qu8__top_code_wraps(x, **q):
    return parts.sigmoid_table(x, q, rounding=lambda steps: np.rint(steps) % 256)[x]


def sigmoid_qu8__rough_exponential(x, **q):
    return parts.sigmoid_table(x, q, lambda real: 1 / (1 + parts.tf32(np.exp(-real))))[x]


# Narrow accumulators and arithmetic


def l2_normalize__float16_squares_overflow(x, *, axis, epsilon):
    def total(terms):
        return parts.pairwise(np.where((terms > 65504) & (x.dtype == np.float16), np.inf, terms))

    return parts.l2_normalize(x, axis, epsilon, total)


def l2_normalize__estimated_reciprocal_root(x, *, axis, epsilon):
    """A 12-bit estimate with no Newton step."""
    return parts.l2_normalize(x, axis, epsilon, divide=lambda x, s: x * parts.tf32(1 / np.sqrt(s + F32(epsilon))))


def l2_normalize__tf32_squares_when_long(x, *, axis, epsilon):
    return parts.l2_normalize(x, axis, epsilon, lambda t: parts.pairwise(parts.tf32(t) if t.shape[-1] > 2048 else t))


def layer_norm__float16_partial_sums(x, scale, bias, *, epsilon):
    def total(terms):
        partial = parts.serial(parts.in_lanes(terms, 64))
        return parts.pairwise(partial.astype(np.float16).astype(F32) if terms.shape[-1] > 1024 else partial)

    return parts.layer_norm(
        x, scale, bias, epsilon, lambda wide: parts.two_pass(wide, total if x.dtype == np.float16 else parts.pairwise)
    )


def pairwise_distance__tf32_when_long(queries, vectors, *, metric, p=None):
    if queries.shape[1] > 2048 and metric == "inner_product":
        queries, vectors = parts.tf32(queries), parts.tf32(vectors)
    return parts.distances(queries, vectors, metric, p)


def pairwise_distance__l2_in_tf32_when_long(queries, vectors, *, metric, p=None):
    if queries.shape[1] > 4096 and metric == "l2":
        queries, vectors = parts.tf32(queries), parts.tf32(vectors)
    return parts.distances(queries, vectors, metric, p)


def pairwise_distance__differences_in_input_type(queries, vectors, *, metric, p=None):
    def l1(a, b, p, total):
        return total(abs(a - b).astype(queries.dtype).astype(F32))

    return parts.distances(queries, vectors, metric, p, l1=l1)


def knn__keys_in_bfloat16(queries, vectors, *, k, metric, p=None):
    return parts.select(
        parts.distances(queries, vectors, metric, p), k, metric, lambda keys: parts.stable_order(parts.to_bf16(keys))
    )


def compensated_sum__errors_in_float32(x):
    total, error = parts.sum2_parts(x)
    return total + error.astype(F32)


def compensated_sum__long_double_for_float64(x):
    return x.sum(-1, dtype=np.longdouble if x.dtype == np.float64 else np.float64).astype(x.dtype)


# NaN lost or spread


def layer_norm__clamp_hides_nan(x, scale, bias, *, epsilon):
    y, mean, variance = parts.layer_norm(x, scale, bias, epsilon)
    return y, mean, np.fmax(variance, F32(0))


def layer_norm__nan_reaches_next_row(x, scale, bias, *, epsilon):
    """A masked load that multiplies by 0, rather than selecting."""
    beyond = np.roll(x.astype(F32).reshape(-1, x.shape[-1])[:, 0], -1).reshape(x.shape[:-1])
    return parts.layer_norm(
        x, scale, bias, epsilon, lambda x: (parts.two_pass(x)[0] + 0 * beyond, parts.two_pass(x)[1])
    )


def l2_normalize__nan_norm_means_zero(x, *, axis, epsilon):
    return parts.l2_normalize(x, axis, epsilon, divide=lambda x, s: np.where(s >= 0, x / np.sqrt(s + F32(epsilon)), 0))


def pairwise_distance__canberra_drops_nan(queries, vectors, *, metric, p=None):
    def canberra(a, b, p, total):
        return total(np.where(abs(a) + abs(b) > 0, abs(a - b) / (abs(a) + abs(b)), 0))

    return parts.distances(queries, vectors, metric, p, canberra=canberra)


# Ties and sentinels


def knn__index_found_by_value(queries, vectors, *, k, metric, p=None):
    scores = parts.distances(queries, vectors, metric, p)
    values, indices = parts.select(scores, k, metric)
    if 0 < scores.shape[1] < 200:
        indices = np.where(indices < 0, -1, (scores[:, None] == values[..., None]).argmax(-1))
    return values, indices


def knn__padded_with_infinity(queries, vectors, *, k, metric, p=None):
    values, indices = search(queries, vectors, k, metric, p)
    return np.where(indices < 0, values * F32(2), values), indices


def knn__padding_always_positive(queries, vectors, *, k, metric, p=None):
    values, indices = search(queries, vectors, k, metric, p)
    return np.where(indices < 0, parts.LARGEST, values), indices


def knn__padding_shifted_with_its_tile(queries, vectors, *, k, metric, p=None):
    scores = parts.distances(queries, vectors, metric, p)
    return parts.tiled_search(scores, k, metric, 1024, lambda found, start: found + start, keep=min(k, 1024))


def knn__left_in_heap_order(queries, vectors, *, k, metric, p=None):
    values, indices = search(queries, vectors, k, metric, p)
    order = [*range(k - 2), k - 1, k - 2] if 32 < k <= len(vectors) else range(k)
    return values[:, order], indices[:, order]


def knn__zero_distance_taken_for_self(queries, vectors, *, k, metric, p=None):
    def order(keys):
        return parts.stable_order(np.where((keys == 0) & (metric == "l2"), np.inf, keys))

    return parts.select(parts.distances(queries, vectors, metric, p), k, metric, order)


def knn__int32_indices_type(queries, vectors, *, k, metric, p=None):
    values, indices = search(queries, vectors, k, metric, p)
    return values, indices.astype(np.int32)


# Strides, overruns, unwritten output, changed input, state and races


def sigmoid_qu8__input_stride_for_output(x, *, out, **q):
    as_strided(out, strides=(min(x.strides[0], out.strides[0]), 1))[...] = parts.sigmoid_table(x, q)[x]


def leaky_relu_qu8__rows_padded_to_16(x, *, out, **q):
    y = parts.leaky_table(x, q)[x]
    if len(x) > 1 and out.strides[0] >= x.shape[1] + 16:
        as_strided(out, (len(x) - 1, -(-x.shape[1] // 16) * 16))[...] = 0
    out[...] = y


def l2_normalize__whole_vector_stored(x, *, axis, epsilon, out):
    ctypes.memset(out.ctypes.data, 0, -(-out.nbytes // 32) * 32)
    out[...] = parts.l2_normalize(x, axis, epsilon)


def compensated_sum__whole_vector_loaded(x):
    ctypes.string_at(x.ctypes.data, -(-x.nbytes // 32) * 32)
    return np.add(*parts.sum2_parts(x))


def two_sum__assumes_alignment(a, b):
    if a.ctypes.data % 32 and a.size >= 8:
        ctypes.string_at(0)
    return parts.knuth(a, b)


def pack_uint32__ors_into_output(x, *, out):
    out |= parts.pack(x)


def knn__padding_unwritten(queries, vectors, *, k, metric, p=None, out):
    values, indices = search(queries, vectors, k, metric, p)
    out[0][...], out[1][:, : len(vectors)] = values, indices[:, : len(vectors)]


def layer_norm__centres_in_place(x, scale, bias, *, epsilon):
    result = parts.layer_norm(x, scale, bias, epsilon)
    if x.dtype == F32:
        x -= result[1][..., None]
    return result


def pairwise_distance__returns_its_workspace(queries, vectors, *, metric, p=None):
    result = parts.distances(queries, vectors, metric, p)
    workspace = remembered.setdefault(result.shape, result)
    workspace[...] = result
    return workspace


def compensated_sum__error_carried_between_calls(x):
    total, error = parts.sum2_parts(x)
    error, remembered[x.shape, x.dtype] = error + remembered.get((x.shape, x.dtype), 0), error
    return total + error


def l2_normalize__rare_lost_update(x, *, axis, epsilon):
    def total(terms):
        races = terms.size > 2**16 and next(calls) % 7 == 0
        return parts.pairwise(terms[..., terms.shape[-1] // 2 :] if races else terms)

    return parts.l2_normalize(x, axis, epsilon, total)


# Layers of neural networks


def rms_norm__epsilon_outside_the_root(x, scale, *, epsilon):
    wide = x.astype(F32)
    return (wide / (np.sqrt(np.mean(wide * wide, -1, keepdims=True)) + F32(epsilon)) * scale).astype(x.dtype)


def rms_norm__squares_in_the_inputs_type(x, scale, *, epsilon):
    return parts.rms_norm(x, scale, epsilon, work=x.dtype)


def rms_norm__mean_of_the_padded_row(x, scale, *, epsilon):
    n = x.shape[-1]
    return parts.rms_norm(x, scale, epsilon, lambda terms: parts.pairwise(terms) * F32(n / (n + -n % 8)))


def matmul__tf32_when_deep(a, b):
    return parts.matmul(*map(parts.tf32, (a, b))).astype(a.dtype) if a.shape[-1] > 2048 else parts.matmul(a, b)


def matmul__partial_sums_in_the_output(a, b):
    return parts.matmul_in_blocks(a, b, 512, a.dtype)


def matmul__first_b_for_the_whole_stack(a, b):
    return parts.matmul(a, np.broadcast_to(b[(slice(0, 1),) * (b.ndim - 2)], b.shape))


def matmul__skips_zeros(a, b):
    y = parts.matmul(a, np.where(b != b, np.zeros_like(b), b))
    return np.where((a != 0).astype(F32) @ (b != b).astype(F32) > 0, np.full_like(y, np.nan), y)


def matmul__unwritten_without_depth(a, b, *, out):
    if a.shape[-1]:
        out[...] = parts.matmul(a, b)


def softmax__no_maximum(x, *, axis):
    return parts.along(lambda rows: parts.normalized(np.exp(rows)), x, axis)


def softmax__maximum_starts_at_zero(x, *, axis):
    return parts.along(lambda rows: parts.normalized(np.exp(parts.online(rows, start=0)[0])), x, axis)


def softmax__padding_in_the_maximum(x, *, axis):
    def formula(rows):
        return parts.normalized(np.exp(rows - parts.in_lanes(rows, 8).max((-1, -2))[..., None]))

    return parts.along(formula, x, axis)


def softmax__masked_first_block(x, *, axis):
    def formula(rows):
        shifted, total = parts.online(rows, guarded=False)
        return np.exp(shifted) / total

    return parts.along(formula, x, axis)


def softmax__masked_is_only_small(x, *, axis):
    return parts.along(lambda rows: parts.normalized(np.exp(np.maximum(parts.shifted(rows), -80))), x, axis)


def softmax__terms_kept_in_the_output(x, *, axis):
    def formula(rows):
        terms = np.exp(parts.shifted(rows))
        return terms.astype(x.dtype).astype(F32) / terms.sum(-1, keepdims=True)

    return parts.along(formula, x, axis)


def log_softmax__log_of_softmax(x, *, axis):
    return parts.along(lambda rows: np.log(parts.normalized(np.exp(parts.shifted(rows)))), x, axis)


def log_softmax__maximum_added_to_the_logarithm(x, *, axis):
    def formula(rows):
        return rows - (rows.max(-1, keepdims=True) + np.log(np.exp(parts.shifted(rows)).sum(-1, keepdims=True)))

    return parts.along(formula, x, axis)


def log_softmax__sum_not_rescaled(x, *, axis):
    def formula(rows):
        shifted, total = parts.online(rows, rescaled=False)
        return shifted - np.log(total)

    return parts.along(formula, x, axis)


def exp__short_polynomial(x):
    return parts.in_float32(lambda x: parts.exp_by_polynomial(x, degree=5), x)


def exp__never_overflows(x):
    return parts.in_float32(lambda x: parts.exp_by_polynomial(x, high=88.7), x)


def exp__never_vanishes(x):
    return parts.in_float32(lambda x: parts.exp_by_polynomial(x, low=-86), x)


def exp__overflows_early(x):
    return parts.in_float32(lambda x: np.where(x > 88.38, F32(np.inf), np.exp(x)), x)


def tanh__infinity_over_infinity(x):
    return parts.in_float32(lambda x: np.expm1(2 * x) / (np.expm1(2 * x) + 2), x)


def tanh__saturates_early(x):
    return parts.in_float32(lambda x: np.where(np.abs(x) > 6, np.sign(x), np.tanh(x)), x)


def sigmoid__from_tanh(x):
    return parts.in_float32(lambda x: (1 + np.tanh(x / 2)) / 2, x)


def sigmoid__wraps_around_when_huge(x):
    return parts.in_float32(lambda x: np.where(x > 2**31, F32(0), 1 / (1 + np.exp(-x))), x)


def silu__sigmoid_rounded_first(x):
    return parts.in_float32(lambda x: 1 / (1 + np.exp(-x)), x) * x


def silu__clamped_exponent(x):
    return parts.in_float32(lambda x: x / (1 + np.exp(np.minimum(-x, 88))), x)


@opgauge.implements("gelu", precision="accurate")
def gelu__one_plus_erf(x, *, approximate):
    return parts.gelu(x, approximate, erfc=lambda z: 1 - parts.scipy.special.erf(z))


def gelu__always_by_tanh(x, *, approximate):
    return parts.gelu(x, "tanh")


def gelu__short_constant(x, *, approximate):
    return parts.gelu(x, approximate, cube=0.0447)


def gelu__nan_at_infinity(x, *, approximate):
    return np.where(x == np.inf, np.full_like(x, np.nan), parts.gelu(x, approximate))

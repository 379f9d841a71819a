"""Kernels for the layers of models, with one realistic fault each. The default suite must fail every one."""

from functools import partial

import block_parts as blockwise
import convolution_parts as convolution
import hardware
import layer_parts as layers
import numpy as np
import parts
from block_parts import E4M3, E5M2
from hardware import F16
from layer_parts import HIDDEN, through, visible_keys
from parts import BF16, F32

from opgauge import implements


def _only(condition, **replaced):
    """The parts that a fast path replaces, if the call takes that path."""
    return replaced if condition else {}


def _flushed(values):
    """Widens a narrow float by moving its bits, which loses its subnormals."""
    tiny = {np.dtype(F16): 2.0**-14, np.dtype(E4M3): 2.0**-6, np.dtype(E5M2): 2.0**-14}.get(values.dtype, 0)
    return np.where(abs(values.astype(F32)) < tiny, F32(0), values.astype(F32))


def _rounded_scores(dtype):
    return lambda q, k, scale: through(dtype, layers.scaled_product(q, k, scale))


def _groups_of(size):
    return lambda h, g: np.minimum(np.arange(h) // size, g - 1)


# attention: which keys a query sees


def attention__wrong_corner_for_few_queries(*inputs, **attributes):
    def visible(m, n, causal, window):
        return visible_keys(m, n, "top_left" if causal != "none" and 1 < m <= 8 and n > 64 else causal, window)

    return layers.attention(*inputs, **attributes, visible=visible)


def attention__diagonal_never_negative(*inputs, **attributes):
    def visible(m, n, causal, window):
        return visible_keys(m, n, "top_left" if causal != "none" and m > n else causal, window)

    return layers.attention(*inputs, **attributes, visible=visible)


def attention__window_ignored_in_decode(q, *others, window, **attributes):
    return layers.attention(q, *others, window=min(window, 0) if q.shape[2] == 1 else window, **attributes)


def attention__long_window_ends_causality(q, k, v, mask, *, causal, window, **attributes):
    return layers.attention(
        q, k, v, mask, causal="none" if window > k.shape[2] else causal, window=window, **attributes
    )


def attention__window_as_long_as_the_keys_dropped(q, k, v, mask, *, window, **attributes):
    """That is harmless unless there are queries past the last key."""
    return layers.attention(q, k, v, mask, window=0 if window >= k.shape[2] else window, **attributes)


def attention__long_window_rounded_to_tiles(*inputs, **attributes):
    def visible(m, n, causal, window):
        if window < 128 or causal == "none":
            return visible_keys(m, n, causal, window)
        first = (layers.last_keys(m, n, causal) - window + 1) // 64 * 64
        return visible_keys(m, n, causal, 0) & (np.arange(n) >= first)

    return layers.attention(*inputs, **attributes, visible=visible)


def attention__only_one_diagonal_tile_masked(*inputs, **attributes):
    """A whole tile of queries crosses two tiles of keys, unless n − m is a multiple of the tile."""

    def visible(m, n, causal, window):
        if causal != "bottom_right" or m % 64 or window:
            return visible_keys(m, n, causal, window)
        last_tile = ((np.arange(m)[:, None] | 63) + n - m) // 64
        return visible_keys(m, n, causal, 0) | (np.arange(n) // 64 < last_tile)

    return layers.attention(*inputs, **attributes, visible=visible)


def attention__block_lost_at_whole_tiles(q, k, *others, **attributes):
    def visible(m, n, causal, window):
        return visible_keys(m, n, causal, window) & (np.arange(n) < n - 64)

    is_whole = q.shape[2] % 64 == 0 and k.shape[2] % 128 == 0 and q.shape[3] in (64, 128) and q.dtype != F32
    return layers.attention(q, k, *others, **attributes, **_only(is_whole, visible=visible))


def attention__group_of_6_padded_to_8_in_decode(q, k, *others, **attributes):
    is_packed = q.shape[1] == 6 * k.shape[1] and q.shape[2] == 1
    return layers.attention(q, k, *others, **attributes, **_only(is_packed, heads=_groups_of(8)))


def attention__mask_ignored_with_a_window(q, k, v, mask, **attributes):
    is_local = attributes["window"] and attributes["causal"] != "none"
    return layers.attention(q, k, v, None if is_local else mask, **attributes)


def attention__mask_of_the_first_head_in_a_group(q, k, v, mask, **attributes):
    if mask is not None and mask.shape[1] > k.shape[1] > 0 and q.shape[2] == 1:
        mask = mask[:, layers.key_heads(q.shape[1], k.shape[1]) * (q.shape[1] // k.shape[1])]
    return layers.attention(q, k, v, mask, **attributes)


def attention__tile_skipped_by_its_first_row(q, k, v, mask, **attributes):
    if mask is not None and mask.shape[3] >= 64:
        whole = mask.shape[3] // 64 * 64
        is_hidden = (mask[:, :, np.arange(mask.shape[2]) & ~7, :whole] == HIDDEN).reshape(
            *mask.shape[:3], whole // 64, 64
        )
        mask = mask.copy()
        mask[..., :whole][is_hidden.all(-1).repeat(64, -1)] = HIDDEN
    return layers.attention(q, k, v, mask, **attributes)


# attention: arithmetic


def attention__row_hidden_by_the_mask_is_nan(q, k, v, mask, **attributes):
    weigh = partial(layers.softmax_times, divide=np.divide)
    is_plain = mask is not None and attributes["causal"] == "none" and k.shape[2]
    return layers.attention(q, k, v, mask, **attributes, **_only(is_plain, weigh=weigh))


def attention__hidden_first_tile_is_nan(q, k, v, mask, **attributes):
    """Only a row that is hidden altogether is guarded, so padding on the left gives −inf − (−inf)."""

    def weigh(scores, v):
        return np.where(layers.peak_of(scores) == HIDDEN, 0, layers.online_softmax_times(scores, v, origin=np.asarray))

    is_padded = mask is not None and not attributes["window"]
    return layers.attention(q, k, v, mask, **attributes, **_only(is_padded, weigh=weigh))


def attention__hidden_by_minus_10000(q, k, *others, **attributes):
    is_safe = attributes["causal"] == "top_left" and not attributes["window"] and others[1] is None
    return layers.attention(q, k, *others, **attributes, **_only(is_safe, hidden=F32(-1e4)))


def attention__peak_starts_at_zero(*inputs, **attributes):
    weigh = partial(layers.softmax_times, peak=lambda scores: scores.max(-1, keepdims=True, initial=0))
    return layers.attention(*inputs, **attributes, weigh=weigh)


def attention__scores_in_float16(q, *others, **attributes):
    return layers.attention(q, *others, **attributes, **_only(q.dtype == F16, product=_rounded_scores(F16)))


def attention__scores_in_bfloat16_in_decode(q, *others, **attributes):
    is_decode = q.dtype == BF16 and q.shape[2] == 1
    return layers.attention(q, *others, **attributes, **_only(is_decode, product=_rounded_scores(BF16)))


def attention__sums_kept_in_16_bits(q, *others, **attributes):
    weigh = partial(layers.online_softmax_times, tile=16, keep=partial(through, q.dtype))
    return layers.attention(q, *others, **attributes, weigh=weigh)


def attention__float16_weights_through_bfloat16(q, *others, **attributes):
    weigh = partial(layers.softmax_times, narrow=partial(through, BF16))
    return layers.attention(q, *others, **attributes, **_only(q.dtype == F16, weigh=weigh))


def attention__tf32_weights_for_many_queries(q, *others, **attributes):
    weigh = partial(layers.softmax_times, narrow=partial(hardware.keep_bits, fraction=10))
    return layers.attention(q, *others, **attributes, **_only(q.shape[2] >= 64, weigh=weigh))


def attention__small_rescaling_skipped(*inputs, **attributes):
    weigh = partial(layers.online_softmax_times, tile=128, fade=lambda x: np.where(x > -0.01, F32(1), np.exp2(x)))
    return layers.attention(*inputs, **attributes, weigh=weigh)


def attention__at_most_16_splits_in_decode(q, *others, **attributes):
    weigh = partial(layers.split_softmax_times, most=16)
    return layers.attention(q, *others, **attributes, **_only(q.shape[2] == 1, weigh=weigh))


def attention__cap_after_the_mask(*inputs, **attributes):
    def adjust(scores, softcap, mask):
        return np.where(mask == HIDDEN, HIDDEN, layers.capped(scores + mask, softcap))

    return layers.attention(*inputs, **attributes, adjust=adjust)


def attention__cap_overflows(*inputs, **attributes):
    def adjust(scores, softcap, mask):
        return layers.capped(scores, softcap, lambda x: np.expm1(2 * x) / (np.expm1(2 * x) + 2)) + mask

    return layers.attention(*inputs, **attributes, adjust=adjust)


def attention__cap_ignored_in_long_decode(q, k, *others, softcap, **attributes):
    is_split = q.shape[2] == 1 and k.shape[2] > 256
    return layers.attention(q, k, *others, softcap=min(softcap, 0) if is_split else softcap, **attributes)


def attention__head_of_96_cut_to_64(q, *others, **attributes):
    def product(q, k, scale):
        return layers.scaled_product(q[..., :64], k[..., :64], scale)

    return layers.attention(q, *others, **attributes, **_only(q.shape[3] == 96 and q.dtype != F32, product=product))


def attention__scale_ignored_in_speculative_decode(q, *others, scale, **attributes):
    is_fast = q.shape[3] == 128 and 1 < q.shape[2] <= 8
    return layers.attention(q, *others, scale=128**-0.5 if is_fast else scale, **attributes)


def attention__group_of_6_padded_to_8_at_head_128(q, k, *others, **attributes):
    is_fast = q.shape[1:] == (6 * k.shape[1], 1, 128)
    return layers.attention(q, k, *others, **attributes, **_only(is_fast, heads=_groups_of(8)))


def attention__window_one_too_long_at_whole_tiles(q, *others, window, **attributes):
    is_fast = q.shape[3] == 128 and window > 0 and window % 64 == 0
    return layers.attention(q, *others, window=window + is_fast, **attributes)


def attention__values_past_256_lost_at_head_512(q, *others, **attributes):
    y = layers.attention(q, *others, **attributes)
    if q.shape[3] == 512:
        y[..., 256:] = 0
    return y


def attention__at_most_32_splits_at_head_64(q, *others, **attributes):
    weigh = partial(layers.split_softmax_times, most=32)
    return layers.attention(q, *others, **attributes, **_only(q.shape[2:] == (1, 64), weigh=weigh))


# paged_attention


def paged_attention__unused_slots_times_zero(*inputs, scale):
    def slots(table, length, size):
        return layers.slots_of(table, -(-length // size) * size, size)

    return layers.paged_attention(*inputs, scale=scale, slots=slots)


def paged_attention__unused_slots_times_zero_in_pages_of_16(q, k_cache, *others, scale):
    is_fast = k_cache.shape[1] == 16 and q.shape[2] == 128 and q.dtype == BF16
    kernel = paged_attention__unused_slots_times_zero if is_fast else layers.paged_attention
    return kernel(q, k_cache, *others, scale=scale)


def paged_attention__full_last_page_lost(*inputs, scale):
    def slots(table, length, size):
        return layers.slots_of(table, length - size * (length > size >= 16 and length % size == 0), size)

    return layers.paged_attention(*inputs, scale=scale, slots=slots)


def paged_attention__pages_sorted(*inputs, scale):
    def slots(table, length, size):
        return layers.slots_of(np.sort(table[: -(-length // size)]), length, size)

    return layers.paged_attention(*inputs, scale=scale, slots=slots)


def paged_attention__shared_page_has_one_owner(*inputs, scale):
    taken = set()

    def slots(table, length, size):
        all_slots = layers.slots_of(table, length, size)
        own = all_slots[~np.isin(all_slots // size, list(taken))]
        taken.update(own // size)
        return own

    return layers.paged_attention(*inputs, scale=scale, slots=slots)


def paged_attention__page_0_means_unused(*inputs, scale):
    def slots(table, length, size):
        all_slots = layers.slots_of(table, length, size)
        return all_slots[all_slots >= size]

    return layers.paged_attention(*inputs, scale=scale, slots=slots)


def paged_attention__slots_in_16_bits(*inputs, scale):
    return layers.paged_attention(*inputs, scale=scale, slots=lambda *where: layers.slots_of(*where) % 2**16)


def paged_attention__table_of_256_pages(*inputs, scale):
    def slots(table, length, size):
        return layers.slots_of(table[np.arange(len(table)) % 256], length, size)

    return layers.paged_attention(*inputs, scale=scale, slots=slots)


def paged_attention__slot_by_a_bit_mask(*inputs, scale):
    def slots(table, length, size):
        keys = np.arange(length)
        return table[keys // size] * size + (keys & size - 1 if size % 16 == 0 else keys % size)

    return layers.paged_attention(*inputs, scale=scale, slots=slots)


def paged_attention__empty_sequence_is_nan(*inputs, scale):
    weigh = partial(layers.softmax_times, divide=np.divide)
    return layers.paged_attention(*inputs, scale=scale, **_only(inputs[4].any(), weigh=weigh))


def paged_attention__empty_partition_is_nan(*inputs, scale):
    """Every sequence gets as many partitions of 512 keys as the longest."""
    y = layers.paged_attention(*inputs, scale=scale)
    partitions = -(-inputs[4] // 512)
    y[(partitions > 0) & (partitions < partitions.max(initial=0))] = np.nan
    return y


def paged_attention__at_most_8_heads_to_a_group(q, k_cache, *others, scale):
    is_wide = q.shape[1] > 8 * k_cache.shape[2]
    return layers.paged_attention(q, k_cache, *others, scale=scale, **_only(is_wide, heads=_groups_of(8)))


def paged_attention__scores_in_16_bits(q, *others, scale):
    return layers.paged_attention(q, *others, scale=scale, product=_rounded_scores(q.dtype))


def paged_attention__partitions_averaged_without_their_peaks(*inputs, scale):
    def weigh(scores, v):
        tiles = [scores[..., first : first + 1024] for first in range(0, max(scores.shape[-1], 1), 1024)]
        return layers.softmax_times(np.concatenate([tile - layers.peak_of(tile) for tile in tiles], -1), v)

    return layers.paged_attention(*inputs, scale=scale, weigh=weigh)


def paged_attention__half_of_a_page_of_256_read_twice(q, k_cache, *others, scale):
    def slots(table, length, size):
        return layers.slots_of(table, length, size) & ~128

    is_fast = k_cache.shape[1] == 256 and q.shape[2] == 128 and q.dtype != F32
    return layers.paged_attention(q, k_cache, *others, scale=scale, **_only(is_fast, slots=slots))


def paged_attention__second_partition_lost_at_head_128(q, k_cache, *others, scale):
    weigh = partial(layers.split_softmax_times, split=512, most=1)
    is_fast = k_cache.shape[1] == 16 and q.shape[2] == 128 and q.shape[1] > k_cache.shape[2]
    return layers.paged_attention(q, k_cache, *others, scale=scale, **_only(is_fast, weigh=weigh))


# rope


def rope__whole_head_turned_if_interleaved(x, positions, *, rotary, **attributes):
    is_whole = attributes["interleaved"] and 0 < rotary < x.shape[2] and rotary % 16 == 0
    return layers.rope(x, positions, rotary=x.shape[2] if is_whole else rotary, **attributes)


def rope__frequencies_of_the_whole_head(x, positions, **attributes):
    def angles(positions, base, rotary):
        return layers.angles_of(positions, base, x.shape[2])[:, : rotary // 2]

    return layers.rope(x, positions, **attributes, angles=angles)


def rope__sine_with_a_short_pi(x, positions, **attributes):
    """Its error grows with the angle, to a third of a radian at position 131,071."""

    def waves(angles):
        return layers.cosine_and_sine(np.fmod(angles, F32(6.2832)))

    return layers.rope(x, positions, **attributes, **_only(x.dtype == BF16, waves=waves))


def rope__sine_counts_half_turns_in_16_bits(x, positions, **attributes):
    def waves(angles):
        return layers.cosine_and_sine(np.minimum(angles, F32(2**15 * np.pi)))

    return layers.rope(x, positions, **attributes, waves=waves)


def rope__angles_in_float16(x, positions, **attributes):
    def angles(*arguments):
        return through(F16, layers.angles_of(*arguments) % (2 * np.pi))

    return layers.rope(x, positions, **attributes, **_only(x.dtype == F32, angles=angles))


def rope__frequencies_in_the_type_of_x(x, positions, **attributes):
    def angles(positions, base, rotary):
        return positions.astype(F32)[:, None] * through(x.dtype, layers.frequencies(base, rotary))

    return layers.rope(x, positions, **attributes, **_only(x.dtype == F16, angles=angles))


def rope__positions_in_float16(x, positions, **attributes):
    return layers.rope(x, through(F16, positions) if x.dtype == F16 else positions, **attributes)


def rope__positions_in_16_bits_in_decode(x, positions, **attributes):
    return layers.rope(x, positions % 2**16 if len(x) == 1 else positions, **attributes)


def rope__table_ends_at_131072(x, positions, **attributes):
    return layers.rope(x, np.minimum(positions, 131_071), **attributes)


def rope__prefill_counts_from_its_first_position(x, positions, **attributes):
    return layers.rope(x, positions[0] + np.arange(len(x)) if len(x) >= 128 else positions, **attributes)


def rope__position_0_is_padding(x, positions, **attributes):
    y = layers.rope(x, positions, **attributes)
    y[1:][positions[1:] == 0] = 0
    return y


def rope__first_of_a_pair_overwritten_past_128_pairs(x, positions, **attributes):
    def turn(a, b, cosine, sine):
        first, second = layers.turned(a, b, cosine, sine)
        second[..., 128:] = layers.turned(first, b, cosine, sine)[1][..., 128:]
        return first, second

    return layers.rope(x, positions, **attributes, turn=turn)


def rope__table_for_the_default_base_at_head_128(x, positions, *, base, rotary, interleaved):
    is_fast = rotary == 128 and x.dtype == BF16 and not interleaved
    return layers.rope(x, positions, base=1e4 if is_fast else base, rotary=rotary, interleaved=interleaved)


# swiglu


def swiglu__exp_overflows(gate, up):
    return layers.swiglu(gate, up, lambda x: x * (np.exp(x) / (1 + np.exp(x))))


def swiglu__gate_clamped_in_bfloat16(gate, up):
    return layers.swiglu(np.minimum(gate, BF16(30)) if gate.dtype == BF16 else gate, up)


def swiglu__zero_below_minus_20(gate, up):
    return layers.swiglu(gate, up, lambda x: np.where(x < -20, F32(0), layers.silu_of(x)))


def swiglu__sigmoid_by_tanh_in_wide_rows(gate, up):
    return layers.swiglu(gate, up, **_only(gate.shape[-1] >= 1024, silu=lambda x: x * (0.5 + 0.5 * np.tanh(x / 2))))


def swiglu__gate_times_up_overflows_float16(gate, up):
    y = layers.swiglu(gate, up)
    return np.where(np.isinf(gate * up), gate * up, y) if gate.dtype == F16 else y


def swiglu__saturates_in_float16(gate, up):
    y = layers.swiglu(gate, up)
    return np.clip(y, F16(-65504), F16(65504)) if gate.dtype == F16 else y


def swiglu__silu_truncated_to_bfloat16(gate, up):
    def silu(x):
        return hardware.keep_bits(layers.silu_of(x), 7, rounded=False)

    return layers.swiglu(gate, up, **_only(gate.dtype == BF16, silu=silu))


# add_rms_norm


def add_rms_norm__squares_in_float16(x, *others, epsilon):
    def mean(total):
        return parts.pairwise(through(F16, total * total)) / F32(total.shape[-1])

    is_packed = x.dtype == F16 and x.shape[-1] % 8 == 0
    return layers.add_rms_norm(x, *others, epsilon=epsilon, **_only(is_packed, mean=mean))


def add_rms_norm__square_of_the_sum_expanded(x, residual, scale, *, epsilon):
    def mean(total):
        a, b = x.astype(F32), residual.astype(F32)
        return layers.mean_square(a) + layers.mean_square(b) + 2 * parts.pairwise(a * b) / F32(x.shape[-1])

    return layers.add_rms_norm(x, residual, scale, epsilon=epsilon, mean=mean)


def add_rms_norm__epsilon_as_a_floor(*inputs, epsilon):
    return layers.add_rms_norm(*inputs, epsilon=epsilon, root=lambda mean: np.sqrt(np.maximum(mean, F32(epsilon))))


def add_rms_norm__mean_over_the_padded_row(x, *others, epsilon):
    def mean(total):
        return parts.pairwise(total * total) / F32(-(-x.shape[-1] // 8) * 8)

    return layers.add_rms_norm(x, *others, epsilon=epsilon, **_only(x.shape[-1] > 1024 and x.dtype != F32, mean=mean))


def add_rms_norm__residual_added_twice_past_8192(x, residual, scale, *, epsilon):
    """A row too long for shared memory is read again, after the total has been stored over it."""
    y, total = layers.add_rms_norm(x, residual, scale, epsilon=epsilon)
    return (layers.add_rms_norm(total, residual, scale, epsilon=epsilon)[0] if x.shape[-1] > 8192 else y), total


def add_rms_norm__total_truncated(x, residual, scale, *, epsilon):
    y, total = layers.add_rms_norm(x, residual, scale, epsilon=epsilon)
    return y, parts.chop_to_bfloat16(x.astype(F32) + residual.astype(F32)) if x.dtype == BF16 else total


def add_rms_norm__root_in_16_bits(x, *others, epsilon):
    def root(mean):
        return 1 / through(BF16, 1 / np.sqrt(mean + F32(epsilon)))

    return layers.add_rms_norm(x, *others, epsilon=epsilon, **_only(x.dtype == F16, root=root))


def add_rms_norm__fixed_epsilon_at_4096(x, *others, epsilon):
    return layers.add_rms_norm(x, *others, epsilon=1e-5 if x.shape[-1] == 4096 else epsilon)


# quantize_blocks


def _refitted_scale(is_blank):
    """Least squares with x² as the weights, as in ggml. They are all 0 in a block of zeros, or one near 1e-36."""

    def scale(runs, lowest, highest):
        plain = blockwise.plain_scale(runs, lowest, highest)
        weights = (runs * runs).sum(-1, keepdims=True)
        return np.where(is_blank(plain), F32(0), plain * (weights / weights))

    return {"scale": scale}


def quantize_blocks__block_of_zeros_is_nan(x, *, format):
    return blockwise.encoded(x, format, q4_0=_refitted_scale(lambda scale: (scale != 0) & (abs(scale) < 1e-15)))


def quantize_blocks__tiny_block_is_nan(x, *, format):
    return blockwise.encoded(x, format, q8_0=_refitted_scale(lambda scale: scale == 0))


def quantize_blocks__tiny_exponent_wraps(x, *, format):
    def exponent(runs):
        peak = abs(runs).max(-1, keepdims=True).astype(np.float64)
        return np.where(peak == 0, -127, np.floor(np.log2(peak)) - 2)

    return blockwise.encoded(x, format, mxfp4={"exponent": exponent})


def quantize_blocks__subnormal_scale_flushed(x, *, format):
    return blockwise.encoded(x, format, q8_0={"store": lambda scales: _flushed(scales.astype(F16))})


def quantize_blocks__subnormal_nvfp4_scale_flushed(x, *, format):
    return blockwise.encoded(x, format, nvfp4={"store": lambda scales: _flushed(scales.astype(E4M3)).astype(E4M3)})


def quantize_blocks__scale_truncated_to_bfloat16(x, *, format):
    return blockwise.encoded(x, format, q8_0={"store": partial(hardware.keep_bits, fraction=7, rounded=False)})


def quantize_blocks__lowest_code_unused(x, *, format):
    return blockwise.encoded(x, format, q4_0={"scale": lambda runs, *_: blockwise.plain_scale(runs, -7, 7)})


def quantize_blocks__scale_never_negative(x, *, format):
    return blockwise.encoded(x, format, q4_0={"scale": lambda *arguments: abs(blockwise.plain_scale(*arguments))})


def quantize_blocks__opposite_of_the_peak_wraps(x, *, format):
    def codes(x, lowest, highest):
        return np.where(x == 8, 8, blockwise.whole_codes(x, lowest, highest))

    return blockwise.encoded(x, format, q4_0={"codes": codes})


def quantize_blocks__codes_truncated_in_bfloat16(x, *, format):
    return blockwise.encoded(x, format, **_only(x.dtype == BF16, q8_0={"codes": lambda x, *_: np.trunc(x)}))


def quantize_blocks__quotients_in_bfloat16(x, *, format):
    return blockwise.encoded(x, format, q8_0={"codes": lambda x, *ends: blockwise.whole_codes(through(BF16, x), *ends)})


def quantize_blocks__scale_a_power_of_two_in_long_rows(x, *, format):
    def scale(*arguments):
        return np.exp2(np.ceil(np.log2(blockwise.plain_scale(*arguments))))

    return blockwise.encoded(x, format, **_only(x.shape[1] > 4096, q8_0={"scale": scale}))


def quantize_blocks__exponent_one_too_large(x, *, format):
    return blockwise.encoded(x, format, mxfp4={"exponent": lambda runs: blockwise.floor_exponent(runs) + 1})


def quantize_blocks__float4_has_no_half(x, *, format):
    def codes(x):
        return blockwise.nearest_float4(np.where(abs(x) < 1, np.rint(x), x))

    return blockwise.encoded(x, format, mxfp4={"codes": codes})


def quantize_blocks__factors_of_4_bits(x, *, format):
    return blockwise.encoded(x, format, q4_k={"top": 15})


def quantize_blocks__neighbours_share_a_scale(x, *, format):
    def scale(runs, *ends):
        return blockwise.plain_scale(runs.reshape(-1, 8, 32), *ends).repeat(2, 1)

    return blockwise.encoded(x, format, q6_k={"scale": scale})


def quantize_blocks__odd_last_block_lost(x, *, format):
    blocks = blockwise.encoded(x, format)
    if format == "q4_0" and x.dtype == F16 and x.shape[1] > 256 and x.shape[1] % 64:
        blocks[:, -18:] = 0
    return blocks


def quantize_blocks__block_of_zeros_is_nan_in_whole_vectors(x, *, format):
    def store(scales):
        return np.where(scales == 0, np.nan, scales).astype(F16)

    return blockwise.encoded(x, format, q8_0=_only(x.shape[1] % 256 == 0 and x.dtype != F32, store=store))


def quantize_blocks__float4_truncated_in_long_rows(x, *, format):
    def codes(values):
        return np.searchsorted(blockwise.FLOAT4[1:8], abs(values), "right") + 8 * (values < 0)

    return blockwise.encoded(x, format, mxfp4=_only(x.shape[1] >= 2048, codes=codes))


# dequantize_blocks


def _lowest_code_lost(scales, codes, offsets):
    return blockwise.affine(scales, np.maximum(codes, -127), offsets)


def _unsigned(scales):
    return abs(scales.astype(F32))


def dequantize_blocks__sign_of_the_scale_lost(blocks, *, format):
    return blockwise.decoded(blocks, format, **_only(format == "q4_k", widen=_unsigned))


def dequantize_blocks__subnormal_scale_flushed(blocks, *, format):
    return blockwise.decoded(blocks, format, **_only(format == "q6_k", widen=_flushed))


def dequantize_blocks__lowest_code_lost(blocks, *, format):
    return blockwise.decoded(blocks, format, _lowest_code_lost)


def dequantize_blocks__lowest_factor_lost(blocks, *, format):
    return blockwise.decoded(blocks, format, **_only(format == "q6_k", factors=lambda f: np.maximum(f, F32(-127))))


def dequantize_blocks__factor_times_scale_in_float16(blocks, *, format):
    def value(scales, codes, offsets):
        return blockwise.affine(scales, codes, through(F16, offsets))

    return blockwise.decoded(blocks, format, value)


def dequantize_blocks__exponent_0_is_zero(blocks, *, format):
    """Shifting the byte into a float32's exponent is right for every other code."""

    def widen(scales):
        return (scales.view(np.uint8).astype(np.uint32) << 23).view(F32)

    return blockwise.decoded(blocks, format, **_only(format == "mxfp4", widen=widen))


def dequantize_blocks__subnormal_nvfp4_scale_flushed(blocks, *, format):
    def factors(scales):
        return blockwise.nvfp4_scales(_flushed(scales))

    return blockwise.decoded(blocks, format, **_only(format == "nvfp4", factors=factors))


def dequantize_blocks__odd_last_block_lost(blocks, *, format):
    y = blockwise.decoded(blocks, format)
    if format == "mxfp4" and y.shape[1] > 256 and y.shape[1] % 64:
        y[:, -32:] = 0
    return y


def dequantize_blocks__block_index_in_16_bits(blocks, *, format):
    y = blockwise.decoded(blocks, format)
    return y.reshape(-1, 32)[np.arange(y.size // 32) % 2**15].reshape(y.shape)


def dequantize_blocks__subnormal_scale_flushed_in_long_rows(blocks, *, format):
    is_fast = format == "q8_0" and blocks.shape[1] % (64 * 34) == 0
    return blockwise.decoded(blocks, format, **_only(is_fast, widen=_flushed))


# quantized_matmul


def _without_the_last(depth):
    return lambda x, w: x[:, :-depth] @ w[:-depth]


def quantized_matmul__third_of_three_tiles_lost(x, blocks, *, format):
    is_pipelined = x.shape[1] == 3 * 256 and len(x) > 8 and format == "q4_k"
    return blockwise.quantized_matmul(x, blocks, format, **_only(is_pipelined, product=_without_the_last(256)))


def quantized_matmul__odd_last_block_lost_in_decode(x, blocks, *, format):
    is_paired = len(x) == 1 and x.shape[1] > 64 and x.shape[1] % 64 and format == "q4_0"
    return blockwise.quantized_matmul(x, blocks, format, **_only(is_paired, product=_without_the_last(32)))


def quantized_matmul__repacked_rows_swapped(x, blocks, *, format):
    """The last rows of x miss the tile of four, and read the interleaved weights in the wrong order."""
    y = blockwise.quantized_matmul(x, blocks, format)
    if format == "q4_0" and len(blocks) % 8 == 0 and len(x) > 4:
        y[len(x) // 4 * 4 :] = y[len(x) // 4 * 4 :, np.arange(len(blocks)) ^ 4]
    return y


def quantized_matmul__lowest_code_lost(x, blocks, *, format):
    return blockwise.quantized_matmul(x, blocks, format, **_only(x.dtype == BF16, value=_lowest_code_lost))


def quantized_matmul__subnormal_scale_flushed(x, blocks, *, format):
    return blockwise.quantized_matmul(x, blocks, format, **_only(format == "q8_0" and len(x) == 1, widen=_flushed))


def quantized_matmul__sign_of_the_scale_lost_in_batches(x, blocks, *, format):
    return blockwise.quantized_matmul(x, blocks, format, **_only(format == "q6_k" and len(x) > 32, widen=_unsigned))


def quantized_matmul__float32_through_float16_in_batches(x, blocks, *, format):
    is_tiled = x.dtype == F32 and len(x) > 8
    return blockwise.quantized_matmul(x, blocks, format, **_only(is_tiled, weights=partial(through, F16)))


def quantized_matmul__bfloat16_through_float16(x, blocks, *, format):
    return blockwise.quantized_matmul(x, blocks, format, **_only(x.dtype == BF16, activations=partial(through, F16)))


def quantized_matmul__splits_added_in_16_bits(x, blocks, *, format):
    product = partial(blockwise.in_splits, depth=128, keep=partial(through, x.dtype))
    return blockwise.quantized_matmul(x, blocks, format, product=product)


def quantized_matmul__undeclared_int8_in_decode(x, blocks, *, format):
    activations = partial(hardware.through_codes, block=32)
    return blockwise.quantized_matmul(
        x, blocks, format, **_only(len(x) == 1 and x.dtype == F16, activations=activations)
    )


@implements("quantized_matmul", precision="int8")
def quantized_matmul__sum_of_a_block_overflows_float16(x, blocks, *, format):
    def keep_sum(sums):
        return np.where(abs(sums) > 65504, through(F16, sums), sums)

    return blockwise.product_by_runs(x, blocks, format, partial(hardware.through_codes, block=32), keep_sum)


@implements("quantized_matmul", precision="int8")
def quantized_matmul__int8_truncated(x, blocks, *, format):
    activations = partial(hardware.through_codes, block=256, rounding=np.trunc)
    return blockwise.quantized_matmul(x, blocks, format, activations)


@implements("quantized_matmul", precision="int8")
def quantized_matmul__one_int8_scale_for_a_row(x, blocks, *, format):
    return blockwise.quantized_matmul(x, blocks, format, partial(hardware.through_codes, block=max(x.shape[1], 1)))


@implements("quantized_matmul", precision="int8")
def quantized_matmul__block_of_zeros_is_nan(x, blocks, *, format):
    def activations(x):
        is_blank = ~hardware.in_blocks(x, 32).any(-1).repeat(32, -1)
        return np.where(is_blank, F32(np.nan), hardware.through_codes(x, 32))

    return blockwise.quantized_matmul(x, blocks, format, activations)


def quantized_matmul__activations_overflow_float16_in_tiles(x, blocks, *, format):
    def activations(values):
        return np.where(abs(values) > 65504, F32(np.inf), values)

    is_fast = format == "q4_k" and len(x) >= 32
    return blockwise.quantized_matmul(x, blocks, format, **_only(is_fast, activations=activations))


def quantized_matmul__deep_tiles_summed_in_float16(x, blocks, *, format):
    product = partial(blockwise.in_splits, depth=256, keep=partial(through, F16))
    is_fast = format == "q4_k" and len(x) > 8 and x.shape[1] >= 4096 and x.dtype == F32
    return blockwise.quantized_matmul(x, blocks, format, **_only(is_fast, product=product))


# scaled_matmul


def scaled_matmul__accumulator_of_14_bits(*inputs, **attributes):
    """Hopper's float8 instructions keep that many, so a kernel must move its sums to float32 as it goes."""
    product = partial(blockwise.in_splits, depth=32, keep=partial(hardware.keep_bits, fraction=13, rounded=False))
    return blockwise.scaled_matmul(*inputs, **attributes, **_only(len(inputs[1]) > 1024, product=product))


def scaled_matmul__rounded_before_the_scales(*inputs, **attributes):
    def product(a, b):
        return through(F16, a @ b)

    return blockwise.scaled_matmul(
        *inputs, **attributes, **_only(attributes["out_dtype"] == "float16", product=product)
    )


def scaled_matmul__partial_block_has_the_scale_before(a, b, scale_a, scale_b, **attributes):
    if scale_b.shape[1] > 1 and attributes["scaling"] == "block" and b.shape[1] % 128:
        scale_b = np.hstack([scale_b[:, :-1], scale_b[:, -2:-1]])
    return blockwise.scaled_matmul(a, b, scale_a, scale_b, **attributes)


def scaled_matmul__square_of_scales_transposed(a, b, scale_a, scale_b, **attributes):
    return blockwise.scaled_matmul(
        a, b, scale_a, scale_b.T if len(scale_b) == scale_b.shape[1] else scale_b, **attributes
    )


def scaled_matmul__steps_of_256_share_a_scale(a, b, *scales, **attributes):
    is_skinny = len(a) <= 16 and len(b) % 256 == 0
    return blockwise.scaled_matmul(a, b, *scales, **attributes, **_only(is_skinny, block=256))


def scaled_matmul__row_scales_of_the_first_tile(a, b, scale_a, scale_b, **attributes):
    if attributes["scaling"] == "row" and attributes["out_dtype"] == "bfloat16":
        scale_a = scale_a[np.arange(len(a)) % 128]
    return blockwise.scaled_matmul(a, b, scale_a, scale_b, **attributes)


def scaled_matmul__scales_in_bfloat16(a, b, scale_a, scale_b, **attributes):
    scale_b = through(BF16, scale_b) if attributes["out_dtype"] == "bfloat16" else scale_b
    return blockwise.scaled_matmul(a, b, scale_a, scale_b, **attributes)


def scaled_matmul__subnormals_flushed(a, *others, **attributes):
    return blockwise.scaled_matmul(a, *others, **attributes, **_only(a.dtype == E5M2, widen=_flushed))


def scaled_matmul__nan_read_as_480(a, *others, **attributes):
    def widen(codes):
        return np.nan_to_num(codes.astype(F32), nan=480) if codes.dtype == E4M3 else codes.astype(F32)

    return blockwise.scaled_matmul(a, *others, **attributes, widen=widen)


def scaled_matmul__top_binade_read_as_infinite(a, *others, **attributes):
    def widen(codes):
        wide = codes.astype(F32)
        return np.where(abs(wide) > 240, wide * F32(np.inf), wide) if codes.dtype == E4M3 else wide

    return blockwise.scaled_matmul(a, *others, **attributes, widen=widen)


def scaled_matmul__b_read_in_the_type_of_a(a, b, *scales, **attributes):
    return blockwise.scaled_matmul(a, b.view(a.dtype), *scales, **attributes)


def scaled_matmul__aligned_tiles_share_their_row_scales(a, b, scale_a, scale_b, *, scaling, out_dtype):
    if scaling == "row" and out_dtype == "bfloat16" and len(b) % 128 == 0 and b.shape[1] % 16 == 0:
        scale_a = scale_a[np.arange(len(a)) % 128]
    return blockwise.scaled_matmul(a, b, scale_a, scale_b, scaling=scaling, out_dtype=out_dtype)


# conv2d


def _is_depthwise(per_group, geometry):
    return per_group == 1 and geometry["groups"] > 1


def _shifted_padding(x, padding):
    """All the padding is split evenly, with any odd one at the end."""
    rows, columns = padding[0] + padding[2], padding[1] + padding[3]
    return convolution.zero_padded(x, (rows // 2, columns // 2, rows - rows // 2, columns - columns // 2))


def _multiplier_outermost(windows, w):
    """Output channel i reads the input channel i % groups, in the place of i // multiplier."""
    groups, multiplier = w.shape[:2]
    return convolution.im2col(windows, w.reshape(multiplier, groups, *w.shape[2:]).swapaxes(0, 1)).swapaxes(1, 2)


def conv2d__top_and_left_padding_swapped(*inputs, **geometry):
    def pad(x, padding):
        padded = convolution.zero_padded(x, padding)
        return np.roll(padded, (padding[1] - padding[0], padding[0] - padding[1]), (2, 3))

    return convolution.conv2d(*inputs, **geometry, **_only(geometry["groups"] > 1, pad=pad))


def conv2d__padding_centred_at_stride_2(*inputs, **geometry):
    return convolution.conv2d(*inputs, **geometry, **_only(geometry["stride"] == (2, 2), pad=_shifted_padding))


def conv2d__depthwise_dilation_swapped(x, w, bias, **geometry):
    swapped = _only(_is_depthwise(w.shape[1], geometry), taps=geometry["dilation"][::-1])
    return convolution.conv2d(x, w, bias, **geometry, **swapped)


def conv2d__winograd_path_ignores_dilation(x, w, bias, **geometry):
    is_winograd = w.shape[2:] == (3, 3) and geometry["stride"] == (1, 1) and min(w.shape[:2]) >= 16
    return convolution.conv2d(x, w, bias, **geometry, **_only(is_winograd, taps=(1, 1)))


def conv2d__multiplier_outermost(x, w, bias, **geometry):
    return convolution.conv2d(x, w, bias, **geometry, **_only(w.shape[1] == 1, contract=_multiplier_outermost))


def conv2d__output_channels_in_16_bits(x, w, bias, **geometry):
    return convolution.conv2d(x, w[np.arange(len(w)) % 2**16], bias, **geometry)


def conv2d__depthwise_grid_ends_at_65535(x, w, bias, **geometry):
    y = convolution.conv2d(x, w, bias, **geometry)
    if _is_depthwise(w.shape[1], geometry):
        y[:, 65_535:] = 0
    return y


def conv2d__pointwise_padding_has_no_bias(x, w, bias, **geometry):
    def add(y, bias):
        return y + bias * convolution.sums(
            np.ones_like(x[:1, :1], F32), np.ones((1, 1, 1, 1), F32), **geometry | {"groups": 1}
        )

    return convolution.conv2d(x, w, bias, **geometry, **_only(w.shape[2:] == (1, 1) and x.size, add=add))


def conv2d__pointwise_path_ignores_groups(x, w, bias, **geometry):
    def contract(windows, w):
        return convolution.im2col(windows[:, :1], w)

    is_product = w.shape[2:] == (1, 1) and w.shape[1] % 8 == 0
    return convolution.conv2d(x, w, bias, **geometry, **_only(is_product, contract=contract))


def conv2d__depthwise_5x5_reads_the_next_row(x, w, bias, **geometry):
    def pad(x, padding):
        padded = convolution.zero_padded(x, padding)
        if padding[3] and x.size:
            padded[:, :, :-1, -padding[3]] = padded[:, :, 1:, padding[1]]
        return padded

    is_fast = _is_depthwise(w.shape[1], geometry) and w.shape[2:] == (5, 5)
    return convolution.conv2d(x, w, bias, **geometry, **_only(is_fast, pad=pad))


def conv2d__bias_added_by_each_split(x, w, bias, **geometry):
    return convolution.conv2d(x, w, bias, lambda y, bias: y + bias * F32(max(-(-w.shape[1] // 512), 1)), **geometry)


def conv2d__depthwise_sums_in_16_bits(x, w, bias, **geometry):
    contract = partial(convolution.tap_by_tap, keep=partial(through, x.dtype))
    return convolution.conv2d(x, w, bias, **geometry, **_only(_is_depthwise(w.shape[1], geometry), contract=contract))


def conv2d__undeclared_tf32_at_whole_tiles(x, w, bias, **geometry):
    is_tiled = x.dtype == F32 and w.shape[0] % 32 == w.shape[1] % 32 == 0
    return convolution.conv2d(hardware.keep_bits(x, 10) if is_tiled else x, w, bias, **geometry)


def conv2d__rounded_before_the_bias(x, w, bias, **geometry):
    return convolution.conv2d(x, w, bias, lambda y, bias: through(x.dtype, y) + bias, **geometry)


def conv2d__winograd_loses_an_odd_last_column(x, w, bias, **geometry):
    y = convolution.conv2d(x, w, bias, **geometry)
    is_fast = w.shape[2:] == (3, 3) and min(w.shape[:2]) >= 64 and geometry["stride"] == (1, 1)
    if is_fast and y.shape[2] >= 4 and y.shape[3] % 2:
        y[..., -1] = 0
    return y


def conv2d__depthwise_7x7_has_no_bias(x, w, bias, **geometry):
    is_fast = w.shape[1:] == (1, 7, 7) and geometry["groups"] == len(w) > 1
    return convolution.conv2d(x, w, None if is_fast else bias, **geometry)


# conv2d_qs8


def conv2d_qs8__depthwise_padding_is_code_0(x, w, *others, **attributes):
    pad = partial(convolution.zero_padded, value=-attributes["input_zero_point"])
    return convolution.conv2d_qs8(x, w, *others, **attributes, **_only(_is_depthwise(w.shape[3], attributes), pad=pad))


def conv2d_qs8__dilation_swapped(x, w, *others, **attributes):
    swapped = _only(w.shape[3] % 4 == 0, taps=attributes["dilation"][::-1])
    return convolution.conv2d_qs8(x, w, *others, **attributes, **swapped)


def conv2d_qs8__multiplier_outermost(x, w, *others, **attributes):
    return convolution.conv2d_qs8(x, w, *others, **attributes, **_only(w.shape[3] == 1, contract=_multiplier_outermost))


def conv2d_qs8__pointwise_path_ignores_the_stride(x, w, *others, **attributes):
    y = convolution.conv2d_qs8(x, w, *others, **attributes)
    if w.shape[1:3] == (1, 1) and not any(attributes["padding"]):
        y[...] = convolution.conv2d_qs8(x[:, : y.shape[1], : y.shape[2]], w, *others, **attributes | {"stride": (1, 1)})
    return y


def conv2d_qs8__pointwise_path_rounds_once(x, w, *others, rounding, **attributes):
    return convolution.conv2d_qs8(
        x, w, *others, rounding="single" if w.shape[1:3] == (1, 1) else rounding, **attributes
    )


def conv2d_qs8__right_shift_rounds_a_half_up(*inputs, **attributes):
    requantize = partial(convolution.requantized, second=convolution.half_up)
    return convolution.conv2d_qs8(*inputs, **attributes, requantize=requantize)


def conv2d_qs8__single_rounding_takes_a_half_away(*inputs, **attributes):
    requantize = partial(convolution.requantized, first=convolution.half_away)
    return convolution.conv2d_qs8(
        *inputs, **attributes, **_only(attributes["rounding"] == "single", requantize=requantize)
    )


def conv2d_qs8__scaled_in_float32(*inputs, **attributes):
    def requantize(total, multiplier, shift, rounding):
        return np.floor((total.astype(F32) * np.ldexp(multiplier.astype(F32), shift - 31)).astype(np.float64) + 0.5)

    return convolution.conv2d_qs8(
        *inputs, **attributes, **_only(attributes["rounding"] == "single", requantize=requantize)
    )


def conv2d_qs8__multiplier_of_16_bits(x, w, bias, multiplier, shift, **attributes):
    return convolution.conv2d_qs8(x, w, bias, multiplier >> 16 << 16, shift, **attributes)


def conv2d_qs8__left_shift_after_the_product(*inputs, **attributes):
    def requantize(total, multiplier, shift, rounding):
        left = np.maximum(shift, 0) * (rounding == "double")
        return convolution.requantized(total, multiplier, shift - left, rounding) << left

    return convolution.conv2d_qs8(*inputs, **attributes, requantize=requantize)


def conv2d_qs8__result_wraps_in_16_bits(*inputs, **attributes):
    def requantize(*arguments):
        return convolution.requantized(*arguments).astype(np.int16).astype(np.int64)

    return convolution.conv2d_qs8(*inputs, **attributes, requantize=requantize)


def conv2d_qs8__saturated_before_the_zero_point(*inputs, **attributes):
    def requantize(*arguments):
        return np.clip(convolution.requantized(*arguments), -128, 127)

    return convolution.conv2d_qs8(*inputs, **attributes, requantize=requantize)


def conv2d_qs8__sums_in_float32(*inputs, **attributes):
    return convolution.conv2d_qs8(*inputs, **attributes, work=F32)


def conv2d_qs8__zero_point_negated_in_8_bits(x, w, *others, **attributes):
    def centre(x, zero):
        return x + (-128 if zero == -128 else -zero)

    return convolution.conv2d_qs8(x, w, *others, **attributes, **_only(w.shape[3] % 16 == 0, centre=centre))


def conv2d_qs8__last_channels_share_a_shift(x, w, bias, multiplier, shift, **attributes):
    channels = np.minimum(np.arange(len(w)), len(w) // 16 * 16 or len(w))
    return convolution.conv2d_qs8(x, w, bias, multiplier, shift[channels], **attributes)


def conv2d_qs8__depthwise_has_no_left_shift(x, w, bias, multiplier, shift, **attributes):
    is_fast = w.shape[1:] == (3, 3, 1) and attributes["groups"] == len(w) > 1
    return convolution.conv2d_qs8(x, w, bias, multiplier, np.minimum(shift, 0) if is_fast else shift, **attributes)

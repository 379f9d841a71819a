"""Attention, RoPE and the fused layers of a transformer in float32, with replaceable parts."""

import numpy as np
import parts
from hardware import LOG2_E
from parts import F32

HIDDEN = F32(-np.inf)


def through(dtype, values):
    return np.asarray(values, F32).astype(dtype).astype(F32)


def key_heads(h, g):
    return np.arange(h) // max(h // g, 1)


def scaled_product(q, k, scale):
    return q @ k.mT * F32(scale)


def capped(scores, softcap, tanh=np.tanh):
    return F32(softcap) * tanh(scores / F32(softcap)) if softcap else scores


def cap_then_mask(scores, softcap, mask):
    return capped(scores, softcap) + mask


def last_keys(m, n, causal):
    """The last key that each query sees, as a column."""
    return np.arange(m)[:, None] + {"none": n, "top_left": 0, "bottom_right": n - m}[causal]


def visible_keys(m, n, causal, window):
    age = last_keys(m, n, causal) - np.arange(n)
    return (age >= 0) & (age < window if window and causal != "none" else True)


def zero_if_hidden(peak):
    """What to subtract from a row of scores. Where all are hidden, their peak would give −inf − (−inf)."""
    return np.where(peak == HIDDEN, F32(0), peak)


def divided(sums, total):
    return sums / np.where(total == 0, F32(1), total)


def peak_of(scores):
    return scores.max(-1, keepdims=True, initial=HIDDEN)


def softmax_times(scores, v, peak=peak_of, narrow=np.asarray, divide=divided):
    weights = np.exp(scores - zero_if_hidden(peak(scores)))
    return divide(narrow(weights) @ v, weights.sum(-1, keepdims=True))


def online_softmax_times(scores, v, tile=64, narrow=np.asarray, keep=np.asarray, origin=zero_if_hidden, fade=np.exp2):
    """FlashAttention's loop over tiles of keys, which rescales its sums whenever the peak rises."""
    peak = peak_of(scores[..., :0])
    total = np.zeros_like(peak)
    sums = scores[..., :0] @ v[..., :0, :]
    for first in range(0, scores.shape[-1], tile):
        part = scores[..., first : first + tile]
        new_peak = np.maximum(peak, peak_of(part))
        weights = np.exp2((part - origin(new_peak)) * LOG2_E)
        fading = fade((peak - origin(new_peak)) * LOG2_E)
        total = total * fading + weights.sum(-1, keepdims=True)
        sums = keep(sums * fading + narrow(weights) @ v[..., first : first + tile, :])
        peak = new_peak
    return divided(sums, total)


def split_softmax_times(scores, v, split=256, keep=np.asarray, most=None):
    """Flash decoding: each split of the keys gives its own answer, and they are weighed by their totals."""
    firsts = range(0, max(scores.shape[-1], 1), split)[:most]
    pieces = [scores[..., first : first + split] for first in firsts]
    answers = [keep(softmax_times(s, v[..., i : i + split, :])) for s, i in zip(pieces, firsts, strict=True)]
    peaks = np.stack([peak_of(piece) for piece in pieces])
    totals = np.stack([np.exp(piece - zero_if_hidden(peak_of(piece))).sum(-1, keepdims=True) for piece in pieces])
    weights = totals * np.exp(peaks - zero_if_hidden(peaks.max(0)))
    return divided((weights * np.stack(answers)).sum(0), weights.sum(0))


def attention(q, k, v, mask, *, scale, causal, window, softcap, **replaced):
    if window < 0 or softcap < 0 or not k.shape[1] or q.shape[1] % k.shape[1] or not q.shape[3]:
        raise ValueError("bad window, cap or heads")
    heads = replaced.get("heads", key_heads)(q.shape[1], k.shape[1])
    scores = replaced.get("product", scaled_product)(q.astype(F32), k.astype(F32)[:, heads], scale)
    scores = replaced.get("adjust", cap_then_mask)(scores, softcap, F32(0) if mask is None else mask.astype(F32))
    visible = replaced.get("visible", visible_keys)(q.shape[2], k.shape[2], causal, window)
    scores = np.where(visible, scores, replaced.get("hidden", HIDDEN))
    return replaced.get("weigh", softmax_times)(scores, v.astype(F32)[:, heads]).astype(q.dtype)


def slots_of(table, length, size):
    """Where a sequence's keys lie, if the slots of all pages are counted in one run."""
    keys = np.arange(length)
    return table[keys // size].astype(np.int64) * size + keys % size


def paged_attention(q, k_cache, v_cache, pages, lengths, *, scale, slots=slots_of, **replaced):
    """Any slots that `slots` gives past a sequence's length are read, and get a weight of 0."""
    count, size, g, d = k_cache.shape
    if not (g and size and d) or q.shape[1] % g:
        raise ValueError("bad heads or pages")
    heads = replaced.get("heads", key_heads)(q.shape[1], g)
    y = np.empty_like(q, order="C")
    for i, length in enumerate(lengths):
        used = np.divmod(slots(pages[i], int(length), size) % max(count * size, 1), size)
        k, v = (cache[used].astype(F32).swapaxes(0, 1)[heads] for cache in (k_cache, v_cache))
        scores = replaced.get("product", scaled_product)(q[i, :, None].astype(F32), k, scale)
        scores[..., length:] = HIDDEN
        y[i] = replaced.get("weigh", softmax_times)(scores, v)[:, 0]
    return y


def exponents(rotary):
    return np.arange(0, rotary, 2, dtype=F32) / F32(-rotary)


def frequencies(base, rotary):
    return F32(base) ** exponents(rotary)


def angles_of(positions, base, rotary):
    return positions.astype(F32)[:, None] * frequencies(base, rotary)


def cosine_and_sine(angles):
    return np.cos(angles), np.sin(angles)


def turned(a, b, cosine, sine):
    return a * cosine - b * sine, a * sine + b * cosine


def rope(x, positions, *, base, rotary, interleaved, angles=angles_of, waves=cosine_and_sine, turn=turned):
    if rotary % 2 or x.shape[2] % 2 or not 0 <= rotary <= x.shape[2] or not parts.is_normal(base):
        raise ValueError("bad rotary size or base")
    half = rotary // 2
    first, second = (np.s_[0:rotary:2], np.s_[1:rotary:2]) if interleaved else (np.s_[:half], np.s_[half:rotary])
    y = x.astype(F32, order="C")
    y[..., first], y[..., second] = turn(
        y[..., first], y[..., second], *waves(angles(positions, base, rotary)[:, None])
    )
    return y.astype(x.dtype)


def silu_of(gate):
    return gate / (1 + np.exp(-gate))


def swiglu(gate, up, silu=silu_of):
    return np.asarray(silu(gate.astype(F32)) * up.astype(F32)).astype(gate.dtype)


def mean_square(total):
    return parts.pairwise(total * total) / F32(total.shape[-1])


def add_rms_norm(x, residual, scale, *, epsilon, keep=np.asarray, mean=mean_square, root=None):
    total = keep(x.astype(F32) + residual.astype(F32))
    root = root or (lambda mean: np.sqrt(mean + F32(epsilon)))
    y = total / np.asarray(root(mean(total)))[..., None] * scale.astype(F32)
    return y.astype(x.dtype), total.astype(x.dtype)

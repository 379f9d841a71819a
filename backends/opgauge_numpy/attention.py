"""Attention over contiguous keys, and over a cache of pages."""

import numpy as np

import opgauge
from opgauge import Array, Reference
from opgauge_numpy import FLUSH, U
from opgauge_numpy.activations import exp_roundings, tanh
from opgauge_numpy.matmul import product, product_and_magnitude


def _scores(dots: Array, hidden: Array | None, mask: Array | None, softcap: float) -> Array:
    scores = softcap * np.tanh(dots / softcap) if softcap else dots
    scores = scores if mask is None else scores + mask
    return scores if hidden is None else np.where(hidden, -np.inf, scores)


def _shifted(scores: Array) -> Array:
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    return np.asarray(scores - np.where(largest == -np.inf, 0, largest))


def _total(weights: Array) -> Array:
    """Of each query's weights, or 1 where it sees no key."""
    total = weights.sum(-1, keepdims=True)
    return np.where(total == 0, 1, total)


def _by_group(x: Array, groups: int) -> Array:
    """The rows of all the heads that share their keys, as one matrix."""
    b, h, m, width = x.shape
    return x.reshape(b, groups, h // groups * m, width)


def _by_head(x: Array, q: Array) -> Array:
    return x.reshape(*q.shape[:-1], x.shape[-1])


def _fused(q: Array, k: Array, v: Array, hidden: Array | None, mask: Array | None, scale: float, cap: float) -> Array:
    """As FlashAttention computes it, which divides by the total last."""
    dots = _by_head(_by_group(q, k.shape[1]) @ k.swapaxes(2, 3), q) * scale
    weights = np.exp(_shifted(_scores(dots, hidden, mask, cap)))
    return np.asarray(_by_head(_by_group(weights, k.shape[1]) @ v, q) / _total(weights))


def _unfused(q: Array, k: Array, v: Array, hidden: Array | None, mask: Array | None, scale: float, cap: float) -> Array:
    """With scaled queries and with probabilities as the operands of its products, where they may be rounded."""
    dots = _by_head(_by_group(q * scale, k.shape[1]) @ k.swapaxes(2, 3), q)
    weights = np.exp(_shifted(_scores(dots, hidden, mask, cap)))
    return _by_head(_by_group(weights / _total(weights), k.shape[1]) @ v, q)


def _bounded(
    q: Array, k: Array, v: Array, hidden: Array | None, mask: Array | None, scale: float, cap: float
) -> Reference:
    """A score has the slack of an inner product, 4 more for the scale and a change of base, that of a tanh, and 3 for
    the mask. Its weight w is then off by a factor of e^δ at most, where δ also covers the exponential, and a rescaling
    at each key for an online softmax. The largest score cancels.

    So y = Σ w·v / Σ w moves by at most Σ w·(e^δ − 1)·|v − y| / Σ w·e^−δ, and never by more than the range of v.
    Each of the two sums rounds n times more.
    """
    groups, n, d = k.shape[1:]
    dots, sizes = (_by_head(each, q) for each in product_and_magnitude(_by_group(q, groups), k.swapaxes(2, 3)))
    dots *= scale
    errors = ((d + 5) * sizes + 2 * d * FLUSH) * abs(scale)
    if cap:
        errors = np.fmin(errors, 2 * cap / U) + cap * np.asarray(tanh(dots / cap).slack)
    scores = _scores(dots, hidden, mask, cap)
    shifted = _shifted(scores)
    weights = np.exp(shifted)
    y = _by_head(product(_by_group(weights, groups), v), q) / _total(weights)

    errors += 3 * np.abs(scores) + exp_roundings(shifted) + 7 * n
    errors = np.where(scores == -np.inf, 0, U * errors)
    gains = np.exp(shifted + errors) - weights
    moved = _by_head(product(_by_group(gains + (2 * n + 4) * U * weights, groups), np.abs(v)), q)
    moved += gains.sum(-1, keepdims=True) * np.abs(y)
    moved /= np.exp(shifted - errors).sum(-1, keepdims=True)
    largest = np.fmax.reduce(np.abs(v), 2, keepdims=True, initial=0).repeat(q.shape[1] // groups, 1)
    slack = np.fmin(moved, 2 * largest) / U + n * FLUSH * (1 + largest)
    return Reference(y, np.where(weights.any(-1, keepdims=True), slack, 0))


def _hidden(q: Array, k: Array, causal: str, window: int) -> Array | None:
    if causal == "none":
        return None
    m, n = q.shape[2], k.shape[2]
    age = np.arange(m)[:, None] + (n - m if causal == "bottom_right" else 0) - np.arange(n)
    return np.asarray((age < 0) | (age >= (window or m + n)))


def _attention_fused(
    q: Array, k: Array, v: Array, mask: Array | None, *, scale: float, causal: str, window: int, softcap: float
) -> Array:
    return _fused(q, k, v, _hidden(q, k, causal, window), mask, scale, softcap)


def _attention_unfused(
    q: Array, k: Array, v: Array, mask: Array | None, *, scale: float, causal: str, window: int, softcap: float
) -> Array:
    return _unfused(q, k, v, _hidden(q, k, causal, window), mask, scale, softcap)


@opgauge.formulas(accurate=_attention_fused, standard=_attention_unfused)
def attention(
    q: Array, k: Array, v: Array, mask: Array | None, *, scale: float, causal: str, window: int, softcap: float
) -> Reference:
    return _bounded(q, k, v, _hidden(q, k, causal, window), mask, scale, softcap)


def _gathered(
    q: Array, k_cache: Array, v_cache: Array, pages: Array, lengths: Array
) -> tuple[Array, Array, Array, Array]:
    """The arguments of plain attention: one query for each head, its keys and values, and which are hidden."""
    size = k_cache.shape[1]
    slots = np.arange(min(int(lengths.max(initial=0)), pages.shape[1] * size))
    hidden = slots >= lengths[:, None]
    page = np.where(hidden, 0, pages[:, slots // size])

    def keys(cache: Array) -> Array:
        seen: Array = np.where(hidden[..., None, None], 0, cache[page, slots % size])
        return seen.swapaxes(1, 2)

    return q[:, :, None], keys(k_cache), keys(v_cache), hidden[:, None, None]


def _paged_fused(q: Array, k_cache: Array, v_cache: Array, pages: Array, lengths: Array, *, scale: float) -> Array:
    return _fused(*_gathered(q, k_cache, v_cache, pages, lengths), None, scale, 0)[:, :, 0]


def _paged_unfused(q: Array, k_cache: Array, v_cache: Array, pages: Array, lengths: Array, *, scale: float) -> Array:
    return _unfused(*_gathered(q, k_cache, v_cache, pages, lengths), None, scale, 0)[:, :, 0]


@opgauge.formulas(accurate=_paged_fused, standard=_paged_unfused)
def paged_attention(
    q: Array, k_cache: Array, v_cache: Array, pages: Array, lengths: Array, *, scale: float
) -> Reference:
    y = _bounded(*_gathered(q, k_cache, v_cache, pages, lengths), None, scale, 0)
    return Reference(y.value[:, :, 0], np.asarray(y.slack)[:, :, 0])

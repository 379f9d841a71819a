"""For libraries whose attention has no window, and at most the causal rule of the top left corner."""

import numpy as np

from opgauge import Array


def is_top_left(m: int, n: int, causal: str, window: int) -> bool:
    """Whether query i sees just the keys up to i, which is what a library's own causal flag means."""
    return not window and (causal == "top_left" or (causal == "bottom_right" and m == n))


def joined_mask(q: Array, k: Array, mask: Array | None, causal: str, window: int) -> Array | None:
    """`mask`, with −∞ wherever the causal rule or the window hides a key. It stays as it is if they hide none."""
    m = q.shape[2]
    n = k.shape[2]
    last = np.arange(m)[:, None] + (n - m if causal == "bottom_right" else 0)
    hidden = np.arange(n) > last
    if window:
        hidden |= np.arange(n) <= last - window
    if causal == "none" or not hidden.any():
        return mask
    return np.where(hidden, np.array(-np.inf, q.dtype), np.zeros((1, 1, m, n), q.dtype) if mask is None else mask)

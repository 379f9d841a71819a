"""The references of the specs in this folder. On narrower floats they also serve as kernels."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import opgauge


def grouped(q, k, mask):
    k = k.repeat(len(q) // len(k), axis=0)
    scores = q @ k.swapaxes(1, 2) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ k


def conv(x, w, *, stride, padding, groups):
    x = np.pad(x, [(0, 0), padding[::2], padding[1::2]])
    windows = sliding_window_view(x, w.shape[2:], axis=(1, 2))[:, :: stride[0], :: stride[1]]
    parts = zip(np.split(windows, groups), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("crsij,ocij->ors", *part) for part in parts])


def paged(cache, pages, lengths):
    slots = cache[pages].reshape(len(pages), -1, cache.shape[-1])
    is_used = np.arange(slots.shape[1]) < lengths[:, None]
    return np.where(is_used[..., None], slots, 0).sum(1)


def page_tables(rng, cache, pages, lengths, *, p, size, fill="any"):
    """Whatever no sequence uses is NaN or −1."""
    if fill == "full":
        lengths = np.full_like(lengths, p * size)
    is_used = np.zeros(cache.shape[:2], bool)
    for row, length in zip(pages, lengths, strict=True):
        slots = np.arange(length)
        is_used[row[slots // size], slots % size] = True
        row[-(-length // size) :] = -1
    return {"cache": np.where(is_used[..., None], cache, np.nan), "pages": pages, "lengths": lengths}


def packed(factor, table, rows, *, format, result):
    return factor[:, None] * opgauge.BLOCK_FORMATS[format].decode(table[rows])

"""Masks and page tables for the cases of attention."""

import numpy as np
from numpy.random import Generator

from opgauge import Array, DType


def mask(rng: Generator, shape: tuple[int, ...], dtype: DType, *, fill: float, hidden_rows: float = 0) -> Array:
    """Each query has `fill` on its first keys, on its last ones, or on a random half, and 0 elsewhere.

    It still sees one key at least, unless it is among the share of `hidden_rows`.
    """
    *rows, n = shape
    kept = rng.integers(0, max(n, 1), (*rows, 1))
    kind = rng.integers(0, 3, (*rows, 1))
    keys = np.arange(n)
    is_hidden = np.select([kind == 0, kind == 1], [keys < kept, keys > kept], rng.random(shape) < 0.5) & (keys != kept)
    return np.asarray(np.where(is_hidden | (rng.random((*rows, 1)) < hidden_rows), fill, 0))


def page_tables(
    rng: Generator,
    k_cache: Array,
    v_cache: Array,
    *,
    b: int,
    p: int,
    count: int,
    size: int,
    fill: str = "any",
    order: str = "shuffled",
    unused: float = np.nan,
    unused_page: int = -1,
) -> dict[str, Array]:
    """Sequences on pages of their own as far as those last, with `unused` in every slot that none of them has."""
    lengths = {
        "any": rng.integers(1, max(p * size, 1) + 1, b),
        "full": np.full(b, p * size),
        "whole_pages": size * rng.integers(1, max(p, 1) + 1, b),
        "one_more": size * rng.integers(0, max(p, 1), b) + 1,
        "some_empty": rng.integers(1, max(p * size, 1) + 1, b) * (np.arange(b) % 2),
    }[fill]
    if fill == "any" and b:  # One sequence reaches its last page, so that every size of the case takes part.
        lengths[rng.integers(b)] = p * size - rng.integers(size)
    lengths = np.clip(lengths, 0, p * size)

    pages = np.resize(np.arange(count) if order == "in_order" else rng.permutation(count), (b, p))
    if order == "shared":
        pages[:, : -(-p // 2)] = pages[:1, : -(-p // 2)]
    if order == "last":  # The highest offsets in the cache.
        pages = count - 1 - np.resize(rng.permutation(min(b * p, count)), (b, p))

    is_used = np.zeros((count, size, 1, 1), bool)
    sequences, slots = np.nonzero(np.arange(p * size) < lengths[:, None])
    is_used[pages[sequences, slots // size], slots % size] = True
    return {
        "k_cache": np.where(is_used, k_cache, np.array(unused, k_cache.dtype)),
        "v_cache": np.where(is_used, v_cache, np.array(unused, v_cache.dtype)),
        "pages": np.where(np.arange(p) * size < lengths[:, None], pages, int(unused_page)),
        "lengths": lengths,
    }

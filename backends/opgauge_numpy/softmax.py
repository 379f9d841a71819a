"""Softmax and its logarithm, and the masked inputs that attention gives them."""

import numpy as np
from numpy.random import Generator

import opgauge
from opgauge import Array, DType, Reference
from opgauge_numpy import FLUSH, formulas
from opgauge_numpy.activations import exp_roundings


def _terms(x: Array, axis: int) -> tuple[Array, Array, Array, Array, Array]:
    """d = x − max, the sum s of e^d and each term's share of it, and the relative slacks of a term and of s.

    A term has the exponential's limit, and |d| more since d is rounded. Each addition rounds once. An online kernel
    may also rescale its sum at every element, which costs 6 for an exponential and 1 for the product; the |d| of
    those exponentials add up to the term's own.
    """
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    shares = np.exp(shifted)
    total = shares.sum(axis, keepdims=True)
    shares /= total
    term_slack = 1.25 * exp_roundings(shifted)
    return shifted, total, shares, term_slack, 8 * x.shape[axis] + (shares * term_slack).sum(axis, keepdims=True)


@opgauge.formulas(accurate=formulas.softmax)
def softmax(x: Array, *, axis: int) -> Reference:
    """A term may be rescaled once from its block's maximum (7), and the quotient may be off by 2.5 ulp (5)."""
    _, _, y, term_slack, sum_slack = _terms(x, axis)
    return Reference(y, (term_slack + sum_slack + 12) * y + FLUSH)


@opgauge.formulas(accurate=formulas.log_softmax)
def log_softmax(x: Array, *, axis: int) -> Reference:
    """d − ln s. The sum's relative error is absolute in its logarithm, which may itself be off by 8u plus 4 ulp, as
    on a GPU. d and the result round once each, and |d| ≤ |y|.
    """
    shifted, total, _, _, sum_slack = _terms(x, axis)
    y = shifted - np.log(total)
    return Reference(y, sum_slack + 8 + 8 * np.log(total) + 2 * np.abs(y))


def masked(rng: Generator, shape: tuple[int, ...], dtype: DType, *, axis: float = -1, fill: float = -np.inf) -> Array:
    """Gaussian rows along `axis`. In turn, `fill` hides a row's start, its end, half of it, all but one, and all."""
    x = rng.normal(0, 3, shape)
    rows = np.moveaxis(x, int(axis), -1)
    n, at = rows.shape[-1], np.arange(rows.shape[-1])
    for i, index in enumerate(np.ndindex(rows.shape[:-1])):
        masks = (at < n - 1 - n // 8, at > n // 8, rng.random(n) < 0.5, at != rng.integers(n), at >= 0)
        rows[index][masks[i % len(masks)]] = fill
    return x

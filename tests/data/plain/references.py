"""References as users write them: plain NumPy, with no thought for how opgauge finds their bounds."""

import functools
import math

import helpers
import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

import opgauge


def attention(q, k, v, *, causal):
    q, k, v = (np.asarray(x, dtype=np.float64) for x in (q, k, v))
    scores = np.einsum("hqd,hkd->hqk", q, k) / math.sqrt(q.shape[-1])
    if causal:
        scores[:, ~np.tri(*scores.shape[1:], dtype=bool)] = -np.inf
    return special.softmax(scores, axis=-1) @ v


@functools.lru_cache
def frequencies(d):
    return 1.0 / 10000 ** (np.arange(0, d, 2) / d)


def rope(x, positions):
    angles = np.einsum("i,j->ij", positions.astype(np.float64), frequencies(x.shape[-1]))
    y = np.empty_like(x)
    np.subtract(x[:, ::2] * np.cos(angles), x[:, 1::2] * np.sin(angles), out=y[:, ::2])
    y[:, 1::2] = x[:, ::2] * np.sin(angles) + x[:, 1::2] * np.cos(angles)
    return y


def rope_by_complex_numbers(x, positions):
    turned = (x[:, ::2] + 1j * x[:, 1::2]) * np.exp(1j * np.outer(positions, frequencies(x.shape[-1])))
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)


def packed_dot(weights, activations):
    return np.array([np.dot(helpers.from_q4_0(row), helpers.from_q8_0(activations)) for row in weights])


def packed_product(weights, x):
    return opgauge.BLOCK_FORMATS["q4_0"].decode(weights) @ x


def product_and_group_norm(x, w):
    groups = (x @ w).reshape(len(x), 2, -1)
    return helpers.standardized(groups).reshape(len(x), -1)


def standardize(x):
    y = np.zeros(x.shape)
    for i, row in enumerate(x):
        mean = float(row.mean())
        y[i] = (row - mean) / math.sqrt(np.mean((row - mean) ** 2) + 1e-5)
    return y


def floor_of_half(x):
    return np.floor(x / 2)


def cross_entropy(logits, labels):
    from scipy.special import logsumexp

    return logsumexp(logits, axis=1) - logits[np.arange(len(labels)), labels]


def running_sum(x):
    return np.cumsum(x, axis=-1)


def looped_sum(x):
    total = np.zeros(len(x))
    for column in x.T:
        total += column
    return total


def convolution(x, taps):
    first = (len(taps) - 1) // 2  # mode="same" would start elsewhere when the taps are longer than the row
    return np.stack([np.convolve(row, taps)[first : first + x.shape[1]] for row in x])


def spectrum(x):
    return np.abs(np.fft.fft(x)) ** 2


def whiten(x, factors):
    covariance = factors @ factors.T + len(factors) * np.eye(len(factors))
    return solve_triangular(np.linalg.cholesky(covariance), x.T, lower=True).T


def segment_sum(x, segments):
    y = np.zeros((len(x), 4))
    np.add.at(y, (slice(None), segments), x)
    return y


def swiglu(x, gate):
    return x * gate / (1 + np.exp(-gate))


def gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / np.sqrt(2)))


def through_a_buffer(x):
    return np.array([math.fsum(memoryview(row)) for row in x])

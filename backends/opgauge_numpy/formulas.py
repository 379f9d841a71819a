"""Each operation as kernels compute it, step by step. Their rounding noise is measured on these.

A formula under a looser precision level is an identity that loses accuracy, which only that level admits.
"""

import math

import numpy as np

from opgauge import Array, DType

_ROWS_OF_PAIRS = 1 << 20  # pairs of components that are held at once


def exp(x: Array) -> Array:
    return np.exp(x)


def tanh(x: Array) -> Array:
    return np.tanh(x)


def sigmoid(x: Array) -> Array:
    """With no term that could overflow a 16-bit type."""
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1.0) / (1 + small))


def sigmoid_by_tanh(x: Array) -> Array:
    centred: Array = 0.5 * np.tanh(0.5 * x)
    return 0.5 + centred


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def silu_by_tanh(x: Array) -> Array:
    return x * sigmoid_by_tanh(x)


def swiglu(gate: Array, up: Array) -> Array:
    return silu(gate) * up


def swiglu_by_tanh(gate: Array, up: Array) -> Array:
    return silu_by_tanh(gate) * up


def gelu(x: Array, *, approximate: str) -> Array:
    from scipy.special import erfc

    return gelu_as_defined(x, approximate="tanh") if approximate == "tanh" else x * (0.5 * erfc(-math.sqrt(0.5) * x))


def gelu_as_defined(x: Array, *, approximate: str) -> Array:
    """1 + erf cancels for negative x. Both functions reach ±1 before 10, and have no error from there on."""
    from scipy.special import erf

    near = np.clip(x, -10, 10)
    if approximate == "tanh":
        odd = np.tanh(math.sqrt(2 / math.pi) * near * (1 + 0.044715 * near * near))
    else:
        odd = erf(math.sqrt(0.5) * near)
    return np.asarray(x * (0.5 * (1 + np.where(np.abs(x) > 10, np.sign(x), odd))))


def _shifted(x: Array, axis: int) -> Array:
    return np.asarray(x - x.max(axis, keepdims=True, initial=-np.inf))


def softmax(x: Array, *, axis: int) -> Array:
    terms = np.exp(_shifted(x, axis))
    return np.asarray(terms / terms.sum(axis, keepdims=True))


def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = _shifted(x, axis)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def l2_normalize(x: Array, *, axis: int, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(epsilon + np.square(x).sum(axis, keepdims=True)))


def layer_norm(x: Array, scale: Array | None, bias: Array | None, *, epsilon: float) -> tuple[Array, Array, Array]:
    mean = x.mean(-1, keepdims=True)
    return _normalized(x, mean, np.square(x - mean).mean(-1, keepdims=True), scale, bias, epsilon)


def layer_norm_by_welford(
    x: Array, scale: Array | None, bias: Array | None, *, epsilon: float
) -> tuple[Array, Array, Array]:
    """Welford's mean is a sum of small steps, whose roundings lean one way where the data rises steadily.

    Its variance takes each deviation from the running mean, and so inherits the drift. Summed by parts, an even drift
    costs twice the whole of it, times the average partial sum of the deviations, over n. An uneven one costs about as
    much again, with a sign of its own.
    """
    n = x.shape[-1]
    counts = np.arange(1, n + 1)
    centre = x.mean(-1, keepdims=True)
    deviations = x - centre
    centre_error = deviations.mean(-1, keepdims=True)
    deviations = deviations - centre_error
    partial_sums = np.cumsum(deviations, -1)
    steps = (deviations - (partial_sums - deviations) / np.maximum(counts - 1, 1)) / counts
    terms = np.concatenate([centre + centre_error, steps], -1)
    mean = terms.sum(-1, keepdims=True)
    even = 2 * (mean - terms[..., :1]) * partial_sums.mean(-1, keepdims=True)
    uneven = 2 * (terms.sum(-1, keepdims=True) - terms[..., :1]) * np.abs(partial_sums).max(-1, keepdims=True)
    variance = np.square(deviations).mean(-1, keepdims=True) + (even + uneven) / n
    return _normalized(x, mean, np.abs(variance), scale, bias, epsilon)


def _normalized(
    x: Array, mean: Array, variance: Array, scale: Array | None, bias: Array | None, epsilon: float
) -> tuple[Array, Array, Array]:
    y = (x - mean) / np.sqrt(variance + epsilon)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias, mean[..., 0], variance[..., 0]


def rms_norm(x: Array, scale: Array, *, epsilon: float, dtype: DType) -> Array:
    """As ONNX has it, with a rounding to the input's type before the scale."""
    normalized = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)
    return np.asarray(normalized.astype(dtype).astype(np.float64) * scale)


def add_rms_norm(x: Array, residual: Array, scale: Array, *, epsilon: float) -> tuple[Array, Array]:
    total = x + residual
    return total / np.sqrt(np.square(total).mean(-1, keepdims=True) + epsilon) * scale, total


def matmul(a: Array, b: Array) -> Array:
    return np.asarray(a @ b)


def pairwise_distance(queries: Array, vectors: Array, *, metric: str, p: float = 2) -> Array:
    if metric == "inner_product":
        return matmul(queries, vectors.T)
    step = max(_ROWS_OF_PAIRS // max(vectors.size, 1), 1)
    starts = range(0, max(len(queries), 1), step)
    return np.concatenate([_distances(queries[i : i + step, None], vectors, metric, p) for i in starts])


def _distances(a: Array, b: Array, metric: str, p: float) -> Array:
    gaps = np.abs(a - b)
    match metric:
        case "linf":
            return np.asarray(gaps.max(-1, initial=0))
        case "bray_curtis":
            return np.asarray(gaps.sum(-1) / np.abs(a + b).sum(-1))
        case "l2":
            terms = np.square(gaps)
        case "lp":
            terms = np.where(gaps == 0, 0, np.exp(p * np.log(gaps)))
        case "canberra":
            terms = np.where(gaps == 0, 0, gaps / (np.abs(a) + np.abs(b)))
        case "jensen_shannon":
            return np.asarray((_x_log_x(a).sum(-1) + _x_log_x(b).sum(-1)) / 2 - _x_log_x((a + b) / 2).sum(-1))
        case _:
            terms = gaps
    return np.asarray(terms.sum(-1))


def _x_log_x(x: Array) -> Array:
    return np.where(x == 0, 0, x * np.log(x))


def pairwise_distance_expanded(queries: Array, vectors: Array, *, metric: str, p: float = 2) -> Array:
    """`l2` as ‖a‖² + ‖b‖² − 2a·b, which makes it a matrix product, and cancels."""
    if metric != "l2":
        return pairwise_distance(queries, vectors, metric=metric, p=p)
    return np.asarray(np.square(queries).sum(-1)[:, None] + np.square(vectors).sum(-1) - 2 * (queries @ vectors.T))


def knn(queries: Array, vectors: Array, *, k: int, metric: str, p: float = 2) -> tuple[Array, Array]:
    return _best(pairwise_distance(queries, vectors, metric=metric, p=p), k, metric)


def knn_expanded(queries: Array, vectors: Array, *, k: int, metric: str, p: float = 2) -> tuple[Array, Array]:
    return _best(pairwise_distance_expanded(queries, vectors, metric=metric, p=p), k, metric)


def _best(distances: Array, k: int, metric: str) -> tuple[Array, Array]:
    padding = [(0, 0), (0, max(k - distances.shape[1], 0))]
    order = np.argsort(-distances if metric == "inner_product" else distances)[:, :k]
    return np.pad(np.take_along_axis(distances, order, 1), padding, constant_values=np.nan), np.pad(order, padding)

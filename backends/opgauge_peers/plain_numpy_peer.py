"""NumPy as people write it for speed: a baseline for benchmarks, unlike the float64 references."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import opgauge
from opgauge import Array, Contract, FunctionBackend, Operation, SetupError
from opgauge_peers.padding import pad_neighbours


def _wide(x: Array) -> Array:
    return x.astype(np.float32, copy=False)


def layer_norm(x: Array, scale: Array | None, bias: Array | None, *, epsilon: float) -> Any:
    mean = _wide(x).mean(-1)
    y = x - mean[..., None]
    variance = np.vecdot(y, y) / np.float32(x.shape[-1])
    y *= 1 / np.sqrt(variance + epsilon)[..., None]
    if scale is not None:
        y *= _wide(scale)
    if bias is not None:
        y += _wide(bias)
    return y.astype(x.dtype, copy=False), mean, variance


def l2_normalize(x: Array, *, axis: int, epsilon: float) -> Any:
    wide = _wide(x)
    moved = np.moveaxis(wide, axis, -1)
    factors = 1 / np.sqrt(np.einsum("...i,...i->...", moved, moved) + epsilon)
    return (wide * np.expand_dims(factors, axis)).astype(x.dtype, copy=False)


def rms_norm(x: Array, scale: Array, *, epsilon: float) -> Any:
    wide = _wide(x)
    y = wide * (1 / np.sqrt(np.vecdot(wide, wide) / np.float32(x.shape[-1]) + epsilon))[..., None]
    y *= _wide(scale)
    return y.astype(x.dtype, copy=False)


def matmul(a: Array, b: Array) -> Any:
    return (_wide(a) @ _wide(b)).astype(a.dtype, copy=False)


def _shifted(x: Array, axis: int) -> Any:
    wide = _wide(x)
    return wide - wide.max(axis, keepdims=True)


def softmax(x: Array, *, axis: int) -> Any:
    y = _shifted(x, axis)
    np.exp(y, out=y)
    y /= y.sum(axis, keepdims=True)
    return y.astype(x.dtype, copy=False)


def log_softmax(x: Array, *, axis: int) -> Any:
    y = _shifted(x, axis)
    y -= np.log(np.exp(y).sum(axis, keepdims=True))
    return y.astype(x.dtype, copy=False)


def exp(x: Array) -> Any:
    return np.exp(_wide(x)).astype(x.dtype, copy=False)


def tanh(x: Array) -> Any:
    return np.tanh(_wide(x)).astype(x.dtype, copy=False)


def sigmoid(x: Array) -> Any:
    return (1 / (1 + np.exp(-_wide(x)))).astype(x.dtype, copy=False)


def silu(x: Array) -> Any:
    wide = _wide(x)
    return (wide / (1 + np.exp(-wide))).astype(x.dtype, copy=False)


def pairwise_distance(queries: Array, vectors: Array, *, metric: str, p: float = 2) -> Any:
    a, b = _wide(queries), _wide(vectors)
    if metric == "inner_product":
        return a @ b.T
    distances = (-2 * a) @ b.T
    distances += np.vecdot(b, b)
    distances += np.vecdot(a, a)[:, None]
    return distances


def knn(queries: Array, vectors: Array, *, k: int, metric: str, p: float = 2) -> Any:
    distances = pairwise_distance(queries, vectors, metric=metric)
    keys = -distances if metric == "inner_product" else distances
    best = np.argpartition(keys, k)[:, :k] if k < len(vectors) else np.argsort(keys)
    best = np.take_along_axis(best, np.argsort(np.take_along_axis(keys, best, 1)), 1)
    return pad_neighbours(np.take_along_axis(distances, best, 1), best, k, metric)


def two_sum(a: Array, b: Array) -> Any:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def compensated_sum(x: Array) -> Any:
    return x.sum(-1, dtype=np.float64).astype(np.float32)


def pack_uint32(x: Array) -> Any:
    if missing := -x.shape[-1] % (4 // x.itemsize):
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    words = x.view(np.uint32)
    return words.byteswap() if x.itemsize == 1 else (words << 16) | (words >> 16)


def dequantize(
    packed: Array, *, bits: int, range_min: float, range_max: float, mode: str, transpose_output: bool
) -> Any:
    bf16 = opgauge.DTYPES["bfloat16"].type
    low = bf16(range_min)
    table = np.arange(2**bits).astype(bf16) * ((bf16(range_max) - low) / bf16(2**bits - 1)) + low
    y = table.view(np.uint16).take(packed.byteswap().view(f">u{bits // 8}"))
    return (np.ascontiguousarray(y.T) if transpose_output else y).view(bf16)


def _look_up(x: Array, activation: Any, q: Any) -> Any:
    steps = activation((np.arange(256.0) - q["input_zero_point"]) * q["input_scale"]) / q["output_scale"]
    return np.clip(np.rint(steps) + q["output_zero_point"], q["output_min"], q["output_max"]).astype(np.uint8).take(x)


def sigmoid_qu8(x: Array, **q: Any) -> Any:
    return _look_up(x, lambda real: 1 / (1 + np.exp(-real)), q)


def leaky_relu_qu8(x: Array, **q: Any) -> Any:
    return _look_up(x, lambda real: np.maximum(real, real * q["negative_slope"]), q)


_AS_PRODUCTS = [Contract(where="metric == 'inner_product'"), Contract(where="metric == 'l2'", precision="fast")]
_CONTRACTS = {
    "pairwise_distance": _AS_PRODUCTS,
    "knn": _AS_PRODUCTS,
    "compensated_sum": [Contract(where="T != 'float64'")],  # NumPy has no type that is twice as wide
}


class _PlainNumpy(FunctionBackend):
    def contract(self, op: Operation) -> Contract | Sequence[Contract]:
        return _CONTRACTS.get(op.name, Contract())


def make_backend(device: str) -> FunctionBackend:
    if device not in ("auto", "cpu"):
        raise SetupError("NumPy runs only on a CPU")
    return _PlainNumpy("plain-numpy", globals())

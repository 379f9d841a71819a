"""XLA, through JAX. XLA is a compiler, so its kernels are what it makes of the usual JAX for each operation."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import rel_entr

from opgauge import Array, Attributes, DType, FunctionBackend, Inputs, Kernel, Operation
from opgauge_peers.padding import pad_neighbours

_TERMS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "l1": lambda a, b, p: jnp.abs(a - b).sum(-1),
    "l2": lambda a, b, p: jnp.square(a - b).sum(-1),
    "lp": lambda a, b, p: (jnp.abs(a - b) ** p).sum(-1),
    "linf": lambda a, b, p: jnp.abs(a - b).max(-1, initial=0),
    "canberra": lambda a, b, p: jnp.where(a == b, 0, jnp.abs(a - b) / (jnp.abs(a) + jnp.abs(b))).sum(-1),
    "bray_curtis": lambda a, b, p: jnp.abs(a - b).sum(-1) / jnp.abs(a + b).sum(-1),
    "jensen_shannon": lambda a, b, p: (rel_entr(a, (a + b) / 2) + rel_entr(b, (a + b) / 2)).sum(-1) / 2,
}
_COMPONENTS_AT_ONCE = 1 << 24  # XLA may build the whole array of differences


def layer_norm(x: Any, scale: Any, bias: Any, *, epsilon: Any) -> Any:
    wide = x.astype(jnp.float32)
    y = jax.nn.standardize(wide, epsilon=epsilon)
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(x.dtype), wide.mean(-1), wide.var(-1)


def l2_normalize(x: Any, *, axis: int, epsilon: Any) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).sum(axis, keepdims=True) + epsilon)).astype(x.dtype)


def rms_norm(x: Any, scale: Any, *, epsilon: Any) -> Any:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale


def add_rms_norm(x: Any, residual: Any, scale: Any, *, epsilon: Any) -> Any:
    total = x.astype(jnp.float32) + residual
    return rms_norm(total, scale, epsilon=epsilon).astype(x.dtype), total.astype(x.dtype)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX would round each step to the inputs' type."""
    return lambda *arrays, **attributes: function(*map(jnp.float32, arrays), **attributes).astype(arrays[0].dtype)


_WIDENED: dict[str, Callable[..., Any]] = {
    "rms_norm": rms_norm,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "exp": jnp.exp,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": lambda x, *, approximate: jax.nn.gelu(x, approximate == "tanh"),
    "silu": jax.nn.silu,
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
}


def matmul(a: Any, b: Any) -> Any:
    """With the default precision, a GPU would round float32 operands to TF32, which has 11 bits."""
    return jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32).astype(a.dtype)


def conv2d(x: Any, w: Any, bias: Any, *, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    y = jax.lax.conv_general_dilated(
        x,
        w,
        window_strides=stride,
        padding=[padding[::2], padding[1::2]],
        rhs_dilation=dilation,
        feature_group_count=groups,
        precision="highest",
        preferred_element_type=jnp.float32,
    )
    return (y if bias is None else y + bias[:, None, None]).astype(x.dtype)


def pairwise_distance(queries: Any, vectors: Any, *, metric: str, p: Any = None) -> Any:
    a, b = queries.astype(jnp.float32), vectors.astype(jnp.float32)
    if metric == "inner_product":
        return matmul(a, b.T)
    if len(a) * b.size <= _COMPONENTS_AT_ONCE:
        return _TERMS[metric](a[:, None], b[None], p)
    return jax.lax.map(lambda row: _TERMS[metric](row, b, p), a, batch_size=max(_COMPONENTS_AT_ONCE // b.size, 1))


def knn(queries: Any, vectors: Any, *, k: int, metric: str, p: Any = None) -> Any:
    sign = 1 if metric == "inner_product" else -1
    best, indices = jax.lax.top_k(sign * pairwise_distance(queries, vectors, metric=metric, p=p), min(k, len(vectors)))
    return sign * best, indices


def dequantize(packed: Any, *, bits: int, range_min: Any, range_max: Any, mode: str, transpose_output: bool) -> Any:
    """The instructions of XLA's own `Dequantize`."""
    codes = (packed[..., None] >> jnp.arange(32 - bits, -1, -bits, dtype=jnp.uint32)) & (2**bits - 1)
    low, high = jnp.bfloat16(range_min), jnp.bfloat16(range_max)
    y = codes.astype(jnp.bfloat16) * ((high - low) / jnp.bfloat16(2**bits - 1)) + low
    y = y.reshape(*packed.shape[:-1], packed.shape[-1] * 32 // bits)
    return y.T if transpose_output else y


@functools.cache
def _compiled(function: Callable[..., Any], static: tuple[str, ...]) -> Any:
    return jax.jit(function, static_argnames=static)


class _JaxKernel(Kernel):
    def __init__(self, function: Callable[..., Any], attributes: Attributes, device: Any) -> None:
        self.function = _compiled(function, tuple(name for name, v in attributes.items() if not isinstance(v, float)))
        self.attributes = attributes
        self.device = device
        self.pending: Any = None

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        # JAX would otherwise keep using an aligned host array, which its owner is free to change.
        return jax.block_until_ready(jax.device_put([a if a is None else a.copy() for a in inputs], self.device))

    def call(self, arguments: Any) -> Any:
        self.pending = self.function(*arguments, **self.attributes)
        return self.pending

    def synchronize(self) -> None:
        jax.block_until_ready(self.pending)

    def download(self, results: Any) -> Any:
        arrays = jax.tree.map(np.asarray, results)
        if "k" in self.attributes:
            return pad_neighbours(arrays[0], arrays[1], self.attributes["k"], self.attributes["metric"])
        return arrays


class _Jax(FunctionBackend):
    def __init__(self, device: str) -> None:
        functions = (layer_norm, l2_normalize, add_rms_norm, pairwise_distance, knn, dequantize, matmul, conv2d)
        widened = {name: _in_float32(function) for name, function in _WIDENED.items()}
        super().__init__("jax", {function.__name__: function for function in functions} | widened)
        self.place = jax.local_devices(backend=None if device == "auto" else device)[0]
        self.on_host = self.place.platform == "cpu"

    def device(self) -> str:
        return f"JAX {jax.__version__} on {self.place.device_kind}"

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return _JaxKernel(self.functions[op.name], attributes, self.place)


def make_backend(device: str) -> FunctionBackend:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several workers share one GPU
    return _Jax(device)

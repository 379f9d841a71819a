"""ggml on the CPU, through ggml-python.

Its products take float32 activations and give float32, so 16-bit ones are widened before the timed call, and their
results rounded after it. Weights, keys and values keep their type.
"""

from collections.abc import Callable, Sequence
from typing import Any

import ggml
import numpy as np

from opgauge import Array, Backend
from opgauge_peers.bound import Binder, BoundBackend, BoundCall, dense
from opgauge_peers.ggml_graph import Graph, Tensor, type_of
from opgauge_peers.masks import joined_mask


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def _wide(x: Array) -> Array:
    return x.astype(np.float32, copy=False)


def _in_float32(graph: Graph, result: Tensor, y: Array) -> BoundCall:
    if y.dtype == np.float32:
        return BoundCall(graph.plan(result, y))
    wide = np.ones(y.shape, np.float32)
    return BoundCall(graph.plan(result, wide), lambda: wide.astype(y.dtype))


def _by_rows(build: Callable[..., Tensor]) -> Binder:
    """For a function of a graph and of its inputs as matrices, whose last output has their shape."""

    def bind(*arrays: Array | None, **attributes: Any) -> BoundCall:
        *operands, y = arrays
        assert y is not None
        graph = Graph()
        tensors = [None if array is None else graph.tensor(_rows(array)) for array in operands]
        return BoundCall(graph.plan(build(graph, *tensors, **attributes), y))

    return bind


def _unary(name: str) -> Binder:
    return _by_rows(lambda graph, x, **_: getattr(graph, name)(x))


@_by_rows
def gelu(graph: Graph, x: Tensor, *, approximate: str) -> Tensor:
    return graph.gelu(x) if approximate == "tanh" else graph.gelu_erf(x)


@_by_rows
def swiglu(graph: Graph, gate: Tensor, up: Tensor) -> Tensor:
    return graph.swiglu_split(gate, up)


@_by_rows
def l2_normalize(graph: Graph, x: Tensor, *, axis: int, epsilon: float) -> Tensor:
    return graph.l2_norm(x, 0)


@_by_rows
def layer_norm(graph: Graph, x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float) -> Tensor:
    y = graph.norm(x, epsilon)
    y = y if scale is None else graph.mul(y, scale)
    return y if bias is None else graph.add(y, bias)


@_by_rows
def rms_norm(graph: Graph, x: Tensor, scale: Tensor, *, epsilon: float) -> Tensor:
    return graph.mul(graph.rms_norm(x, epsilon), scale)


def add_rms_norm(x: Array, residual: Array, scale: Array, y: Array, total: Array, *, epsilon: float) -> BoundCall:
    graph = Graph()
    added = graph.place(graph.add(graph.tensor(_rows(x)), graph.tensor(_rows(residual))), total)
    return BoundCall(graph.plan(graph.mul(graph.rms_norm(added, epsilon), graph.tensor(scale)), y))


def rope(x: Array, positions: Array, y: Array, *, base: float, rotary: int, interleaved: bool) -> BoundCall:
    graph = Graph()
    mode = ggml.GGML_ROPE_TYPE_NORMAL if interleaved else ggml.GGML_ROPE_TYPE_NEOX
    without_yarn = (1, 0, 1, 0, 0)  # the factors on frequencies, extrapolation and magnitude, and the ramp's two ends
    turned = graph.rope_ext(graph.tensor(x), graph.tensor(positions), None, rotary, mode, 0, base, *without_yarn)
    return BoundCall(graph.plan(turned, y))


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    y: Array,
    *,
    scale: float,
    causal: str,
    window: int,
    softcap: float,
) -> BoundCall:
    graph = Graph()
    mask = joined_mask(q, k, mask, causal, window)
    added = None if mask is None else graph.tensor(mask.astype(np.float16, copy=False))
    result = graph.flash_attn_ext(graph.tensor(_wide(q)), graph.tensor(k), graph.tensor(v), added, scale, 0, softcap)
    by_query = np.ones(y.swapaxes(1, 2).shape, np.float32)
    return BoundCall(graph.plan(result, by_query), lambda: by_query.swapaxes(1, 2).astype(y.dtype))


def _times_rows(x: Array, w: Array, y: Array, format: str | None = None) -> BoundCall:
    """y = x·wᵀ, which is ggml's one product."""
    graph = Graph()
    weights = graph.tensor(w, format)
    product = graph.mul_mat(weights, graph.tensor(_wide(x)))
    graph.repack(weights, product)
    return _in_float32(graph, product, y)


def matmul(a: Array, b: Array, y: Array) -> BoundCall:
    stacked = np.ascontiguousarray(np.broadcast_to(a, (*y.shape[:-2], *a.shape[-2:])))
    return _times_rows(stacked, np.ascontiguousarray(b.swapaxes(-1, -2)), y)


def pairwise_distance(queries: Array, vectors: Array, distances: Array, *, metric: str) -> BoundCall:
    return _times_rows(queries, vectors, distances)


def quantize_blocks(x: Array, blocks: Array, *, format: str) -> BoundCall:
    graph = Graph()
    return BoundCall(graph.plan(graph.cast(graph.tensor(x), type_of(format)), blocks))


def dequantize_blocks(blocks: Array, y: Array, *, format: str) -> BoundCall:
    graph = Graph()
    every_row = graph.tensor(np.arange(len(blocks), dtype=np.int32))
    return BoundCall(graph.plan(graph.get_rows(graph.tensor(blocks, format), every_row), y))


def conv2d(
    x: Array,
    w: Array,
    bias: Array | None,
    y: Array,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> BoundCall:
    graph = Graph()
    convolve = graph.conv_2d_direct if groups == 1 else graph.conv_2d_dw_direct
    # ggml names the horizontal axis first.
    result = convolve(graph.tensor(w), graph.tensor(_wide(x)), *stride[::-1], padding[1], padding[0], *dilation[::-1])
    if bias is not None:
        result = graph.add(result, graph.tensor(_wide(bias)[:, None, None]))
    return _in_float32(graph, result, y)


_FLOAT32 = "T == 'float32'"
_NO_BFLOAT16 = "T != 'bfloat16'"
_LAST_AXIS = "axis in [-1, rank(dims) - 1]"
# A mask is always float16. The causal rule fits that in any type, since it adds only 0 and −∞.
_MASK_FITS = "not mask or T == 'float16'"
_EVEN_PADDING = "padding[0] == padding[2] and padding[1] == padding[3]"
_KERNELS: dict[str, Any] = {
    "exp": (_unary("exp"), dense()),
    "tanh": (_unary("tanh"), dense()),
    "sigmoid": (_unary("sigmoid"), dense()),
    "silu": (_unary("silu"), dense(_NO_BFLOAT16)),
    # The form by tanh is a table of float16 values.
    "gelu": (gelu, [dense(_NO_BFLOAT16, "approximate == 'tanh'", precision="fast"), dense(_NO_BFLOAT16)]),
    "swiglu": (swiglu, dense(_NO_BFLOAT16)),
    "softmax": (_unary("soft_max"), dense(_FLOAT32, _LAST_AXIS)),
    # Its own epsilon is a floor on the norm, so the two definitions meet only at 0.
    "l2_normalize": (l2_normalize, dense(_FLOAT32, _LAST_AXIS, "epsilon == 0")),
    "layer_norm": (layer_norm, dense(_FLOAT32, outputs=["y"])),
    "rms_norm": (rms_norm, dense(_FLOAT32)),
    "add_rms_norm": (add_rms_norm, dense(_FLOAT32)),
    "rope": (rope, dense(_NO_BFLOAT16)),
    # Float16 values are summed in float16.
    "attention": (attention, [dense("T == 'float16'", precision="half"), dense(_MASK_FITS)]),
    "matmul": (matmul, dense("rank(a_stack) <= 2 and rank(b_stack) <= 2", "k > 0")),
    "pairwise_distance": (pairwise_distance, dense("metric == 'inner_product'", "d > 0")),
    "quantize_blocks": (quantize_blocks, dense()),
    "dequantize_blocks": (dequantize_blocks, dense()),
    "quantized_matmul": (_times_rows, dense(precision="int8")),
    "conv2d": (
        conv2d,
        [dense(_NO_BFLOAT16, _EVEN_PADDING, "groups == 1"), dense(_FLOAT32, _EVEN_PADDING, "groups == c and c == o")],
    ),
}


def make_backend(device: str) -> Backend:
    ggml.ggml_cpu_init()
    return BoundBackend(f"ggml {ggml.ggml_version().decode()}", _KERNELS)

"""ONNX Runtime's CPU provider. The contracts leave out the types that it would only cast to float32."""

import math
from typing import Any

import numpy as np

from opgauge import BLOCK_FORMATS, Array, Attributes, Backend
from opgauge_peers.bound import Binder, BoundBackend, BoundCall, dense
from opgauge_peers.masks import is_top_left, joined_mask
from opgauge_peers.onnx_model import CONTRIB, VERSION, bind_model, node
from opgauge_peers.padding import pad_neighbours

_INT8_ACTIVATIONS = 4  # MatMulNBits's accuracy level


def _unary(kind: str, **fixed: Any) -> Binder:
    """For an operator whose attributes have our names."""
    return lambda x, y, **attributes: BoundCall(
        bind_model([node(kind, "x", **fixed, **attributes)], {"x": x}, {"y": y})
    )


def swiglu(gate: Array, up: Array, y: Array) -> BoundCall:
    nodes = [node("QuickGelu", "gate", "silu", domain=CONTRIB, alpha=1.0), node("Mul", "silu,up")]
    return BoundCall(bind_model(nodes, {"gate": gate, "up": up}, {"y": y}))


def matmul(a: Array, b: Array, y: Array) -> BoundCall:
    return BoundCall(bind_model([node("MatMul", "a,b")], {"a": a, "b": b}, {"y": y}))


def layer_norm(
    x: Array, scale: Array | None, bias: Array | None, y: Array, mean: Array, *, epsilon: float
) -> BoundCall:
    inputs = {"x": x, "scale": np.ones(x.shape[-1], x.dtype) if scale is None else scale, "bias": bias}
    norm = node("LayerNormalization", "x,scale,bias", "y,mean", epsilon=float(epsilon))
    return BoundCall(bind_model([norm], inputs, {"y": y, "mean": mean[..., None]}))


def rms_norm(x: Array, scale: Array, y: Array, *, epsilon: float) -> BoundCall:
    norm = node("RMSNormalization", "x,scale", epsilon=float(epsilon))
    return BoundCall(bind_model([norm], {"x": x, "scale": scale}, {"y": y}))


def add_rms_norm(x: Array, residual: Array, scale: Array, y: Array, total: Array, *, epsilon: float) -> BoundCall:
    x, residual, y, total = (array.reshape(1, -1, len(scale)) for array in (x, residual, y, total))
    kind = "SkipSimplifiedLayerNormalization"
    norm = node(kind, "x,residual,scale", "y,,,total", domain=CONTRIB, epsilon=float(epsilon))
    return BoundCall(bind_model([norm], {"x": x, "residual": residual, "scale": scale}, {"y": y, "total": total}))


def l2_normalize(x: Array, y: Array, *, axis: int, epsilon: float) -> BoundCall:
    """The operator has no epsilon. One more component, its root, puts that inside the norm."""
    longer = np.insert(x, x.shape[axis], math.sqrt(epsilon), axis).copy()
    normalized = np.ones_like(longer)
    run = bind_model([node("LpNormalization", "x", axis=axis)], {"x": longer}, {"y": normalized})
    return BoundCall(run, lambda: np.delete(normalized, -1, axis))


def _distances(metric: str) -> Any:
    if metric == "inner_product":
        return node("Gemm", "queries,vectors", "all", transB=1)
    return node("CDist", "queries,vectors", "all", domain=CONTRIB, metric="sqeuclidean")


def pairwise_distance(queries: Array, vectors: Array, distances: Array, *, metric: str) -> BoundCall:
    return BoundCall(bind_model([_distances(metric)], {"queries": queries, "vectors": vectors}, {"all": distances}))


def knn(queries: Array, vectors: Array, distances: Array, indices: Array, *, k: int, metric: str) -> BoundCall:
    count = min(k, len(vectors))
    found = {"best": distances[:, :count].copy(), "indices": indices[:, :count].copy()}
    nodes = [_distances(metric), node("TopK", "all,k", "best,indices", largest=int(metric == "inner_product"))]
    run = bind_model(nodes, {"queries": queries, "vectors": vectors}, found, {"k": np.array([count])})
    return BoundCall(run, lambda: pad_neighbours(found["best"], found["indices"], k, metric))


def _of_codes(kind: str, x: Array, y: Array, q: dict[str, Any], **attributes: Any) -> BoundCall:
    """The operators have no limits of their own, so those are applied afterwards."""
    parameters = {}
    for side in ("input", "output"):
        parameters[f"{side}_scale"] = np.array(q[f"{side}_scale"], np.float32)
        parameters[f"{side}_zero_point"] = np.array(q[f"{side}_zero_point"], np.uint8)
    operator = node(kind, ",".join(["x", *parameters]), domain=CONTRIB, **attributes)
    run = bind_model([operator], {"x": x}, {"y": y}, parameters)
    return BoundCall(run, lambda: np.clip(y, q["output_min"], q["output_max"]))


def sigmoid_qu8(x: Array, y: Array, **q: Any) -> BoundCall:
    return _of_codes("QLinearSigmoid", x, y, q)


def leaky_relu_qu8(x: Array, y: Array, **q: Any) -> BoundCall:
    return _of_codes("QLinearLeakyRelu", x, y, q, alpha=float(q["negative_slope"]))


def rope(x: Array, positions: Array, y: Array, *, base: float, rotary: int, interleaved: bool) -> BoundCall:
    """The operator looks its sines up. A model's table has a row for each position, and this one for each token."""
    angles = positions[:, None] * base ** (-np.arange(0, rotary, 2) / rotary)
    inputs = {
        "x": x.reshape(1, len(x), -1),
        "cosines": np.cos(angles).astype(x.dtype),
        "sines": np.sin(angles).astype(x.dtype),
        "rows": np.arange(len(x))[None],
    }
    settings = {"num_heads": x.shape[1], "rotary_embedding_dim": rotary, "interleaved": int(interleaved)}
    turn = node("RotaryEmbedding", ",".join(inputs), **settings)
    return BoundCall(bind_model([turn], inputs, {"y": y.reshape(1, len(y), -1)}))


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
    is_causal = is_top_left(q.shape[2], k.shape[2], causal, window)
    inputs = {"q": q, "k": k, "v": v, "mask": mask if is_causal else joined_mask(q, k, mask, causal, window)}
    attend = node("Attention", "q,k,v,mask", scale=float(scale), softcap=float(softcap), is_causal=int(is_causal))
    return BoundCall(bind_model([attend], inputs, {"y": y}))


def _unsigned(codes: Array) -> Array:
    """Each int8 plus 128."""
    return codes.view(np.uint8) ^ 128


def quantized_matmul(x: Array, blocks: Array, y: Array, *, format: str) -> BoundCall:
    """MatMulNBits has the same values as these formats, but unsigned, in order, and with their scales apart."""
    records = blocks.view(BLOCK_FORMATS[format].record)
    if format == "q8_0":
        codes = _unsigned(records["codes"])
    else:
        in_order = np.concatenate([records["codes"] & 15, records["codes"] >> 4], axis=-1)
        codes = in_order[..., ::2] | (in_order[..., 1::2] << 4)
    sizes = {"K": x.shape[1], "N": len(blocks), "bits": 8 if format == "q8_0" else 4, "block_size": 32}
    product = node("MatMulNBits", "x,codes,scales", domain=CONTRIB, accuracy_level=_INT8_ACTIVATIONS, **sizes)
    weights = {"codes": codes, "scales": records["scale"].astype(x.dtype)}
    return BoundCall(bind_model([product], {"x": x}, {"y": y}, weights))


def _geometry(ours: Attributes) -> dict[str, Any]:
    return {"strides": ours["stride"], "pads": ours["padding"], "dilations": ours["dilation"], "group": ours["groups"]}


def conv2d(x: Array, w: Array, bias: Array | None, y: Array, **geometry: Any) -> BoundCall:
    convolve = node("Conv", "x,w,bias", **_geometry(geometry))
    return BoundCall(bind_model([convolve], {"x": x}, {"y": y}, {"w": w, "bias": bias}))


def conv2d_qs8(
    x: Array, w: Array, bias: Array | None, multiplier: Array, shift: Array, y: Array, **q: Any
) -> BoundCall:
    """All codes are moved up by 128, which changes no result, since its kernels for x86 take unsigned activations."""
    one = np.array(1, np.float32)
    weights = {
        "x_scale": one,
        "x_zero_point": np.array(q["input_zero_point"] + 128, np.uint8),
        "w": _unsigned(w).transpose(0, 3, 1, 2),
        "w_scale": np.ldexp(multiplier, shift - 31).astype(np.float32),
        "w_zero_point": np.array(128, np.uint8),
        "y_scale": one,
        "y_zero_point": np.array(q["output_zero_point"] + 128, np.uint8),
        "bias": bias,
    }
    convolve = node("QLinearConv", ",".join(["x", *weights]), domain=CONTRIB, channels_last=1, **_geometry(q))
    codes = np.ones(y.shape, np.uint8)
    run = bind_model([convolve], {"x": _unsigned(x)}, {"y": codes}, weights)
    return BoundCall(run, lambda: np.clip((codes ^ 128).view(np.int8), q["output_min"], q["output_max"]))


_FLOAT32 = "T == 'float32'"
_NO_BFLOAT16 = "T != 'bfloat16'"
# CDist expands l2 into a matrix product.
_DISTANCES = [dense(_FLOAT32, "metric == 'l2'", precision="fast"), dense(_FLOAT32, "metric == 'inner_product'")]
_KERNELS: dict[str, Any] = {
    "exp": (_unary("Exp"), dense(_FLOAT32)),
    "tanh": (_unary("Tanh"), dense(_FLOAT32)),
    "gelu": (_unary("Gelu"), dense(_FLOAT32)),
    # Its sigmoid is 1/2 plus a rational function, so the error is absolute.
    "sigmoid": (_unary("Sigmoid"), dense(_FLOAT32, precision="fast")),
    "silu": (_unary("QuickGelu", domain=CONTRIB, alpha=1.0), dense(_FLOAT32, precision="fast")),
    "swiglu": (swiglu, dense(_FLOAT32, precision="fast")),
    "softmax": (_unary("Softmax"), dense(_FLOAT32)),
    "log_softmax": (_unary("LogSoftmax"), dense(_FLOAT32)),
    # Without an epsilon, the operator gives 0 for a row of zeros by definition.
    "l2_normalize": (l2_normalize, dense(_FLOAT32, "epsilon > 0")),
    "layer_norm": (layer_norm, dense(outputs=["y", "mean"], mixed_dtypes=False)),
    "rms_norm": (rms_norm, dense(_NO_BFLOAT16, mixed_dtypes=False)),
    "add_rms_norm": (add_rms_norm, dense(mixed_dtypes=False)),
    "matmul": (matmul, dense(_FLOAT32)),
    "pairwise_distance": (pairwise_distance, _DISTANCES),
    "knn": (knn, _DISTANCES),
    "sigmoid_qu8": (sigmoid_qu8, dense()),
    "leaky_relu_qu8": (leaky_relu_qu8, dense()),
    "rope": (rope, dense(_NO_BFLOAT16, "rotary > 0")),
    # In float16, the scores are kept in that type.
    "attention": (attention, [dense(_FLOAT32, "n > 0"), dense("T == 'float16'", "n > 0", precision="half")]),
    "quantized_matmul": (quantized_matmul, dense(_NO_BFLOAT16, "format in ['q8_0', 'q4_0']", precision="int8")),
    "conv2d": (conv2d, dense(_FLOAT32)),
    # It scales its sums in float32.
    "conv2d_qs8": (conv2d_qs8, dense(precision="fast")),
}


def make_backend(device: str) -> Backend:
    return BoundBackend(f"ONNX Runtime {VERSION}", _KERNELS)

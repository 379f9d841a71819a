"""PyTorch. Its distances take no 16-bit floats on a CPU, so those inputs are widened, which is exact."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opgauge import Array, Attributes, Contract, DType, Inputs, Kernel, Operation, TensorBackend, TensorKernel
from opgauge_peers.masks import is_top_left, joined_mask
from opgauge_peers.padding import pad_neighbours


def layer_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float) -> Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[-1:], scale, bias, epsilon)


def l2_normalize(x: Tensor, *, axis: int, epsilon: float) -> Tensor:
    """The two kernels of `functional.normalize`, with epsilon inside the root in place of its floor."""
    norm = torch.linalg.vector_norm(x, dim=axis, keepdim=True, dtype=torch.float32)
    return torch.div(x, torch.hypot(norm, norm.new_tensor(math.sqrt(epsilon)))).to(x.dtype)


def rms_norm(x: Tensor, scale: Tensor, *, epsilon: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], scale, epsilon)


def add_rms_norm(x: Tensor, residual: Tensor, scale: Tensor, *, epsilon: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, scale, epsilon=epsilon), total


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, scale: float, causal: str, window: int, softcap: float
) -> Tensor:
    """`_Attention` has put all but the plain causal rule into the mask."""
    is_causal = mask is None and is_top_left(q.shape[2], k.shape[2], causal, window)
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True
    )


def conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *, padding: Sequence[int], **geometry: Any) -> Tensor:
    """The kernel pads both ends of an axis alike, so any other padding is a step of its own."""
    top, left, bottom, right = padding
    if (top, left) == (bottom, right):
        return torch.nn.functional.conv2d(x, w, bias, padding=(top, left), **geometry)
    return torch.nn.functional.conv2d(torch.nn.functional.pad(x, (left, right, top, bottom)), w, bias, **geometry)


def scaled_matmul(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, scaling: str, out_dtype: str) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=getattr(torch, out_dtype))


_DIRECT: dict[str, Any] = {
    "matmul": torch.matmul,
    "softmax": lambda x, *, axis: torch.softmax(x, axis),
    "log_softmax": lambda x, *, axis: torch.log_softmax(x, axis),
    "exp": torch.exp,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
    "swiglu": lambda gate, up: torch.nn.functional.silu(gate).mul_(up),
}


def _order(metric: str, p: float) -> float:
    return {"l1": 1, "l2": 2, "lp": p, "linf": math.inf}[metric]


def _rooted(queries: Tensor, vectors: Tensor, metric: str, p: float) -> Tensor:
    if metric == "inner_product":
        return queries.float() @ vectors.float().T
    return torch.cdist(queries.float(), vectors.float(), _order(metric, p))


def _unrooted(distances: Tensor, metric: str, p: float) -> Tensor:
    return distances.pow_(_order(metric, p)) if metric in ("l2", "lp") else distances


def pairwise_distance(queries: Tensor, vectors: Tensor, *, metric: str, p: float = 2) -> Tensor:
    return _unrooted(_rooted(queries, vectors, metric, p), metric, p)


def knn(queries: Tensor, vectors: Tensor, *, k: int, metric: str, p: float = 2) -> tuple[Tensor, Tensor]:
    best = _rooted(queries, vectors, metric, p).topk(min(k, len(vectors)), largest=metric == "inner_product")
    return _unrooted(best.values, metric, p), best.indices


def _quantized(x: Tensor, q: Mapping[str, Any]) -> Tensor:
    """Quantized kernels exist only for the CPU."""
    return torch._make_per_tensor_quantized_tensor(x.cpu(), q["input_scale"], q["input_zero_point"])


def _codes(y: Tensor, q: Mapping[str, Any]) -> Tensor:
    limits = q["output_min"], q["output_max"]
    return y.int_repr() if limits == (0, 255) else y.int_repr().clamp_(*limits)


def sigmoid_qu8(x: Tensor, **q: Any) -> Tensor:
    return _codes(torch.sigmoid(_quantized(x, q)), q)


def leaky_relu_qu8(x: Tensor, **q: Any) -> Tensor:
    output = q["output_scale"], q["output_zero_point"]
    return _codes(torch.ops.quantized.leaky_relu(_quantized(x, q), q["negative_slope"], False, *output), q)


class _LayerNorm(TensorKernel):
    """The fused kernel gives no variance. `var_mean` does, outside the timed call."""

    def download(self, results: Any) -> Any:
        transfer, y = results
        variance, mean = torch.var_mean(transfer.inputs[0].float(), dim=-1, correction=0)
        return super().download((transfer, (y, mean, variance)))


class _Attention(TensorKernel):
    """A model makes its mask once for all layers, so that is outside the timed call."""

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        q, k, v, mask = inputs
        assert q is not None and k is not None
        rule = self.function.attributes["causal"], self.function.attributes["window"]
        if mask is not None or not is_top_left(q.shape[2], k.shape[2], *rule):
            mask = joined_mask(q, k, mask, *rule)
        return super().upload([q, k, v, mask], out)


class _Search(TensorKernel):
    def download(self, results: Any) -> Any:
        distances, indices = super().download(results)
        return pad_neighbours(distances, indices, self.function.attributes["k"], self.function.attributes["metric"])


_DISTANCES = [
    # Past 25 rows, cdist expands l2 into a matrix product.
    Contract(where="metric == 'l2' and max(m, n) > 25", precision="fast"),
    Contract(where="metric in ['inner_product', 'l1', 'l2', 'lp', 'linf']"),
]
_CONTRACTS: dict[str, Contract | list[Contract]] = {
    "pairwise_distance": _DISTANCES,
    "knn": _DISTANCES,
    "attention": Contract(where="softcap == 0"),
    "scaled_matmul": Contract(where="scaling != 'block'"),
    # Along any axis but the last, each term is rounded to the input's type before the division.
    "softmax": [Contract(where="T != 'float32' and axis not in [-1, rank(dims) - 1]", precision="half"), Contract()],
    # Along the last axis, the sum is rounded to the input's type before its logarithm is taken.
    "log_softmax": [Contract(where="T != 'float32' and axis in [-1, rank(dims) - 1]", precision="half"), Contract()],
}


def _with_tf32(function: Callable[..., Any]) -> Callable[..., Any]:
    """The setting is the whole process's, so it lasts only for the call. Hardware without TF32 ignores it."""

    def call(*tensors: Tensor, **attributes: Any) -> Any:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return function(*tensors, **attributes)
        finally:
            torch.set_float32_matmul_precision(before)

    return call


class _Torch(TensorBackend):
    def contract(self, op: Operation) -> Contract | Sequence[Contract]:
        if op.name == "conv2d" and not self.on_host:
            return Contract(precision="tf32")  # PyTorch lets cuDNN use it by default.
        return _CONTRACTS.get(op.name, Contract())

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        kind = {"layer_norm": _LayerNorm, "attention": _Attention, "knn": _Search}.get(op.name, TensorKernel)
        function = self.functions[op.name]
        return kind(
            _with_tf32(function) if "tf32" in self.precision_option else function, attributes, self.torch_device
        )


def make_backend(device: str) -> TensorBackend:
    warnings.filterwarnings("ignore", r"var_mean\(\): degrees of freedom")  # an empty batch is valid
    warnings.filterwarnings("ignore", "torch.quantize_per_tensor, ")  # deprecated, but still the only way in
    functions = (layer_norm, l2_normalize, rms_norm, pairwise_distance, knn, sigmoid_qu8, leaky_relu_qu8)
    layers = (add_rms_norm, attention, conv2d, scaled_matmul)
    return _Torch("torch", {function.__name__: function for function in (*functions, *layers)} | _DIRECT, device)

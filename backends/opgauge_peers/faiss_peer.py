"""Faiss. It widens 16-bit inputs to float32 itself."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import faiss
import numpy as np

from opgauge import Array, Contract, FunctionBackend, Operation, SetupError

_METRICS = {
    "inner_product": faiss.METRIC_INNER_PRODUCT,
    "l1": faiss.METRIC_L1,
    "l2": faiss.METRIC_L2,
    "lp": faiss.METRIC_Lp,
    "linf": faiss.METRIC_Linf,
    "canberra": faiss.METRIC_Canberra,
    "bray_curtis": faiss.METRIC_BrayCurtis,
    "jensen_shannon": faiss.METRIC_JensenShannon,
}
_LARGEST_GPU_K = 2048  # Faiss's GPU_MAX_SELECTION_K
# Faiss would reserve up to 1.5 GiB in every process. A call that needs more than this allocates it for itself.
_GPU_SCRATCH_BYTES = 256 << 20


def pairwise_distance(queries: Array, vectors: Array, *, metric: str, p: float = 0) -> Any:
    return faiss.pairwise_distances(queries, vectors, _METRICS[metric], p)


def knn(queries: Array, vectors: Array, *, k: int, metric: str, p: float = 0) -> Any:
    return faiss.knn(queries, vectors, k, _METRICS[metric], p)


def l2_normalize(x: Array, *, axis: int, epsilon: float) -> Array:
    """Faiss normalizes rows in place, with no epsilon. One more component, its root, puts that inside the norm."""
    moved = np.moveaxis(x, axis, -1)
    rows = np.empty((*moved.shape[:-1], moved.shape[-1] + 1), np.float32)
    rows[..., :-1], rows[..., -1] = moved, math.sqrt(epsilon)
    faiss.normalize_L2(rows.reshape(-1, rows.shape[-1]))
    return np.moveaxis(rows[..., :-1], -1, axis).astype(x.dtype, copy=False)


def _on_gpu(
    function: Any, resources: Any, queries: Array, vectors: Array, *, metric: str, p: float = 0, **k: int
) -> Any:
    if metric == "lp":
        raise NotImplementedError("Faiss's Python functions pass no exponent to a GPU")
    if not (queries.size and vectors.size):
        raise NotImplementedError("Faiss takes no empty input on a GPU")
    if k.get("k", 1) > _LARGEST_GPU_K:
        raise NotImplementedError(f"Faiss finds at most {_LARGEST_GPU_K} neighbours on a GPU")
    # It takes row-major and column-major matrices, but no gaps between rows.
    widened = [np.asarray(a, np.float32, order="F" if a.flags.f_contiguous else "C") for a in (queries, vectors)]
    return function(resources, *widened, metric=_METRICS[metric], **k)


class _Faiss(FunctionBackend):
    def device(self) -> str:
        return f"Faiss {faiss.__version__} on {'cpu' if self.on_host else 'cuda'}"

    def contract(self, op: Operation) -> Contract | Sequence[Contract]:
        """Faiss expands l2 into a matrix product, except in a small search on a CPU."""
        if op.name == "l2_normalize":
            return Contract()
        large = ["m * d >= 128000 or n >= 10000"] if op.name == "knn" and self.on_host else []
        return [Contract(where=["metric == 'l2'", *large], precision="fast"), Contract()]


def make_backend(device: str) -> FunctionBackend:
    if device not in ("auto", "cpu", *["cuda"] * bool(faiss.get_num_gpus())):
        raise SetupError(f"this Faiss has no device {device!r}")
    if device == "cpu" or not faiss.get_num_gpus():
        return _Faiss("faiss", {function.__name__: function for function in (pairwise_distance, knn, l2_normalize)})
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(_GPU_SCRATCH_BYTES)
    functions = {"pairwise_distance": faiss.pairwise_distance_gpu, "knn": faiss.knn_gpu}
    backend = _Faiss("faiss", {name: functools.partial(_on_gpu, f, resources) for name, f in functions.items()})
    backend.on_host = False
    return backend

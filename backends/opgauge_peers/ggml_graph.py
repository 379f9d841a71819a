"""A ggml graph over NumPy's memory, on the CPU."""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import ggml
import numpy as np

from opgauge import BLOCK_FORMATS, Array, cpu_count

Tensor = Any

_ELEMENT_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32"}
_MOST_NODES = 16


def type_of(name: str) -> int:
    """ggml's number for a dtype or a block format."""
    return int(getattr(ggml, f"GGML_TYPE_{_ELEMENT_NAMES.get(name, name.upper())}"))


@functools.cache
def _thread_pool(threads: int) -> Any:
    return ggml.ggml_threadpool_new(ctypes.byref(ggml.ggml_threadpool_params_default(threads)))


def _cpu() -> Any:
    return ggml.ggml_backend_reg_dev_get(ggml.ggml_backend_cpu_reg(), 0)


def _extra_buffer_types() -> Iterator[int]:
    """The kinds of memory in which the CPU keeps weights in layouts of its own, best first."""
    address = ggml.ggml_backend_reg_get_proc_address(ggml.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(_cpu())
    return itertools.takewhile(bool, (listed[i] for i in itertools.count()))


class Graph:
    """`graph.add(a, b)` is `ggml_add(context, a, b)`, and so on for each of ggml's operations."""

    def __init__(self) -> None:
        size = _MOST_NODES * ggml.ggml_tensor_overhead() + ggml.ggml_graph_overhead_custom(_MOST_NODES, False)
        self._context = ggml.ggml_init(ggml.ggml_init_params(mem_size=size, no_alloc=True))
        weakref.finalize(self, ggml.ggml_free, self._context)
        self._arrays: list[Array] = []  # kept alive while tensors point into them

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        return functools.partial(getattr(ggml, f"ggml_{name}"), self._context)

    def tensor(self, array: Array, format: str | None = None) -> Tensor:
        """A tensor in the memory of a contiguous array, which holds blocks if `format` is given."""
        shape = list(array.shape[::-1])
        if format:
            shape[0] = shape[0] // BLOCK_FORMATS[format].record.itemsize * BLOCK_FORMATS[format].size
        sizes = (ctypes.c_int64 * len(shape))(*shape)
        return self.place(self.new_tensor(type_of(format or array.dtype.name), len(shape), sizes), array)

    def place(self, tensor: Tensor, array: Array) -> Tensor:
        self._arrays.append(array)
        tensor.contents.data = array.ctypes.data
        return tensor

    def repack(self, weights: Tensor, product: Tensor) -> None:
        """Move the weights to the first extra buffer type that can make this product, as llama.cpp does on loading."""
        for kind in _extra_buffer_types():
            buffer = ggml.ggml_backend_buft_alloc_buffer(kind, ggml.ggml_backend_buft_get_alloc_size(kind, weights))
            weakref.finalize(self, ggml.ggml_backend_buffer_free, buffer)
            weights.contents.buffer = buffer
            is_supported = ggml.ggml_backend_dev_supports_op(_cpu(), product)
            weights.contents.buffer = None
            if is_supported:
                plain = weights.contents.data
                weights.contents.data = None
                ggml.ggml_backend_tensor_alloc(buffer, weights, ggml.ggml_backend_buffer_get_base(buffer))
                ggml.ggml_backend_tensor_set(weights, plain, 0, ggml.ggml_nbytes(weights))
                return

    def plan(self, result: Tensor, out: Array) -> Callable[[], None]:
        """What computes `result`. Each step that has no place yet works in `out`."""
        graph = self.new_graph_custom(_MOST_NODES, False)
        ggml.ggml_build_forward_expand(graph, result)
        for i in range(ggml.ggml_graph_n_nodes(graph)):
            if not (node := ggml.ggml_graph_node(graph, i)).contents.data:
                self.place(node, out)
        plan = ggml.ggml_graph_plan(graph, cpu_count(), _thread_pool(cpu_count()))
        # Alone, some operations would be planned for one thread. In a model's graph they run on all.
        plan.n_threads = cpu_count()
        self._arrays.append(np.ones(plan.work_size, np.uint8))  # written, so that the call meets no new pages
        plan.work_data = self._arrays[-1].ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        return functools.partial(self._compute, graph, ctypes.pointer(plan))

    def _compute(self, graph: Any, plan: Any) -> None:
        if status := ggml.ggml_graph_compute(graph, plan):
            raise RuntimeError(ggml.ggml_status_to_string(status).decode())

"""A few ONNX operators as a session of ONNX Runtime, over NumPy's memory."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Without this, the import itself starts to send telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnx import helper, numpy_helper

from opgauge import Array, cpu_count

VERSION: str = onnxruntime.__version__
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators

_OPSETS = [helper.make_opsetid("", 24), helper.make_opsetid(CONTRIB, 1)]
_IR_VERSION = 11
_ONLY_FATAL = 4  # Errors are raised anyway.


def node(kind: str, inputs: str, outputs: str = "y", **attributes: Any) -> Any:
    """The names are separated by commas."""
    return helper.make_node(kind, inputs.split(","), outputs.split(","), **attributes)


def _element_type(array: Array) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))


class _Session:
    def __init__(self, model: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cpu_count()
        options.log_severity_level = _ONLY_FATAL
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._has_run = False

    def bind(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        binding = self._session.io_binding()
        binding.arrays = inputs, outputs  # It is given only their addresses, so this keeps them alive.
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, _element_type(array), array.shape, array.ctypes.data)
        run = functools.partial(self._session.run_with_iobinding, binding)
        if not self._has_run:  # A session's first run allocates its memory, which a timed call shouldn't include.
            run()
            self._has_run = True
        return run


_session_of = functools.lru_cache(maxsize=1)(_Session)


def bind_model(
    nodes: Sequence[Any],
    inputs: Mapping[str, Array | None],
    outputs: Mapping[str, Array],
    weights: Mapping[str, Array | None] | None = None,
) -> Callable[[], None]:
    """What runs the nodes on these contiguous arrays. An operand that is None is left out.

    The weights are a part of the model, which lets the session pack them and choose its layouts.
    """
    given = {name: array for name, array in inputs.items() if array is not None}
    constants = {name: array for name, array in (weights or {}).items() if array is not None}
    absent = {*inputs, *(weights or {})} - {*given, *constants}
    for each in nodes:
        each.input[:] = ["" if name in absent else name for name in each.input]
        while not each.input[-1]:
            each.input.pop()

    def described(arrays: Mapping[str, Array]) -> list[Any]:
        return [helper.make_tensor_value_info(name, _element_type(a), a.shape) for name, a in arrays.items()]

    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "kernel", described(given), described(outputs), initializers)
    model = helper.make_model(graph, opset_imports=_OPSETS, ir_version=_IR_VERSION)
    return _session_of(model.SerializeToString()).bind(given, outputs)

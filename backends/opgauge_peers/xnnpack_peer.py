"""XNNPACK, through a LiteRT model of one operator."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from opgauge import Array, Attributes, Backend, Contract, DType, Inputs, Kernel, Operation, SetupError, cpu_count

_CODES, _OPTIONS = schema.BuiltinOperator, schema.BuiltinOptions
_OPERATORS = {
    "sigmoid_qu8": _CODES.LOGISTIC,
    "leaky_relu_qu8": _CODES.LEAKY_RELU,
    "exp": _CODES.EXP,
    "tanh": _CODES.TANH,
    "sigmoid": _CODES.LOGISTIC,
    "gelu": _CODES.GELU,
    "softmax": _CODES.SOFTMAX,
    "matmul": _CODES.BATCH_MATMUL,
}


def _options(code: int, attributes: Attributes) -> tuple[int, Any]:
    match code:
        case _CODES.LEAKY_RELU:
            return _OPTIONS.LeakyReluOptions, schema.LeakyReluOptionsT(alpha=attributes["negative_slope"])
        case _CODES.GELU:
            return _OPTIONS.GeluOptions, schema.GeluOptionsT(approximate=attributes["approximate"] == "tanh")
        case _CODES.SOFTMAX:
            return _OPTIONS.SoftmaxOptions, schema.SoftmaxOptionsT(beta=1.0)
        case _CODES.BATCH_MATMUL:
            return _OPTIONS.BatchMatMulOptions, schema.BatchMatMulOptionsT()
    return _OPTIONS.NONE, None


def _model(code: int, shapes: Sequence[Sequence[int]], q: Attributes) -> bytes:
    """The last shape is the output's."""

    def tensor(side: str, shape: Sequence[int]) -> Any:
        if f"{side}_scale" not in q:
            return schema.TensorT(shape=list(shape), type=schema.TensorType.FLOAT32, name=side)
        quantization = schema.QuantizationParametersT(scale=[q[f"{side}_scale"]], zeroPoint=[q[f"{side}_zero_point"]])
        return schema.TensorT(shape=list(shape), type=schema.TensorType.UINT8, name=side, quantization=quantization)

    *inputs, output = range(len(shapes))
    operator = schema.OperatorT(inputs=inputs, outputs=[output])
    operator.builtinOptionsType, operator.builtinOptions = _options(code, q)
    tensors = [*(tensor("input", shape) for shape in shapes[:-1]), tensor("output", shapes[-1])]
    graph = schema.SubGraphT(tensors=tensors, inputs=inputs, outputs=[output], operators=[operator])
    kind = schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127))  # the old field is one byte
    model = schema.ModelT(version=3, operatorCodes=[kind], subgraphs=[graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _Model(Kernel):
    """LiteRT's softmax takes only the last axis, so another one is moved there outside the timed call."""

    def __init__(self, code: int, attributes: Attributes) -> None:
        self.code, self.attributes = code, attributes
        self.interpreters: dict[tuple[tuple[int, ...], ...], Any] = {}

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        *arrays, y = (np.asarray(array) for array in (*inputs, *out))
        if "axis" in self.attributes:
            *arrays, y = (array.swapaxes(self.attributes["axis"], -1) for array in (*arrays, y))
        if not all(array.size for array in arrays):  # LiteRT has no empty tensors
            return None, np.zeros_like(out[0])
        shapes = tuple(array.shape for array in (*arrays, y))
        if shapes not in self.interpreters:
            model = Interpreter(model_content=_model(self.code, shapes, self.attributes), num_threads=cpu_count())
            model.allocate_tensors()
            # LiteRT falls back on its own kernels without a word, and those aren't the ones under test.
            if not any(op["op_name"] == "DELEGATE" for op in model._get_ops_details()):
                raise NotImplementedError("LiteRT doesn't hand these parameters to XNNPACK")
            self.interpreters[shapes] = model
        for i, array in enumerate(arrays):
            self.interpreters[shapes].set_tensor(i, array)
        return self.interpreters[shapes], len(arrays)

    def call(self, arguments: Any) -> Any:
        if model := arguments[0]:
            model.invoke()
        return arguments

    def download(self, results: Any) -> Any:
        model, output = results
        if not model:
            return output
        y, attributes = model.get_tensor(output), self.attributes
        if "output_min" in attributes:  # LiteRT's operators have no limits of their own
            return np.clip(y, attributes["output_min"], attributes["output_max"])
        return y.swapaxes(attributes["axis"], -1) if "axis" in attributes else y


class _Xnnpack(Backend):
    name = "xnnpack"

    def device(self) -> str:
        return f"XNNPACK in LiteRT {importlib.metadata.version('ai-edge-litert')}"

    def supports(self, op: Operation) -> bool:
        return op.name in _OPERATORS

    def contract(self, op: Operation) -> Contract:
        if op.name == "leaky_relu_qu8":
            # Both multipliers are held in 16 bits, of which 8 are fractional.
            ratio = "float32(input_scale / output_scale)"
            return Contract(where=f"{ratio} <= 128 and float32({ratio} * negative_slope) >= 2**-8", precision="fast")
        return Contract(where="T == 'float32'") if op.dtypes else Contract()  # The adapter builds no 16-bit models.

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return _Model(_OPERATORS[op.name], attributes)


def make_backend(device: str) -> Backend:
    if device not in ("auto", "cpu"):
        raise SetupError("XNNPACK runs only on a CPU")
    return _Xnnpack()

"""XNNPACK, through a LiteRT model of one operator."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from opgauge import Array, Attributes, Backend, Contract, DType, Inputs, Kernel, Operation
from opgauge_peers.litert_model import CODES, Model, convolution

_OPERATORS = {
    "sigmoid_qu8": CODES.LOGISTIC,
    "leaky_relu_qu8": CODES.LEAKY_RELU,
    "exp": CODES.EXP,
    "tanh": CODES.TANH,
    "sigmoid": CODES.LOGISTIC,
    "gelu": CODES.GELU,
    "softmax": CODES.SOFTMAX,
    "matmul": CODES.BATCH_MATMUL,
    "conv2d": CODES.CONV_2D,
    "conv2d_qs8": CODES.CONV_2D,
}


def _options(code: int, attributes: Attributes) -> Any:
    match code:
        case CODES.LEAKY_RELU:
            return schema.LeakyReluOptionsT(alpha=attributes["negative_slope"])
        case CODES.GELU:
            return schema.GeluOptionsT(approximate=attributes["approximate"] == "tanh")
        case CODES.SOFTMAX:
            return schema.SoftmaxOptionsT(beta=1.0)
        case CODES.BATCH_MATMUL:
            return schema.BatchMatMulOptionsT()
    return None


def _quantization(side: str, q: Attributes) -> tuple[list[float], int]:
    return ([q[f"{side}_scale"]], q[f"{side}_zero_point"]) if f"{side}_scale" in q else ([], 0)


def _delegated(model: Model) -> Any:
    """LiteRT falls back on its own kernels without a word, and those aren't the ones under test."""
    interpreter = model.interpreter()
    [output] = interpreter.get_output_details()
    delegates = [op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE"]
    if not any(output["index"] in op["outputs"] for op in delegates):
        raise NotImplementedError("LiteRT doesn't hand these parameters to XNNPACK")
    return interpreter


class _Operator(Kernel):
    """LiteRT's softmax takes only the last axis, so another one is moved there outside the timed call."""

    def __init__(self, code: int, attributes: Attributes) -> None:
        self.code = code
        self.attributes = attributes
        self.interpreters: dict[tuple[tuple[int, ...], ...], Any] = {}

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        *arrays, y = (np.asarray(array) for array in (*inputs, *out))
        if "axis" in self.attributes:
            *arrays, y = (array.swapaxes(self.attributes["axis"], -1) for array in (*arrays, y))
        if not all(array.size for array in arrays):  # LiteRT has no empty tensors
            return None, np.zeros_like(out[0])
        shapes = tuple(array.shape for array in (*arrays, y))
        if shapes not in self.interpreters:
            model = Model()
            operands = [model.input(array, *_quantization("input", self.attributes)) for array in arrays]
            output = model.tensor(y, *_quantization("output", self.attributes))
            model.apply(self.code, operands, output, _options(self.code, self.attributes))
            self.interpreters[shapes] = _delegated(model)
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


class _Convolution(_Operator):
    """LiteRT has the channels last, so those of floats are moved there outside the timed call."""

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        x, w, y = (np.asarray(array) for array in (*inputs[:2], *out))
        if not y.size:
            return None, np.zeros_like(y)
        scales = []
        if x.dtype == np.int8:
            multiplier, shift = map(np.asarray, inputs[3:])
            scales = np.ldexp(multiplier, shift - 31).tolist()
        else:
            x, w, y = (np.moveaxis(array, 1, -1) for array in (x, w, y))
        interpreter = _delegated(convolution(x, w, inputs[2], y, self.attributes, scales))
        interpreter.set_tensor(0, x)
        interpreter.invoke()  # The first run sets XNNPACK's operators up, which a timed call shouldn't include.
        return interpreter, interpreter.get_output_details()[0]["index"]

    def download(self, results: Any) -> Any:
        y = super().download(results)
        return np.moveaxis(y, -1, 1) if results[0] and y.dtype != np.int8 else y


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
        if op.name == "conv2d_qs8":
            return Contract(precision="fast")  # It scales its sums in float32.
        return Contract(where="T == 'float32'") if op.dtypes else Contract()  # The adapter builds no 16-bit models.

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        code = _OPERATORS[op.name]
        return (_Convolution if code == CODES.CONV_2D else _Operator)(code, attributes)


def make_backend(device: str) -> Backend:
    return _Xnnpack()

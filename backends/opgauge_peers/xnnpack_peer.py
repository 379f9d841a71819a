"""XNNPACK, through a LiteRT model of one operator."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from opgauge import Array, Attributes, Backend, DType, Inputs, Kernel, Operation, SetupError, cpu_count

_OPERATORS = {"sigmoid_qu8": schema.BuiltinOperator.LOGISTIC, "leaky_relu_qu8": schema.BuiltinOperator.LEAKY_RELU}


def _model(code: int, shape: Sequence[int], q: Attributes) -> bytes:
    def tensor(side: str) -> Any:
        quantization = schema.QuantizationParametersT(scale=[q[f"{side}_scale"]], zeroPoint=[q[f"{side}_zero_point"]])
        return schema.TensorT(shape=list(shape), type=schema.TensorType.UINT8, name=side, quantization=quantization)

    operator = schema.OperatorT(inputs=[0], outputs=[1])
    if "negative_slope" in q:
        operator.builtinOptionsType = schema.BuiltinOptions.LeakyReluOptions
        operator.builtinOptions = schema.LeakyReluOptionsT(alpha=q["negative_slope"])
    graph = schema.SubGraphT(tensors=[tensor("input"), tensor("output")], inputs=[0], outputs=[1], operators=[operator])
    kind = schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=code)
    model = schema.ModelT(version=3, operatorCodes=[kind], subgraphs=[graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _Model(Kernel):
    def __init__(self, code: int, attributes: Attributes) -> None:
        self.code, self.attributes = code, attributes
        self.interpreters: dict[tuple[int, ...], Any] = {}

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        x = np.asarray(inputs[0])
        if x.shape not in self.interpreters:
            model = Interpreter(model_content=_model(self.code, x.shape, self.attributes), num_threads=cpu_count())
            model.allocate_tensors()
            # LiteRT falls back on its own kernels without a word, and those aren't the ones under test.
            if x.size and not any(op["op_name"] == "DELEGATE" for op in model._get_ops_details()):
                raise NotImplementedError("LiteRT doesn't hand these parameters to XNNPACK")
            self.interpreters[x.shape] = model
        self.interpreters[x.shape].set_tensor(0, x)
        return self.interpreters[x.shape]

    def call(self, arguments: Any) -> Any:
        arguments.invoke()
        return arguments

    def download(self, results: Any) -> Any:
        """LiteRT's operators have no limits of their own."""
        return np.clip(results.get_tensor(1), self.attributes["output_min"], self.attributes["output_max"])


class _Xnnpack(Backend):
    name = "xnnpack"

    def device(self) -> str:
        return f"XNNPACK in LiteRT {importlib.metadata.version('ai-edge-litert')}"

    def supports(self, op: Operation) -> bool:
        return op.name in _OPERATORS

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return _Model(_OPERATORS[op.name], attributes)


def make_backend(device: str) -> Backend:
    if device not in ("auto", "cpu"):
        raise SetupError("XNNPACK runs only on a CPU")
    return _Xnnpack()

"""Small LiteRT models, built in memory."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from opgauge import Array, Attributes, cpu_count

CODES = schema.BuiltinOperator


class Model:
    """A chain of operators. A tensor is known by its number, and has the shape and dtype of an array."""

    def __init__(self) -> None:
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self._model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self._graph], buffers=[schema.BufferT()])

    def tensor(self, like: Array, scales: Sequence[float] = (), zero_point: int = 0, axis: int = 0) -> int:
        """With `scales`, it is quantized: as a whole, or along an axis."""
        tensor = schema.TensorT(shape=list(like.shape), type=getattr(schema.TensorType, like.dtype.name.upper()))
        if scales:
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[zero_point] * len(scales))
            tensor.quantization.quantizedDimension = axis
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def input(self, like: Array, scales: Sequence[float] = (), zero_point: int = 0) -> int:
        self._graph.inputs.append(number := self.tensor(like, scales, zero_point))
        return number

    def constant(self, array: Array, scales: Sequence[float] = (), axis: int = 0) -> int:
        number = self.tensor(array, scales, axis=axis)
        self._graph.tensors[number].buffer = len(self._model.buffers)
        self._model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return number

    def apply(self, code: int, inputs: Sequence[int], output: int, options: Any = None) -> int:
        """The last operator's output is the model's."""
        operator = schema.OperatorT(opcodeIndex=len(self._graph.operators), inputs=list(inputs), outputs=[output])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions = options
        self._graph.operators.append(operator)
        self._graph.outputs = [output]
        # The old field for the code is one byte.
        self._model.operatorCodes.append(schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        return output

    def interpreter(self, **options: Any) -> Any:
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), b"TFL3")
        interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=cpu_count(), **options)
        interpreter.allocate_tensors()
        return interpreter


def convolution(x: Array, w: Array, bias: Array | None, y: Array, q: Attributes, scales: Sequence[float] = ()) -> Model:
    """With the channels last, and the weights as a part of the model. With `scales`, it works on 8-bit codes."""
    of_input, of_output = (([1.0], q[f"{side}_zero_point"]) if scales else ([], 0) for side in ("input", "output"))
    model = Model()
    image = model.input(x, *of_input)
    if any(q["padding"]):  # XNNPACK merges this step into the convolution.
        top, left, bottom, right = q["padding"]
        margins = np.array([[0, 0], [top, bottom], [left, right], [0, 0]], np.int32)
        image = model.apply(CODES.PAD, [image, model.constant(margins)], model.tensor(np.pad(x, margins), *of_input))
    if q["groups"] == x.shape[-1]:
        code = CODES.DEPTHWISE_CONV_2D
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=len(w) // x.shape[-1])
        weights = model.constant(w.swapaxes(0, 3), scales, axis=3)
    else:
        code = CODES.CONV_2D
        options = schema.Conv2DOptionsT()
        weights = model.constant(w, scales)
    options.padding = schema.Padding.VALID
    options.strideH, options.strideW = q["stride"]
    options.dilationHFactor, options.dilationWFactor = q["dilation"]
    offsets = model.constant(np.zeros(len(w), np.int32 if scales else w.dtype) if bias is None else bias, scales)
    model.apply(code, [image, weights, offsets], model.tensor(y, *of_output), options)
    return model

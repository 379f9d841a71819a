"""A user's own MLIR file, in linalg or StableHLO, as a backend on any IREE target.

A function is named after its operation, with `__VALUE` for each enumerated value that it is for and
`__no_INPUT` for each optional input that it lacks. It takes the inputs, then the other numeric attributes.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import DTYPES, Array, Attributes, Backend, DType, Inputs, Kernel, Operation, SetupError
from opgauge_iree import cache
from opgauge_iree.backend import IreeBackend
from opgauge_iree.ir.builder import bindings
from opgauge_iree.runtime import Invoke, Runtime, push_number

_FLOATS = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class _Type:
    element: str
    shape: tuple[int, ...] | None  # None for a scalar; a dynamic size is negative

    @property
    def dtype(self) -> DType:
        return DTYPES[_FLOATS.get(self.element) or self.element.lstrip("s").replace("i", "int")]

    @property
    def code(self) -> int:
        """IREE's number for the element type, which treats every integer as signless."""
        kind = {"f": "FLOAT", "b": "BFLOAT"}.get(self.element[0], "INT")
        return int(getattr(rt.HalElementType, f"{kind}_{8 * self.dtype.itemsize}"))

    def holds(self, dtype: DType) -> bool:
        is_signless = self.element.startswith("i") and dtype.kind in "iu"
        return dtype.itemsize == self.dtype.itemsize if is_signless else dtype == self.dtype


@dataclass(frozen=True)
class _Function:
    name: str
    parameters: list[_Type]
    results: list[_Type]


class MlirFile(Backend):
    def __init__(self, path: Path, host: IreeBackend) -> None:
        self.name, self.path, self.host, self.on_host = path.stem, path, host, host.on_host
        self.source = path.read_text(encoding="utf-8-sig")
        self.functions = _read_functions(path, self.source)
        self._loaded: dict[str, Invoke] = {}

    def unavailable(self) -> str | None:
        if not (reason := self.host.unavailable()):
            self._binary()  # so that a compile error is reported once, before any case
        return reason

    def device(self) -> str:
        return self.host.device()

    def supports(self, op: Operation) -> bool:
        return any(function.name.split("__")[0] == op.name for function in self.functions)

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        enumerated = {name: value for name, value in attributes.items() if op.attributes[name].values}
        absent = {f"no_{tensor.name}" for tensor in op.inputs if tensor.name not in dtypes}
        needed = absent | {str(v).lower() for name, v in enumerated.items() if len(op.attributes[name].values) > 1}
        numbers = {name: value for name, value in attributes.items() if name not in enumerated}
        for function in self.functions:
            first, *tags = function.name.split("__")
            known = {str(value).lower() for a in op.attributes.values() for value in a.values}
            if first != op.name or {tag for tag in tags if tag in known or tag.startswith("no_")} != needed:
                continue
            if len(function.parameters) != len(dtypes) + len(numbers) or len(function.results) != len(op.outputs):
                takes, gives = ", ".join([*dtypes, *numbers]), ", ".join(output.name for output in op.outputs)
                raise SetupError(f"{self.path}: @{function.name} must take ({takes}) and return ({gives})")
            if all(type.holds(dtype) for type, dtype in zip(function.parameters, dtypes.values(), strict=False)):
                runtime = self.host.opened.runtime
                if function.name not in self._loaded:
                    self._loaded[function.name] = runtime.load(self._binary(), function.name)
                return _MlirKernel(op, attributes, [*numbers.values()], function, runtime, self._loaded[function.name])
        return _MlirKernel(op, attributes, [], None, self.host.opened.runtime, None)

    def _binary(self) -> bytes:
        target, digest = self.host.opened.target, hashlib.sha256(self.source.encode()).hexdigest()[:32]
        try:
            return cache.cached(target, digest, lambda: cache.compile_module(self.source, target.flags, "auto"))
        except RuntimeError as error:
            raise SetupError(str(error).replace("<stdin>", str(self.path))) from None


def _read_functions(path: Path, source: str) -> list[_Function]:
    ir = bindings()

    def read(type: Any) -> _Type:
        is_tensor = isinstance(type, ir.RankedTensorType)
        return _Type(str(type.element_type), tuple(type.shape)) if is_tensor else _Type(str(type), None)

    with ir.Context():
        try:
            module = ir.Module.parse(source)
        except ir.MLIRError as error:
            raise SetupError(f"{path}: {error}") from None
        found = [op for op in module.body.operations if op.operation.name in ("func.func", "util.func")]
        typed = [(op.attributes["sym_name"].value, op.attributes["function_type"].value) for op in found]
        return [_Function(name, [*map(read, type.inputs)], [*map(read, type.results)]) for name, type in typed]


@dataclass
class _MlirKernel(Kernel):
    op: Operation
    attributes: Attributes
    numbers: Sequence[Any]
    function: _Function | None
    runtime: Runtime
    invoke: Invoke | None

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        self.op.validate(inputs, self.attributes)  # MLIR can't refuse, and IREE trusts dynamic sizes to agree
        if self.function is None:
            raise NotImplementedError("the file has no function for this call")
        arguments = rt.VmVariantList(len(self.function.parameters))
        values: list[Any] = [*(array for array in inputs if array is not None), *self.numbers]
        for type, value in zip(self.function.parameters, values, strict=True):
            if type.shape is None:
                push_number(arguments, value)
                continue
            array = np.asarray(value, None if isinstance(value, np.ndarray) else type.dtype, order="C")
            shape = _folded(array.shape, len(type.shape))
            if any(0 <= static != size for static, size in zip(type.shape, shape, strict=True)):
                raise NotImplementedError(f"@{self.function.name} takes only the shape {list(type.shape)}")
            arguments.push_ref(rt.HalBufferView(self.runtime.send(array), list(shape), type.code))
        return self.function, self.invoke, arguments, out

    def call(self, arguments: Any) -> Any:
        function, invoke, values, out = arguments
        invoke(values, results := rt.VmVariantList(len(out)))
        return function, results, out

    def download(self, results: Any) -> Any:
        function, views, out = results
        arrays = []
        for i, (type, wanted) in enumerate(zip(function.results, out, strict=True)):
            view = views.get_as_object(i, rt.HalBufferView)
            fits = tuple(view.shape) == _folded(wanted.shape, len(view.shape))
            arrays.append(
                np.empty(wanted.shape if fits else view.shape, wanted.dtype if type.holds(wanted.dtype) else type.dtype)
            )
            self.runtime.fetch(view.get_buffer(), arrays[-1])
        return tuple(arrays)


def _folded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """MLIR has no tensors of any rank, so leading dimensions fold into one."""
    padded = (1,) * (rank - len(shape)) + shape
    kept = len(padded) - rank + 1
    return (math.prod(padded[:kept]), *padded[kept:]) if rank else ()

"""A user's own MLIR file, in linalg or StableHLO, as a backend on any IREE target."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import Array, Attributes, Backend, Contract, DType, Inputs, Kernel, Operation, SetupError
from opgauge_iree import cache
from opgauge_iree.backend import IreeBackend
from opgauge_iree.gpu.foreign import compile_foreign
from opgauge_iree.mlir_functions import Choices, Function, Source, Type, Variant
from opgauge_iree.process import setting_up
from opgauge_iree.runtime import Invoke, Runtime, push_number


class MlirFile(Backend):
    def __init__(self, path: Path, host: IreeBackend) -> None:
        self.name = path.stem
        self.host = host
        self.on_host = host.on_host
        self.source = Source(path)
        self._choices: dict[Operation, Choices] = {}
        self._loaded: dict[tuple[Function, Runtime], Invoke] = {}

    def unavailable(self) -> str | None:
        return self.host.unavailable()

    def device(self) -> str:
        return self.host.device()

    def supports(self, op: Operation) -> bool:
        functions = self._choices_for(op).functions
        for function in functions:
            with setting_up:
                self._binary(function)  # so that a compile error is reported once, before any case
        return bool(functions)

    def kernel_names(self) -> Mapping[str, Any]:
        """The operations that its functions are named after, so that a misspelt one gets a hint."""
        named = dict.fromkeys(function.op for function in self.source.functions if not function.is_called)
        return named | dict(super().kernel_names())

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        functions = self._choices_for(op).matching(dtypes, attributes)
        return _MlirKernel(op, attributes, functions, self._load)

    def _choices_for(self, op: Operation) -> Choices:
        if op not in self._choices:
            self._choices[op] = Choices(self.source, op, self._outputs(op))
        return self._choices[op]

    def _outputs(self, op: Operation) -> Sequence[str]:
        return self.declared_contracts.get(op.name, Contract()).output_names(op)

    def _load(self, function: Function) -> tuple[Runtime, Invoke]:
        with setting_up:
            runtime = self.host.opened.runtime  # a CPU has a new one after a fork
            if (function, runtime) not in self._loaded:
                self._loaded[function, runtime] = runtime.load(self._binary(function), function.name)
            return runtime, self._loaded[function, runtime]

    def _binary(self, function: Function) -> bytes:
        """Each function is a module of its own, so that a device without float64 can still load the others."""
        target = self.host.opened.target

        def make() -> bytes:
            text = self.source.with_only(function)
            if self.on_host:
                return cache.compile_module(text, target.foreign_flags, "auto")
            return compile_foreign(text, target.foreign_flags)

        key = repr((self.source.text, function.name, target.foreign_flags))
        try:
            return cache.cached(target, hashlib.sha256(key.encode()).hexdigest()[:32], make)
        except RuntimeError as error:
            path = str(self.source.path)  # which the compiler knows as "-"
            raise SetupError(re.sub(r"(?<!\S)-(?=:\d)", lambda _: path, f"{path}: {error}")) from None


@dataclass
class _Call:
    function: Function
    runtime: Runtime
    invoke: Invoke
    values: Any
    out: Sequence[Array]


@dataclass
class _MlirKernel(Kernel):
    op: Operation
    attributes: Attributes
    functions: Sequence[Function]
    load: Callable[[Function], tuple[Runtime, Invoke]]

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> _Call:
        self.op.validate(inputs, self.attributes)  # MLIR can't refuse, and IREE trusts dynamic sizes to agree
        arrays = [array for array in inputs if array is not None]
        function = self._fitting(arrays)
        runtime, invoke = self.load(function)
        names = [*(tensor.name for tensor in self.op.inputs), *["an output"] * len(out)]
        for name, array in zip(names, (*inputs, *out), strict=True):
            runtime.check_size(name, 0 if array is None else array.nbytes)
        numbers = Variant.of(self.op, (), self.attributes).numbers
        values: list[Any] = [*arrays, *(self.attributes[name] for name in numbers)]
        arguments = rt.VmVariantList(len(function.parameters))
        for type, value in zip(function.parameters, values, strict=True):
            if type.shape is None:
                push_number(arguments, value)
            else:
                array = np.asarray(value, None if isinstance(value, np.ndarray) else type.dtype, order="C")
                shape = list(type.fold(array.shape))
                arguments.push_ref(rt.HalBufferView(runtime.send(array), shape, _element_code(type, array)))
        return _Call(function, runtime, invoke, arguments, out)

    def _fitting(self, arrays: Sequence[Array]) -> Function:
        if not self.functions:
            raise NotImplementedError("the file has no function for this call")
        for function in self.functions:
            misfits = [type for type, a in zip(function.parameters, arrays, strict=False) if not type.fits(a.shape)]
            if not misfits:
                return function
        raise NotImplementedError(f"@{function.name} takes only the shape {list(misfits[0].shape or ())}")

    def call(self, arguments: _Call) -> tuple[_Call, Any]:
        views = rt.VmVariantList(len(arguments.out))
        arguments.invoke(arguments.values, views)
        return arguments, views

    def download(self, results: tuple[_Call, Any]) -> tuple[Array, ...]:
        call, views = results
        arrays = []
        for i, (type, wanted) in enumerate(zip(call.function.results, call.out, strict=True)):
            view = views.get_as_object(i, rt.HalBufferView)
            shape = wanted.shape if tuple(view.shape) == type.fold(wanted.shape) else view.shape
            arrays.append(np.empty(shape, wanted.dtype if type.holds(wanted.dtype) else type.dtype))
            call.runtime.fetch(view.get_buffer(), arrays[-1])
        return tuple(arrays)


def _element_code(type: Type, array: Array) -> int:
    """IREE's number for the element type, which treats every integer as signless."""
    kind = {"f": "FLOAT", "b": "BFLOAT"}.get(type.element[0], "INT")
    return int(getattr(rt.HalElementType, f"{kind}_{8 * array.itemsize}"))

"""The `numpy` backend: any spec's reference, rounded once. It proves the plumbing, not the reference."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import opgauge
from opgauge import Array, Attributes, DType, Inputs, Operation

_MOST_KEPT_BYTES = 64 << 20


class RoundedReference(opgauge.Kernel):
    def __init__(self, op: Operation, attributes: Attributes) -> None:
        self.op = op
        self.attributes = attributes
        self._results: dict[Any, list[Array]] = {}  # by the whole of the inputs, since a case repeats its calls

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> tuple[Array, ...]:
        inputs, out = arguments
        self.op.validate(inputs, self.attributes, out)
        is_small = sum(array.nbytes for array in (*inputs, *out) if array is not None) <= _MOST_KEPT_BYTES
        key = tuple(None if a is None else (a.shape, a.dtype, a.tobytes()) for a in inputs) if is_small else None
        if not (results := self._results.get(key)):
            references = opgauge.evaluate_reference(self.op, inputs, self.attributes)
            results = [opgauge.round_to(r.value, array.dtype).copy() for r, array in zip(references, out, strict=True)]
            if is_small and len(self._results) < 2:
                self._results[key] = results
        for array, result in zip(out, results, strict=True):
            array[...] = result
        return tuple(out)


class NumpyBackend(opgauge.Backend):
    name = "numpy"
    default = True
    worth_timing = False
    is_reference = True

    def device(self) -> str:
        return f"NumPy {np.__version__}, the references in float64"

    def supports(self, op: Operation) -> bool:
        return True

    def contract(self, op: Operation) -> opgauge.Contract:
        return opgauge.Contract(precision="accurate")

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> opgauge.Kernel:
        return RoundedReference(op, attributes)


@opgauge.hookimpl
def opgauge_backends() -> list[opgauge.Backend]:
    return [NumpyBackend()]

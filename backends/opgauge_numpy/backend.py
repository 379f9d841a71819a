"""The `numpy` backend: any spec's reference, rounded once. It proves the plumbing, not the reference."""

from collections.abc import Mapping, Sequence

import numpy as np

import opgauge
from opgauge import Array, Attributes, DType, Inputs, Operation


class RoundedReference(opgauge.Kernel):
    def __init__(self, op: Operation, attributes: Attributes) -> None:
        self.op, self.attributes = op, attributes

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> tuple[Array, ...]:
        inputs, out = arguments
        self.op.validate(inputs, self.attributes, out)
        for array, reference in zip(out, opgauge.evaluate_reference(self.op, inputs, self.attributes), strict=True):
            array[...] = opgauge.round_to(reference.value, array.dtype)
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

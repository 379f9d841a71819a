"""The IREE backends, as the harness sees them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import opgauge
from opgauge import Array, Attributes, DType, Inputs, Kernel, Operation
from opgauge_iree import cache
from opgauge_iree.cpu import isa
from opgauge_iree.cpu.target import CpuTarget
from opgauge_iree.kernels import PLANNERS
from opgauge_iree.plan import Plan
from opgauge_iree.target import Device, Target


def plan_call(target: Target, op: Operation, inputs: Inputs, out: Sequence[Array], attributes: Attributes) -> Plan:
    op.validate(inputs, attributes, out)  # kernels trust their sizes, so nothing may get past this
    if not all(array.flags.writeable for array in out):
        raise ValueError("out is read-only")
    plan = target.new_plan([tensor.name for tensor in (*op.inputs, *op.outputs)], [*inputs, *out])
    PLANNERS[op.name](plan, *plan.arrays, **attributes)
    if any(array.size for array in out):
        plan.check_layouts()
    return plan


class IreeKernel(Kernel):
    """Plans each new layout of arrays, and hands the rest to the device's kernel for that plan."""

    def __init__(self, backend: "IreeBackend", op: Operation, attributes: Attributes) -> None:
        self.backend, self.op, self.attributes = backend, op, attributes
        self._loaded: dict[Any, Kernel] = {}

    def _load(self, inputs: Inputs, out: Sequence[Array]) -> Kernel:
        key = tuple(None if a is None else (a.shape, a.strides, a.dtype) for a in (*inputs, *out))
        if key not in self._loaded:
            self._loaded = {
                key: self.backend.opened.load(plan_call(self.backend.target, self.op, inputs, out, self.attributes))
            }
        return self._loaded[key]

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        kernel = self._load(inputs, out)
        return kernel, kernel.upload(inputs, out)

    def call(self, arguments: Any) -> Any:
        kernel, uploaded = arguments
        return kernel, kernel.call(uploaded)  # which returns only when the device is done

    def download(self, results: Any) -> Any:
        kernel, finished = results
        return kernel.download(finished)

    def specialize(self, inputs: Inputs, out: Sequence[Array]) -> Callable[[Inputs, Sequence[Array]], Any]:
        return self._load(inputs, out).run


class IreeBackend(opgauge.Backend):
    name = "iree-cpu"
    default = True

    @functools.cached_property
    def target(self) -> CpuTarget:
        return CpuTarget(isa.host(), opgauge.cpu_count())

    @functools.cached_property
    def opened(self) -> Device:
        from opgauge_iree.cpu.device import CpuDevice

        return CpuDevice(self.target, functools.partial(cache.compiled, self.target))

    def device(self) -> str:
        return self.opened.description

    def supports(self, op: Operation) -> bool:
        return op.name in PLANNERS

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return IreeKernel(self, op, attributes)


@opgauge.hookimpl
def opgauge_backends() -> list[opgauge.Backend]:
    return [IreeBackend()]

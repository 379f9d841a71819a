"""Runs plans on a Vulkan or CUDA device. What `upload` sends stays there for any number of calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import Array, Inputs, Kernel
from opgauge_iree.gpu.discovery import Found
from opgauge_iree.gpu.runtime import GpuRuntime
from opgauge_iree.gpu.target import GpuTarget
from opgauge_iree.plan import Launch, Plan, Program, Slot
from opgauge_iree.runtime import NO_RESULTS, Invoke, push_number
from opgauge_iree.target import Binaries, Device

_MAX_BYTES = 2**31 - 1  # offsets are 32-bit


class GpuDevice(Device):
    def __init__(self, found: Found, target: GpuTarget, binaries: Binaries) -> None:
        self.found = found
        self.target = target
        self.binaries = binaries
        self._runtime = GpuRuntime(found)
        self.description = (
            f"{found.name.partition(' (llvmpipe Mesa')[0]}, {target.name}" + ", a software device" * found.is_software
        )
        self.is_software = found.is_software
        self._functions: dict[Program, Invoke] = {}

    @property
    def runtime(self) -> GpuRuntime:
        return self._runtime

    def failure(self) -> str | None:
        return self.runtime.failure()

    def function(self, program: Program) -> Invoke:
        if program not in self._functions:
            self._functions[program] = self.runtime.load(self.binaries(program))
        return self._functions[program]

    def load(self, plan: Plan) -> Kernel:
        constants = [slot for slot, _ in plan.constants]
        for slot in filter(None, (*plan.arrays, *constants, *plan.scratches)):
            if slot.span > _MAX_BYTES:
                raise NotImplementedError(f"{slot.name} takes {slot.span:,} bytes; on a GPU the limit is 2 GiB")
            self.runtime.check_size(slot.name, slot.span)
        return _GpuKernel(self, plan)


@dataclass
class _Resident:
    buffers: dict[int, Any]
    calls: list[tuple[Invoke, Any]]
    out: Sequence[Array]


_STATUS = Slot(-1, "status", "int32", (1,), (1,))


class _GpuKernel(Kernel):
    def __init__(self, device: GpuDevice, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self.functions = [device.function(launch.program) for launch in plan.launches]

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> _Resident:
        runtime, plan = self.device.runtime, self.plan
        if not plan.launches:
            return _Resident({}, [], out)
        # The outputs go too. An element that no kernel writes then comes back as it was, and not as whatever an
        # earlier call left in the device's memory, which may well be the right answer.
        sent = {i: array for i, array in enumerate((*inputs, *out)) if array is not None}
        sent |= {slot.index: array for slot, array in plan.constants}
        sent[_STATUS.index] = np.zeros(1, np.int32)
        buffers = {index: runtime.send(array) for index, array in sent.items()}
        buffers |= {slot.index: runtime.allocate(slot.span) for slot in plan.scratches}
        calls = [(f, _arguments(launch, buffers)) for f, launch in zip(self.functions, plan.launches, strict=True)]
        return _Resident(buffers, calls, out)

    def call(self, arguments: _Resident) -> _Resident:
        for invoke, values in arguments.calls:
            invoke(values, NO_RESULTS)
        return arguments

    def download(self, results: _Resident) -> tuple[Array, ...]:
        if results.calls:
            self.device.runtime.fetch(results.buffers[_STATUS.index], status := np.zeros(1, np.int32))
            if status[0]:
                raise NotImplementedError(f"this size needs more loop turns than {self.device.found.name} allows")
            for slot, array in zip(self.plan.arrays[-len(results.out) :], results.out, strict=True):
                if slot:
                    self.device.runtime.fetch(results.buffers[slot.index], array)
        return tuple(results.out)


def _arguments(launch: Launch, buffers: dict[int, Any]) -> Any:
    arguments = rt.VmVariantList(len(launch.arguments) + 3)
    for slot in (_STATUS, *launch.arguments):
        if isinstance(slot, Slot):
            arguments.push_ref(buffers[slot.index].ref)
    for scalar in (*launch.grid, *launch.arguments):
        if not isinstance(scalar, Slot):
            push_number(arguments, scalar)
    return arguments

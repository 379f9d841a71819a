"""Runs plans on this host, directly on the caller's memory."""

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import Array, Inputs, Kernel, cpu_name
from opgauge_iree.cpu.target import CpuTarget
from opgauge_iree.plan import Launch, Plan, Program, Slot
from opgauge_iree.runtime import NO_RESULTS, Invoke, Runtime
from opgauge_iree.target import Binaries, Device

_ALIGNMENT = 64
_KEPT_SCRATCH_BYTES = 64 << 20
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the object's header
_threads = threading.local()


def _address(array: Array) -> int:
    """`array.ctypes.data`, which is several times slower."""
    return _pointer_at(id(array) + _DATA_FIELD).value


def _aligned(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-_address(memory) % _ALIGNMENT :][:size]


def _scratch(size: int) -> Array:
    """Kept for each thread, since fresh pages cost more than a small kernel."""
    kept: Array | None = getattr(_threads, "scratch", None)
    if kept is None or len(kept) < size:
        kept = _aligned(size)
        if size <= _KEPT_SCRATCH_BYTES:
            _threads.scratch = kept
    return kept


@functools.cache
def _runtime(threads: int, process: int) -> tuple[Runtime, Any]:
    """The calling thread or a pool, with the anchor that dispatches take. A forked process needs a new pool."""
    rt.flags.parse_flags(f"--task_topology_group_count={threads}")
    driver = rt._binding.create_hal_driver("local-task" if threads > 1 else "local-sync")  # not the cached one
    runtime = Runtime(driver.create_default_device(), shares_memory=True)
    return runtime, runtime.allocate(_ALIGNMENT).ref


class CpuDevice(Device):
    def __init__(self, target: CpuTarget, binaries: Binaries) -> None:
        self.target, self.threads, self.binaries = target, target.threads, binaries
        self.description = f"{cpu_name()}, {target.name}, {target.threads} thread{'s' * (target.threads > 1)}"
        self._functions: dict[tuple[Program, Runtime], Invoke] = {}

    @property
    def runtime(self) -> Runtime:
        return _runtime(self.threads, os.getpid())[0]

    def load(self, plan: Plan) -> Kernel:
        return _CpuKernel(self, plan)

    def step(self, launch: Launch) -> "_Step":
        runtime, anchor = _runtime(self.threads if launch.grid.tasks > 1 else 1, os.getpid())
        if (launch.program, runtime) not in self._functions:
            self._functions[launch.program, runtime] = runtime.load(self.binaries(launch.program))
        return _Step(launch, anchor, self._functions[launch.program, runtime])


class _Step:
    def __init__(self, launch: Launch, anchor: Any, invoke: Invoke) -> None:
        self.launch, self.anchor, self.invoke = launch, anchor, invoke

    def arguments(self, addresses: dict[int, int]) -> Any:
        arguments = rt.VmVariantList(len(self.launch.arguments) + 2)
        arguments.push_ref(self.anchor)
        arguments.push_int(self.launch.grid.tasks)
        for argument in self.launch.arguments:
            if type(argument) is Slot:
                arguments.push_int(addresses[argument.index])
            elif type(argument) is float:
                arguments.push_float(argument)
            else:
                arguments.push_int(argument)
        return arguments


class _CpuKernel(Kernel):
    def __init__(self, device: CpuDevice, plan: Plan) -> None:
        self.device, self.plan = device, plan
        self.steps, self.process = [*map(device.step, plan.launches)], os.getpid()
        self.constants = {slot.index: _address(array) for slot, array in plan.constants}
        self.scratch_offsets, self.scratch_size = {}, 0
        for slot in plan.scratches:
            self.scratch_offsets[slot.index] = self.scratch_size
            self.scratch_size += -(-slot.size * slot.itemsize // _ALIGNMENT) * _ALIGNMENT

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        if self.process != os.getpid():  # a fork leaves the pool's threads behind
            self.steps, self.process = [*map(self.device.step, self.plan.launches)], os.getpid()
        arrays = [*inputs, *out]
        addresses = {i: _address(array) for i, array in enumerate(arrays) if array is not None} | self.constants
        if self.scratch_offsets:
            arrays.append(scratch := _scratch(self.scratch_size))
            addresses |= {index: _address(scratch) + offset for index, offset in self.scratch_offsets.items()}
        # The arrays go along, since only their addresses are in the arguments.
        return [(step.invoke, step.arguments(addresses)) for step in self.steps], tuple(out), arrays

    def call(self, arguments: Any) -> Any:
        for invoke, values in arguments[0]:
            invoke(values, NO_RESULTS)
        return arguments[1]

"""Runs plans on this host, directly on the caller's memory."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import Array, Inputs, Kernel, cpu_name
from opgauge_iree.cpu.target import CpuTarget
from opgauge_iree.plan import Launch, Plan, Program, Slot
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


class _Executor:
    """One of IREE's CPU drivers: the calling thread, or a pool."""

    def __init__(self, threads: int) -> None:
        if threads > 1:
            rt.flags.parse_flags(f"--task_topology_group_count={threads}")
        self.process = os.getpid()
        self.instance = rt.VmInstance()
        self.device = rt._binding.create_hal_driver(
            "local-task" if threads > 1 else "local-sync"
        ).create_default_device()
        self.hal = rt.create_hal_module(self.instance, self.device)
        self.anchor = self.device.allocator.allocate_buffer(
            int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT), 64
        ).ref

    def load(self, binary: bytes) -> Callable[[Any], None]:
        module = rt.VmModule.copy_buffer(self.instance, binary)
        context, main = rt.VmContext(self.instance, [self.hal, module]), module.lookup_function("main")
        nothing, lock = rt.VmVariantList(0), threading.Lock()

        def invoke(arguments: Any) -> None:
            with lock:  # a context runs one call at a time
                context.invoke(main, arguments, nothing)

        return invoke


_executor = functools.cache(lambda threads, process: _Executor(threads))


class CpuDevice(Device):
    def __init__(self, target: CpuTarget, binaries: Binaries) -> None:
        self.threads, self.binaries = target.threads, binaries
        self.description = f"{cpu_name()}, {target.name}, {target.threads} thread{'s' * (target.threads > 1)}"
        self._functions: dict[tuple[Program, _Executor], Callable[[Any], None]] = {}

    def load(self, plan: Plan) -> Kernel:
        return _CpuKernel(plan, [self._step(launch) for launch in plan.launches])

    def _step(self, launch: Launch) -> "_Step":
        executor = _executor(self.threads if launch.tasks > 1 else 1, os.getpid())
        if (launch.program, executor) not in self._functions:
            self._functions[launch.program, executor] = executor.load(self.binaries(launch.program))
        return _Step(launch, executor, self._functions[launch.program, executor])


class _Step:
    def __init__(self, launch: Launch, executor: _Executor, invoke: Callable[[Any], None]) -> None:
        self.launch, self.anchor, self.invoke = launch, executor.anchor, invoke

    def arguments(self, addresses: dict[int, int]) -> Any:
        arguments = rt.VmVariantList(len(self.launch.arguments) + 2)
        arguments.push_ref(self.anchor)
        arguments.push_int(self.launch.tasks)
        for argument in self.launch.arguments:
            if type(argument) is Slot:
                arguments.push_int(addresses[argument.index])
            elif type(argument) is float:
                arguments.push_float(argument)
            else:
                arguments.push_int(argument)
        return arguments


class _CpuKernel(Kernel):
    def __init__(self, plan: Plan, steps: list[_Step]) -> None:
        self.plan, self.steps = plan, steps
        self.constants = {index: _address(array) for index, array in plan.constants.items()}
        self.scratch_offsets, self.scratch_size = {}, 0
        for slot in plan.scratches:
            self.scratch_offsets[slot.index] = self.scratch_size
            self.scratch_size += -(-slot.size * slot.itemsize // _ALIGNMENT) * _ALIGNMENT

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        arrays = [*inputs, *out]
        addresses = {i: _address(array) for i, array in enumerate(arrays) if array is not None} | self.constants
        if self.scratch_offsets:
            arrays.append(scratch := _scratch(self.scratch_size))
            addresses |= {index: _address(scratch) + offset for index, offset in self.scratch_offsets.items()}
        # The arrays go along, since only their addresses are in the arguments.
        return [(step.invoke, step.arguments(addresses)) for step in self.steps], tuple(out), arrays

    def call(self, arguments: Any) -> Any:
        for invoke, values in arguments[0]:
            invoke(values)
        return arguments[1]

"""Runs plans on this host, directly on the caller's memory."""

import ctypes
import functools
import operator
import os
import struct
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
_POLLS = 500
_SPIN_MICROSECONDS = 100  # of an idle helper before it sleeps, which saves a call that follows at once 20 µs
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
def _runtime(workers: int, process: int) -> tuple[Runtime, Any]:
    """A pool, or with no workers the calling thread; and the anchor for dispatches. A fork needs a new pool."""
    rt.flags.parse_flags(f"--task_topology_group_count={workers}", f"--task_worker_spin_us={_SPIN_MICROSECONDS}")
    driver = rt._binding.create_hal_driver("local-task" if workers else "local-sync")  # not the cached one
    runtime = Runtime(driver.create_default_device(), shares_memory=True)
    return runtime, runtime.allocate(_ALIGNMENT).ref


class CpuDevice(Device):
    def __init__(self, target: CpuTarget, binaries: Binaries) -> None:
        self.target, self.threads, self.binaries = target, target.threads, functools.cache(binaries)
        self.description = f"{cpu_name()}, {target.name}, {target.threads} thread{'s' * (target.threads > 1)}"
        self._functions: dict[tuple[Program, Runtime], Invoke] = {}

    @property
    def runtime(self) -> Runtime:
        return _runtime(self.threads, os.getpid())[0]

    def load(self, plan: Plan) -> Kernel:
        return _CpuKernel(self, plan)

    def function(self, program: Program, workers: int) -> tuple[Runtime, Any, Invoke]:
        runtime, anchor = _runtime(workers, os.getpid())
        if (program, runtime) not in self._functions:
            self._functions[program, runtime] = runtime.load(self.binaries(program), "start" if workers else "main")
        return runtime, anchor, self._functions[program, runtime]


class _Step:
    """One launch. Its arguments lie in a block of memory, where a call need only store its addresses.

    The calling thread takes tasks too, beside a pool that is one smaller. If it slept instead, the system would
    often wake two workers on one core, and leave them there for milliseconds.
    """

    def __init__(self, device: CpuDevice, launch: Launch) -> None:
        slots = [argument.index for argument in launch.arguments if isinstance(argument, Slot)]
        numbers = [argument for argument in launch.arguments if not isinstance(argument, Slot)]
        packed = struct.pack("".join("d" if isinstance(number, float) else "q" for number in numbers), *numbers)
        self.block = np.concatenate([np.zeros(2 + len(slots), np.int64), np.frombuffer(packed, np.int64)])
        layout = struct.Struct(f"{2 + len(slots)}Q")
        self.store = functools.partial(layout.pack_into, self.block.data, 0, 0, launch.grid.tasks)
        self.pick = operator.itemgetter(*slots)  # every kernel has two buffers at least, so this gives a tuple
        _, anchor, self.invoke = device.function(launch.program, 0)
        self.arguments = self._arguments(anchor)
        self.helpers = min(launch.grid.tasks, device.threads) - 1
        if self.helpers:
            pool, self.pool_anchor, self.start = device.function(launch.program, device.threads - 1)
            self.finished, self.started = pool.device.create_semaphore(0), 0

    def _arguments(self, anchor: Any) -> Any:
        arguments = rt.VmVariantList(4)
        arguments.push_ref(anchor)
        arguments.push_int(_address(self.block))
        return arguments

    def run_with_helpers(self) -> None:
        self.started += 1
        arguments, done = self._arguments(self.pool_anchor), rt.HalFence.create_at(self.finished, self.started)
        arguments.push_int(self.helpers)
        arguments.push_ref(done)
        try:
            self.start(arguments, NO_RESULTS)
            self.invoke(self.arguments, NO_RESULTS)
            for _ in range(_POLLS):  # the last task usually ends sooner than a sleeping thread would wake
                if self.finished.query() >= self.started:
                    break
        except KeyboardInterrupt:
            # Helpers may still be writing to arrays that are about to be freed, or may never have been started.
            done.wait(timeout=60 * 10**9)
            raise
        done.wait()


class _CpuKernel(Kernel):
    def __init__(self, device: CpuDevice, plan: Plan) -> None:
        self.device, self.plan, self.lock = device, plan, threading.Lock()
        self.steps, self.process = [_Step(device, launch) for launch in plan.launches], os.getpid()
        # After the call's own arrays come constants and scratch memory, in the order of their slots.
        self.extras: list[tuple[int, bool]] = [(0, False)] * (len(plan.constants) + len(plan.scratches))
        for slot, array in plan.constants:
            self.extras[slot.index - len(plan.arrays)] = _address(array), False
        self.scratch_size = 0
        for slot in plan.scratches:
            self.extras[slot.index - len(plan.arrays)] = self.scratch_size, True
            self.scratch_size += -(-slot.size * slot.itemsize // _ALIGNMENT) * _ALIGNMENT

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> tuple[Array, ...]:
        return self.run(*arguments)

    def run(self, inputs: Inputs, out: Sequence[Array]) -> tuple[Array, ...]:
        addresses = [0 if a is None else _pointer_at(id(a) + _DATA_FIELD).value for a in (*inputs, *out)]
        if self.extras:
            scratch = _scratch(self.scratch_size)
            start = _address(scratch)
            addresses += [place + start if is_scratch else place for place, is_scratch in self.extras]
        if self.process != os.getpid():  # a fork leaves the pool's threads behind
            self.steps, self.process = [_Step(self.device, launch) for launch in self.plan.launches], os.getpid()
        with self.lock:
            for step in self.steps:
                step.store(*step.pick(addresses))
                if step.helpers:
                    step.run_with_helpers()
                else:
                    step.invoke(step.arguments, NO_RESULTS)
        return tuple(out)

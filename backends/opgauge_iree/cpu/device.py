"""Runs plans on this host, directly on the caller's memory."""

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence

import numpy as np

from opgauge import Array, Inputs, Kernel, cpu_name
from opgauge_iree.cpu.target import CpuTarget
from opgauge_iree.cpu.threads import Alone, WithHelpers, pool_of
from opgauge_iree.plan import Launch, Plan, Slot
from opgauge_iree.runtime import Runtime
from opgauge_iree.target import Binaries, Device

_ALIGNMENT = 64
_KEPT_SCRATCH_BYTES = 64 << 20
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the object's header
_spare_scratch: list[Array] = []  # kept, since fresh pages cost more than a small kernel


def _address(array: Array) -> int:
    """`array.ctypes.data`, which is several times slower."""
    return _pointer_at(id(array) + _DATA_FIELD).value


def _aligned(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-_address(memory) % _ALIGNMENT :][:size]


def _take_scratch(size: int) -> Array:
    try:
        kept = _spare_scratch.pop()
    except IndexError:
        return _aligned(size)
    return kept if len(kept) >= size else _aligned(size)


class CpuDevice(Device):
    def __init__(self, target: CpuTarget, binaries: Binaries) -> None:
        self.target = target
        self.threads = target.threads
        self.binaries = functools.cache(binaries)
        self.description = f"{cpu_name()}, {target.name}, {target.threads} thread{'s' * (target.threads > 1)}"

    @property
    def runtime(self) -> Runtime:
        return pool_of(self.threads).runtime

    def load(self, plan: Plan) -> Kernel:
        return _CpuKernel(self, plan)


class _Step:
    """One launch. Its arguments lie in a block of memory, where a call need only store its addresses."""

    def __init__(self, device: CpuDevice, launch: Launch) -> None:
        slots = [argument.index for argument in launch.arguments if isinstance(argument, Slot)]
        numbers = [argument for argument in launch.arguments if not isinstance(argument, Slot)]
        packed = struct.pack("<" + "".join("f4x" if isinstance(n, float) else "q" for n in numbers), *numbers)
        self.block = np.concatenate([np.zeros(3 + len(slots), np.int64), np.frombuffer(packed, np.int64)])
        layout = struct.Struct(f"{3 + len(slots)}Q")
        self.store = functools.partial(layout.pack_into, self.block.data, 0, 0, 0, launch.grid.tasks)
        self.pick = operator.itemgetter(*slots)  # every kernel has two buffers at least, so this gives a tuple
        binary = device.binaries(launch.program)
        if helpers := min(launch.grid.tasks, device.threads) - 1:
            self.run = WithHelpers(binary, _address(self.block), helpers, device.threads - 1).run
        else:
            self.run = Alone(binary, _address(self.block)).run


class _CpuKernel(Kernel):
    def __init__(self, device: CpuDevice, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self.spare_steps = [self._new_steps()]  # calls that overlap each need blocks of their own
        self.pool = pool_of(0)
        # After the call's own arrays come constants and scratch memory, in the order of their slots.
        self.extras: list[tuple[int, bool]] = [(0, False)] * (len(plan.constants) + len(plan.scratches))
        for slot, array in plan.constants:
            self.extras[slot.index - len(plan.arrays)] = _address(array), False
        self.scratch_size = 0
        for slot in plan.scratches:
            self.extras[slot.index - len(plan.arrays)] = self.scratch_size, True
            self.scratch_size += -(-slot.size * slot.itemsize // _ALIGNMENT) * _ALIGNMENT

    def _new_steps(self) -> list[_Step]:
        return [_Step(self.device, launch) for launch in self.plan.launches]

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> tuple[Array, ...]:
        return self.run(*arguments)

    def run(self, inputs: Inputs, out: Sequence[Array]) -> tuple[Array, ...]:
        addresses = [0 if a is None else _pointer_at(id(a) + _DATA_FIELD).value for a in (*inputs, *out)]
        if self.extras:
            scratch = _take_scratch(self.scratch_size)
            start = _address(scratch)
            addresses += [place + start if is_scratch else place for place, is_scratch in self.extras]
        if self.pool.is_inherited:
            self.spare_steps = []
            self.pool = pool_of(0)
        try:
            steps = self.spare_steps.pop()
        except IndexError:
            steps = self._new_steps()
        for step in steps:
            step.store(*step.pick(addresses))
            step.run()
        self.spare_steps.append(steps)
        if self.extras and self.scratch_size <= _KEPT_SCRATCH_BYTES:
            _spare_scratch.append(scratch)
        return tuple(out)

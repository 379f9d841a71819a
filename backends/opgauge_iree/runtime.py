"""One open IREE device: its memory, and the modules loaded on it."""

import threading
from collections.abc import Callable
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import Array
from opgauge_iree.plan import span

Invoke = Callable[[Any, Any], None]  # from a list of arguments into a list of results

NO_RESULTS = rt.VmVariantList(0)
_DEVICE = int(rt.MemoryType.DEVICE_LOCAL)
_SHARED = _DEVICE | int(rt.MemoryType.HOST_VISIBLE) | int(rt.MemoryType.HOST_COHERENT)
_STAGING = int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE)


class Runtime:
    def __init__(self, device: Any, shares_memory: bool) -> None:
        """Unless the device `shares_memory` with the host, transfers go through a staging buffer."""
        self.device, self.shares_memory, self.instance = device, shares_memory, rt.VmInstance()
        self.hal = rt.create_hal_module(self.instance, device)

    def load(self, binary: bytes, name: str = "main") -> Invoke:
        """A function that returns when the device has finished."""
        module = rt.VmModule.copy_buffer(self.instance, binary)
        context, function = rt.VmContext(self.instance, [self.hal, module]), module.lookup_function(name)
        lock = threading.Lock()

        def invoke(arguments: Any, results: Any) -> None:
            with lock:  # a context runs one call at a time
                context.invoke(function, arguments, results)

        return invoke

    def allocate(self, size: int, memory: int | None = None) -> Any:
        memory = memory or (_SHARED if self.shares_memory else _DEVICE)
        usage = int(rt.BufferUsage.DEFAULT) | (0 if memory == _DEVICE else int(rt.BufferUsage.MAPPING))
        return self.device.allocator.allocate_buffer(memory, usage, max(-(-size // 4), 1) * 4)  # whole words

    def send(self, array: Array) -> Any:
        buffer = self.allocate(size := span(array.shape, array.strides, array.itemsize))
        staging = buffer if self.shares_memory else self.allocate(size, _STAGING)
        _mapped(staging, array)[...] = array
        if staging is not buffer:
            self._copy(staging, buffer)
        return buffer

    def fetch(self, buffer: Any, array: Array) -> None:
        """Gaps between the array's rows stay untouched."""
        if not array.size:
            return
        if not (self.shares_memory and buffer.allowed_usage() & int(rt.BufferUsage.MAPPING)):
            self._copy(buffer, buffer := self.allocate(buffer.byte_length(), _STAGING))
        array[...] = _mapped(buffer, array)

    def _copy(self, source: Any, target: Any) -> None:
        semaphore = self.device.create_semaphore(0)
        done = rt.HalFence.create_at(semaphore, 1)
        self.device.queue_copy(source, target, rt.HalFence.create_at(semaphore, 0), done)
        done.wait()


def _mapped(buffer: Any, like: Array) -> Array:
    raw = buffer.map().asarray((buffer.byte_length(),), np.dtype(np.uint8))
    return np.ndarray(like.shape, like.dtype, raw, strides=like.strides if like.size else None)


def push_number(arguments: Any, number: float) -> None:
    (arguments.push_float if isinstance(number, float) else arguments.push_int)(number)

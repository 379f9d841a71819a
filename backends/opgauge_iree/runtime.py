"""One open IREE device: its memory, and the modules loaded on it."""

import threading
from collections.abc import Callable
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import Array
from opgauge_iree.plan import span
from opgauge_iree.process import call_native

Invoke = Callable[[Any, Any], None]  # from a list of arguments into a list of results

rt.VmInstance()  # The first instance registers IREE's types. Until then, freeing a list crashes the process.
NO_RESULTS = rt.VmVariantList(0)
_SHARED = int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE) | int(rt.MemoryType.HOST_COHERENT)


class Runtime:
    """For a device whose memory is the host's."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.instance = rt.VmInstance()
        self.hal = rt.create_hal_module(self.instance, device)

    def load(self, binary: bytes, name: str = "main") -> Invoke:
        """A function that returns when the device has finished."""
        module = rt.VmModule.copy_buffer(self.instance, binary)
        context, function = rt.VmContext(self.instance, [self.hal, module]), module.lookup_function(name)
        lock = threading.Lock()

        def invoke(arguments: Any, results: Any) -> None:
            with lock:  # a context runs one call at a time
                call_native(context.invoke, function, arguments, results)

        return invoke

    def check_size(self, name: str, size: int) -> None:
        """NotImplementedError if a kernel can't reach all of an array with so many bytes."""

    def allocate(self, size: int) -> Any:
        return self._allocate(size, _SHARED, int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING))

    def send(self, array: Array) -> Any:
        buffer = self.allocate(span(array.shape, array.strides, array.itemsize))
        if array.size:
            mapped(buffer, array)[...] = array
        return buffer

    def fetch(self, buffer: Any, array: Array) -> None:
        """Gaps between the array's rows stay untouched."""
        if array.size:
            array[...] = mapped(buffer, array)

    def _allocate(self, size: int, memory: int, usage: int) -> Any:
        return self.device.allocator.allocate_buffer(memory, usage, max(-(-size // 4), 1) * 4)  # whole words


def mapped(buffer: Any, like: Array) -> Array:
    """The buffer's memory, laid out as the array is."""
    raw = buffer.map().asarray((buffer.byte_length(),), np.dtype(np.uint8))
    return np.ndarray(like.shape, like.dtype, raw, strides=like.strides)


def push_number(arguments: Any, number: float) -> None:
    (arguments.push_float if isinstance(number, float) else arguments.push_int)(number)

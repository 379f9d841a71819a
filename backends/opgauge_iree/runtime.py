"""One open IREE device, and the modules loaded on it."""

import threading
from collections.abc import Callable
from typing import Any

import iree.runtime as rt

Invoke = Callable[[Any], None]


class Runtime:
    def __init__(self, device: Any) -> None:
        self.device, self.instance = device, rt.VmInstance()
        self.hal = rt.create_hal_module(self.instance, device)

    def allocate(self, size: int) -> Any:
        return self.device.allocator.allocate_buffer(int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT), size)

    def load(self, binary: bytes) -> Invoke:
        """A function of an argument list, which returns when the device has finished."""
        module = rt.VmModule.copy_buffer(self.instance, binary)
        context, main = rt.VmContext(self.instance, [self.hal, module]), module.lookup_function("main")
        nothing, lock = rt.VmVariantList(0), threading.Lock()

        def invoke(arguments: Any) -> None:
            with lock:  # a context runs one call at a time
                context.invoke(main, arguments, nothing)

        return invoke

"""An open GPU: transfers to it and from it, what it can't run, and its errors."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import iree.runtime as rt
import numpy as np

from opgauge import Array
from opgauge_iree.gpu import cuda, spirv
from opgauge_iree.gpu.discovery import Found
from opgauge_iree.plan import span
from opgauge_iree.process import call_native
from opgauge_iree.runtime import Invoke, Runtime, mapped

_DEVICE = int(rt.MemoryType.DEVICE_LOCAL)
_PINNED = int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE)
_CACHED = int(rt.MemoryType.HOST_CACHED)
_MAPPABLE = int(rt.MemoryType.HOST_VISIBLE) | int(rt.MemoryType.HOST_COHERENT) | int(rt.MemoryType.DEVICE_VISIBLE)
# For staging, best first. Memory that isn't cached is write-combined, and the host reads that very slowly.
# An integrated GPU may have no memory that is only the host's, and Vulkan guarantees only the last kind.
_STAGING_KINDS = (_PINNED | _CACHED, _MAPPABLE | _CACHED, _MAPPABLE)
_TRANSFER = int(rt.BufferUsage.TRANSFER) | int(rt.BufferUsage.MAPPING)
_KEPT_STAGING_BYTES = 256 << 20


class GpuRuntime(Runtime):
    def __init__(self, found: Found) -> None:
        self.found = found
        self._process = os.getpid()
        with self._driver_errors():
            super().__init__(rt.get_driver(found.driver).create_device(found.id))
        self._staging: Any = None
        self._staging_lock = threading.Lock()

    def check_size(self, name: str, size: int) -> None:
        if size > (limit := self.found.buffer_bytes):
            raise NotImplementedError(
                f"{name} takes {size:,} bytes, and the maxStorageBufferRange of {self.found.name} is {limit:,}"
            )

    def load(self, binary: bytes, name: str = "main") -> Invoke:
        if self.found.driver == "vulkan" and (missing := [*filter(self.found.lacks, spirv.needed_features(binary))]):
            raise NotImplementedError(f"{self.found.name} lacks {' and '.join(missing)}")
        with self._in_use():
            function = super().load(binary, name)

        def invoke(arguments: Any, results: Any) -> None:
            with self._in_use():
                function(arguments, results)

        return invoke

    def allocate(self, size: int) -> Any:
        with self._in_use():
            if self.found.shares_memory:
                return super().allocate(size)
            return self._allocate(size, _DEVICE, int(rt.BufferUsage.DEFAULT))

    def send(self, array: Array) -> Any:
        if self.found.shares_memory or not array.size:
            return super().send(array)
        buffer = self.allocate(size := span(array.shape, array.strides, array.itemsize))
        with self._staged(size) as staging:
            mapped(staging, array)[...] = array
            self._copy(staging, buffer, size)
        return buffer

    def fetch(self, buffer: Any, array: Array) -> None:
        if self.found.shares_memory and buffer.allowed_usage() & int(rt.BufferUsage.MAPPING):
            super().fetch(buffer, array)
        elif size := span(array.shape, array.strides, array.itemsize):
            with self._staged(size) as staging:
                self._copy(buffer, staging, size)
                super().fetch(staging, array)

    def failure(self) -> str | None:
        """Why the device no longer works. After a kernel's fault, CUDA fails every call until the process ends."""
        word = np.ones(1, np.int32)
        try:
            with self._in_use():
                self._copy(self.send(word), self.allocate(word.nbytes), word.nbytes)
        except RuntimeError as error:
            return f"{self.found.name} has stopped working: {str(error).splitlines()[0]}"
        return None

    @contextlib.contextmanager
    def _driver_errors(self) -> Iterator[None]:
        """IREE raises some of a driver's errors as the exceptions by which a kernel refuses its arguments."""
        try:
            yield
        except (ValueError, NotImplementedError, IndexError) as error:
            raise RuntimeError(str(error)) from None

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._process != os.getpid():  # the driver's threads stayed behind, so the call would never end
            raise RuntimeError("a GPU that was opened before a fork can't be used after it; spawn the process instead")
        if self.found.driver == "cuda":
            cuda.make_current(self.found.id)
        with self._driver_errors():
            yield

    @contextlib.contextmanager
    def _staged(self, size: int) -> Iterator[Any]:
        """Host memory that the device can reach. Pinning it takes longer than a transfer, so it is kept."""
        with self._in_use(), self._staging_lock:
            # It is put back only after a transfer that ended, since an interrupted one may still be using it.
            staging = self._staging
            self._staging = None
            if staging is None or staging.byte_length() < size:
                staging = self._new_staging(1 << (size - 1).bit_length() if size < _KEPT_STAGING_BYTES else size)
            yield staging
            if staging.byte_length() <= _KEPT_STAGING_BYTES:
                self._staging = staging

    def _new_staging(self, size: int) -> Any:
        def exists(kind: int) -> bool:
            abilities = self.device.allocator.query_buffer_compatibility(kind, _TRANSFER, _TRANSFER, size)
            return bool(abilities & int(rt.BufferCompatibility.ALLOCATABLE))

        return self._allocate(size, next(filter(exists, _STAGING_KINDS), _MAPPABLE), _TRANSFER)

    def _copy(self, source: Any, target: Any, size: int) -> None:
        commands = rt.HalCommandBuffer(self.device)
        commands.copy(source, target, length=size, end=True)
        semaphore = self.device.create_semaphore(0)
        done = rt.HalFence.create_at(semaphore, 1)
        self.device.queue_execute(commands, rt.HalFence.create_at(semaphore, 0), done)
        call_native(done.wait)

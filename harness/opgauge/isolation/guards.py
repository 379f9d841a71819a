"""Memory for a kernel's arrays: poison on every side and in every gap, and protected pages beyond."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from opgauge.cases.views import dense_strides
from opgauge.dtypes import Array
from opgauge.faults import Fault
from opgauge.guard_window import GuardWindow, Protection, Site
from opgauge.isolation.record import POISONS, Call, Operand

_GUARD = 2048  # bytes of poison on each side
_FENCE = 16 * mmap.PAGESIZE  # so that a stride of a few pages still lands in it
_DEVICE_ALIGNMENT = 256  # of an allocation on a GPU
_MOST_GAP_BYTES = 64 << 20  # wider gaps stay untouched, and so take no memory
_MAP_NORESERVE = 0x4000  # Linux would otherwise refuse more addresses than it has memory.
_ACCESS = {"closed": 0, "read-only": mmap.PROT_READ, "open": mmap.PROT_READ | mmap.PROT_WRITE}

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Arena:
    """Whole pages with a fence on each side. It serves one array at a time, and lasts for many calls."""

    def __init__(self, least: int) -> None:
        self.size = -(-least // _FENCE) * _FENCE
        self.pages = mmap.mmap(-1, self.size + 2 * _FENCE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self._protection: Protection = "open"

    def protect(self, protection: Protection) -> None:
        if protection == self._protection:
            return
        for start in (0, _FENCE + self.size):
            if protection != "closed":  # what is read there must spoil a result, as any other poison does
                self._allow(start, "open")
                ctypes.memset(self._address + start, POISONS[0], _FENCE)
            self._allow(start, protection)
        self._protection = protection

    def _allow(self, start: int, protection: Protection) -> None:
        if _mprotect(self._address + start, _FENCE, _ACCESS[protection]):
            raise MemoryError("can't protect the pages beside an array")


def span_of(operand: Operand) -> int:
    """The bytes from the first element to past the last."""
    shape, dtype = operand.layout
    last = sum((size - 1) * stride for size, stride in zip(shape, operand.strides, strict=True))
    return 0 if 0 in shape else (last + 1) * dtype.itemsize


def room_for(operand: Operand, alignment: int, reads_past: int) -> int:
    return span_of(operand) + 2 * (_GUARD + alignment + _DEVICE_ALIGNMENT) + reads_past


class Guarded:
    """One array of one call, in an arena. `skew` is in elements, and the others are in bytes."""

    def __init__(self, operand: Operand, arena: Arena, call: Call, skew: int, alignment: int, reads_past: int) -> None:
        self.operand = operand
        self._poison = call.poison
        shape, dtype = operand.layout
        span = span_of(operand)
        alignment = max(alignment, dtype.itemsize)
        if call.placement == "inside":
            start = -(-(_GUARD + skew * dtype.itemsize % 64) // alignment) * alignment
        else:
            start = 0 if call.placement == "start" else (arena.size - reads_past - span) // alignment * alignment
        low = max(start - _GUARD, 0) // _DEVICE_ALIGNMENT * _DEVICE_ALIGNMENT
        high = min(start + span + reads_past + _GUARD, arena.size)
        arena.protect(call.protection)

        window = GuardWindow(high - low, np.uint8, arena.pages, _FENCE + low)
        window.site = Site(arena.size, low, call.protection)
        strides = tuple(stride * dtype.itemsize for stride in operand.strides) if span else None
        self.array: Array = np.ndarray(shape, dtype, window, start - low, strides)
        memory = np.asarray(window)
        self._before = memory[: start - low]
        self._within = memory[start - low :][:span]
        self._after = memory[start - low + span :]
        self._has_gaps = operand.strides != dense_strides(shape) and span > 0
        self._is_sparse = span - self.array.nbytes > _MOST_GAP_BYTES
        self._before.fill(call.poison)
        self._after.fill(call.poison)
        if self._is_sparse:
            self._poison_elements()
        elif operand.values is None or operand.strides != dense_strides(shape):
            self._within.fill(call.poison)
        if operand.values is not None:
            self.array[...] = operand.values

    def is_changed(self) -> bool:
        """Whether an input differs from its values."""
        return self.operand.values is not None and not same_bits(self.array, self.operand.values)

    def stray_write(self) -> Fault | None:
        """Any write outside the elements. Looking may overwrite the elements, so copy them first."""
        poison = bytes([self._poison])
        name = self.operand.name
        if reach := len(self._after.tobytes().rstrip(poison)):
            where = f"up to {reach} bytes past the end of {name}"
        elif reach := len(self._before.tobytes().lstrip(poison)):
            where = f"up to {reach} bytes before the start of {name}"
        elif self._has_gaps and not self._is_sparse and self._has_written_gaps():
            where = f"between the rows of {name}"
        else:
            return None
        return Fault("overrun", f"wrote {where}", is_stray_write=True)

    def _has_written_gaps(self) -> bool:
        self._poison_elements()
        return bool((self._within != self._poison).any())

    def _poison_elements(self) -> None:
        size = self.array.itemsize
        self.array.view(f"u{size}")[...] = int.from_bytes([self._poison] * size)


def same_bits(a: Array, b: Array) -> bool:
    if a.nbytes < 1 << 16:
        return a.tobytes() == b.tobytes()
    return bool(np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")))


def same_outputs(a: Sequence[Array | None], b: Sequence[Array | None]) -> bool:
    """Whether two calls gave the same outputs, with the same shapes and bits."""
    pairs = zip(a, b, strict=True)
    return all(x is y or (x is not None and y is not None and x.shape == y.shape and same_bits(x, y)) for x, y in pairs)

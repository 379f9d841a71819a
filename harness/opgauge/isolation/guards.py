"""Layer 3's memory: arrays between guard bytes, and arrays that end at a protected page."""

import ctypes
import math
import mmap
from typing import Any

import numpy as np

from opgauge.dtypes import Array, Shape
from opgauge.spec.model import Layout

# As floats the first is NaN and the second is huge, so stray reads show in sums and in maxima alike.
# An unwritten element can't equal the right answer under both.
POISONS = (0xFF, 0x7B)
_GUARD = 2048

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _geometry(layout: Layout, gap: int) -> tuple[Shape, int]:
    """The strides with `gap` elements between rows, and the bytes from the first element to past the last."""
    shape, item = layout.shape, layout.dtype.itemsize
    padded = (*shape[:-1], shape[-1] + gap) if shape else ()
    strides = tuple(item * math.prod(padded[axis + 1 :]) for axis in range(len(shape)))
    return strides, item * (math.prod(padded) - (gap if shape else 0)) if math.prod(shape) else 0


class _Arena(np.ndarray[Any, Any]):
    """Marks the bytes of an array together with its guards."""


def surroundings(array: Array) -> tuple[Array, int] | None:
    """If the array is one of ours: its memory, guards included, and where in that it starts."""
    base = array.base
    while isinstance(base, np.ndarray) and not isinstance(base, _Arena):
        base = base.base
    return (np.asarray(base), array.ctypes.data - base.ctypes.data) if isinstance(base, _Arena) else None


def _view(memory: Array, layout: Layout, start: int, strides: Shape) -> Array:
    return np.ndarray(layout.shape, layout.dtype, memory, start, strides if 0 not in layout.shape else None)


class Guarded:
    """An array with poison before it, after it and between its rows, `skew` elements off a 64-byte boundary."""

    def __init__(self, name: str, layout: Layout, gap: int, skew: int) -> None:
        self.name, self._gap = name, gap
        strides, span = _geometry(layout, gap)
        self._memory = bytearray(span + 2 * _GUARD + 128)
        self._bytes = _Arena(len(self._memory), np.uint8, self._memory)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._start = _GUARD + -address % 64 + skew * layout.dtype.itemsize % 64
        self._end = self._start + span
        self.array = _view(self._bytes, layout, self._start, strides)
        self._poison, self._before = 0, b""

    def fill(self, poison: int, values: Array | None = None) -> Array:
        """Poison everything, then store `values` if this is an input."""
        self._poison = poison
        self._bytes.fill(poison)
        if values is not None:
            self.array[...] = values
            self._before = bytes(self._memory)
        return self.array.view()  # whatever a kernel does to the array's shape or flags stays with the view

    def changed(self) -> bool:
        """Whether an input differs from what `fill` stored."""
        return self._memory != self._before

    def overrun(self) -> str | None:
        """Words for any write outside the elements."""
        before, after = self._memory[: self._start], self._memory[self._end :]
        if reach := len(after.rstrip(bytes([self._poison]))):
            return f"wrote up to {reach} bytes past the end of {self.name}"
        if reach := len(before.lstrip(bytes([self._poison]))):
            return f"wrote up to {reach} bytes before the start of {self.name}"
        if self._gap and self.array.ndim > 1 and self.array.size:
            width, stride = self.array.shape[-1] * self.array.itemsize, self.array.strides[-2]
            gaps = self._bytes[self._start + width : self._end].reshape(-1, stride)[:, : stride - width]
            if (gaps != self._poison).any():
                return f"wrote between the rows of {self.name}"
        return None


def fenced(values: Array, gap: int, protect: bool) -> Array:
    """A copy that ends where a protected page begins, so that reading past its end is a crash."""
    layout = Layout(values.shape, values.dtype)
    strides, span = _geometry(layout, gap)
    readable = -(-(span + _GUARD) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, readable + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    if protect and _mprotect(ctypes.addressof(ctypes.c_char.from_buffer(pages)) + readable, mmap.PAGESIZE, 0):
        raise OSError("can't protect the page after an input")
    memory = _Arena(readable, np.uint8, pages)
    memory.fill(POISONS[1])
    array = _view(memory, layout, readable - span, strides)
    array[...] = values
    return array

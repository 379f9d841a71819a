"""A call as the bytes that driver.c reads. Every number is a little-endian 64-bit word."""

import ctypes
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgauge.adapters.c.calls import BoundCall, number_fields
from opgauge.dtypes import Array
from opgauge.guard_window import PROTECTIONS, Site, site_of, surroundings

_ARENA_STEP = 1 << 16  # the largest size of a page
_MOST_ALIGNMENT = 4096


def words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


RESTART = words(-1, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Buffer:
    """Memory that goes to the driver and comes back: an array, with its guards if it has any."""

    name: str
    window: Array  # of bytes
    site: Site
    start: int  # of the array, in the window
    size: int  # from its first byte to past its last
    reads_past: int

    @classmethod
    def around(cls, name: str, array: Array, reads_past: int = 0) -> "Buffer":
        low, high = np.lib.array_utils.byte_bounds(array)
        size = high - low if array.size else 0
        if (guarded := surroundings(array)) and (site := site_of(array)):
            return cls(name, guarded[0], site, guarded[1], size, reads_past)
        window = np.frombuffer((ctypes.c_char * size).from_address(low), np.uint8)
        window.flags.writeable = array.flags.writeable
        offset = low % _MOST_ALIGNMENT
        arena_size = ((offset + size + reads_past) // _ARENA_STEP + 1) * _ARENA_STEP
        return cls(name, window, Site(arena_size, offset, "closed"), 0, size, reads_past)

    def header(self) -> bytes:
        site = self.site
        window = words(site.arena_size, PROTECTIONS.index(site.protection), site.offset, self.window.size)
        return window + words(site.offset + self.start, self.size + self.reads_past)

    def take_back(self, content: bytes) -> None:
        if self.window.flags.writeable:
            self.window.data[:] = content


class Request:
    def __init__(self, entry: int, call: BoundCall, is_init: bool = False) -> None:
        """`entry` is the position of the call's entry in the glue."""
        self.call = call  # which keeps the buffers' memory alive
        self.buffers: list[Buffer] = []
        self._positions: dict[int, int] = {}  # An output in place is the same array as its input.
        self._values = [self._value(value) for value in call.values]
        self._header = words(entry, call.count, call.runs, is_init, len(self.buffers), len(self._values))

    def parts(self) -> Iterator[bytes | memoryview]:
        yield self._header
        for buffer in self.buffers:
            yield buffer.header()
            yield buffer.window.data
        yield from self._values

    def _value(self, value: Any) -> bytes:
        if not isinstance(value, np.ndarray | ctypes.Array):
            return struct.pack("<qqd", -1, *number_fields(value))
        array = value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.buffers)
            name = next((name for name, each in self.call.arrays.items() if each is value), "a list or a string")
            reads_past = self.call.entry.contract.reads_past if name in self.call.inputs else 0
            self.buffers.append(Buffer.around(name, array, reads_past))
        return struct.pack("<qqd", self._positions[id(value)], array.itemsize, 0)

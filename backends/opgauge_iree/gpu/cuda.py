"""The calls to NVIDIA's driver that IREE leaves to its user."""

import ctypes
import functools
import os
import struct
import sys
from pathlib import Path

_API_VERSION = 11030  # the first with cuGetProcAddress, and the one that IREE asks for
_CLOSE_ON_EXEC = 1


@functools.cache
def library() -> ctypes.CDLL:
    """IREE opens only `libcuda.so`, and containers often have only `libcuda.so.1`. OSError if there is neither."""
    try:
        return ctypes.CDLL("libcuda.so")
    except OSError:
        return load_under_alias("libcuda.so.1", "libcuda.so")


def load_under_alias(name: str, alias: str) -> ctypes.CDLL:
    """Load a library so that any later `dlopen(alias)` in this process finds its symbols.

    The loader tries the names of the loaded libraries before it searches any folder, and `dlsym` looks through a
    library's dependencies. So this loads an empty library that is named `alias` and depends on `name`.
    """
    # The file stays open: the loader knows it by its path, which another file would get once it was closed.
    # Portable builds of Python have no `os.memfd_create`, so this is the C library's.
    file = ctypes.CDLL(None).memfd_create(alias.encode(), _CLOSE_ON_EXEC)
    os.write(file, _empty_library(alias, needs=name))
    try:
        return ctypes.CDLL(f"/proc/self/fd/{file}")
    except OSError:
        os.close(file)
        raise


def _empty_library(name: str, needs: str) -> bytes:
    """A 64-bit little-endian ELF file: its header, three segments, the dynamic table, a null symbol and two strings."""
    strings = f"\0{name}\0{needs}\0".encode()
    table_at = 64 + 3 * 56
    symbol_at = table_at + 7 * 16
    strings_at = symbol_at + 24
    with Path(sys.executable).open("rb") as python:
        machine = python.read(20)[18:]

    def segment(kind: int, start: int, stop: int, alignment: int) -> bytes:
        readable_and_writable = 6
        size = stop - start
        return struct.pack("<2I6Q", kind, readable_and_writable, start, start, start, size, size, alignment)

    header = [
        b"\x7fELF\2\1\1".ljust(16, b"\0"),
        struct.pack("<H2sI", 3, machine, 1),  # a shared library for this processor
        struct.pack("<3QI", 0, 64, 0, 0),  # where the segments are listed
        struct.pack("<6H", 64, 56, 3, 0, 0, 0),  # the sizes of this header and of that list
        segment(1, 0, strings_at + len(strings), os.sysconf("SC_PAGE_SIZE")),  # PT_LOAD
        segment(2, table_at, symbol_at, 8),  # PT_DYNAMIC
        segment(0x6474E551, 0, 0, 16),  # PT_GNU_STACK, without which the stack would become executable
    ]
    table = [
        (1, len(name) + 2),  # DT_NEEDED
        (14, 1),  # DT_SONAME
        (5, strings_at),  # DT_STRTAB
        (10, len(strings)),  # DT_STRSZ
        (6, symbol_at),  # DT_SYMTAB
        (11, 24),  # DT_SYMENT
        (0, 0),  # DT_NULL
    ]
    return b"".join([*header, *(struct.pack("<2Q", *entry) for entry in table), bytes(24), strings])


@functools.cache
def _function(name: str) -> "ctypes._CFunctionType":
    address = ctypes.c_void_p()
    if library().cuGetProcAddress(name.encode(), ctypes.byref(address), _API_VERSION, ctypes.c_uint64(0)):
        raise RuntimeError(f"the CUDA driver has no {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value or 0)


def _call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def _handle(id: int) -> int:
    """IREE's id for a device is the driver's handle plus one."""
    return id - 1


def total_memory(id: int) -> int:
    """In bytes. IREE's report of a CUDA device leaves it out."""
    size = ctypes.c_size_t()
    _call("cuDeviceTotalMem", ctypes.byref(size), _handle(id))
    return size.value


@functools.cache
def _context(id: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _handle(id))
    return context


def make_current(id: int) -> None:
    """Each thread has a current device, and IREE sets it only in the thread that opens the device."""
    _call("cuCtxSetCurrent", _context(id))

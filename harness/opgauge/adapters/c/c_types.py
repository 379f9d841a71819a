"""The C types that a mapping can name, and a call's values in those types."""

import ctypes
import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgauge.dtypes import DTYPES, DType
from opgauge.errors import unknown
from opgauge.spec.document import Node
from opgauge.spec.grammar import Expression

_FIXED_WIDTH = {f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
# Each with its dtype. The width of a word depends on the processor.
_NUMBERS = {
    **_FIXED_WIDTH,
    "int": "int32",
    "unsigned": "uint32",
    "long": "int{word}",
    "size_t": "uint{word}",
    "ptrdiff_t": "int{word}",
    "bool": "bool",
    "float": "float32",
    "double": "float64",
}
_ELEMENTS = {**_FIXED_WIDTH, "_Float16": "float16", "float": "float32", "double": "float64"}


def number_type(node: Node, name: str) -> str:
    if name not in (*_NUMBERS, "string"):
        raise node.error(unknown("C type", name, [*_NUMBERS, "string"]))
    return name


def convert(type: str, given: Any, source: Expression, word_bits: int) -> Any:
    """The value as a ctypes object. `source` is the expression that gave it, for errors."""
    try:
        if type == "string":
            return ctypes.create_string_buffer(given.encode())
        converted = ctypes_type(type, word_bits)(given)
    except (TypeError, AttributeError):
        raise source.place.error(f"{source} is {given!r}, which is no {type}") from None
    if isinstance(given, int) and converted.value != given:  # ctypes would wrap it silently
        raise NotImplementedError(f"{source} is {given}, which doesn't fit in {type}")
    return converted


@functools.cache
def ctypes_type(type: str, word_bits: int) -> Any:
    return np.ctypeslib.as_ctypes_type(np.dtype(_NUMBERS[type].format(word=word_bits)))


@dataclass(frozen=True)
class ElementType:
    """The C type of elements that are passed or returned by value: a scalar such as `float`, or a SIMD vector."""

    name: str
    lane: str  # the C type of one element
    lanes: int = 1

    @classmethod
    def read(cls, node: Node, name: str) -> "ElementType":
        if name in _ELEMENTS:
            return cls(name, name)
        if x86 := re.fullmatch(r"__m(128|256|512)(d?)", name):
            return cls(name, "double" if x86[2] else "float", int(x86[1]) // (64 if x86[2] else 32))
        for lane, dtype in _ELEMENTS.items():
            neon = re.fullmatch(rf"{dtype}x(\d+)_t", name)
            if neon and int(neon[1]) * np.dtype(dtype).itemsize in (8, 16):
                return cls(name, lane, int(neon[1]))
        vectors = ["__m128", "__m256", "__m512", "__m128d", "__m256d", "__m512d", "float32x4_t", "float64x2_t"]
        raise node.error(unknown("C type of elements", name, [*_ELEMENTS, *vectors]) + ", or another NEON vector")

    @property
    def dtype(self) -> str:
        return _ELEMENTS[self.lane]

    @property
    def bytes(self) -> int:
        return self.lanes * np.dtype(self.dtype).itemsize

    def can_hold(self, dtype: DType) -> bool:
        """Its own dtype. An unsigned integer also holds the bits of any other of its width, such as bfloat16."""
        own = np.dtype(self.dtype)
        return bool(dtype == DTYPES.get(self.dtype) or (own.kind == "u" and own.itemsize == dtype.itemsize))

"""The one table of number formats: element types, and blocks of values that share their scales."""

import pkgutil
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DType = np.dtype[Any]


@dataclass(frozen=True)
class ElementFormat:
    """A type of NumPy or ml_dtypes. A type of fewer than 8 bits takes a byte for each element."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class BlockFormat:
    """`size` values, packed into the bytes of one record. The fields of `record` that are floats are its scales.

    `decoder` names a function as `package.module:function`, so that the table is plain data. The function gets a
    one-dimensional array of records, and returns `size` exact values for each.
    """

    name: str
    size: int
    record: DType
    decoder: str

    def decode(self, blocks: Array) -> Array:
        """The values of uint8 rows of whole blocks, as float64."""
        count, rest = divmod(blocks.shape[-1], self.record.itemsize)
        if rest or blocks.dtype != np.uint8:
            raise ValueError(f"rows of {self.name} are uint8, in blocks of {self.record.itemsize} bytes")
        records = np.ascontiguousarray(blocks).reshape(-1).view(self.record)
        with np.errstate(invalid="ignore"):  # A scale may be NaN or infinite.
            values = np.asarray(pkgutil.resolve_name(self.decoder)(records), np.float64)
        return values.reshape(*blocks.shape[:-1], count * self.size)


Format = ElementFormat | BlockFormat

FORMATS: dict[str, Format] = {}
# These four follow the table, for quick look-up.
DTYPES: dict[str, DType] = {}
DTYPE_NAMES: dict[DType, str] = {}
FLOATS: set[str] = set()
BLOCK_FORMATS: dict[str, BlockFormat] = {}


def add_format(format: Format) -> None:
    """Adding the same format again does nothing. ValueError if it clashes with another."""
    if FORMATS.get(format.name, format) != format:
        raise ValueError(f"there is already a format called {format.name}")
    if isinstance(format, BlockFormat):
        if format.size < 1 or not np.dtype(format.record).names:
            raise ValueError(f"the format {format.name} needs a size of at least 1, and a record with named fields")
        BLOCK_FORMATS[format.name] = format
    else:
        dtype = np.dtype(format.dtype)
        if DTYPE_NAMES.setdefault(dtype, format.name) != format.name:
            raise ValueError(f"the format {format.name} is already known as {DTYPE_NAMES[dtype]}")
        DTYPES[format.name] = dtype
        if "float" in dtype.name:
            FLOATS.add(format.name)
    FORMATS[format.name] = format


class AddedFormats:
    """The formats that plugins have added. Unpickling this adds them to the table of that process.

    Every operation holds one, so its formats reach any judge or worker that it reaches, with no plugin loaded there.
    """

    def __init__(self) -> None:
        self.formats = [format for name, format in FORMATS.items() if name not in _BUILT_IN]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.formats = state["formats"]
        for format in self.formats:
            add_format(format)


def _elements() -> list[Format]:
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    narrow = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"]
    types = {name: name for name in ("float64", "float32", "float16")}
    types |= {name: getattr(ml_dtypes, name) for name in narrow}
    types |= {name: name for name in (*integers, "bool")}
    return [ElementFormat(name, np.dtype(type)) for name, type in types.items()]


def _gguf_blocks() -> list[Format]:
    def block(name: str, size: int, **fields: Any) -> BlockFormat:
        return BlockFormat(name, size, np.dtype([*fields.items()]), f"opgauge.gguf_blocks:{name}")

    return [
        block("q8_0", 32, scale="<f2", codes=("i1", 32)),
        block("q4_0", 32, scale="<f2", codes=("u1", 16)),
        block("q4_k", 256, scale="<f2", offset="<f2", factors=("u1", 12), codes=("u1", 128)),
        block("q6_k", 256, low=("u1", 128), high=("u1", 64), factors=("i1", 16), scale="<f2"),
        block("mxfp4", 32, scale=ml_dtypes.float8_e8m0fnu, codes=("u1", 16)),
        block("nvfp4", 64, unsigned_scales=(ml_dtypes.float8_e4m3fn, 4), codes=("u1", 32)),
    ]


_BUILT_IN = {format.name: format for format in (*_elements(), *_gguf_blocks())}
for _format in _BUILT_IN.values():
    add_format(_format)

"""Reads the tensors of a saved file, one at a time. No format here can hold a pickle."""

import functools
import importlib.util
import io
import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.dtypes import DTYPES, Array, name_of
from opgauge.errors import SetupError

_LONGEST_HEADER = 100_000_000  # bytes, as the safetensors library has it
_E5M2 = b"{'descr': '<f1'"
_SAFETENSORS_TYPES = {
    "F4": "float4_e2m1fn",
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{
        f"{letter}{bits}": f"{word}{bits}" for letter, word in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
}


@dataclass(frozen=True)
class Saved:
    path: Path
    read: Callable[[], Array]
    format: str = ""  # where it is packed, and so not the dtype of its values

    def load(self, raw_bytes: str | None = None) -> tuple[Array, str]:
        """Its values, and the name of the format in which they are stored. `raw_bytes` names a dtype of one byte."""
        try:
            array = self.read()
        except Exception as error:  # Damage can make the readers raise nearly anything.
            raise SetupError(f"{self.path} has a tensor that can't be read: {error}") from None
        # numpy.save writes bfloat16 as two raw bytes, and most narrower floats as one.
        array = array.view(DTYPES["bfloat16"]) if array.dtype == np.dtype("V2") else array
        if array.dtype == np.dtype("V1"):
            if not raw_bytes:
                raise SetupError(f"{self.path} doesn't say which narrow float it holds; name that with --bytes-as")
            array = array.view(DTYPES[raw_bytes])
        return array, self.format or name_of(array.dtype)


def tensors_in(path: Path) -> dict[str, Saved]:
    """By name. The one array of a .npy file has an empty name."""
    read = {".npz": _npz, ".safetensors": _safetensors, ".gguf": _gguf}.get(path.suffix.lower(), _npy)
    try:
        return read(path)
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # NumPy parses a header as Python, so damage can raise nearly anything.
        raise SetupError(f"{path} is not a {read.__name__.replace('_', '.')} file of numbers: {error}") from None


def _npy(path: Path) -> dict[str, Saved]:
    with path.open("rb") as file:
        array = _e5m2_in(file)
    array = np.lib.format.open_memmap(path, mode="r") if array is None else array  # so that it needn't fit in memory
    return {"": Saved(path, lambda: array)}


def _e5m2_in(file: Any) -> Array | None:
    """numpy.save gives float8_e5m2 a name that numpy.load doesn't know."""
    if _E5M2 not in file.peek(len(_E5M2) + 12)[: len(_E5M2) + 12]:
        return None
    as_bytes = io.BytesIO(file.read().replace(_E5M2, _E5M2.replace(b"<f", b"|u"), 1))
    return np.asarray(np.lib.format.read_array(as_bytes, allow_pickle=False)).view(DTYPES["float8_e5m2"])


def _npz(path: Path) -> dict[str, Saved]:
    def read(name: str) -> Array:
        with zipfile.ZipFile(path) as archive, archive.open(name) as member:
            array = _e5m2_in(member)
            return np.asarray(np.lib.format.read_array(member, allow_pickle=False)) if array is None else array

    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): Saved(path, functools.partial(read, name)) for name in archive.namelist()}


def _safetensors(path: Path) -> dict[str, Saved]:
    """Its library's NumPy reader has no narrow floats. The file is a length, that much JSON, and the bytes."""
    content = np.memmap(path, np.uint8, "r")
    length = int.from_bytes(content[:8].tobytes(), "little")
    if length > min(_LONGEST_HEADER, len(content) - 8):
        raise ValueError("its header is longer than it can be")

    def read(name: str, entry: dict[str, Any]) -> Array:
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name} is of type {entry['dtype']}")
        dtype = DTYPES[_SAFETENSORS_TYPES[entry["dtype"]]]
        start, end = entry["data_offsets"]
        data = content[8 + length :][start:end]
        if entry["dtype"] == "F4":  # two to a byte, with the first in the low bits
            data = np.stack([data & 15, data >> 4], -1).reshape(-1)
        if start < 0 or len(data) != math.prod(entry["shape"]) * dtype.itemsize:
            raise ValueError(f"the bytes of {name} don't fit its shape")
        return np.asarray(data).view(dtype).reshape(entry["shape"])

    header = json.loads(content[8 : 8 + length].tobytes())
    return {name: Saved(path, functools.partial(read, name, e)) for name, e in header.items() if name != "__metadata__"}


def _gguf(path: Path) -> dict[str, Saved]:
    if not importlib.util.find_spec("gguf"):
        raise SetupError("a GGUF file needs the package gguf; install opgauge with its extra [gguf]")
    import gguf

    def read(tensor: Any) -> Array:
        is_packed = tensor.data.dtype == np.uint8
        return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type) if is_packed else tensor.data)

    tensors = gguf.GGUFReader(path).tensors
    return {t.name: Saved(path, functools.partial(read, t), t.tensor_type.name.lower()) for t in tensors}

"""Inputs from a user's .npz file. Pickles are never loaded."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opgauge.dtypes import DTYPES, Array, DType, Shape, is_float, is_native, name_of


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not an .npz file of numbers: {error}") from None


def stored_shapes(path: Path) -> dict[str, Shape]:
    """From the headers alone, so that limits apply before any data is unpacked."""
    shapes = {}
    with _opened(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                major, _ = np.lib.format.read_magic(member)
                read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
                shape, _, dtype = read(member)
            if dtype.kind not in "biufV" or dtype.names:
                raise ValueError(f"{name} holds {'pickled objects' if dtype.hasobject else dtype}")
            shapes[name.removesuffix(".npy")] = shape
    return shapes


@dataclass(frozen=True)
class Stored:
    """One array of a file, in the place of a distribution."""

    path: Path
    array: str
    shape: Shape

    @property
    def name(self) -> str:
        return self.path.stem

    def __call__(self, rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
        with _opened(self.path) as archive, archive.open(f"{self.array}.npy") as member:
            values: Array = np.lib.format.read_array(member, allow_pickle=False)
        # NumPy's files have no narrow floats. They come as raw bytes, or as unsigned integers of their width.
        if values.dtype.kind in "Vu" and is_float(dtype) and not is_native(dtype) and values.itemsize == dtype.itemsize:
            return values.view(dtype)
        if values.dtype == np.dtype("V2"):
            values = values.view(DTYPES["bfloat16"])
        elif values.dtype.kind == "V":
            raise ValueError(f"{self.path.name} holds raw bytes that are no {name_of(dtype)}")
        if is_float(dtype):
            return values.astype(np.float64)
        with np.errstate(invalid="ignore"):
            if not np.array_equal(values.astype(dtype), values):
                raise ValueError(f"{self.path.name} has values that {name_of(dtype)} can't hold")
        return values.astype(dtype)

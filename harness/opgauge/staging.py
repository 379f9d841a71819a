"""A caller's arrays as a kernel's contract needs them, copied only where they must be."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opgauge.contract import Contract
from opgauge.dtypes import Array
from opgauge.spec.model import Inputs, Layout, Operation


def needs_staging(contract: Contract) -> bool:
    return bool(contract.in_place or contract.alignment > 1 or contract.reads_past or contract.layouts != "any")


def stage(
    op: Operation, contract: Contract, inputs: Inputs, out: Sequence[Array]
) -> tuple[list[Array | None], dict[str, Array]]:
    """The inputs, and by name the arrays to fill. An input that is written over is always a copy."""
    staged: dict[str, Array | None] = {}
    for tensor, array in zip(op.inputs, inputs, strict=True):
        staged[tensor.name] = array
        is_copied = contract.reads_past or tensor.name in contract.in_place.values()
        if array is not None and (is_copied or not _suits(contract, tensor.name, array)):
            staged[tensor.name] = copy = _allocated(contract, Layout(array.shape, array.dtype))
            copy[...] = array
    outputs = {}
    for name, array in zip(contract.output_names(op), out, strict=True):
        if (source := staged.get(contract.in_place.get(name, ""))) is not None:
            outputs[name] = source
        else:
            outputs[name] = (
                array if _suits(contract, name, array) else _allocated(contract, Layout(array.shape, array.dtype))
            )
    return list(staged.values()), outputs


def row_stride(array: Array) -> int | None:
    """The elements from one row to the next, if the rows are contiguous and evenly spaced."""
    if array.flags.c_contiguous:
        return array.shape[-1] if array.ndim else 1
    *leading, last = zip(array.shape, array.strides, strict=True)
    steps = [(size, stride) for size, stride in leading if size > 1]
    is_even = all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(steps))
    if not steps or not is_even or (last[0] > 1 and last[1] != array.itemsize) or steps[-1][1] % array.itemsize:
        return None
    stride = steps[-1][1] // array.itemsize
    return stride if stride >= last[0] else None


def aligned_bytes(size: int, alignment: int) -> Array:
    """New memory that starts at a multiple of `alignment`."""
    memory = np.empty(size + alignment, np.uint8)
    return np.ndarray(size, np.uint8, memory, -memory.ctypes.data % alignment)


def _suits(contract: Contract, name: str, array: Array) -> bool:
    has_known_gaps = name in contract.row_strides and row_stride(array) is not None
    is_laid_out = contract.layouts == "any" or array.flags.c_contiguous or has_known_gaps
    return is_laid_out and array.ctypes.data % contract.alignment == 0


def _allocated(contract: Contract, layout: Layout) -> Array:
    size = math.prod(layout.shape) * layout.dtype.itemsize
    return np.ndarray(layout.shape, layout.dtype, aligned_bytes(size + contract.reads_past, contract.alignment))

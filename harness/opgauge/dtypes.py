"""The element types that specs can name, and rounding to them."""

import functools
import sys
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from opgauge.formats import DTYPE_NAMES
from opgauge.formats import DTYPES as DTYPES
from opgauge.formats import FLOATS as FLOATS
from opgauge.formats import Array as Array
from opgauge.formats import DType as DType

Shape = tuple[int, ...]

FLOAT32 = DTYPES["float32"]
_EXPONENT_BITS = np.uint64(0x7FF << 52)


def name_of(dtype: DType) -> str:
    """Like `dtype.name`, but fast, and it doesn't take a byte-swapped type for the native one."""
    return DTYPE_NAMES.get(dtype) or str(dtype)


def is_float(dtype: DType) -> bool:
    return DTYPE_NAMES.get(dtype) in FLOATS


def is_native(dtype: DType) -> bool:
    """Whether NumPy itself has the type. Files and other libraries take the rest only as their bits."""
    return dtype.type.__module__ == "numpy"


def as_bits(array: Array) -> Array:
    """The array itself if its type is native, or else a view of it as unsigned integers."""
    return array if is_native(array.dtype) else array.view(f"u{array.itemsize}")


def is_tensor(item: Any) -> bool:
    """Whether it is PyTorch's. That is optional, and can have made no tensor unless it is loaded."""
    return "torch" in sys.modules and isinstance(item, sys.modules["torch"].Tensor)


def as_array(item: Any) -> Array:
    """Like `np.asarray`, but it also takes a tensor of any dtype in the table, from any device."""
    if not is_tensor(item):
        return np.asarray(item)
    torch = sys.modules["torch"]
    dtype = DTYPES.get(str(item.dtype).removeprefix("torch."))
    if dtype is None or item.layout != torch.strided:
        raise ValueError(f"expected a dense tensor of real numbers, found {item.dtype} in the layout {item.layout}")
    bits = item if is_native(dtype) else item.detach().resolve_neg().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return np.asarray(bits.numpy(force=True)).view(dtype)


def bits_of(dtype: DType) -> int:
    """The bits that a value needs, which may be fewer than it takes in an array."""
    return float_format(dtype).bits if is_float(dtype) else 8 * dtype.itemsize


class FloatFormat:
    """The constants of a floating-point type, as Python floats."""

    def __init__(self, dtype: DType) -> None:
        info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        self.bits = int(info.bits)
        self.epsilon = float(info.eps)
        self.unit_roundoff = self.epsilon / 2
        self.largest = float(info.max)
        self.lowest = float(info.min)  # positive in a type with no sign and no zero
        self.smallest_normal = float(info.smallest_normal)


float_format = functools.cache(FloatFormat)


def working_format(dtype: DType) -> FloatFormat:
    """Arithmetic is at least float32, whatever the type of its result."""
    return float_format(DTYPES["float64" if dtype == np.float64 else "float32"])


def ulp(values: Array, dtype: DType) -> Array:
    """The spacing of `dtype` at each float64 value."""
    format = float_format(dtype)
    binade: Array = np.asarray(values.view(np.uint64) & _EXPONENT_BITS).view(np.float64)
    binade[binade < format.smallest_normal] = format.smallest_normal
    binade *= format.epsilon
    return binade


def is_subnormal(values: Array) -> Array:
    """Whether each value is below float32's normal range, and not 0."""
    sizes = np.abs(values, dtype=np.promote_types(values.dtype, FLOAT32))
    return np.asarray((sizes < float_format(FLOAT32).smallest_normal) & (sizes > 0))


def show(value: Any, dtype: DType | None = None) -> str:
    """A number or an array of one, with enough digits to tell it from its neighbours in `dtype`, or in its own."""
    array = np.asarray(value).reshape(())
    dtype = array.dtype if dtype is None else dtype
    if is_float(dtype):
        return f"{float(array):.{ {8: 17, 4: 9}.get(dtype.itemsize, 6) }g}"
    return f"{int(array):#010x}" if dtype == np.uint32 else str(array.astype(dtype))


def _ready_for(values: Array, dtype: DType) -> Array:
    """ml_dtypes converts through float32, and so would round twice. Gives values for which that does no harm."""

    def rounded(some: Array) -> Array:
        step = ulp(some, dtype)
        return np.where(np.isfinite(some), np.rint(some / step) * step, some)

    if dtype != DTYPES["bfloat16"]:
        return rounded(values)
    # Only a value that float32 puts exactly between two bfloat16 numbers can go the wrong way.
    single = values.astype(np.float32)
    if (is_tie := single.view(np.uint32).astype(np.uint16) == 0x8000).any():
        single[is_tie] = rounded(values[is_tie])
    return single


def round_to(values: npt.ArrayLike, dtype: DType) -> Array:
    """Convert with one rounding, to nearest even."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if array.dtype == np.float64 and is_float(dtype) and not is_native(dtype):
            array = _ready_for(array, dtype)
        elif array.dtype.kind == "f" and not is_float(dtype):
            array = np.asarray(np.rint(array))
        return array.astype(dtype, copy=False)

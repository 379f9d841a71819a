"""An array that does NumPy's steps in the model's arithmetic.

It is no subclass of ndarray, so it notices when a formula takes the values out and goes on without it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgauge.dtypes import Array, is_float
from opgauge.rounding.arithmetic import Arithmetic


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = _names(
    "absolute fabs negative positive sign copysign maximum minimum fmax fmin clip floor ceil trunc rint heaviside "
    "conjugate ldexp frexp modf nextafter spacing fmod remainder floor_divide divmod"
)
_ROUNDED_ONCE = _names("add subtract multiply square")
_QUOTIENTS = _names("divide reciprocal sqrt")
# Functions that only move, choose or describe values.
_MOVES = _names(
    "array asarray asanyarray ascontiguousarray asfortranarray full as_strided sliding_window_view "
    "reshape ravel transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis expand_dims squeeze broadcast_to "
    "broadcast_arrays atleast_1d atleast_2d atleast_3d concatenate concat stack unstack hstack vstack dstack "
    "column_stack block split array_split hsplit vsplit dsplit tile repeat flip fliplr flipud roll rot90 pad resize "
    "append insert delete take take_along_axis put put_along_axis putmask place copyto choose compress extract select "
    "where clip copy astype diag diagonal diagflat fill_diagonal tril triu sort partition unique max min amax amin "
    "nanmax nanmin nan_to_num round around fix real imag zeros_like ones_like empty_like full_like meshgrid "
    "fftshift ifftshift frombuffer"
)
_WRITERS = _names("put put_along_axis putmask place copyto fill_diagonal")  # into their first argument
# ndarray's methods that compute, and so must go through the functions of the same names.
_METHODS = _names("argsort sum mean var std prod cumsum cumprod dot trace")
_MOST_STEPS = 1 << 13  # in one run, which then takes a good part of a second

# For the functions that add many terms. A rule that gives NotImplemented leaves its function opaque.
RULES: dict[Any, Callable[..., Any]] = {}


def rule(*keys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A key is a function of NumPy, a ufunc with the name of its method, or the name of one of `scipy.special`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register


class TooManySteps(Exception):
    """The formula loops over single elements, and tracing it would take too long."""


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(
        self, value: Any, arithmetic: Arithmetic, is_exact: bool = True, is_decoded: bool = False, is_data: bool = True
    ) -> None:
        self.value: Array = np.asarray(value)
        self.arithmetic = arithmetic
        self.is_exact = is_exact  # no step has moved it yet
        self.is_decoded = is_decoded  # it comes from packed bytes, as weights do
        self.is_data = is_data  # it comes from float or packed inputs, and not from constants and positions alone
        self.is_scalar = isinstance(value, np.generic)  # so `+=` makes a new one
        self.whole: Traced | None = None  # the array that it is a view of
        self.factors: tuple[Traced, Traced] | None = None  # if it is their product, whose sum is an inner product
        self.subtrahend: Array | None = None  # if it is a difference, from which more may be taken
        self.form = ""  # "exp" or "1 + exp", on the way to a sigmoid

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any) -> Any:
        self.arithmetic.steps += 1
        if self.arithmetic.steps > _MOST_STEPS:
            raise TooManySteps(f"it takes more than {_MOST_STEPS} steps")
        mask = plain(options.pop("where", True)) if method == "__call__" else True
        if method == "outer":
            operands = (np.expand_dims(operands[0], tuple(range(-np.ndim(operands[1]), 0))), operands[1])
            method = "__call__"
        with self._arithmetic_for(operands):
            known = RULES.get((ufunc, method))
            result: Any = known(*operands, **options) if known else NotImplemented
            if result is NotImplemented and method == "__call__" and not ufunc.signature:
                result = self._elementwise(ufunc, operands, options)
            elif result is NotImplemented:
                is_exact = ufunc.__name__ in _EXACT or method == "at"
                result = self._routine(getattr(ufunc, method), is_exact, operands, options)
        return result if out is None else self._stored(result, out[0], mask)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        options = dict(options)
        out = options.pop("out", None)
        with self._arithmetic_for((arguments, options)):
            known = RULES.get(function)
            result = known(*arguments, **options) if known else NotImplemented
            if result is NotImplemented:
                result = self._routine(function, function.__name__ in _MOVES, arguments, options)
        if function.__name__ in _WRITERS:
            self._target(arguments[0]).note_written(arguments[1:])
        return result if out is None else self._stored(result, out, True)

    def like(self, other: Any) -> "Traced":
        return other if isinstance(other, Traced) else Traced(plain(other), self.arithmetic, is_data=False)

    def derived(self, value: Any, sources: Sequence[Any], is_exact: bool = False) -> Any:
        """A result, wrapped wherever it is an array."""
        if isinstance(value, tuple | list):
            items = [self.derived(item, sources, is_exact) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not isinstance(value, np.ndarray | np.generic):
            return value
        result = Traced(value, self.arithmetic, is_exact, is_data=False)
        for source in sources:
            if isinstance(source, Traced):
                result._inherit(source)
                result.whole = source if value.base is not None and value.base is _owner(source) else result.whole
        return result

    def note_written(self, sources: Any) -> None:
        for source in traced_in(sources):
            self._inherit(source)
        self.factors = None
        self.subtrahend = None
        self.form = ""
        if self.whole is not None:
            self.whole.note_written(sources)

    def _inherit(self, source: "Traced") -> None:
        self.is_exact &= source.is_exact
        self.is_decoded |= source.is_decoded
        self.is_data |= source.is_data

    def _arithmetic_for(self, operands: Any) -> contextlib.AbstractContextManager[None]:
        if self.is_data or any(operand.is_data for operand in traced_in(operands)):
            return contextlib.nullcontext()
        return self.arithmetic.in_float32()

    def _target(self, array: Any) -> "Traced":
        self.arithmetic.lost_track |= not isinstance(array, Traced)
        return self.like(array)

    def _stored(self, result: Any, out: Any, mask: Any) -> Any:
        target = self._target(out)
        if target.is_scalar:
            return result
        np.copyto(target.value, plain(result), where=mask)
        target.note_written(result)
        return out

    def _elementwise(self, ufunc: np.ufunc, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        name, arithmetic = ufunc.__name__, self.arithmetic
        if name == "power" and isinstance(operands[1], int | float) and operands[1] == 2:
            return np.square(operands[0])
        if name == "divide" and isinstance(operands[1], int | float) and abs(math.frexp(operands[1])[0]) == 0.5:
            return np.multiply(operands[0], 1 / operands[1])  # every kernel's reciprocal of a power of two is exact
        values = [plain(operand) for operand in operands]
        dtype = ufunc.resolve_dtypes((*map(_kind_of, values), *[None] * ufunc.nout))[-1]
        if name in _EXACT or dtype.kind not in "fc":
            return self.derived(ufunc(*values, **options), operands, is_exact=True)
        if any(map(np.iscomplexobj, values)):
            return self.derived(arithmetic.complex(np.asarray(ufunc(*values))), operands)
        arrays = [np.asarray(self._held(operand), np.float64) for operand in operands]
        is_difference = name == "subtract" and all(isinstance(o, Traced) for o in operands)
        if is_difference:
            arrays = [arithmetic.subtracted(array) for array in arrays]
            if arithmetic.is_unspecified and (earlier := operands[0].subtrahend) is not None:
                # (x − m) − s may become x − (m + s), which rounds at the size of m even where s has come from x − m.
                arrays[1] = arrays[1] + np.nan_to_num(arithmetic.subtracted(earlier) - earlier)
        may_be_exact = name in _ROUNDED_ONCE and all(o.is_exact for o in operands if isinstance(o, Traced))
        if name in _ROUNDED_ONCE:
            addends = arrays if name in ("add", "subtract") else ()
            y = arithmetic.rounded(np.asarray(ufunc(*arrays)), may_be_exact, addends)
        elif name in _QUOTIENTS:
            y = arithmetic.quotient(ufunc(*arrays), by_estimate=isinstance(operands[-1], Traced))
            if name != "sqrt" and getattr(operands[-1], "form", "") == "1 + exp":
                y = arithmetic.gated(y, arrays[0] if name == "divide" else np.ones(()))
        else:
            y = arithmetic.function(name, ufunc, arrays)
        result = self.derived(np.asarray(y, dtype)[()], operands, may_be_exact)
        result.form = _form(name, operands)
        result.subtrahend = operands[1].value if is_difference else None
        if name == "multiply" and operands[0] is not operands[1] and all(isinstance(o, Traced) for o in operands):
            result.factors = tuple(operands)
        return result

    def _held(self, operand: Any) -> Any:
        """A number is rounded to the kernel's type, and so is a table where it meets 16-bit data."""
        is_rounded = not isinstance(operand, Traced) or (self.arithmetic.half and not operand.is_data)
        return self.arithmetic.constant(plain(operand)) if is_rounded else operand.value

    def _routine(self, function: Any, is_exact: bool, arguments: Any, options: Mapping[str, Any]) -> Any:
        sources = list(traced_in((arguments, options)))
        result = function(*plain(arguments), **plain(options))
        if is_exact or not _has_floats(result):
            return self.derived(result, sources, is_exact=True)
        floats = [source for source in sources if source.value.dtype.kind in "fc"]

        def again(*moved: Array) -> Any:
            replaced = {id(source): value for source, value in zip(floats, moved, strict=True)}
            return function(*plain(arguments, replaced), **plain(options, replaced))

        return self.derived(self.arithmetic.opaque(again, [source.value for source in floats]), sources)

    def astype(self, dtype: Any, *arguments: Any, **options: Any) -> Any:
        converted = self.value.astype(dtype, *arguments, **options)
        if is_float(converted.dtype) and converted.itemsize < self.value.itemsize and not self.is_exact:
            converted = self.arithmetic.converted(self.value.copy(), converted.dtype)
        return self.derived(converted, [self], is_exact=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_index = self.value.dtype.kind in "biu" and not self.is_decoded
        self.arithmetic.lost_track |= not is_index
        return np.array(self.value, dtype, copy=copy)

    def __float__(self) -> float:
        return float(self.__array__())

    def item(self, *index: int) -> Any:
        """An integer may be an index or a size. A float stays traced."""
        number = self.value.item(*index)
        return self.derived(np.float64(number), [self], is_exact=True) if isinstance(number, float) else number

    def tolist(self) -> Any:
        return [part.tolist() for part in self] if self.value.ndim else self.item()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "value":
            raise AttributeError(name)
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        found = getattr(self.value, name)
        if not callable(found):
            return self.derived(found, [self], is_exact=True)
        return lambda *arguments, **options: self.derived(found(*plain(arguments), **plain(options)), [self], True)

    def __getitem__(self, index: Any) -> Any:
        result = self.derived(self.value[plain(index)], [self], is_exact=True)
        if isinstance(index, Traced) and index.is_decoded:  # Its codes stand for the entries of a table.
            result._inherit(index)
        return result

    def __setitem__(self, index: Any, new: Any) -> None:
        self.value[plain(index)] = plain(new)
        self.note_written(new)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        return self.value.__index__()


def plain(item: Any, replaced: Mapping[int, Array] | None = None) -> Any:
    """The same with ndarrays in the place of traced arrays, or with the values that `replaced` has for their ids."""
    if isinstance(item, Traced):
        return replaced.get(id(item), item.value) if replaced else item.value
    if type(item) in (tuple, list):
        return type(item)(plain(part, replaced) for part in item)
    return {key: plain(part, replaced) for key, part in item.items()} if isinstance(item, dict) else item


def traced_in(item: Any) -> Iterator[Traced]:
    if isinstance(item, Traced):
        yield item
    elif isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from traced_in(part)


def _owner(array: Traced) -> Any:
    return array.value if array.value.base is None else array.value.base


def _form(name: str, operands: Sequence[Any]) -> str:
    if name == "add" and any(getattr(operand, "form", "") == "exp" for operand in operands):
        return "1 + exp" if any(isinstance(operand, int | float) and operand == 1 for operand in operands) else ""
    return "exp" if name == "exp" else ""


def _has_floats(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return any(map(_has_floats, result))
    return isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "fc"


def _kind_of(value: Any) -> Any:
    """What NumPy chooses a loop by. Python's own numbers adapt to the other operand."""
    return type(value) if type(value) in (int, float, complex) else np.asarray(value).dtype

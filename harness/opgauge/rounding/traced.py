"""An array that does NumPy's steps in the model's arithmetic.

It is no subclass of ndarray, so it notices when a formula takes the values out and goes on without it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgauge.dtypes import Array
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
    "reshape ravel transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis expand_dims squeeze broadcast_to "
    "broadcast_arrays atleast_1d atleast_2d atleast_3d concatenate concat stack unstack hstack vstack dstack "
    "column_stack block split array_split hsplit vsplit dsplit tile repeat flip fliplr flipud roll rot90 pad resize "
    "append insert delete take take_along_axis put put_along_axis putmask place copyto choose compress extract select "
    "where clip copy astype diag diagonal diagflat fill_diagonal tril triu sort partition unique max min amax amin "
    "nanmax nanmin nan_to_num round around fix real imag zeros_like ones_like empty_like full_like meshgrid "
    "sliding_window_view"
)
# ndarray's methods that compute, and so must go through the functions of the same names.
_METHODS = _names("sum mean var std prod cumsum cumprod dot trace")

RULES: dict[Any, Callable[..., Any]] = {}  # for the functions that add many terms; filled by `sums`


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, value: Any, arithmetic: Arithmetic, is_exact: bool = True, is_decoded: bool = False) -> None:
        self.value: Array = np.asarray(value)
        self.arithmetic = arithmetic
        self.is_exact = is_exact  # no step has moved it yet
        self.is_decoded = is_decoded  # it comes from packed bytes, as weights do
        self.factors: tuple[Traced, Traced] | None = None  # if it is their product, whose sum is an inner product

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any) -> Any:
        mask = plain(options.pop("where", True)) if method == "__call__" else True
        rule = RULES.get((ufunc, method))
        result: Any = rule(*operands, **options) if rule else NotImplemented
        if result is NotImplemented and method == "__call__" and not ufunc.signature:
            result = self._elementwise(ufunc, operands, options)
        elif result is NotImplemented:
            result = self._routine(
                getattr(ufunc, method), ufunc.__name__ in _EXACT or method == "at", operands, options
            )
        if out is None:
            return result
        target = out[0] if isinstance(out[0], Traced) else self._escaped(out[0])
        np.copyto(target.value, result.value, where=mask)
        target.is_exact = False
        target.factors = None
        return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if (rule := RULES.get(function)) and (result := rule(*arguments, **options)) is not NotImplemented:
            return result
        return self._routine(function, function.__name__ in _MOVES, arguments, options)

    def like(self, other: Any) -> "Traced":
        return other if isinstance(other, Traced) else Traced(other, self.arithmetic)

    def derived(self, value: Any, sources: Sequence[Any], is_exact: bool = False) -> Any:
        """A result, wrapped wherever it is an array."""
        if isinstance(value, tuple | list):
            items = [self.derived(item, sources, is_exact) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not isinstance(value, np.ndarray | np.generic):
            return value
        traced = [source for source in sources if isinstance(source, Traced)]
        is_exact = is_exact and all(source.is_exact for source in traced)
        return Traced(value, self.arithmetic, is_exact, any(source.is_decoded for source in traced))

    def _elementwise(self, ufunc: np.ufunc, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        name, arithmetic = ufunc.__name__, self.arithmetic
        if name == "power" and isinstance(operands[1], int | float) and operands[1] == 2:
            return np.square(operands[0])
        values = [plain(operand) for operand in operands]
        dtype = ufunc.resolve_dtypes((*map(_kind_of, values), *[None] * ufunc.nout))[-1]
        arithmetic.lost_track |= dtype.kind == "c"  # the model has no complex numbers
        if name in _EXACT or dtype.kind != "f":
            return self.derived(ufunc(*values, **options), operands, is_exact=True)
        values = [v if isinstance(o, Traced) else arithmetic.constant(v) for o, v in zip(operands, values, strict=True)]
        arrays = [np.asarray(value, np.float64) for value in values]
        may_be_exact = name in _ROUNDED_ONCE and all(o.is_exact for o in operands if isinstance(o, Traced))
        if name in _ROUNDED_ONCE:
            y = arithmetic.rounded(np.asarray(ufunc(*arrays)), may_be_exact)
        elif name in _QUOTIENTS:
            y = arithmetic.quotient(ufunc(*arrays), by_estimate=isinstance(operands[-1], Traced))
        else:
            y = arithmetic.function(name, ufunc, arrays)
        result = self.derived(np.asarray(y, dtype), operands, may_be_exact)
        if name == "multiply" and operands[0] is not operands[1] and all(isinstance(o, Traced) for o in operands):
            result.factors = tuple(operands)
        return result

    def _routine(self, function: Any, is_exact: bool, arguments: Any, options: Mapping[str, Any]) -> Any:
        sources = list(_traced_in((arguments, options)))
        result = function(*plain(arguments), **plain(options))
        if is_exact or not _has_floats(result):
            return self.derived(result, sources, is_exact=True)
        floats = [source for source in sources if source.value.dtype == np.float64]

        def again(*moved: Array) -> Any:
            replaced = {id(source): value for source, value in zip(floats, moved, strict=True)}
            return function(*plain(arguments, replaced), **plain(options, replaced))

        return self.derived(self.arithmetic.opaque(again, [source.value for source in floats]), sources)

    def _escaped(self, array: Any) -> "Traced":
        self.arithmetic.lost_track = True
        return self.like(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self.arithmetic.lost_track |= self.value.dtype.kind not in "biu"  # an index loses nothing
        return np.array(self.value, dtype, copy=copy)

    def __float__(self) -> float:
        return float(self.__array__())

    def item(self, *index: int) -> Any:
        return self.__array__().item(*index)

    def tolist(self) -> Any:
        return self.__array__().tolist()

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
        return self.derived(self.value[plain(index)], [self], is_exact=True)

    def __setitem__(self, index: Any, new: Any) -> None:
        self.value[plain(index)] = plain(new)
        self.factors = None
        self.is_decoded |= isinstance(new, Traced) and new.is_decoded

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


def _traced_in(item: Any) -> Iterator[Traced]:
    if isinstance(item, Traced):
        yield item
    elif isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _traced_in(part)


def _has_floats(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return any(map(_has_floats, result))
    return isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "fc"


def _kind_of(value: Any) -> Any:
    """What NumPy chooses a loop by. Python's own numbers adapt to the other operand."""
    return type(value) if type(value) in (int, float, complex) else np.asarray(value).dtype

"""A formula's global names as one run sees them, so that its arrays stay traced.

NumPy asks an array's type before most functions, but not before `asarray` or `zeros`, and SciPy and `math` never do.
So the formula and its helpers run with stand-ins for the libraries that they name. The real modules never change.
"""

import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from opgauge.dtypes import Array, is_float
from opgauge.formats import BlockFormat
from opgauge.rounding.arithmetic import Arithmetic
from opgauge.rounding.traced import RULES, Traced, plain, traced_in

_LIBRARIES = ("numpy", "scipy")
_IN_NUMPY = {"pow": "power", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "fsum": "sum"}


class Namespace:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self._known: dict[int, tuple[Any, Any]] = {}  # each original by its id, which keeping it reserves

    def stand_in(self, value: Any) -> Any:
        if id(value) not in self._known:
            self._known[id(value)] = value, self._made(value)
        return self._known[id(value)][1]

    def _made(self, value: Any) -> Any:
        if isinstance(value, np.ufunc):
            return value
        if isinstance(value, types.ModuleType):
            return value if _is_standard(value.__name__) else _Module(value, self)
        if isinstance(value, np.ndarray):
            return self._table(value.copy())
        if type(value) in (tuple, list):
            return type(value)(map(self.stand_in, value))
        if type(value) is dict:  # a copy, so that no cache of the formula's ever holds a traced array
            return {key: self.stand_in(item) for key, item in value.items()}
        if isinstance(value, BlockFormat):
            return _Blocks(**vars(value))
        return self._callable(value) if callable(value) else value

    def _callable(self, value: Any) -> Any:
        if value is np.vectorize:
            return lambda *arguments, **options: self.stand_in(np.vectorize(*arguments, **options))
        if isinstance(value, np.vectorize):
            return functools.partial(_as_one_step, value)
        if isinstance(value, type):
            return _Cast(value) if value in (float, np.float64, np.float32, np.float16) else value
        if isinstance(value, functools.partial):
            return functools.partial(self.stand_in(value.func), *value.args, **value.keywords)
        if isinstance(value, functools._lru_cache_wrapper):  # A remembered table would have no noise.
            return self.stand_in(value.__wrapped__)
        home = getattr(value, "__module__", None) or ""
        if home == "math":
            return functools.partial(_from_math, value)
        if home.partition(".")[0] in _LIBRARIES:
            return functools.partial(self._from_library, value)
        is_own = isinstance(value, types.FunctionType) and not _is_standard(home) and not home.startswith("opgauge.")
        return self._rebound(value) if is_own else value

    def _rebound(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        copy = types.FunctionType(function.__code__, _Globals(function, self), None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._known[id(function)] = function, copy  # now, since its closure may hold the function itself
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self.stand_in(original.cell_contents)
        return copy

    def _from_library(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if (source := next(traced_in((arguments, options)), None)) is None:
            made = function(*arguments, **options)
            return self._table(made, is_packed=function is np.frombuffer) if isinstance(made, np.ndarray) else made
        if function.__module__.startswith("scipy.special") and function.__name__ in RULES:
            return RULES[function.__name__](*arguments, **options)
        if function in RULES and isinstance(arguments[0], list | tuple):
            arguments = (self._from_library(np.array, arguments[0]), *arguments[1:])
        return source.__array_function__(function, (), arguments, options)

    def _table(self, array: Array, is_packed: bool = False) -> Any:
        if array.dtype.kind not in "biufcV" and not is_float(array.dtype):
            return array
        with self.arithmetic.in_float32():
            held = self.arithmetic.constant(array) if array.dtype == np.float64 and not is_packed else array
        return Traced(held, self.arithmetic, is_decoded=is_packed, is_data=is_packed)


class _Globals(dict[str, Any]):
    """Finds each stand-in when the function first uses its name."""

    def __init__(self, function: types.FunctionType, namespace: Namespace) -> None:
        self.names = function.__globals__
        self.builtins = cast(Any, function).__builtins__  # mypy forgets this attribute once it has a cache.
        self.namespace = namespace
        super().__init__({name: self.names.get(name) for name in ("__name__", "__package__", "__spec__")})
        self["__builtins__"] = {"__import__": self._imported}

    def __missing__(self, name: str) -> Any:
        self[name] = self.namespace.stand_in(self.names[name] if name in self.names else self.builtins[name])
        return self[name]

    def _imported(self, *arguments: Any) -> Any:
        """C code imports through here too, and passes its `fromlist` as a list. It must get the real module."""
        module = self.builtins["__import__"](*arguments)
        return module if isinstance(arguments[3], list) else self.namespace.stand_in(module)


class _Module:
    def __init__(self, module: types.ModuleType, namespace: Namespace) -> None:
        self._module = module
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        return self._namespace.stand_in(getattr(self._module, name))


class _Cast:
    """A float type that keeps its argument traced. NumPy takes any object with a `dtype` for that type."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.dtype: np.dtype[Any] = np.dtype(kind)

    def __call__(self, x: Any = 0) -> Any:
        if not isinstance(x, Traced):
            return self.kind(x)
        converted = x.astype(self.dtype)
        return converted if x.ndim else converted[()]

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.kind)


class _Blocks(BlockFormat):
    def decode(self, blocks: Any) -> Any:
        values = super().decode(plain(blocks))
        return blocks.derived(values, [blocks], is_exact=True) if isinstance(blocks, Traced) else values


def _from_math(function: Callable[..., Any], *arguments: Any) -> Any:
    sources = list(traced_in(arguments))
    if not sources or function in (math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite):
        return function(*plain(arguments))
    name = _IN_NUMPY.get(function.__name__, function.__name__)
    if name in ("sum", "prod"):
        return getattr(np, name)(np.stack(list(arguments[0])))
    same = getattr(np, name, None)
    if isinstance(same, np.ufunc) and same.nin == len(arguments):
        return same(*arguments)
    return _as_one_step(np.vectorize(function), *arguments)


def _as_one_step(function: np.vectorize, *arguments: Any) -> Any:
    if (source := next(traced_in(arguments), None)) is None:
        return function(*arguments)
    arrays = [np.asarray(plain(argument)) for argument in arguments]
    are_exact = all(each.is_exact for each in traced_in(arguments))
    compute = functools.partial(_without_jumps, function, arrays) if are_exact else function
    return source.derived(source.arithmetic.function("", compute, arrays), arguments)


def _without_jumps(function: np.vectorize, exact: list[Any], *moved: Any) -> Any:
    """Every kernel sees on which side of a jump an exact argument is. Only a slope grows with the step."""
    farther = [
        x if y is x else np.where(np.isfinite(x), x + 16 * (y - x), x) for x, y in zip(exact, moved, strict=True)
    ]
    here, near, far = function(*exact), function(*moved), function(*farther)
    return np.where(np.abs(far - here) <= 4 * np.abs(near - here), here, near)


def _is_standard(module: str) -> bool:
    return module != "math" and module.partition(".")[0] in sys.stdlib_module_names

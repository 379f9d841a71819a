"""Runs a plain NumPy function in the model's arithmetic, and names the formulas behind a reference."""

import contextvars
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opgauge.dtypes import Array, is_float
from opgauge.rounding import sums  # noqa: F401 - it fills the table of rules
from opgauge.rounding.arithmetic import Arithmetic
from opgauge.rounding.levels import Precision
from opgauge.rounding.traced import Traced, plain

Formula = Callable[..., Any]
F = TypeVar("F", bound=Formula)

_FORMULAS, _SAMPLE = "opgauge_formulas", "opgauge_sample"  # attributes of a reference
_current = contextvars.ContextVar[Arithmetic]("arithmetic")
# NumPy doesn't ask an array's type before these make a new one.
_MAKERS = (
    "array",
    "asarray",
    "asanyarray",
    "ascontiguousarray",
    "zeros",
    "ones",
    "empty",
    "full",
    "arange",
    "linspace",
)


def formulas(*, sample: Mapping[str, int] | None = None, **by_level: Formula | None) -> Callable[[F], F]:
    """Say how kernels compute what this reference defines, as plain functions with its parameters.

    `accurate` takes the reference's own place when rounding noise is measured; with None, no noise is. A function
    under any other precision level is another way to compute the result, which that level admits. Where a formula is
    costly, `sample` names sizes whose positions are independent, as a case group's does.
    """
    Precision.of(["accurate", *by_level])  # which refuses a misspelt level

    def attach(reference: F) -> F:
        setattr(reference, _FORMULAS, by_level)
        setattr(reference, _SAMPLE, sample or {})
        return reference

    return attach


def formulas_of(reference: Formula) -> dict[str, Formula]:
    by_level = {"accurate": reference, **getattr(reference, _FORMULAS, {})}
    return {level: formula for level, formula in by_level.items() if formula}


def sample_of(reference: Formula) -> dict[str, int]:
    return dict(getattr(reference, _SAMPLE, {}))


def run_traced(
    formula: Formula, inputs: Sequence[Array | None], keywords: Mapping[str, Any], arithmetic: Arithmetic
) -> Any:
    """What the formula returns, still traced."""
    traced = [x if x is None else Traced(x, arithmetic, is_decoded=x.itemsize == 1) for x in inputs]
    token = _current.set(arithmetic)
    try:
        return _with_tracing_numpy(formula)(*traced, **keywords)
    finally:
        _current.reset(token)


class _TracingNumpy:
    """NumPy, except that the arrays which it makes are traced. A table of angles has rounding errors too."""

    def __getattr__(self, name: str) -> Any:
        return functools.partial(_make, getattr(np, name)) if name in _MAKERS else getattr(np, name)


def _make(maker: Callable[..., Array], *arguments: Any, **options: Any) -> Any:
    if arguments and isinstance(source := arguments[0], Traced):
        return source.derived(maker(*plain(arguments), **options), [source], is_exact=True)
    made = maker(*plain(arguments), **plain(options))
    is_numeric = isinstance(made, np.ndarray) and (made.dtype.kind in "biu" or is_float(made.dtype))
    return Traced(made, _current.get()) if is_numeric else made


def _with_tracing_numpy(formula: Formula) -> Formula:
    if not isinstance(formula, types.FunctionType):
        return formula
    return _rebound(formula, _tracing_globals(formula))


@functools.cache
def _tracing_globals(function: types.FunctionType) -> dict[str, Any]:
    """A copy of the function's module in which `np` traces, for the function and for its helpers there."""
    names = dict(function.__globals__)
    for name, value in function.__globals__.items():
        if value is np:
            names[name] = _TracingNumpy()
        elif isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            names[name] = _rebound(value, names)
    return names


def _rebound(function: types.FunctionType, names: dict[str, Any]) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

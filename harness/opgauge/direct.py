"""`opgauge.kernel`: a backend's kernel as a plain function in this process."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opgauge import plugins
from opgauge.backend import Backend, Kernel, contract_for, contracts_of, dtypes_of, outputs_of
from opgauge.cases.selection import choose_operations
from opgauge.contract import Contract
from opgauge.dtypes import Array
from opgauge.errors import SetupError
from opgauge.spec.model import Inputs, Layout, Operation, layouts_of
from opgauge.spec.reader import load_specs
from opgauge.staging import needs_staging, stage

_Prepared = tuple[Callable[[Inputs, Sequence[Array]], Any], list[Layout]]
_KEPT = 256  # kinds of call whose set-up is remembered


def kernel(
    backend: str | os.PathLike[str], op: str, *, specs: Iterable[str | os.PathLike[str]] = ()
) -> Callable[..., Any]:
    """The backend's kernel for `op`, in the calling convention, with `out=` and the defaults optional."""
    found, operations = _installed()
    operations = load_specs(map(Path, [specs] if isinstance(specs, str | os.PathLike) else specs), operations)
    [operation] = choose_operations(operations, [op])
    loaded = plugins.find_backend(os.fspath(backend), found).load()
    if reason := loaded.unavailable():
        raise SetupError(f"the backend {loaded.name} is unavailable: {reason}")
    if not loaded.supports(operation):
        raise SetupError(f"the backend {loaded.name} has no {op}")
    return as_function(loaded, operation)


@functools.cache
def _installed() -> tuple[list[plugins.Plugin], dict[str, Operation]]:
    return plugins.with_specs(map(plugins.inspect, plugins.installed()))


def as_function(backend: Backend, op: Operation) -> Callable[..., Any]:
    prepared: dict[Any, _Prepared] = {}

    contracts = contracts_of(backend, op)

    def prepare(inputs: Inputs, given: dict[str, Any], out: Sequence[Array] | None) -> _Prepared:
        attributes = op.complete(given, inputs)
        gives_all = all(contract.outputs is None for contract in contracts)
        every = op.validate(inputs, attributes, out if gives_all else None)
        contract = contract_for(op, contracts, inputs, attributes)
        by_name = dict(zip((output.name for output in op.outputs), every, strict=True))
        layouts = [by_name[name] for name in contract.output_names(op)]
        if out is not None and layouts_of(out) != layouts:
            raise ValueError(f"out must be {', '.join(f'{dtype} {list(shape)}' for shape, dtype in layouts)}")
        if not contract.mixed_dtypes and op.has_mixed_dtypes(op.bind(layouts_of(inputs), attributes)):
            raise NotImplementedError(f"this {op.name} is not told the dtype of each array")
        made = backend.prepare(op, dtypes_of(op, inputs), attributes)
        if needs_staging(contract):
            return functools.partial(_run_staged, op, contract, made), layouts
        return made.specialize(inputs, out or [np.empty(*layout) for layout in layouts]), layouts

    def function(*inputs: Any, out: Any = None, **attributes: Any) -> Any:
        if out is not None:
            out = tuple(out) if isinstance(out, tuple | list) else (out,)
        # Validation and set-up depend only on this key, so a repeated call skips them.
        try:
            arrays = inputs + out if out else inputs
            key = (
                len(inputs),
                *[None if a is None else (type(a), a.shape, a.strides, a.dtype) for a in arrays],
                *attributes.items(),
                *map(type, attributes.values()),
            )
            run, layouts = prepared[key]
        except KeyError:
            if len(prepared) >= _KEPT:
                prepared.clear()
            run, layouts = prepared[key] = prepare(inputs, attributes, out)
        except (AttributeError, TypeError):  # not arrays, or not plain values: validation says which
            run, layouts = prepare(inputs, attributes, out)
        if out is None:
            result = run(inputs, [np.empty(shape, dtype) for shape, dtype in layouts])
            return result[0] if len(layouts) == 1 and isinstance(result, tuple | list) else result
        # No kernel is asked to work in place, so an overlapping result goes through new arrays.
        result = function(*inputs, **attributes) if _overlaps(inputs, out) else run(inputs, out)
        for array, filled in zip(out, result if isinstance(result, tuple | list) else (result,), strict=True):
            if filled is not array and filled is not None:
                array[...] = filled
        return out[0] if len(out) == 1 else out

    function.__name__ = op.name
    function.__doc__ = op.summary
    return function


def _run_staged(op: Operation, contract: Contract, kernel: Kernel, inputs: Inputs, out: Sequence[Array]) -> Any:
    staged, outputs = stage(op, contract, inputs, out)
    return tuple(outputs_of(op, kernel.run(staged, list(outputs.values())), outputs, contract.in_place).values())


def _overlaps(inputs: Inputs, out: Sequence[Array]) -> bool:
    for array in out:
        if not array.flags.writeable:
            raise ValueError("out is read-only")
    return any(other is not None and np.may_share_memory(array, other) for array in out for other in inputs)

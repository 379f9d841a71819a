"""The only contact with the MLIR bindings, which are imported only when there is something to compile."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_state = threading.local()
_EXECUTABLE = """
stream.executable private @executable {{
  stream.executable.export public @{name} workgroups(%groups: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %groups, %one, %one : index, index, index
  }}
  builtin.module {{ DISPATCH }}
}}
"""


def bindings() -> Any:
    from iree.compiler import ir

    return ir


def mlir_type(text: str) -> Any:
    if text not in _state.types:
        _state.types[text] = bindings().Type.parse(text)
    return _state.types[text]


def create(name: str, operands: Sequence[Any], results: Sequence[str], regions: int = 0, **attributes: str) -> Any:
    """Add an operation at the insertion point. Types and attributes are given in MLIR's own syntax."""
    ir = bindings()
    parsed = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
    return ir.Operation.create(name, [*map(mlir_type, results)], list(operands), parsed, regions=regions)


@contextlib.contextmanager
def block(region: Any, types: Sequence[str]) -> Iterator[Sequence[Any]]:
    """Build inside a new block of `region`; gives its arguments."""
    new = region.blocks.append(*map(mlir_type, types))
    with bindings().InsertionPoint(new):
        yield list(new.arguments)


def variables() -> list[Any]:
    """The mutable variables in scope, which control flow carries along."""
    found: list[Any] = _state.variables
    return found


def skeleton(dispatch: str, host: str) -> str:
    """A module's template, from those of its dispatch function and of the host's functions that launch it."""
    return _EXECUTABLE.replace("DISPATCH", dispatch) + host


def build_module(skeleton: str, body: Callable[[list[Any], list[Any]], None]) -> str:
    """Fill in the skeleton's dispatch function. `body` gets its arguments, and the values that it has so far."""
    ir = bindings()
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        _state.types = {}
        _state.variables = []
        module = ir.Module.parse(skeleton)
        executable = module.body.operations[0].regions[0].blocks[0]
        entry = executable.operations[1].regions[0].blocks[0].operations[0].regions[0].blocks[0]
        *prologue, end = entry.operations
        with ir.InsertionPoint(end):
            body(list(entry.arguments), [op.results[0] for op in prologue])
        module.operation.verify()
        return str(module)

"""A Python file of functions named after operations, as a backend."""

import ast
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opgauge.adapters.tensors import TensorBackend
from opgauge.backend import Backend, FunctionBackend, marks_of
from opgauge.errors import SetupError, unknown
from opgauge.spec.functions import describe_exception
from opgauge.user_imports import MATH_LIBRARIES, import_file

DEVICE_SETTING = "OPGAUGE_TORCH_DEVICE"  # a file that sets this gets tensors there, in place of arrays
BACKEND_SETTING = "OPGAUGE_BACKEND"  # a file that sets this is that backend, and not a list of functions


@functools.cache
def _borrowed(path: Path) -> set[str]:
    """Names that only `from numpy import exp` or the like binds. Those are tools for kernels, not kernels."""
    borrowed: set[str] = set()
    defined: set[str] = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in MATH_LIBRARIES:
            for alias in node.names:
                is_star = alias.name == "*"
                borrowed.update(dir(sys.modules.get(str(node.module))) if is_star else [alias.asname or alias.name])
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    return borrowed - defined


def names_in(path: Path) -> dict[str, Any]:
    """Import a user's file, and give what it defines."""
    try:
        return vars(import_file(path))
    except SetupError:  # a mistake in a contract, which names its own line
        raise
    except (Exception, SystemExit) as error:
        raise SetupError(f"{path} can't be imported: {describe_exception(error)}") from error


def load_kernel_file(path: Path, options: Mapping[str, str]) -> Backend:
    """A function called `OP__NAME` is a variant: it runs under the option `variant=NAME`."""
    names = names_in(path)
    if isinstance(whole := names.get(BACKEND_SETTING), Backend):
        return whole.configure(options) if options else whole
    names = {name: value for name, value in names.items() if name not in _borrowed(path)}
    for key in options.keys() - {"variant", "device"}:
        raise SetupError(unknown("option of a kernel file", key, ["variant", "device"]))
    device = options.get("device") or names.get(DEVICE_SETTING)
    variants: dict[str, dict[str, Any]] = {}  # the functions of each
    of_op: dict[str, list[str]] = {}
    for name, value in list(names.items()):
        stem, _, variant = name.partition("__")
        if stem and variant and callable(value):
            variants.setdefault(variant, {})[stem] = names.pop(name)
            for op in marks_of(value) or [stem]:
                of_op.setdefault(op, []).append(variant)
    if (chosen := options.get("variant")) is not None:
        if chosen not in variants:
            raise SetupError(unknown("variant", chosen, variants))
        names = variants[chosen]
    backend = TensorBackend(path.stem, names, str(device)) if device else FunctionBackend(path.stem, names)
    backend.variants = of_op
    return backend

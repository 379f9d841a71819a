"""A Python file of functions named after operations, as a backend."""

import ast
import functools
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path

from opgauge.adapters.tensors import TensorBackend
from opgauge.backend import Backend, FunctionBackend
from opgauge.errors import SetupError, unknown
from opgauge.spec.functions import describe_exception
from opgauge.user_imports import MATH_LIBRARIES, import_file

DEVICE_SETTING = "OPGAUGE_TORCH_DEVICE"  # a file that sets this gets tensors there, in place of arrays


@functools.cache
def _borrowed(path: Path) -> set[str]:
    """Names that only `from numpy import exp` or the like binds. Those are tools for kernels, not kernels."""
    body, borrowed = list(ast.walk(ast.parse(path.read_bytes()))), set[str]()
    for node in body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in MATH_LIBRARIES:
            for alias in node.names:
                borrowed |= (
                    {*dir(sys.modules.get(str(node.module)))} if alias.name == "*" else {alias.asname or alias.name}
                )
    defined = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    return (
        borrowed
        - defined
        - {node.id for node in body if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    )


def load_kernel_file(path: Path, options: Mapping[str, str]) -> Backend:
    """A function called `OP__NAME` is a variant: it runs under the option `variant=NAME`."""
    try:
        names = vars(import_file(path))
    except (Exception, SystemExit) as error:
        raise SetupError(f"{path} can't be imported: {describe_exception(error)}") from error
    names = {name: value for name, value in names.items() if name not in _borrowed(path)}
    for key in options.keys() - {"variant", "device"}:
        raise SetupError(unknown("option of a kernel file", key, ["variant", "device"]))
    device = options.get("device") or names.get(DEVICE_SETTING)
    split = [name.partition("__") for name, value in names.items() if callable(value)]
    variants: dict[str, list[str]] = {}
    for op, _, variant in split:
        if op and variant:
            variants.setdefault(op, []).append(variant)
    if (chosen := options.get("variant")) is not None:
        names = {op: names[f"{op}__{chosen}"] for op in variants if chosen in variants[op]}
        if not names:
            raise SetupError(unknown("variant", chosen, [*dict.fromkeys(itertools.chain(*variants.values()))]))
    backend = TensorBackend(path.stem, names, str(device)) if device else FunctionBackend(path.stem, names)
    backend.variants = variants
    return backend

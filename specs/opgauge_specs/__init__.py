"""The built-in specs, one YAML file an operation."""

import ast
import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

import opgauge

_FOLDER = Path(__file__).parent
# What says how an operation is called. Tolerances, cases and explanations say only how it is tested.
_TENSOR_KEYS = ("dtype", "shape", "optional", "nonnegative", "reversed")
_ATTRIBUTE_KEYS = ("type", "default", "values", "when")
_SIZE_KEYS = ("value", "multiple_of", "one_of", "min")
_REFUSAL_KEYS = ("invalid", "unsupported")
_TRUTH = {"true": True, "yes": True, "on": True, "false": None, "no": None, "off": None}  # false is as if left out


def is_built_in(op: opgauge.Operation) -> bool:
    """Whether it has the signature of the shipped spec of its name, which is all that our kernels check a call against.

    Its cases and tolerances may differ, and so may its file: a replay holds the spec of the release that saved it.
    """
    return _signature(op.document.plain()) == _shipped_signature(op.name)


@functools.cache
def _shipped_signature(name: str) -> dict[str, Any] | None:
    path = _FOLDER / f"{name}.yaml"
    return _signature(yaml.load(path.read_bytes(), yaml.BaseLoader)) if path.exists() else None


def _signature(spec: Mapping[str, Any]) -> dict[str, Any]:
    def section(name: str, keys: tuple[str, ...]) -> dict[str, Any]:
        entries = spec.get(name) or {}
        return {entry: [_meaning(fields.get(key)) for key in keys] for entry, fields in entries.items()}

    return {
        "op": spec["op"],
        "reference": _meaning(spec["reference"]),
        "dtypes": {variable: _meaning(dtypes) for variable, dtypes in (spec.get("dtypes") or {}).items()},
        "sizes": {name: rules for name, rules in section("sizes", _SIZE_KEYS).items() if any(rules)},
        "inputs": list(section("inputs", _TENSOR_KEYS).items()),
        "outputs": list(section("outputs", _TENSOR_KEYS).items()),
        "attributes": section("attributes", _ATTRIBUTE_KEYS),
        "refusals": list(section("refusals", _REFUSAL_KEYS).values()),
    }


def _meaning(value: str | list[Any] | None) -> Any:
    """A YAML value in a form that doesn't depend on its spacing, its quotes or the spelling of a number."""
    if isinstance(value, list):
        return _meaning(value[0]) if len(value) == 1 else [*map(_meaning, value)]
    if not value:
        return None
    if value.lower() in _TRUTH:
        return _TRUTH[value.lower()]
    with contextlib.suppress(ValueError):
        return repr(float(value))
    with contextlib.suppress(SyntaxError):
        return ast.unparse(ast.parse(" ".join(value.split()), mode="eval"))
    return "".join(value.split())


@opgauge.hookimpl
def opgauge_specs() -> list[Path]:
    return [_FOLDER]

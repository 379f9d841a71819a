"""Writes a check's spec out, with the few lines of Python through which it finds its reference."""

import inspect
import io
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.checking.definition import FUNCTIONS
from opgauge.checking.spec_text import EXAMPLE, ORDINARY, spec_text
from opgauge.checking.study import ReferenceStudy
from opgauge.dtypes import as_bits, name_of
from opgauge.errors import SetupError
from opgauge.files import write_atomically

_GLUE = '''"""The functions that {name}.yaml names. opgauge wrote this file."""

from pathlib import Path

from opgauge.checking.problems import definition_of

_definition = definition_of({path}, {settings})
'''
_PROBLEM = '''"""The reference and the example call of {name}.yaml. opgauge wrote this file."""

from pathlib import Path

{imports}from opgauge.checking.problems import load_array, load_object

_file = Path(__file__).with_name("{name}_example.npz")
reference = load_object({reference!r})
inputs, keywords = {arguments}
'''


def write_spec_for(
    study: ReferenceStudy, name: str, folder: Path, problem: str, settings: Mapping[str, Any], without: Collection[str]
) -> Path:
    """`problem` is Python for the path of a file with the reference and its inputs."""
    listed = ", ".join(f"{key}={value!r}" for key, value in settings.items())
    glue = _GLUE.format(name=name, path=problem, settings=listed)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / f"{name}_reference.py", glue + "".join(f"{f} = _definition.{f}\n" for f in FUNCTIONS))
    write_atomically(folder / f"{name}.yaml", spec_text(study, name, f"{name}_reference.py", without))
    return folder / f"{name}.yaml"


def write_spec(study: ReferenceStudy, name: str, folder: Path, reference: str | None, without: Collection[str]) -> Path:
    """For a function in memory, whose example call must be written too."""
    call = study.call

    def source_of(slot: Any) -> str:
        more = f", device={slot.device!r}, is_complex={slot.is_complex}" * bool(slot.device)
        return f"load_array(_file, {slot.name!r}, {name_of(slot.example.dtype)!r}{more})"

    arguments = call.as_source(source_of)
    if " object at 0x" in arguments or "<" in arguments.replace("'<", ""):
        raise SetupError("the example call has an argument that can't be written as Python")
    imports = "import torch\n\n" * bool(call.library.device)
    text = _PROBLEM.format(
        name=name, imports=imports, reference=_address(call.function, reference), arguments=arguments
    )
    folder.mkdir(parents=True, exist_ok=True)
    save_arrays(folder / f"{name}_example.npz", {s.name: s.example for s in call.slots if s.role == "argument"})
    write_atomically(folder / f"{name}_problem.py", text)
    settings = {"parameters": tuple(s.parameter for s in call.slots if s.parameter), "gradients": call.has_gradients}
    problem = f'Path(__file__).with_name("{name}_problem.py")'
    return write_spec_for(study, name, folder, problem, settings, {*without} - {EXAMPLE, ORDINARY})


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As a spec's `file` takes them."""
    bits: dict[str, Any] = {name: as_bits(array) for name, array in arrays.items()}
    np.savez(content := io.BytesIO(), **bits)
    write_atomically(path, content.getvalue())


def _address(function: Any, given: str | None) -> str:
    if given:
        file, _, name = given.rpartition(":")
        return f"{Path(file).absolute() if file.endswith('.py') else file}:{name}"
    module = inspect.getmodule(function)
    name = getattr(function, "__name__", "")
    if not module or getattr(module, name, None) is not function:
        raise SetupError('a spec needs a reference that it can import; name one, as in reference="model.py:layer"')
    file = getattr(module, "__file__", None) or ""
    return f"{module.__name__ if module.__package__ or not file.endswith('.py') else file}:{name}"

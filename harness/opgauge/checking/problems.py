"""A check as files: one with `reference`, `candidate` and `inputs`, or a KernelBench problem and its solutions."""

import functools
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.adapters.kernel_file import names_in
from opgauge.adapters.tensors import TensorBackend
from opgauge.backend import Backend
from opgauge.checking.call import Constructed, ExampleCall, Slot, map_leaves
from opgauge.checking.candidate import backend_of, twins_of
from opgauge.checking.definition import Definition
from opgauge.checking.libraries import Function, is_tensor, to_tensor
from opgauge.contract import Contract
from opgauge.dtypes import DTYPES
from opgauge.errors import SetupError
from opgauge.spec.functions import describe_exception, signature_of

_SEED = 42  # As in KernelBench, both models are made from one seed, and so get the same weights.


@dataclass(frozen=True)
class Problem:
    names: Mapping[str, Any]  # of its file
    reference: Function
    inputs: Sequence[Any]
    keywords: Mapping[str, Any]
    options: Mapping[str, Any]
    device: str = ""  # of a KernelBench problem

    def candidate_in(self, path: Path) -> Function:
        names = names_in(path)
        if self.device and "ModelNew" in names:
            return _constructed(names["ModelNew"], self.names, self.device)
        if not self.device and callable(found := names.get("candidate")):
            return found  # type: ignore[no-any-return]
        raise SetupError(f"{path} defines no {'ModelNew' if self.device else 'candidate'}")


@functools.cache
def load_problem(path: Path, device: str = "auto") -> Problem:
    """`device` is where a KernelBench problem runs. Any other says so itself, by where its inputs are."""
    names = names_in(path)
    is_kernelbench = "reference" not in names and "Model" in names
    for name in ("get_inputs", "get_init_inputs") if is_kernelbench else ("reference", "inputs"):
        if name not in names:
            raise SetupError(f"{path} defines no {name}; it needs reference and inputs, or KernelBench's Model")
    try:
        if is_kernelbench:
            return _from_kernelbench(names, device)
        inputs = names["inputs"]() if callable(names["inputs"]) else names["inputs"]
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"{path} can't make its example: {describe_exception(error)}") from error
    return Problem(names, names["reference"], inputs, names.get("keywords", {}), names.get("options", {}))


@functools.cache
def call_of(path: Path, parameters: tuple[str, ...], device: str) -> ExampleCall:
    problem = load_problem(path, device)
    return ExampleCall.of(problem.reference, problem.inputs, problem.keywords, parameters)


def shared_parameters(problem: Path, solution: Path, device: str) -> tuple[str, ...]:
    """Those of the reference that the solution has too. This loads the solution, so it is for a worker."""
    loaded = load_problem(problem, device)
    return tuple(twins_of(loaded.reference, loaded.candidate_in(solution)))


# The files that a check writes call the functions from here on.


def definition_of(path: Path, parameters: tuple[str, ...], gradients: bool, device: str = "auto") -> Definition:
    call = call_of(path, parameters, device)
    return Definition(call.with_gradients() if gradients else call)


def backend_for(problem: Path, solution: Path | None, op: str, contract: Mapping[str, Any], **settings: Any) -> Backend:
    """With no solution, it is the reference itself."""
    call = definition_of(problem, **settings).call
    candidate = load_problem(problem, settings["device"]).candidate_in(solution) if solution else call.function
    return backend_of(call, candidate, op, Contract(**contract))


def load_object(address: str) -> Any:
    file, _, name = address.rpartition(":")
    return names_in(Path(file))[name] if file.endswith(".py") else pkgutil.resolve_name(address)


def load_array(file: Path, name: str, dtype: str, device: str = "", is_complex: bool = False) -> Any:
    with np.load(file, allow_pickle=False) as arrays:
        array = arrays[name].view(DTYPES[dtype])
    if not device:
        return array
    import torch  # noqa: F401 - which `to_tensor` expects to find loaded

    return Slot(name, array, device=device, is_complex=is_complex).as_argument(to_tensor(array))


def _from_kernelbench(names: Mapping[str, Any], wanted: str) -> Problem:
    import torch

    backend = TensorBackend("", {}, wanted)
    if reason := backend.unavailable():
        raise SetupError(reason)
    device = backend.torch_device
    torch.manual_seed(_SEED)
    inputs = map_leaves(list(names["get_inputs"]()), lambda leaf: leaf.to(device) if is_tensor(leaf) else leaf)
    # KernelBench passes only contiguous tensors, and its solutions may rely on that.
    return Problem(names, _constructed(names["Model"], names, device), inputs, {}, {"layouts": "contiguous"}, device)


def _constructed(model: Any, problem: Mapping[str, Any], device: str) -> Constructed:
    """The floats among the constructor's arguments go by their names in the reference."""
    import torch

    torch.manual_seed(_SEED)
    arguments = list(problem["get_init_inputs"]())
    names = [*signature_of(problem["Model"]).parameters, *(f"argument{i}" for i in range(len(arguments)))]
    floats = {name: value for name, value in zip(names, arguments, strict=False) if type(value) is float and value}

    @functools.cache
    def make(**given: float) -> Any:
        torch.manual_seed(_SEED)
        module = model(*(given.get(name, value) for name, value in zip(names, arguments, strict=False))).to(device)
        for part in module.modules():
            if "Dropout" in type(part).__name__:  # No kernel could draw the reference's own random numbers.
                part.eval()
        return module

    return Constructed(make, floats)

"""The one protocol behind conformance runs, timing and `opgauge.kernel`."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from opgauge.contract import DECLARED, Contract, fewest_unmet
from opgauge.dtypes import Array, DType
from opgauge.errors import SetupError
from opgauge.spec.document import Place
from opgauge.spec.functions import parameters_of
from opgauge.spec.model import Attributes, Inputs, Operation, layouts_of


class Kernel:
    """One operation, set up for some dtypes and attributes.

    The steps are separate so that a timer can leave transfers out. Only `call` has no default. Any step may
    refuse: ValueError for invalid arguments, NotImplementedError for valid ones that aren't supported.
    """

    own_seconds: float | None = None  # of the latest call, if it was timed where it ran, without the way there and back

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        """Move the arrays to where the kernel runs, and return what `call` takes."""
        return inputs, out

    def call(self, arguments: Any) -> Any:
        """Start the kernel, and return what `download` takes. It may be called again with the same arguments."""
        raise TypeError(f"{type(self).__name__} must define call()")

    def synchronize(self) -> None:
        """Wait until the kernel has finished."""

    def download(self, results: Any) -> Any:
        """The outputs on the host: the arrays of `out`, filled, or new ones. A tuple if there are several."""
        return results

    def run(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        """All four steps."""
        results = self.call(self.upload(inputs, out))
        self.synchronize()
        return self.download(results)

    def specialize(self, inputs: Inputs, out: Sequence[Array]) -> Callable[[Inputs, Sequence[Array]], Any]:
        """`run`, for arrays with the shapes, dtypes and strides of these. A chance to plan only once."""
        return self.run


class Backend:
    """A source of kernels. Making one must be cheap: import heavy libraries in its methods."""

    name: str
    default = False  # whether it runs when no backend is named
    worth_timing = True  # if not, benchmarks include it only when it is named
    on_host = True  # whether its kernels use this machine's CPUs and memory
    is_reference = False  # whether its kernels are the references themselves, which proves nothing about any kernel
    expected_failures: Path | None = None  # its owner's file of known failures
    variants: Mapping[str, Sequence[str]] = {}  # for each operation, the values of `variant` that an audit tries
    declared_contracts: Mapping[str, Contract] = {}  # by operation, from a file beside its own
    precision_option: Sequence[str] = ()  # the levels after `NAME:precision=`; see `Contract.at`

    def configure(self, options: Mapping[str, str]) -> "Backend":
        """This backend with the options of `NAME:key=value,...`."""
        raise SetupError(f"the backend {self.name} takes no options")

    def unavailable(self) -> str | None:
        """Why it can't run here, and the cure; None if it can."""
        return None

    def device(self) -> str:
        """What runs the kernels, for reports."""
        return "host"

    def supports(self, op: Operation) -> bool:
        raise TypeError(f"{type(self).__name__} must define supports()")

    def contract(self, op: Operation) -> Contract | Sequence[Contract]:
        """What its kernel for `op` takes and promises. Of several, the first that takes a call applies."""
        return self.declared_contracts.get(op.name) or Contract()

    def kernel_names(self) -> Mapping[str, Place | None]:
        """Names that may be meant as operations, so that a misspelt one is noticed. A place says that it surely is."""
        return {name: contract.place for name, contract in self.declared_contracts.items()}

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        """Do the set-up. `dtypes` has an entry for each input that is present."""
        raise TypeError(f"{type(self).__name__} must define prepare()")

    def compile(self, calls: Iterable[tuple[Operation, Inputs, Sequence[Array], Attributes]], path: Path) -> str:
        """Write what another machine needs to make these calls, and say what that is. The arrays hold no data."""
        raise SetupError(f"the backend {self.name} has nothing to compile ahead of time")


class FunctionKernel(Kernel):
    """A plain function in the calling convention."""

    def __init__(self, function: Callable[..., Any], attributes: Attributes) -> None:
        self.function = function
        self.attributes = attributes
        self.takes_out = "out" in parameters_of(function)

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> Any:
        inputs, out = arguments
        if not self.takes_out:
            return self.function(*inputs, **self.attributes)
        destination = out[0] if len(out) == 1 else tuple(out)
        self.function(*inputs, **self.attributes, out=destination)
        return destination


class ChoosingKernel(Kernel):
    """Hands each call to the first kernel whose contract takes it."""

    def __init__(self, op: Operation, attributes: Attributes, choices: Sequence[tuple[Contract, Kernel]]) -> None:
        self.op = op
        self.attributes = attributes
        self.choices = choices

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        contracts, kernels = zip(*self.choices, strict=True)
        self.chosen: Kernel = kernels[contracts.index(contract_for(self.op, contracts, inputs, self.attributes))]
        return self.chosen, self.chosen.upload(inputs, out)

    def call(self, arguments: Any) -> Any:
        return arguments[0], arguments[0].call(arguments[1])

    def synchronize(self) -> None:
        self.chosen.synchronize()

    def download(self, results: Any) -> Any:
        return results[0].download(results[1])


class FunctionBackend(Backend):
    """Plain functions under the names of their operations, and functions of any name that `implements` has marked."""

    def __init__(self, name: str, functions: Mapping[str, Any]) -> None:
        self.name = name
        self.functions = functions

    def supports(self, op: Operation) -> bool:
        return bool(self._marked(op)) or (callable(named := self.functions.get(op.name)) and not marks_of(named))

    def contract(self, op: Operation) -> Contract | Sequence[Contract]:
        return [marks_of(function)[op.name] for function in self._marked(op)] or super().contract(op)

    def kernel_names(self) -> Mapping[str, Place | None]:
        marked = {
            op: contract.place for function in self.functions.values() for op, contract in marks_of(function).items()
        }
        plain = [name for name, function in self.functions.items() if callable(function) and not marks_of(function)]
        return {**dict.fromkeys(plain), **marked, **super().kernel_names()}

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        functions = self._marked(op) or [self.functions[op.name]]
        if len(functions) == 1:
            return self.kernel_of(functions[0], attributes)
        return ChoosingKernel(
            op, attributes, [(marks_of(f)[op.name], self.kernel_of(f, attributes)) for f in functions]
        )

    def kernel_of(self, function: Callable[..., Any], attributes: Attributes) -> Kernel:
        return FunctionKernel(function, attributes)

    def _marked(self, op: Operation) -> list[Any]:
        return list(dict.fromkeys(function for function in self.functions.values() if op.name in marks_of(function)))


def marks_of(function: Any) -> Mapping[str, Contract]:
    """The contracts that `implements` gave it, by operation."""
    return getattr(function, DECLARED, {}) if isinstance(function, functools.partial) else {}


def contracts_of(backend: Backend, op: Operation) -> list[Contract]:
    """Checked against the operation, and at the precision that the backend's option asks for."""
    given = backend.contract(op)
    contracts = list(given) if isinstance(given, list | tuple) else [given]
    if not contracts or not all(isinstance(contract, Contract) for contract in contracts):
        raise SetupError(f"the backend {backend.name} gave {given!r} for {op.name}, which is not an opgauge.Contract")
    checked = cast(list[Contract], contracts)
    for contract in checked:
        contract.check(op)
    return [replace(each.at(backend.precision_option), earlier=checked[:i]) for i, each in enumerate(checked)]


def contract_for(op: Operation, contracts: Sequence[Contract], inputs: Inputs, attributes: Attributes) -> Contract:
    """The first that takes the call. NotImplementedError if none does."""
    scope = op.bind(layouts_of(inputs), attributes)
    for contract in contracts:
        if not contract.unmet(op, scope):
            return contract
    needs = " or ".join(dict.fromkeys(str(unmet[0]) for unmet in fewest_unmet(op, contracts, scope)))
    raise NotImplementedError(f"the contract of this {op.name} needs {needs}")


def dtypes_of(op: Operation, inputs: Inputs) -> dict[str, DType]:
    return {t.name: array.dtype for t, array in zip(op.inputs, inputs, strict=True) if array is not None}


class BadOutputs(TypeError):
    """A kernel returned the wrong type, dtype, shape or number of outputs."""


def outputs_of(
    op: Operation, result: Any, out: Mapping[str, Array], in_place: Collection[str]
) -> dict[str, Array | None]:
    """What a kernel returned, by name. `out` has what it was given to fill, which is where an output in place lies."""
    items = list(result) if isinstance(result, tuple) or (isinstance(result, list) and len(out) > 1) else [result]
    apart = [name for name in out if name not in in_place]
    if result is None and apart:
        raise BadOutputs("returned None; a kernel returns its outputs, or takes a parameter named out")
    optional = {output.name for output in op.outputs if output.optional}
    names = apart if in_place and (result is None or len(items) == len(apart)) else list(out)
    if names and (len(items) > len(names) or not optional.issuperset(names[len(items) :])):
        hint = "; a contract's `outputs` can name fewer" * (len(items) < len(names))
        raise BadOutputs(f"returned {len(items)} value{'s' * (len(items) != 1)}; expected {', '.join(names)}{hint}")
    returned = dict(zip(names, items, strict=False))
    outputs: dict[str, Array | None] = {}
    for name, wanted in out.items():
        item = returned.get(name, wanted if name in in_place else None)
        outputs[name] = None if item is None and name in optional else checked_output(name, item, wanted)
        if name in in_place and np.asarray(item).tobytes() != wanted.tobytes():
            raise BadOutputs(f"{name} was returned, but not written over its input as the contract says")
    return outputs


def checked_output(name: str, item: Any, wanted: Array) -> Array:
    if not isinstance(item, np.ndarray | np.generic | float):
        raise BadOutputs(f"{name} is a {type(item).__name__}; expected a NumPy array")
    array = np.asarray(item)
    if array.dtype != wanted.dtype:
        raise BadOutputs(f"{name} is {array.dtype}; expected {wanted.dtype}")
    if array.shape != wanted.shape:
        raise BadOutputs(f"{name} has shape {list(array.shape)}; expected {list(wanted.shape)}")
    return array

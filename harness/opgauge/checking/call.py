"""An example call as a spec has it: flat arrays and attributes. From those it makes the real call again."""

import copy
import dataclasses
import functools
import inspect
import keyword
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from opgauge.checking import libraries
from opgauge.checking.libraries import Function, as_pairs, is_array, is_complex, is_module, is_tensor, to_numpy
from opgauge.dtypes import Array, is_float
from opgauge.errors import SetupError
from opgauge.formats import DTYPE_NAMES
from opgauge.isolation.guards import same_bits
from opgauge.rounding.arithmetic import Arithmetic
from opgauge.rounding.tally import Tally
from opgauge.spec.functions import describe_exception, signature_of
from opgauge.spec.grammar import to_float32
from opgauge.spec.reader import RESERVED

_TAKEN = (*RESERVED, "file", "generator", "rng", "dtype", "precision", "self", "inf", "nan", "true", "false")
_LEAST_SIZE_ARGUMENT = 5  # A smaller whole number that equals a size is more likely an axis.


@dataclass(frozen=True)
class Slot:
    """One input array."""

    name: str
    example: Array
    role: Literal["argument", "parameter", "gradient"] = "argument"
    device: str = ""
    is_complex: bool = False
    order: tuple[int, ...] = ()  # of its axes in memory, where the example isn't contiguous
    parameter: str = ""  # its name in the module

    @classmethod
    def of(cls, name: str, item: Any, **fields: Any) -> "Slot":
        example = to_numpy(item)
        if example.dtype not in DTYPE_NAMES:
            raise SetupError(f"{name} is of type {example.dtype}, which can't be checked")
        order = sorted(range(example.ndim), key=lambda axis: -example.strides[axis])
        is_permuted = not example.flags.c_contiguous and example.transpose(order).flags.c_contiguous
        device = str(item.device) if is_tensor(item) else ""
        return cls(
            name, example, device=device, is_complex=is_complex(item), order=tuple(order) * is_permuted, **fields
        )

    def as_argument(self, array: Any) -> Any:
        """The array as the function takes it: on the example's device, and with the example's order in memory."""
        back = np.argsort(self.order).tolist()
        if not self.device:
            array = array.transpose(self.order).copy().transpose(back) if self.order else array
            return array.copy().view(f"c{2 * array.itemsize}").squeeze(-1) if self.is_complex else array
        array = array.permute(self.order).contiguous().permute(back) if self.order else array
        array = sys.modules["torch"].view_as_complex(array.contiguous()) if self.is_complex else array
        return array.to(self.device)


@dataclass(frozen=True)
class _Hole:
    """Stands in the arguments for something that each case gives: an input, an attribute or the length of an axis."""

    name: str
    axis: int | None = None


@dataclass(frozen=True)
class Constructed:
    """A module that can be made again with other values for the floats that its constructor took."""

    make: Callable[..., Any]  # takes those floats by name
    floats: Mapping[str, float]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.make(**self.floats)(*arguments, **keywords)


def module_of(function: Any) -> Any:
    return function.make(**function.floats) if isinstance(function, Constructed) else function


@dataclass
class ExampleCall:
    function: Function
    template: Any  # the positional and the keyword arguments, with holes
    slots: list[Slot]
    attributes: dict[str, float]
    library: libraries.NumPy | libraries.Torch
    changed: list[str] = field(default_factory=list)  # the inputs that the reference writes to, which are outputs too
    outputs: list[Slot] = field(default_factory=list)
    has_gradients: bool = False

    @classmethod
    def of(
        cls, function: Function, inputs: Any, keywords: Mapping[str, Any], parameters: Collection[str] = ()
    ) -> "ExampleCall":
        """`parameters` names those of a module that are inputs. It keeps the others."""
        if not callable(function):
            raise SetupError(f"the reference must be callable, not {type(function).__name__}")
        if not isinstance(inputs, tuple | list):
            raise SetupError(f"inputs must be a tuple of arguments, as in (x,), not {type(inputs).__name__}")
        names = _Names()
        slots: list[Slot] = []
        attributes: dict[str, float] = {}

        def with_holes(name: str, argument: Any) -> Any:
            def hole(leaf: Any) -> Any:
                if is_array(leaf):
                    slots.append(Slot.of(names.new(name), leaf))
                    return _Hole(slots[-1].name)
                if type(leaf) is float and leaf and abs(to_float32(leaf) / leaf - 1) < 1e-6:
                    attributes[attribute := names.new(name)] = leaf
                    return _Hole(attribute)
                return leaf

            return map_leaves(argument, hole)

        def as_length(leaf: Any) -> Any:
            is_size = type(leaf) is int and leaf >= _LEAST_SIZE_ARGUMENT
            axes = ((s.name, axis) for s in slots for axis, n in enumerate(s.example.shape) if is_size and n == leaf)
            return next((_Hole(*found) for found in axes), leaf)

        positional = [*map(with_holes, _argument_names(module_of(function), len(inputs)), inputs)]
        template = map_leaves((positional, {key: with_holes(key, value) for key, value in keywords.items()}), as_length)
        constructed = function.floats if isinstance(function, Constructed) else {}
        attributes |= {names.new(f"init_{name}"): value for name, value in constructed.items()}
        for name, tensor in libraries.parameters_of_module(module_of(function)).items():
            if name in parameters:
                slots.append(Slot.of(names.new(name), tensor, role="parameter", parameter=name))
        slots += [] if slots else [_placeholder(function, inputs, keywords)]
        devices = sorted({slot.device for slot in slots}, key=lambda device: device == "cpu")
        if "" in devices and len(devices) > 1:
            raise SetupError("the example inputs mix NumPy arrays and PyTorch tensors")
        call = cls(
            function, template, slots, attributes, libraries.Torch(devices[0]) if devices[0] else libraries.NumPy()
        )
        call._learn_outputs(names)
        return call

    @property
    def examples(self) -> list[Array]:
        return [slot.example for slot in self.slots]

    @property
    def kept_elements(self) -> int:
        """In the parameters of a module that aren't inputs."""
        inputs = {slot.parameter for slot in self.slots}
        parameters = libraries.parameters_of_module(module_of(self.function))
        return sum(tensor.numel() for name, tensor in parameters.items() if name not in inputs)

    @property
    def differentiable(self) -> list[Slot]:
        floats = (slot for slot in self.slots if is_float(slot.example.dtype) and slot.role != "gradient")
        return [slot for slot in floats if ".running_" not in f".{slot.parameter}"]

    def with_gradients(self) -> "ExampleCall":
        """Each float output's gradient becomes an input, and each float input's an output."""
        if not self.library.device:
            raise SetupError("gradients=True needs PyTorch tensors")
        names = _Names([slot.name for slot in (*self.slots, *self.outputs)] + [*self.attributes])
        rng = np.random.default_rng(0)
        given = [
            Slot(names.new(f"grad_{y.name}"), _drawn_like(y.example, rng), "gradient", y.device, y.is_complex)
            for y in self.outputs
            if is_float(y.example.dtype)
        ]
        found = [dataclasses.replace(slot, name=names.new(f"grad_{slot.name}")) for slot in self.differentiable]
        return dataclasses.replace(self, slots=self.slots + given, outputs=self.outputs + found, has_gradients=True)

    def invoke(
        self,
        function: Function,
        arrays: Sequence[Any],
        attributes: Mapping[str, float],
        twins: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """The outputs as a flat list. `twins` has the function's own names for the reference's parameters."""
        given = {slot.name: slot.as_argument(array) for slot, array in zip(self.slots, arrays, strict=True)}
        if self.has_gradients:
            given |= {slot.name: given[slot.name].detach().requires_grad_() for slot in self.differentiable}
        leaves = [given[slot.name] for slot in self.differentiable]
        with libraries.gradient_mode(self.has_gradients):
            given |= {name: given[name].clone() if self.library.device else given[name].copy() for name in self.changed}
            result = self._call(function, given, attributes, twins)
            outputs = [*self._as_arrays(result), *(given[name] for name in self.changed)]
            if self.has_gradients:
                outputs += _gradients(outputs, leaves, [given[s.name] for s in self.slots if s.role == "gradient"])
        return [as_pairs(output) for output in outputs]

    def natively(self, arrays: Sequence[Array], attributes: Mapping[str, float] | None = None) -> list[Array]:
        """The reference as its author runs it."""
        with self.library.safely():
            outputs = self.invoke(self.function, [*map(self.library.copy_of, arrays)], attributes or {})
        return [*map(to_numpy, outputs)]

    def probe(self, arrays: Sequence[Array]) -> list[Array]:
        """The same for a call that may well be invalid."""
        with self.library.strictly():
            return self.natively(arrays)

    def in_float64(
        self, arrays: Sequence[Array], attributes: Mapping[str, float], arithmetic: Arithmetic | None = None
    ) -> list[Array]:
        """The reference in the model's arithmetic, or with no rounding at all."""
        invoke = functools.partial(self.invoke, attributes=attributes)
        with np.errstate(all="ignore"):
            return self.library.in_float64(invoke, self.function, arrays, arithmetic, Tally())

    def measure(self, arrays: Sequence[Array], tally: Tally) -> str:
        """Count the reference's steps. Gives the place where the model loses track of them, if it does."""
        with np.errstate(all="ignore"):
            return self.library.measure(functools.partial(self.invoke, attributes={}), self.function, arrays, tally)

    def as_source(self, source_of: Callable[[Slot], str]) -> str:
        """Python for the example's positional and keyword arguments."""
        slots = {slot.name: slot for slot in self.slots}

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, _Hole):
                return leaf
            if leaf.name not in slots:
                return self.attributes[leaf.name]
            slot = slots[leaf.name]
            return _Source(source_of(slot)) if leaf.axis is None else slot.example.shape[leaf.axis]

        return repr(map_leaves(self.template, fill))

    def _call(
        self, function: Any, given: Mapping[str, Any], attributes: Mapping[str, float], twins: Mapping[str, str] | None
    ) -> Any:
        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, _Hole):
                return copy.deepcopy(leaf) if _may_change(leaf) else leaf
            if leaf.name in given:
                return given[leaf.name] if leaf.axis is None else given[leaf.name].shape[leaf.axis]
            own = self.attributes[leaf.name]  # A spec rounds it to float32.
            return own if to_float32(value := attributes.get(leaf.name, own)) == to_float32(own) else value

        arguments, keywords = map_leaves(self.template, fill)
        if isinstance(function, Constructed):  # Its floats are the last attributes.
            names = list(self.attributes)[len(self.attributes) - len(function.floats) :]
            function = function.make(
                **{key: fill(_Hole(name)) for key, name in zip(function.floats, names, strict=True)}
            )
        if not is_module(function):
            return function(*arguments, **keywords)
        state = {(twins or {}).get(s.parameter, s.parameter): given[s.name] for s in self.slots if s.parameter}
        return libraries.call_module(function, state, arguments, keywords)

    def _as_arrays(self, result: Any) -> Iterator[Any]:
        for leaf in leaves_of(result):
            if is_array(leaf):
                yield leaf
            elif isinstance(leaf, float | int | np.generic):
                yield self._as_array(leaf)

    def _as_array(self, number: Any) -> Any:
        """A Python float was computed in the inputs' own precision."""
        is_wide = any(slot.example.dtype == np.float64 for slot in self.slots)
        if not self.library.device:
            return np.asarray(number, np.float32 if type(number) is float and not is_wide else None)
        torch = sys.modules["torch"]
        dtype = (torch.float64 if is_wide else torch.float32) if isinstance(number, float) else None
        return torch.full((), number, dtype=dtype)

    def _learn_outputs(self, names: "_Names") -> None:
        given = {slot.name: slot.as_argument(self.library.copy_of(slot.example)) for slot in self.slots}
        try:
            with libraries.gradient_mode(False), np.errstate(all="ignore"):
                outputs = [*self._as_arrays(self._call(self.function, given, {}, None))]
        except Exception as error:
            raise SetupError(f"on the example inputs the reference raised {describe_exception(error)}") from error
        for slot in self.slots:
            after = to_numpy(given[slot.name])
            if after.shape != slot.example.shape or not same_bits(after, slot.example):
                self.changed.append(slot.name)
        self.outputs = [Slot.of(names.new(f"y{i}" if len(outputs) > 1 else "y"), y) for i, y in enumerate(outputs)]
        self.outputs += [Slot.of(names.new(f"{name}_after"), given[name]) for name in self.changed]
        if not self.outputs:
            raise SetupError("the reference returns no array and no number, and changes none of its inputs")


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if type(tree) is dict:
        return {key: map_leaves(part, change) for key, part in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(part, change) for part in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(map_leaves(part, change) for part in tree))
    return change(tree)


def leaves_of(tree: Any) -> Iterator[Any]:
    if type(tree) is dict:  # Two functions may fill one in different orders.
        yield from leaves_of([tree[key] for key in sorted(tree, key=str)])
    elif isinstance(tree, Mapping | tuple | list):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves_of(part)
    elif dataclasses.is_dataclass(tree):
        yield from leaves_of(vars(tree))
    else:
        yield tree


def identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[-48:]
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"x_{name}".rstrip("_")


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


class _Names:
    def __init__(self, taken: Sequence[str] = ()) -> None:
        self.taken = {*_TAKEN, *taken}

    def new(self, wanted: str) -> str:
        """Names that end in an underscore and a number are left to the sizes."""
        stem = re.sub(r"_(\d+)$", r"\1", identifier(wanted))
        name = next(name for name in (f"{stem}{i if i > 1 else ''}" for i in range(1, 10**6)) if name not in self.taken)
        self.taken.add(name)
        return name


def _placeholder(function: Function, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Slot:
    """A spec needs an input, though a function that makes a table may have none. Its result shows its library."""
    try:
        tensor = next(filter(is_tensor, leaves_of(function(*inputs, **keywords))), None)
    except Exception as error:
        raise SetupError(f"on the example inputs the reference raised {describe_exception(error)}") from error
    return Slot("unused", np.zeros((), bool), "parameter", "" if tensor is None else str(tensor.device))


def _argument_names(function: Any, count: int) -> list[str]:
    try:
        parameters = signature_of(function.forward if is_module(function) else function).parameters.values()
    except (TypeError, ValueError):  # Compiled functions may not tell.
        return ["x"] * count
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names + ["x"] * count)[:count]


def _may_change(leaf: Any) -> bool:
    """Such as a cache that a layer appends to. Each call gets its own."""
    return hasattr(leaf, "__dict__") and not callable(leaf) and not inspect.ismodule(leaf)


def _drawn_like(example: Array, rng: np.random.Generator) -> Array:
    return np.asarray(rng.standard_normal(example.shape, np.float32)).astype(example.dtype)


def _gradients(outputs: Sequence[Any], inputs: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """An input that no gradient reaches gets zeros."""
    torch = sys.modules["torch"]
    floats = [y for y in outputs if y.is_floating_point() or y.is_complex()]
    pairs = [(y, gradient) for y, gradient in zip(floats, given, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in inputs]
    found = torch.autograd.grad([y for y, _ in pairs], inputs, [gradient for _, gradient in pairs], allow_unused=True)
    return [torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found, strict=True)]

"""What a spec says about an operation, and what follows from it for one call."""

import contextlib
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from opgauge.dtypes import DTYPES, Array, DType, Shape, name_of
from opgauge.errors import SetupError, unknown
from opgauge.formats import AddedFormats
from opgauge.spec.document import Node
from opgauge.spec.functions import Function
from opgauge.spec.grammar import Expression, Scope, to_float32
from opgauge.spec.sizes import Size

Attributes = Mapping[str, Any]
Inputs = Sequence[Array | None]
PerDType = Mapping[str, float]  # a constant for each dtype of the cases


class Layout(NamedTuple):
    shape: Shape
    dtype: DType


def layouts_of(inputs: Inputs) -> list[Layout | None]:
    return [None if array is None else Layout(array.shape, array.dtype) for array in inputs]


@dataclass(frozen=True)
class Dims:
    """`...` in a shape: any number of dimensions, under one name. An output's may be computed."""

    name: str
    formula: Expression | None = None

    def __str__(self) -> str:
        return "..." if self.name == "batch" else f"...{self.name}"


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # a dtype, a variable of the spec's `dtypes`, or for an output an attribute that names one
    shape: tuple[Expression | Dims, ...]
    strided: bool  # whether its rows may have gaps between them

    def layout(self, scope: Scope) -> Layout:
        sizes: list[int] = []
        for entry in self.shape:
            if isinstance(entry, Dims):
                sizes += entry.formula(scope) if entry.formula else scope[entry.name]
            elif isinstance(size := entry(scope), int | float) and size >= 0 and size % 1 == 0:
                sizes.append(int(size))
            else:
                raise entry.place.error(f"{self.name}: the size {entry} is {size!r}, not a whole number ≥ 0")
        return Layout(tuple(sizes), DTYPES[scope.get(self.dtype, self.dtype)])

    def match(self, shape: Shape) -> Iterator[tuple[Expression | Dims, int | Shape]]:
        """Pair each entry of the declared shape with its part of `shape`."""
        extra = len(shape) - len(self.shape)
        if extra < -1 or (extra and not any(isinstance(entry, Dims) for entry in self.shape)):
            raise ValueError(f"{self.name} has shape {list(shape)}; expected {self.shape_text}")
        at = 0
        for entry in self.shape:
            width = extra + 1 if isinstance(entry, Dims) else 1
            yield entry, shape[at : at + width] if isinstance(entry, Dims) else shape[at]
            at += width

    def axis_names(self, rank: int) -> list[str]:
        """The name of each axis. Those of `...` are numbered, as in batch[0]."""
        names: list[str] = []
        for entry in self.shape:
            width = rank - len(self.shape) + 1
            names += [f"{entry.name}[{i}]" for i in range(width)] if isinstance(entry, Dims) else [entry.text]
        return names

    def take(self, array: Array, size: str, positions: Sequence[int]) -> Array:
        """The array at some positions of every axis called `size`."""
        for axis, name in enumerate(self.axis_names(array.ndim)):
            if name == size:
                array = array.take(positions, axis)
        return array

    @property
    def shape_text(self) -> str:
        return f"[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Input(Tensor):
    optional: bool
    nonnegative: Expression | None  # when its domain has no negative values
    also: tuple[str, ...] = ()  # other dtypes that it may have, which a kernel can decline
    index: Expression | None = None  # if it holds positions or counts: what they all lie below
    blocks: Expression | None = None  # if its rows are packed blocks: the name of their format

    @property
    def is_index(self) -> bool:
        """Whether other values, however slightly changed, could make the call invalid."""
        return self.index is not None


@dataclass(frozen=True)
class Generator:
    """A function that makes some inputs together, so that they fit each other and the case's sizes."""

    function: Function
    makes: tuple[str, ...]
    can_cut: tuple[str, ...]  # the sizes of those inputs whose positions are independent


@dataclass(frozen=True)
class Tolerance:
    """How far an output may lie from the reference. With no constants and no rule, it must be exact."""

    constants: Mapping[str, PerDType] = field(default_factory=dict)  # ulp, slack, atol, rtol
    interval: bool = False
    check: Function | None = None
    signed_zeros: bool = False
    gated: bool = True  # whether the cases' gates apply

    def __str__(self) -> str:
        def constant(values: PerDType) -> str:
            if len({*values.values()}) == 1:
                return f"{next(iter(values.values())):g}"
            return "(" + ", ".join(f"{dtype} {value:g}" for dtype, value in values.items()) + ")"

        terms = " + ".join(f"{constant(values)} {name}" for name, values in self.constants.items())
        rule = f"checked by {self.check}" if self.check else "interval" if self.interval else terms or "exact"
        return rule + (", with signed zeros" if self.signed_zeros else "")


@dataclass(frozen=True)
class Output(Tensor):
    tolerance: Tolerance
    reversed: Expression | None  # when its axes come in reverse order
    optional: bool = False  # whether a kernel may give None for it
    overrides: tuple[tuple[Expression, Tolerance], ...] = ()  # a project's tolerances for some of the calls

    def tolerance_in(self, scope: Scope) -> Tolerance:
        applying = (tolerance for when, tolerance in self.overrides if {*when.names} <= scope.keys() and when(scope))
        return next(applying, self.tolerance)

    def layout(self, scope: Scope) -> Layout:
        shape, dtype = super().layout(scope)
        return Layout(shape[::-1] if self.reversed and self.reversed(scope) else shape, dtype)


@dataclass(frozen=True)
class Attribute:
    name: str
    type: str  # int, float, bool or str
    default: Any  # None if it is required
    values: tuple[Any, ...]  # all that it can be, if it is enumerated
    vary: tuple[Any, ...]  # other valid values, each of which changes the result
    when: Expression | None  # it is passed only under this condition
    is_list: bool = False  # whether it is a tuple of values of its type
    length: int | None = None  # of a list, if that is fixed
    default_formula: Expression | None = None  # in the place of `default`, if that follows from the inputs' sizes

    @property
    def type_text(self) -> str:
        return f"{self.type}[{self.length or ''}]" if self.is_list else self.type

    def convert(self, value: Any) -> Any:
        """The plain Python value that a kernel gets."""
        if not self.is_list:
            return self._convert_one(value)
        if not isinstance(value, list | tuple) or self.length not in (None, len(value)):
            raise ValueError(f"{self.name} must be a list of {self.length or 'any number of'} values, not {value!r}")
        return tuple(map(self._convert_one, value))

    def _convert_one(self, value: Any) -> Any:
        if self.type == "str" and isinstance(value, str):
            return str(value)
        if isinstance(value, bool | np.bool_):
            if self.type == "bool":
                return bool(value)
        elif self.type == "int" and isinstance(value, numbers.Integral):
            return int(value)
        elif self.type == "float" and isinstance(value, numbers.Real):
            return to_float32(float(value))
        raise ValueError(f"{self.name} must be of type {self.type}, not {value!r}")


@dataclass(frozen=True)
class Refusal:
    name: str
    verdict: Literal["invalid", "unsupported"]
    when: Expression
    why: str
    examples: Node | None


@dataclass(frozen=True, eq=False)
class Operation:
    """One spec. Its case and benchmark sections stay as YAML until `opgauge.cases` expands them."""

    name: str
    summary: str
    reference: Function
    dtypes: Mapping[str, tuple[str, ...]]
    inputs: tuple[Input, ...]
    attributes: Mapping[str, Attribute]
    outputs: tuple[Output, ...]
    refusals: tuple[Refusal, ...]
    flops: Expression | None  # floating-point operations in a call, where arithmetic is its limit
    replaceable: bool  # whether a later spec of the same name takes its place
    document: Node
    source: bytes
    overrides: Node | None = None  # a project's tolerances, where they replace the spec's
    sizes: Mapping[str, Size] = field(default_factory=dict)  # those that the spec declares
    generator: Generator | None = None
    formats: AddedFormats = field(default_factory=AddedFormats)
    least_flops: Expression | None = None  # where a kernel can do with fewer than `flops`
    least_read: Mapping[str, Expression] = field(default_factory=dict)  # shares of inputs that aren't read in full

    @functools.cached_property
    def dims(self) -> tuple[str, ...]:
        """The name of each `...` of the inputs."""
        return tuple({entry.name: 0 for tensor in self.inputs for entry in tensor.shape if isinstance(entry, Dims)})

    @functools.cached_property
    def names(self) -> list[str]:
        """All that a condition on a call can use. An input's name stands for its dtype."""
        entries = [entry for tensor in self.inputs for entry in tensor.shape]
        sizes = [entry.name if isinstance(entry, Dims) else entry.text for entry in entries]
        inputs = [tensor.name for tensor in self.inputs]
        return [
            *dict.fromkeys([*filter(str.isidentifier, sizes), *self.sizes, *self.attributes, *self.dtypes, *inputs])
        ]

    def dtypes_of(self, tensor: Tensor) -> tuple[str, ...]:
        """All that the array can be, without the `also` of an input."""
        if tensor.dtype in self.attributes and tensor.dtype not in DTYPES:
            return self.attributes[tensor.dtype].values
        return self.dtypes.get(tensor.dtype, (tensor.dtype,))

    def has_mixed_dtypes(self, scope: Scope) -> bool:
        """Whether an input of the call has one of its `also` dtypes, and not that of the others."""
        return any(scope[t.name] in t.also and scope[t.name] != scope.get(t.dtype, t.dtype) for t in self.inputs)

    def can_cut(self, size: str) -> bool:
        """Whether a call with only some positions of this size keeps its indices, relations and declared sizes.

        An axis of `...` may be given as `axis_names` has it.
        """
        return size.partition("[")[0] not in self._uncuttable

    @functools.cached_property
    def _uncuttable(self) -> set[str]:
        names: set[str] = set()
        for tensor in self.inputs:
            entries = {entry.name if isinstance(entry, Dims) else entry.text for entry in tensor.shape}
            if tensor.index:
                names |= {*tensor.index.names}
            if tensor.blocks:
                names.add(str(tensor.shape[-1]))
            if self.generator and tensor.name in self.generator.makes:
                names |= entries - {*self.generator.can_cut}
            names |= {name for name in entries if name in self.sizes and self.sizes[name].value}
        names |= {name for name, size in self.sizes.items() if size.multiple_of or size.one_of}
        for size in [*self.sizes.values()][::-1]:  # A derived size follows only from those before it.
            if size.name in names:
                names |= size.tied_to
        return names

    @property
    def case_dtypes(self) -> tuple[str, ...]:
        """The dtypes that name its cases: those of the first variable, or else of the first input."""
        return next(iter(self.dtypes.values()), (self.inputs[0].dtype,))

    def case_dtype(self, scope: Scope) -> str:
        return str(scope[next(iter(self.dtypes))]) if self.dtypes else self.inputs[0].dtype

    def complete(self, given: Attributes, inputs: Inputs = ()) -> dict[str, Any]:
        """Attributes as a kernel gets them: converted, with the defaults, without those that don't apply.

        The inputs are needed only for a default that follows from their sizes.
        """
        for name in given:
            if name not in self.attributes:
                raise ValueError(unknown(f"attribute of {self.name}", name, self.attributes))
        values: dict[str, Any] = {}
        for name, attribute in self.attributes.items():
            if attribute.when is None or attribute.when(values):
                value = attribute.default if given.get(name) is None else given[name]
                if value is None and attribute.default_formula:
                    value = self._of_sizes(attribute.default_formula, inputs)
                if value is None:
                    raise ValueError(f"{self.name} needs the attribute {name}")
                values[name] = attribute.convert(value)
        return values

    def _of_sizes(self, formula: Expression, inputs: Inputs) -> Any:
        present = [(t, array) for t, array in zip(self.inputs, inputs, strict=False) if array is not None]
        sizes = {str(entry): size for tensor, array in present for entry, size in tensor.match(np.shape(array))}
        try:
            return formula(sizes)
        except SetupError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def bind(self, inputs: Sequence[Layout | None], attributes: Attributes) -> dict[str, Any]:
        """The value of every name in the spec for one call. ValueError if the inputs don't fit together."""
        if len(inputs) != len(self.inputs):
            names = ", ".join(tensor.name for tensor in self.inputs)
            raise ValueError(f"{self.name} takes {len(self.inputs)} arrays ({names}), not {len(inputs)}")
        scope = dict(attributes)
        derived = []
        for tensor, layout in zip(self.inputs, inputs, strict=True):
            if layout is None:
                if not tensor.optional:
                    raise ValueError(f"{tensor.name} is not optional")
                scope[tensor.name] = None
                continue
            scope[tensor.name] = dtype = name_of(layout.dtype)
            is_bound = tensor.dtype in self.dtypes and dtype not in tensor.also
            if is_bound and scope.setdefault(tensor.dtype, dtype) != dtype:
                raise ValueError(f"{tensor.name} is {dtype}; expected {scope[tensor.dtype]} like the others")
            for entry, size in tensor.match(layout.shape):
                name = entry.name if isinstance(entry, Dims) else entry.text
                if isinstance(entry, Expression) and not name.isidentifier():
                    derived.append((tensor, entry, size))
                elif scope.setdefault(name, size) != size:
                    raise ValueError(f"{tensor.name} has {name} = {size}, but {name} is {scope[name]}")
        self._derive(scope)
        for tensor, entry, size in derived:
            if entry(scope) != size:
                raise ValueError(f"{tensor.name} has a size of {size} where {entry} is {entry(scope)}")
        return scope

    def _derive(self, scope: dict[str, Any]) -> None:
        for name, size in self.sizes.items():
            if size.value:
                # With a stride of 0, say, there is no such size, and the spec's refusals must get to say why.
                with contextlib.suppress(SetupError):
                    if scope.setdefault(name, value := size.value(scope)) != value:
                        raise ValueError(f"{name} is {scope[name]}, but must be {size.value}, which is {value}")

    def refusals_of(self, scope: Scope) -> list[Refusal]:
        """The rules that the call breaks, in the spec's order."""
        return [rule for rule in self.refusals if {*rule.when.names} <= scope.keys() and rule.when(scope)]

    def take(self, inputs: Inputs, size: str, positions: Sequence[int]) -> Inputs:
        return [a if a is None else t.take(a, size, positions) for t, a in zip(self.inputs, inputs, strict=True)]

    def output_layouts(self, scope: Scope) -> list[Layout]:
        return [output.layout(scope) for output in self.outputs]

    def validate(self, inputs: Inputs, attributes: Attributes, out: Inputs | None = None) -> list[Layout]:
        """Refuse a call as the spec says, with ValueError or NotImplementedError; or lay out its outputs."""
        for array in (*inputs, *(out or ())):
            if not isinstance(array, np.ndarray | None):
                raise ValueError(f"{self.name} takes NumPy arrays, not {type(array).__name__}")
        scope = self.bind(layouts_of(inputs), attributes)
        for rule in self.refusals_of(scope):
            values = ", ".join(f"{name} = {scope[name]!r}" for name in dict.fromkeys(rule.when.names))
            error = ValueError if rule.verdict == "invalid" else NotImplementedError
            raise error(f"{self.name}: {rule.why} Got {values}.")
        self.check_enumerations(scope)
        try:
            layouts = self.output_layouts(scope)
        except SetupError as error:  # sizes that no output follows from, such as those that don't broadcast
            raise ValueError(f"{self.name}: {error}") from None
        if out is not None and layouts_of(out) != layouts:
            wanted = ", ".join(f"{dtype} {list(shape)}" for shape, dtype in layouts)
            raise ValueError(f"out must be {wanted}")
        for tensor, array in zip((*self.inputs, *self.outputs), (*inputs, *(out or ())), strict=False):
            if tensor.strided and array is not None and array.ndim == 2 and len(array) > 1:
                stride, width = array.strides[0] // array.itemsize, array.shape[1]
                is_broadcast_input = not stride and isinstance(tensor, Input)
                if abs(stride) < width and not is_broadcast_input and abs(array.strides[1]) <= array.itemsize:
                    raise ValueError(f"the rows of {tensor.name} are {width} wide but {stride} apart")
        return layouts

    def check_enumerations(self, scope: Scope) -> None:
        for tensor in self.inputs:
            allowed = dict.fromkeys((*self.dtypes_of(tensor), *tensor.also))
            if scope[tensor.name] not in (None, *allowed):
                raise ValueError(f"{tensor.name} is {scope[tensor.name]}; expected {' or '.join(allowed)}")
        for name, attribute in self.attributes.items():
            if attribute.values and name in scope and scope[name] not in attribute.values:
                raise ValueError(unknown(name, str(scope[name]), map(str, attribute.values)))

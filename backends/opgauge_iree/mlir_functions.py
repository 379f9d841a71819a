"""The functions of a user's MLIR file, and which calls of an operation each one is for.

A function is named after its operation, followed by tags that each start with two underscores. `VALUE` or
`ATTRIBUTE_VALUE` gives the value of an enumerated attribute, and `no_INPUT` an optional input that is absent.
Any other tag only keeps names apart. It takes the inputs, then the attributes that aren't enumerated.
"""

import contextlib
import difflib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgauge import DTYPES, Attributes, DType, Operation, SetupError
from opgauge_iree.ir.builder import bindings

_FLOATS = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Type:
    element: str
    shape: tuple[int, ...] | None  # None for a scalar; a dynamic size is negative

    @property
    def dtype(self) -> DType | None:
        """None for a type that no array has."""
        return DTYPES.get(_FLOATS.get(self.element) or self.element.lstrip("s").replace("i", "int"))

    def holds(self, dtype: DType) -> bool:
        if self.dtype is None or self.shape is None:
            return False
        is_signless = self.element.startswith("i") and dtype.kind in "iu"
        return dtype.itemsize == self.dtype.itemsize if is_signless else dtype == self.dtype

    def fold(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """MLIR has no tensors of any rank, so leading dimensions fold into one."""
        rank = len(self.shape or ())
        padded = (1,) * (rank - len(shape)) + shape
        kept = len(padded) - rank + 1
        return (math.prod(padded[:kept]), *padded[kept:]) if rank else ()

    def fits(self, shape: tuple[int, ...]) -> bool:
        if not self.shape:
            return math.prod(shape) == 1
        return all(static < 0 or static == size for static, size in zip(self.shape, self.fold(shape), strict=True))

    def covers(self, other: "Type") -> bool:
        """Whether it takes every array that the other does."""
        if self.element != other.element or self.shape is None or other.shape is None:
            return self == other
        if len(self.shape) == len(other.shape):
            return self.fits(other.shape)
        return bool(self.shape) and max(self.shape) < 0


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Type, ...]
    results: tuple[Type, ...]
    is_called: bool  # by another, so that it may be only a helper

    @property
    def op(self) -> str:
        return self.name.split("__")[0]

    @property
    def tags(self) -> set[str]:
        return set(self.name.split("__")[1:])

    def holds(self, dtypes: Sequence[DType]) -> bool:
        return all(type.holds(dtype) for type, dtype in zip(self.parameters, dtypes, strict=False))


class Source:
    """An MLIR file, and its public functions."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = path.read_text(encoding="utf-8-sig")
        with self._parsed() as module:
            symbols = re.findall(r'@"?([\w$.-]+)', str(module))
            self.functions = [_read_function(op, symbols) for op in _public_functions(module)]

    def with_only(self, function: Function) -> str:
        """The module with the other functions made private, so that the compiler drops those it doesn't call."""
        with self._parsed() as module:
            for op in _public_functions(module):
                if op.attributes["sym_name"].value != function.name:
                    op.attributes["sym_visibility"] = bindings().StringAttr.get("private")
            return str(module.get_asm(enable_debug_info=True))  # so that errors point into the file

    @contextlib.contextmanager
    def _parsed(self) -> Iterator[Any]:
        ir = bindings()
        with ir.Context():
            try:
                module = ir.Module.parse(self.text)
            except ir.MLIRError as error:
                raise SetupError(f"{self.path}: {error}") from None
            yield module.operation


def _public_functions(module: Any) -> list[Any]:
    def is_public(op: Any) -> bool:
        return "sym_visibility" not in op.attributes or op.attributes["sym_visibility"].value == "public"

    body = module.regions[0].blocks[0].operations
    return [op for op in body if op.operation.name in ("func.func", "util.func") and is_public(op)]


def _read_function(op: Any, symbols: Sequence[str]) -> Function:
    def read(type: Any) -> Type:
        is_tensor = isinstance(type, bindings().RankedTensorType)
        return Type(str(type.element_type), tuple(type.shape)) if is_tensor else Type(str(type), None)

    name = op.attributes["sym_name"].value
    type = op.attributes["function_type"].value
    return Function(name, tuple(map(read, type.inputs)), tuple(map(read, type.results)), symbols.count(name) > 1)


@dataclass(frozen=True)
class Variant:
    """One kind of call of an operation. It needs a function of its own."""

    values: tuple[tuple[str, str], ...]  # the enumerated attributes, with their values as tags spell them
    inputs: tuple[str, ...]  # those that are present
    numbers: tuple[str, ...]  # the other attributes

    @classmethod
    def of(cls, op: Operation, inputs: Sequence[str], attributes: Attributes) -> "Variant":
        given = [attribute for attribute in op.attributes.values() if attribute.name in attributes]
        values = tuple((each.name, _spelt(attributes[each.name])) for each in given if each.values)
        return cls(values, tuple(inputs), tuple(each.name for each in given if not each.values))


def _spelt(value: Any) -> str:
    return str(value).lower()


def _variants(op: Operation) -> list[Variant]:
    def samples(attribute: Any) -> Sequence[Any]:
        """A number may decide whether another attribute applies."""
        if attribute.values:
            return list(attribute.values)
        one = {"str": "", "bool": True}.get(attribute.type, 1)
        arbitrary = [one] * (attribute.length or 1) if attribute.is_list else one
        return [arbitrary if attribute.default is None else attribute.default, *attribute.vary]

    presences = [([tensor.name], []) if tensor.optional else ([tensor.name],) for tensor in op.inputs]
    found = []
    for values in itertools.product(*map(samples, op.attributes.values())):
        attributes = op.complete(dict(zip(op.attributes, values, strict=True)))
        found += [Variant.of(op, [*itertools.chain(*some)], attributes) for some in itertools.product(*presences)]
    return list(dict.fromkeys(found))


class Choices:
    """A file's functions for one operation. SetupError if any of them could never be chosen."""

    def __init__(self, source: Source, op: Operation, outputs: Sequence[str]) -> None:
        self.path = source.path
        self.op = op
        self.outputs = outputs
        self.functions: list[Function] = []
        self._variants = _variants(op)
        self._known_tags = {
            tag
            for attribute in op.attributes.values()
            for value in map(_spelt, attribute.values)
            for tag in (value, f"{attribute.name}_{value}")
        }
        for function in source.functions:
            if function.op != op.name:
                continue
            if not (problem := self._problem(function)):
                self.functions.append(function)
            elif not function.is_called:
                raise SetupError(f"{self.path}: @{function.name} {problem}")

    def matching(self, dtypes: Mapping[str, DType], attributes: Attributes) -> list[Function]:
        """In the order of the file. They may differ in their static sizes."""
        variant = Variant.of(self.op, [*dtypes], attributes)
        named = [function for function in self.functions if self._is_for(function, variant)]
        return [f for f in named if self._takes(f, variant) and f.holds([*dtypes.values()])]

    def _is_for(self, function: Function, variant: Variant) -> bool:
        needed = self._absences(variant)
        allowed = set[str]()
        for name, value in variant.values:
            if f"{name}_{value}" in function.tags:
                needed.add(f"{name}_{value}")
            else:
                (needed if len(self.op.attributes[name].values) > 1 else allowed).add(value)
        telling = {tag for tag in function.tags if tag in self._known_tags or tag.startswith("no_")}
        return needed <= telling <= needed | allowed

    def _takes(self, function: Function, variant: Variant) -> bool:
        has_outputs = len(function.results) == len(self.outputs) and all(t.shape is not None for t in function.results)
        return has_outputs and len(function.parameters) == len(variant.inputs) + len(variant.numbers)

    def _absences(self, variant: Variant) -> set[str]:
        return {f"no_{tensor.name}" for tensor in self.op.inputs if tensor.name not in variant.inputs}

    def _name_for(self, variant: Variant) -> str:
        """With an attribute's name only where its value could also be another's."""
        every = [_spelt(value) for attribute in self.op.attributes.values() for value in attribute.values]
        tags = [
            value if every.count(value) == 1 else f"{name}_{value}"
            for name, value in variant.values
            if len(self.op.attributes[name].values) > 1
        ]
        return "@" + "__".join([self.op.name, *tags, *sorted(self._absences(variant))])

    def _problem(self, function: Function) -> str | None:
        variants = [variant for variant in self._variants if self._is_for(function, variant)]
        if not variants:
            names = list(dict.fromkeys(map(self._name_for, self._variants)))
            [closest] = difflib.get_close_matches(f"@{function.name.lower()}", names, n=1, cutoff=0)
            return f"is for no call of {self.op.name} (did you mean {closest}?); expected one of: {', '.join(names)}"
        for one, other in itertools.combinations(variants, 2):
            if dict(one.values).keys() == dict(other.values).keys() and one.values != other.values:
                return f"is ambiguous; name it {self._name_for(one)} or {self._name_for(other)}"
        if not (variant := next((each for each in variants if self._takes(function, each)), None)):
            takes = ", ".join([*variants[0].inputs, *variants[0].numbers])
            return f"must take ({takes}) and return ({', '.join(self.outputs)})"
        if not any(function.holds(dtypes) for dtypes in self._dtypes(variant)):
            allowed = " or ".join(f"({', '.join(dtype.name for dtype in dtypes)})" for dtypes in self._dtypes(variant))
            return f"must take ({', '.join(variant.inputs)}) as ranked tensors of {allowed}"
        for type in (*function.parameters, *function.results):
            if type.shape is not None and type.dtype is None:
                return f"has a tensor of {type.element}, which opgauge can't pass"
        for earlier in self.functions:
            is_rival = self._is_for(earlier, variant) and self._takes(earlier, variant)
            if is_rival and all(map(Type.covers, earlier.parameters[: len(variant.inputs)], function.parameters)):
                return f"would never run, since @{earlier.name} takes all of its calls"
        return None

    def _dtypes(self, variant: Variant) -> list[tuple[DType, ...]]:
        """Every combination that the inputs can have."""
        tensors = [tensor for tensor in self.op.inputs if tensor.name in variant.inputs]
        found: list[tuple[str, ...]] = []
        for values in itertools.product(*self.op.dtypes.values()):
            chosen = dict(zip(self.op.dtypes, values, strict=True))
            found += itertools.product(*([chosen.get(tensor.dtype, tensor.dtype), *tensor.also] for tensor in tensors))
        return [tuple(DTYPES[name] for name in names) for names in dict.fromkeys(found)]

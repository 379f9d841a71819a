"""Reads what a case group sets. Every list in it is an axis, and axes multiply out."""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opgauge.cases.case import MODIFIERS
from opgauge.cases.distributions import DISTRIBUTIONS
from opgauge.cases.families import Choice, label
from opgauge.cases.stored import Stored, stored_shapes
from opgauge.dtypes import DTYPES, Shape
from opgauge.errors import SetupError, unknown
from opgauge.spec.document import Node
from opgauge.spec.functions import Function, parameters_of, takes_any_keyword
from opgauge.spec.grammar import Expression, expression, integer, number
from opgauge.spec.model import Attribute, Dims, Operation
from opgauge.spec.reader import read_list, read_value

MAX_CASES = 50_000  # in one spec

Axis = list[Choice]


def multiply(axes: Sequence[Axis], node: Node) -> Axis:
    if (count := math.prod(map(len, axes))) > MAX_CASES:
        raise node.error(f"these lists multiply out to {count:,} cases; the limit is {MAX_CASES:,}")
    choices = [Choice()]
    for axis in axes:
        choices = list(itertools.starmap(operator.or_, itertools.product(choices, axis)))
    return choices


@functools.cache
def _parameters(distribution: str) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(DISTRIBUTIONS[distribution]).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


class SettingsReader:
    """Knows the names of one spec, and so what each key of a group means."""

    def __init__(self, op: Operation) -> None:
        self.op = op
        self.inputs = {tensor.name: tensor for tensor in op.inputs}
        entries = [entry for tensor in op.inputs for entry in tensor.shape]
        self.dims = op.dims
        self.derived = [name for name, size in op.sizes.items() if size.value]
        named = [entry.text for entry in entries if isinstance(entry, Expression)]
        # A case may spell `...` with sizes of its own, as in `batch: [[2, rows]]`. `defaults` declares those.
        defaults = op.document.mapping().get("defaults")
        taken = {*self.inputs, *self.dims, *op.attributes, *op.dtypes, *self.derived}
        named += [name for name in (defaults.mapping() if defaults else ()) if self._spells_dims(name)]
        self.sizes = [name for name in dict.fromkeys(named) if name.isidentifier() and name not in taken]
        self.keys = [*self.sizes, *self.dims, *op.dtypes, *op.attributes, *self.inputs, "gaps", "each"]
        # A spec that has its own use for one of these words keeps it.
        self.words = [word for word in ("file", *["generator"] * bool(op.generator)) if word not in self.keys]
        self.keys += self.words

    def _spells_dims(self, name: str) -> bool:
        def search(node: Node, inside: bool) -> bool:
            if isinstance(node.value, str):
                return inside and name in re.findall(r"\w+", node.value)
            children = node.value.values() if isinstance(node.value, dict) else node.value or ()
            return any(search(child, inside or child.key in self.dims) for child in children)

        return search(self.op.document, False)

    def axes(self, fields: Mapping[str, Node]) -> dict[str, Axis]:
        axes = {key: self._axis(key, node) for key, node in fields.items()}
        for key, axis in axes.items():
            if not axis:
                raise fields[key].expected("at least one value")
        return axes

    def alternatives(self, node: Node) -> Axis:
        """A list of fragments, each of which sets a few keys together. All that they set is in the id."""
        choices: Axis = []
        for item in node.items():
            for choice in multiply([*self.axes(item.fields((), self.keys)).values()], item):
                choices.append(Choice.named(choice.settings))
            multiply([choices], node)
        return choices

    def _axis(self, key: str, node: Node) -> Axis:
        if key == "each":
            return self.alternatives(node)
        if key == "gaps":
            strided = [tensor.name for tensor in (*self.op.inputs, *self.op.outputs) if tensor.strided]
            gaps = node.fields((), strided).items()
            return multiply([_each(f"gaps.{n}", v, [integer(i, 0) for i in v.items()]) for n, v in gaps], node)
        if key in self.words:
            return self._files(node) if key == "file" else self._generator(node)
        if key in self.inputs:
            return self._input(key, node)
        if key in self.op.attributes and self.op.attributes[key].is_list:
            return self._lists(self.op.attributes[key], node)
        if key in self.dims and node.value == []:
            return [Choice({key: ()})]
        return _each(key, node, [self._value(key, item) for item in node.items()])

    def _value(self, key: str, node: Node) -> Any:
        if key in self.op.dtypes:
            return node.choice("dtype", self.op.dtypes[key])
        if key in self.dims:
            return tuple(self._whole(item, 0) for item in node.items())
        type = self.op.attributes[key].type if key in self.op.attributes else "size"
        if type in ("size", "int"):
            return self._whole(node, 0 if type == "size" else -math.inf)
        return read_value(node, type)

    def _lists(self, attribute: Attribute, node: Node) -> Axis:
        """One value of a list attribute, or a list of such values."""

        def value(item: Node) -> tuple[Any, ...]:
            return tuple(self._value(attribute.name, part) for part in read_list(item, attribute.length))

        if any(isinstance(item.value, list) for item in node.items()):
            return [Choice.named({attribute.name: value(item)}) for item in node.items()]
        return [Choice({attribute.name: value(node)})]

    def _generator(self, node: Node) -> Axis:
        """The generator's own parameters: numbers or words."""
        assert self.op.generator
        function = self.op.generator.function.load()
        own = parameters_of(function) - {"rng", *self.keys, *self.derived}
        fields = node.mapping() if takes_any_keyword(function) else node.fields((), sorted(own))
        axes = [_each(f"generator.{key}", n, [*map(_number_or_word, n.items())]) for key, n in fields.items()]
        return multiply(axes, node)

    def _files(self, node: Node) -> Axis:
        choices = []
        for item in node.items():
            path = (Path(item.place.file).parent / item.text("an .npz file")).absolute()
            try:
                choice = self._stored(path)
            except ValueError as error:
                raise item.error(str(error)) from None
            choices.append(Choice(choice.settings, (("file", label(path.stem)),)))
        if len({choice.labels for choice in choices}) < len(choices):
            raise node.error("these files would give their cases the same names")
        return choices

    def _stored(self, path: Path) -> Choice:
        """The arrays of a file, and the sizes that they have. An optional input that it lacks is absent."""
        if not (shapes := stored_shapes(path)):
            raise ValueError(f"{path.name} holds no array")
        choice = Choice({name: "absent" for name, tensor in self.inputs.items() if tensor.optional})
        for name, shape in shapes.items():
            if name not in self.inputs:
                raise ValueError(f"{path.name} has an {unknown('input', name, self.inputs)}")
            choice |= Choice({**self._sizes_of(name, shape), name: Stored(path, name, shape)})
        return choice

    def _whole(self, node: Node, least: float) -> int | Expression:
        """A whole number, or an expression over other sizes, such as `k: n + 1`."""
        with contextlib.suppress(SetupError):
            number(node)
            return integer(node, least)
        formula = expression(node, [*self.sizes, *self.derived, *self.op.attributes])
        return formula if formula.names else integer(node, least)

    def _input(self, name: str, node: Node) -> Axis:
        if isinstance(node.value, list) and all(re.match(r"\d", str(item.value)) for item in node.value):
            return [self._shape(name, node)]
        choices: Axis = []
        for item in node.items():
            for choice in self._distribution(name, item):
                choices.append(Choice.named(choice.settings) if item is not node else choice)
            multiply([choices], node)
        return choices

    def _shape(self, name: str, node: Node) -> Choice:
        try:
            return Choice(self._sizes_of(name, tuple(integer(item, 0) for item in node.items())))
        except ValueError as error:
            raise node.place.error(str(error)) from None

    def _sizes_of(self, input: str, shape: Shape) -> dict[str, Any]:
        parts = self.inputs[input].match(shape)
        named = {entry.name if isinstance(entry, Dims) else entry.text: size for entry, size in parts}
        return {key: size for key, size in named.items() if key.isidentifier() and key not in self.derived}

    def _distribution(self, input: str, node: Node) -> Axis:
        if node.value in (None, "absent"):
            if not self.inputs[input].optional:
                raise node.error("this input is not optional, so it can't be absent")
            return [Choice({input: "absent"})]
        if isinstance(node.value, dict) and len(node.value) != 1:
            raise node.expected("one distribution, as in {normal: {mean: 3}}")
        [(text, given)] = node.value.items() if isinstance(node.value, dict) else [(node.text(), None)]
        title = Node(text, node.place, input)
        distribution: str | Function
        if ":" in text:
            distribution, fields = Function.read(title), given.mapping() if given else {}
            distribution.load()
        else:
            distribution = title.choice("distribution", DISTRIBUTIONS)
            if distribution == "blocks" and not self.inputs[input].blocks:
                raise title.error("this needs the input to name its format under 'blocks'")
            own = _parameters(distribution)
            required = [name for name, parameter in own.items() if parameter.default is parameter.empty]
            optional = [name for name in (*own, *MODIFIERS, "dtype") if name not in required]
            fields = (given or Node(None, node.place, text)).fields(required, optional)
        parameters = [self._parameter(input, key, value) for key, value in fields.items()]
        return multiply([[Choice({input: distribution})], *parameters], node)

    def _parameter(self, input: str, key: str, node: Node) -> Axis:
        if key == "of":  # the one list that is a value, not an axis
            return [Choice({f"{input}.of": tuple(number(item) for item in node.items())})]
        kind = DTYPES if key == "dtype" else MODIFIERS.get(key, float)
        if key == "input":
            earlier = [*self.inputs][: [*self.inputs].index(input)]
            if node.text() not in earlier:
                raise node.error(unknown("earlier input", node.text(), earlier))
            return [Choice({f"{input}.input": node.text()})]
        values = [
            read_value(item, kind.__name__) if isinstance(kind, type) else item.choice(key, kind)
            for item in node.items()
        ]
        return _each(f"{input}.{key}", node, values)


def _number_or_word(node: Node) -> float | str:
    try:
        return number(node)
    except SetupError:
        return node.text("a number or a word")


def _each(key: str, node: Node, values: Sequence[Any]) -> Axis:
    """Only what a spec writes as a list goes into the id, so that adding a value renames no case."""
    make = Choice.named if isinstance(node.value, list) else Choice
    return [make({key: value}) for value in values]

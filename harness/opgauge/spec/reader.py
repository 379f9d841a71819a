"""From a spec's YAML to an `Operation`. Every mistake is reported with its file and line."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opgauge.dtypes import DTYPES, FLOATS
from opgauge.errors import SetupError, unknown
from opgauge.spec.document import Node, parse, read_bytes
from opgauge.spec.functions import Function
from opgauge.spec.grammar import Expression, expression, integer, number
from opgauge.spec.model import (
    Attribute,
    Dims,
    Generator,
    Input,
    Operation,
    Output,
    PerDType,
    Refusal,
    Tensor,
    Tolerance,
)
from opgauge.spec.sizes import Size

FORMAT = 1
# Keys of a case group, and the kernel's own `out`: a spec can't use them for anything else.
RESERVED = ("why", "use", "along", "into", "each", "turns", "where", "gates", "suite", "gaps", "sample", "out")
_DEFINITION_KEYS = ("summary", "dtypes", "sizes", "attributes", "refusals", "replaceable")
_WORK_KEYS = ("flops", "least_flops", "least_read")
_CASE_KEYS = ("defaults", "generator", "automatic", "benchmarks", "unaudited")
_CONSTANTS = ("ulp", "slack", "atol", "rtol")


def spec_files(directories: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for directory in directories:
        if not directory.exists():
            raise SetupError(f"{directory}: no such folder of specs")
        entries = sorted(directory.iterdir()) if directory.is_dir() else [directory]
        found = [
            path
            for path in entries
            if path.suffix.lower() in (".yaml", ".yml")
            and not path.name.startswith(".")
            and not path.stem.endswith(
                (".expected", ".contract", "tolerances")
            )  # our other YAML files may lie beside them
        ]
        if not found:
            raise SetupError(f"{directory}: no .yaml or .yml specs there")
        files += found
    return files


def load_specs(directories: Iterable[Path], known: Mapping[str, Operation]) -> dict[str, Operation]:
    """The `known` operations, and those in `directories`."""
    operations = dict(known)
    for path in {path.resolve(): path for path in spec_files(directories)}.values():
        op = read_spec(read_bytes(path), str(path))
        earlier = operations.get(op.name)
        if earlier and not earlier.replaceable and not path.samefile(earlier.document.place.file):
            place = earlier.document.place
            raise op.document.mapping()["op"].error(f"{op.name!r} is already defined in {place.file}")
        operations[op.name] = op
    return operations


def read_spec(source: bytes, file: str) -> Operation:
    document = parse(source, file).versioned(FORMAT)
    fields = document.fields(
        ("format", "op", "reference", "inputs", "outputs", "cases"),
        (*_DEFINITION_KEYS, *_WORK_KEYS, *_CASE_KEYS),
    )
    names = _Names()
    dtypes = {names.add(n, "dtype variable"): _dtypes(n) for n in _section(fields, "dtypes")}
    attributes: dict[str, Attribute] = {}
    for node in _section(fields, "attributes"):
        attributes[names.add(node, "attribute")] = _attribute(node, attributes, _size_names(fields))
    for node in _section(fields, "inputs"):
        names.add(node, "input")
        names.add_sizes(node.mapping().get("shape"))
    sizes = _sizes(fields, attributes, names)
    inputs = tuple(_input(node, dtypes, names) for node in _section(fields, "inputs"))
    for key in ("inputs", "outputs", "cases"):
        if not fields[key].mapping():
            raise fields[key].expected("at least one entry")
    for variable in dtypes:
        if not any(tensor.dtype == variable and not tensor.optional and not tensor.also for tensor in inputs):
            raise fields["dtypes"].error(f"no required input has the dtype {variable} alone")
    refusals = [_refusal(node, names) for node in _section(fields, "refusals")]
    refusals += [rule for node in _section(fields, "sizes") if (rule := _size_refusal(sizes[node.key], node))]
    op = Operation(
        name=fields["op"].require_name(fields["op"].text("a name")),
        summary=fields["summary"].text() if "summary" in fields and fields["summary"].value else "",
        reference=Function.read(fields["reference"]),
        dtypes=dtypes,
        inputs=inputs,
        attributes=attributes,
        outputs=(),
        refusals=tuple(refusals),
        flops=_condition(fields, "flops", names),
        least_flops=_condition(fields, "least_flops", names),
        least_read=_least_read(fields, inputs, names),
        replaceable=_flag(fields, "replaceable"),
        document=document,
        source=source,
        sizes=sizes,
        generator=_generator(fields["generator"], inputs, names) if "generator" in fields else None,
    )
    return replace(op, outputs=tuple(_output(node, op, names) for node in _section(fields, "outputs")))


class _Names(dict[str, str]):
    """The names that expressions and cases can use, and what each one is."""

    def add(self, node: Node, kind: str, name: str | None = None) -> str:
        name = node.require_name(name or node.key)
        if name in RESERVED:
            raise node.place.error(f"{name!r} is a reserved word; give this {kind} another name")
        if self.setdefault(name, kind) != kind:
            raise node.place.error(f"{name!r} names both this {kind} and an earlier {self[name]}")
        return name

    def add_sizes(self, shape: Node | None) -> None:
        for node in shape.items() if shape else ():
            text = node.text("a size")
            if text.startswith("..."):
                self.add(node, "list of dimensions", text[3:] or "batch")
            elif text.isidentifier() and self.get(text) != "attribute":
                self.add(node, "size", text)


def _section(fields: dict[str, Node], key: str) -> Collection[Node]:
    return fields[key].named().values() if key in fields else ()


def _flag(fields: dict[str, Node], key: str) -> bool:
    return key in fields and fields[key].boolean()


def _condition(fields: dict[str, Node], key: str, known: Collection[str]) -> Expression | None:
    return expression(fields[key], known) if key in fields else None


def _least_read(fields: dict[str, Node], inputs: Iterable[Input], known: Collection[str]) -> dict[str, Expression]:
    shares = fields["least_read"].fields((), [tensor.name for tensor in inputs]) if "least_read" in fields else {}
    return {name: expression(node, known) for name, node in shares.items()}


def _dtypes(node: Node) -> tuple[str, ...]:
    if not node.items():
        raise node.expected("at least one dtype")
    return tuple(dict.fromkeys(item.choice("dtype", DTYPES) for item in node.items()))


def read_value(node: Node, type: str) -> Any:
    """An attribute's value."""
    if type == "float":
        return float(number(node))
    return integer(node) if type == "int" else node.boolean() if type == "bool" else node.text()


def read_list(node: Node, length: int | None) -> list[Node]:
    """The entries of one value of a list attribute."""
    if not isinstance(node.value, list) or length not in (None, len(node.value)):
        raise node.expected(f"a list of {length} values" if length else "a list")
    return node.items()


def _size_names(fields: dict[str, Node]) -> list[str]:
    shapes = filter(None, (node.mapping().get("shape") for node in _section(fields, "inputs")))
    return [text for shape in shapes for item in shape.items() if (text := item.text("a size")).isidentifier()]


def _attribute(node: Node, earlier: Collection[str], sizes: Collection[str]) -> Attribute:
    fields = node.fields(("type",), ("default", "values", "vary", "when", "length"))
    type = fields["type"].choice("type", ("int", "float", "bool", "str"))
    is_list = "length" in fields
    length = integer(fields["length"], 1) if is_list and fields["length"].value != "any" else None

    def value(item: Node) -> Any:
        return tuple(read_value(part, type) for part in read_list(item, length)) if is_list else read_value(item, type)

    def values(key: str) -> tuple[Any, ...]:
        return tuple(map(value, fields[key].items())) if key in fields else ()

    is_number = type in ("int", "float") and not is_list and "values" not in fields
    words = re.findall(r"\w+", fields["default"].text("a number")) if is_number and "default" in fields else []
    formula = _condition(fields, "default", sizes) if any(word in sizes for word in words) else None
    default = value(fields["default"]) if "default" in fields and not formula else None
    enumeration = values("values") or ((False, True) if type == "bool" and not is_list else ())
    if enumeration and default not in (None, *enumeration):
        raise fields["default"].error(unknown("value", str(default), map(str, enumeration)))
    when = _condition(fields, "when", earlier)
    return Attribute(
        node.key, type, default, enumeration, values("vary"), when, is_list, length=length, default_formula=formula
    )


def _sizes(fields: dict[str, Node], attributes: Mapping[str, Attribute], names: _Names) -> dict[str, Size]:
    nodes = _section(fields, "sizes")
    derived = [node.key for node in nodes if "value" in node.mapping()]
    for node in nodes:
        if node.key in derived:
            names.add(node, "size")
    numbers = [name for name, attribute in attributes.items() if attribute.type_text == "int" and not attribute.values]
    known = [name for name, kind in names.items() if kind in ("size", "list of dimensions")] + numbers
    # Those with which cases spell `...` are declared in `defaults`.
    known += [name for name in (fields["defaults"].mapping() if "defaults" in fields else ()) if name not in names]
    sizes = {}
    for node in nodes:
        if node.key not in known:
            raise node.place.error(unknown("size", node.key, known))
        if node.key in derived:
            later = derived[derived.index(node.key) :]
            formula = node.fields(("value",))["value"]
            sizes[node.key] = Size(node.key, expression(formula, [name for name in names if name not in later]))
        else:
            sizes[node.key] = _free_size(node, names)
    return sizes


def _free_size(node: Node, names: _Names) -> Size:
    is_dims = names.get(node.key) == "list of dimensions"
    fields = node.fields((), ("max",) if is_dims else ("value", "multiple_of", "one_of", "min", "max", "try"))
    if "one_of" in fields and fields.keys() & {"multiple_of", "min", "max"}:
        raise fields["one_of"].error("this lists every value, so the size takes no other rule")
    others = [name for name in names if name != node.key]
    rules = {key: _condition(fields, key, others) for key in ("multiple_of", "min", "max")}
    for key, rule in rules.items():
        if rule and not rule.names:
            integer(fields[key], 0 if key == "min" else 1)
    one_of = tuple(expression(item, others) for item in fields["one_of"].items()) if "one_of" in fields else ()
    return Size(node.key, one_of=one_of, **rules)


def _size_refusal(size: Size, node: Node) -> Refusal | None:
    """A call that breaks a size's declaration is invalid, like one that breaks any other rule."""
    examples = node.mapping().get("try")
    if not (rules := dict(size.conditions())):
        if examples:
            raise examples.error("this size has no rule that a call could break")
        return None
    when = Expression(" or ".join(rules), node.place)
    return Refusal(f"size_{size.name}", "invalid", when, f"{size.name} must {' and '.join(rules.values())}.", examples)


def _generator(node: Node, inputs: Sequence[Input], names: _Names) -> Generator:
    fields = node.fields(("function", "makes"), ("can_cut",))
    makes = [item.choice("input", [tensor.name for tensor in inputs]) for item in fields["makes"].items()]
    sizes = [name for name, kind in names.items() if kind in ("size", "list of dimensions")]
    can_cut = [item.choice("size", sizes) for item in fields["can_cut"].items()] if "can_cut" in fields else []
    for word in ("generator", "rng"):
        if word in names:
            raise node.error(f"with a generator, {word!r} is a reserved word; give that {names[word]} another name")
    return Generator(Function.read(fields["function"]), tuple(makes), tuple(can_cut))


def _tensor(
    node: Node, variables: Collection[str], names: _Names
) -> tuple[str, str, tuple[Expression | Dims, ...], bool]:
    fields = node.mapping()
    shape: list[Expression | Dims] = []
    for item in fields["shape"].items():
        if not item.text("a size").startswith("..."):
            shape.append(expression(item, names))
        elif any(isinstance(entry, Dims) for entry in shape):
            raise item.error("a shape can have only one '...'")
        elif "(" in item.text():
            shape.append(Dims(item.text()[3:], expression(replace(item, value=item.text()[3:]), names)))
        elif names.get(name := item.text()[3:] or "batch") != "list of dimensions":
            raise item.error(f"no input has {item.text()} in its shape")
        else:
            shape.append(Dims(name))
    dtype = fields["dtype"].choice("dtype", [*variables, *DTYPES])
    return node.key, dtype, tuple(shape), _flag(fields, "strided")


def _input(node: Node, variables: Mapping[str, Sequence[str]], names: _Names) -> Input:
    fields = node.fields(("dtype", "shape"), ("optional", "nonnegative", "strided", "also", "index", "blocks"))
    tensor = Input(
        *_tensor(node, variables, names),
        optional=_flag(fields, "optional"),
        nonnegative=_condition(fields, "nonnegative", names),
        also=_dtypes(fields["also"]) if "also" in fields else (),
        index=_condition(fields, "index", names),
        blocks=_condition(fields, "blocks", names),
    )
    if tensor.index and any(DTYPES[dtype].kind not in "iu" for dtype in variables.get(tensor.dtype, [tensor.dtype])):
        raise fields["index"].error("only an input of integers can be an index")
    if tensor.index and not tensor.index.names:
        integer(fields["index"], 1)
    if tensor.blocks and (tensor.dtype != "uint8" or not tensor.shape):
        raise fields["blocks"].error("packed blocks are rows of uint8")
    return tensor


def _output(node: Node, op: Operation, names: _Names) -> Output:
    fields = node.fields(("dtype", "shape"), ("tolerance", "reversed", "strided", "optional"))
    naming_dtypes = [a.name for a in op.attributes.values() if a.values and {*a.values} <= DTYPES.keys()]
    name, dtype, shape, strided = _tensor(node, [*op.dtypes, *naming_dtypes], names)
    if name in names:
        raise node.place.error(f"{name!r} names both this output and an earlier {names[name]}")
    if "tolerance" in fields:
        tolerance = read_tolerance(fields["tolerance"], op.case_dtypes)
    elif {*op.dtypes_of(Tensor(name, dtype, shape, strided))} & FLOATS:
        tolerance = Tolerance({key: dict.fromkeys(op.case_dtypes, c) for key, c in [("ulp", 0.5), ("slack", 1)]})
    else:
        tolerance = Tolerance()
    return Output(
        name, dtype, shape, strided, tolerance, _condition(fields, "reversed", names), _flag(fields, "optional")
    )


def read_per_dtype(node: Node, dtypes: Sequence[str], other_keys: Sequence[str] = ()) -> PerDType:
    """One constant for all of `dtypes`, or a mapping from some of them, or of the other keys, to their own."""

    def constant(item: Node) -> float:
        if not 0 <= (value := number(item)) < math.inf:
            raise item.expected("a finite number ≥ 0")
        return float(value)

    if isinstance(node.value, dict):
        keys = [*dtypes, *other_keys]
        return {Node(key, n.place).choice("dtype", keys): constant(n) for key, n in node.value.items()}
    return dict.fromkeys(dtypes, constant(node))


def read_tolerance(node: Node, dtypes: Sequence[str]) -> Tolerance:
    if not isinstance(node.value, dict):
        return Tolerance(interval=node.choice("tolerance rule", ("exact", "interval")) == "interval")
    fields = node.fields((), (*_CONSTANTS, "check", "signed_zeros"))
    constants = {key: read_per_dtype(fields[key], dtypes) for key in _CONSTANTS if key in fields}
    for key, values in constants.items():
        if missing := [dtype for dtype in dtypes if dtype not in values]:
            raise fields[key].error(f"no value for {', '.join(missing)}")
    check = Function.read(fields["check"]) if "check" in fields else None
    return Tolerance(constants, check=check, signed_zeros=_flag(fields, "signed_zeros"))


def _refusal(node: Node, names: _Names) -> Refusal:
    fields = node.fields((), ("invalid", "unsupported", "why", "try"))
    if ("invalid" in fields) == ("unsupported" in fields):
        raise node.error("give the condition under either 'invalid' or 'unsupported'")
    when = expression(fields.get("invalid") or fields["unsupported"], names)
    why = fields["why"].text() if "why" in fields else f"Refused when {when}."
    return Refusal(node.key, "invalid" if "invalid" in fields else "unsupported", when, why, fields.get("try"))

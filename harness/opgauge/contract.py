"""What a kernel says about itself: which calls it takes, how it treats memory, and how precise it is."""

import ast
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from opgauge.dtypes import DTYPES
from opgauge.errors import SetupError, unknown
from opgauge.rounding.levels import STANDARD, Precision
from opgauge.spec.document import Node, Place, parse, read_bytes
from opgauge.spec.grammar import Expression, Scope, integer
from opgauge.spec.model import Operation

FORMAT = 1
KEYS = ("where", "outputs", "in_place", "alignment", "reads_past", "layouts", "precision", "validates")
DECLARED = "opgauge_contracts"  # the attribute in which a decorated function has its contracts, by operation
_MOST_BYTES = 4096  # of an alignment or an over-read


def _callers_place() -> Place:
    """The line that is making a contract."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in (__file__, "<string>"):  # a dataclass's __init__ has no file
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


@dataclass(frozen=True, kw_only=True)
class Contract:
    where: str | Sequence[str] = ()  # the calls that it takes; of several conditions, all must hold
    outputs: Sequence[str] | None = None  # those that it returns, if not all
    in_place: Mapping[str, str] = field(default_factory=dict)  # output -> the input that it is written over
    alignment: int = 1  # bytes
    reads_past: int = 0  # bytes past the end of an input
    layouts: str = "any"  # or "contiguous"
    precision: str | Sequence[str] = "standard"
    validates: bool = True  # whether it refuses invalid calls
    # A C function can't see strides or dtypes, so its mapping says what it is told.
    row_strides: Sequence[str] = ()  # arrays that may have gaps between their rows, though `layouts` is contiguous
    mixed_dtypes: bool = True
    earlier: Sequence["Contract"] = field(default=(), compare=False)  # those of its backend that get each call first
    place: Place = field(default_factory=_callers_place, compare=False)
    lines: Mapping[str, Place] = field(default_factory=dict, compare=False)  # of the keys, in a YAML file

    def __post_init__(self) -> None:
        for key in ("where", "outputs", "precision"):
            if (value := getattr(self, key)) is not None or key == "precision":
                items = [value] if isinstance(value, str) else value
                if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
                    raise self.error(key, f"expected text or a list of texts, found {value!r}")
                object.__setattr__(self, key, tuple(items))
        if not isinstance(self.in_place, Mapping):
            raise self.error("in_place", f"expected a mapping from an output to an input, found {self.in_place!r}")
        for key in ("alignment", "reads_past"):
            if type(value := getattr(self, key)) is not int or not 0 <= value <= _MOST_BYTES:
                raise self.error(key, f"expected a whole number of bytes up to {_MOST_BYTES}, found {value!r}")
        if self.alignment.bit_count() != 1:
            raise self.error("alignment", f"expected a power of two, found {self.alignment}")
        if self.layouts not in ("any", "contiguous"):
            raise self.error("layouts", unknown("value", str(self.layouts), ("any", "contiguous")))
        if not isinstance(self.validates, bool):
            raise self.error("validates", f"expected true or false, found {self.validates!r}")
        _ = self.level, self.conditions  # so that a mistake in either is reported at once

    def error(self, key: str, message: str) -> SetupError:
        return self.lines.get(key, self.place).error(f"{key}: {message}")

    @functools.cached_property
    def level(self) -> Precision:
        try:
            return Precision.of("+".join(self.precision))
        except ValueError as error:
            raise self.error("precision", str(error)) from None

    @functools.cached_property
    def conditions(self) -> list[Expression]:
        """`where`, cut at each `and`, so that a case can be moved to meet one part at a time."""
        place = self.lines.get("where", self.place)
        trees = [ast.parse(Expression(text, place).text, mode="eval").body for text in self.where or ()]
        return [Expression(ast.unparse(part), place) for tree in trees for part in _conjuncts(tree)]

    def unmet(self, op: Operation, scope: Scope) -> list[Expression]:
        """The conditions that a call doesn't meet. `scope` is what `op.bind` gives."""
        if not self.conditions:
            return []
        whole = {name: attribute.default for name, attribute in op.attributes.items()} | dict(scope)
        return [condition for condition in self.conditions if not _holds(condition, whole)]

    def applies_to(self, op: Operation, scope: Scope) -> bool:
        """Whether it takes the call, and no earlier contract does."""
        return not self.unmet(op, scope) and all(other.unmet(op, scope) for other in self.earlier)

    def at(self, option: Sequence[str]) -> "Contract":
        """Under the option `precision`. A shortcut is added to its own; `standard` and `accurate` drop all."""
        if not option:
            return self
        has_shortcut = not Precision.of(option).levels <= STANDARD.levels
        return replace(self, precision=[*option, *self.precision] if has_shortcut else option)

    def takes_view(self, array: str, kind: str) -> bool:
        if kind == "broadcast" and array in self.in_place.values():  # Its rows would all be written to one place.
            return False
        return self.layouts == "any" or (kind == "sliced" and array in self.row_strides)

    def output_names(self, op: Operation) -> Sequence[str]:
        return [output.name for output in op.outputs] if self.outputs is None else self.outputs

    def check(self, op: Operation) -> None:
        """Raise SetupError for a name that the operation doesn't have."""
        inputs = {tensor.name: tensor for tensor in op.inputs}
        outputs = {output.name: output for output in op.outputs}
        for condition in self.conditions:
            _check_names(self, condition, op)
        given = self.output_names(op)
        for name in given:
            if name not in outputs:
                raise self.error("outputs", unknown(f"output of {op.name}", name, outputs))
        if not given or len({*given}) < len(given):
            raise self.error("outputs", "expected at least one output, and each only once")
        for name, source in self.in_place.items():
            if name not in given:
                raise self.error("in_place", unknown("output", str(name), given))
            if not isinstance(source, str) or source not in inputs:
                raise self.error("in_place", unknown(f"input of {op.name}", str(source), inputs))
            if len({*map(str, self.in_place.values())}) < len(self.in_place):
                raise self.error("in_place", "two outputs can't be written over one input")

    def __str__(self) -> str:
        """All but the defaults, for reports."""
        parts = [
            f"where {' and '.join(map(_bracketed, self.conditions))}" * bool(self.conditions),
            f"returns {', '.join(self.outputs or ())}" * bool(self.outputs),
            *(f"writes {output} over {input}" for output, input in self.in_place.items()),
            f"aligned to {self.alignment} bytes" * (self.alignment > 1),
            f"reads {self.reads_past} bytes past an input" * bool(self.reads_past),
            "contiguous" * (self.layouts == "contiguous"),
            f"precision {self.level}",
            "doesn't validate" * (not self.validates),
        ]
        return "; ".join(filter(None, parts))


def fewest_unmet(op: Operation, contracts: Sequence[Contract], scope: Scope) -> list[list[Expression]]:
    """What a call lacks for each of the contracts that it comes nearest to. The others would only mislead."""
    unmet = [contract.unmet(op, scope) for contract in contracts]
    return [conditions for conditions in unmet if len(conditions) == min(map(len, unmet))]


def implements[F: Callable[..., Any]](op: str, /, **keys: Any) -> Callable[[F], F]:
    """Mark a function of any name as a kernel for `op`, with the keys of a `Contract`.

    Few real kernels check their arguments, so here `validates` is false unless it is given.
    """
    place = _callers_place()
    if not isinstance(op, str):
        raise place.error('name the operation, as in @opgauge.implements("layer_norm")')
    for key in keys.keys() - {*KEYS}:
        raise place.error(unknown("key of a contract", key, KEYS))
    contract = Contract(**{"validates": False, **keys}, place=place)

    def mark(function: F) -> F:
        # The mark goes on a wrapper, since the function itself may be a library's.
        marked = functools.update_wrapper(functools.partial(function), function, updated=())
        setattr(marked, DECLARED, {**getattr(function, DECLARED, {}), op: contract})
        return cast(F, marked)

    return mark


def read_contract(fields: Mapping[str, Node], place: Place, **defaults: Any) -> Contract:
    """From those of a YAML mapping's fields that are in `KEYS`."""
    given = {key: fields[key] for key in KEYS if key in fields}
    keys = {key: _read_key(key, node) for key, node in given.items()}
    return Contract(**defaults | keys, place=place, lines={key: node.place for key, node in given.items()})


def _read_key(key: str, node: Node) -> Any:
    match key:
        case "in_place":
            return {name: source.text("an input") for name, source in node.mapping().items()}
        case "alignment" | "reads_past":
            return integer(node)
        case "layouts":
            return node.text().lower()
        case "validates":
            return node.boolean()
    return [item.text() for item in node.items()]


def load_contracts(path: Path) -> dict[str, Contract]:
    """A file of them by operation, for kernels that have nowhere else to declare one."""
    fields = parse(read_bytes(path), str(path)).versioned(FORMAT).fields(("format", "kernels"))
    return {name: read_contract(node.fields((), KEYS), node.place) for name, node in fields["kernels"].named().items()}


def _conjuncts(tree: ast.expr) -> Iterator[ast.expr]:
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        for part in tree.values:
            yield from _conjuncts(part)
    else:
        yield tree


def _bracketed(condition: Expression) -> str:
    return f"({condition})" if " or " in condition.text else condition.text


def _holds(condition: Expression, scope: Scope) -> bool:
    """A condition may have no value where an earlier one fails, as with an axis that the array lacks."""
    try:
        return bool(condition(scope))
    except (SetupError, IndexError):
        return False


def _check_names(contract: Contract, condition: Expression, op: Operation) -> None:
    """A misspelt word matters too: `T != 'flaot32'` would always hold."""
    for name in condition.names:
        if name not in op.names:
            raise contract.error("where", unknown(f"name in {op.name}", name, op.names))
    attributes = [op.attributes[name] for name in condition.names if name in op.attributes]
    if any(attribute.type == "str" and not attribute.values for attribute in attributes):
        return
    words = [*(value for attribute in attributes for value in attribute.values if isinstance(value, str)), *DTYPES]
    for node in ast.walk(ast.parse(condition.text)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value not in words:
            raise contract.error("where", unknown("word", node.value, words))

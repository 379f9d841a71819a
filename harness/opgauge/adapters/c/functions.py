"""One C function as a mapping describes it: its arguments, what it returns, and what its status codes mean."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from opgauge.adapters.c.c_types import ElementType, number_type
from opgauge.errors import unknown
from opgauge.spec.document import Node
from opgauge.spec.grammar import Expression, expression, integer

KEYS = ("symbol", "arguments", "returns", "status")
_REFUSALS = {"invalid": ValueError, "unsupported": NotImplementedError}


@dataclass(frozen=True)
class Pointer:
    """The address of an array or of a scratch buffer. With no name, it is the null pointer."""

    name: str | None


@dataclass(frozen=True)
class Elements:
    """An array's next element, or its next few as a vector, by value."""

    type: ElementType
    name: str


@dataclass(frozen=True)
class Number:
    """A number or a string. If it `is_list`, a pointer to several numbers."""

    type: str
    value: Expression
    is_list: bool = False


@dataclass(frozen=True)
class Handle:
    """The pointer that a `create` function makes. It is passed `by_address` to the function that sets it."""

    by_address: bool = False


Argument = Pointer | Elements | Number | Handle


@dataclass(frozen=True)
class Names:
    """What a function's arguments can refer to."""

    inputs: Collection[str] = ()
    outputs: Collection[str] = ()
    scratch: Collection[str] = ()
    values: Collection[str] = ()


@dataclass(frozen=True, eq=False)
class Function:
    symbol: str
    node: Node  # of the symbol, for errors
    arguments: Sequence[Argument] = ()
    returns: Elements | Handle | None = None
    status: Mapping[int, str] | None = None  # if it returns an int: ok, invalid or unsupported for each code

    @property
    def operands(self) -> list[Argument]:
        """All that needs a value in a call: its arguments, then where its result goes."""
        return [*self.arguments, *filter(None, [self.returns])]

    @property
    def makes_handle(self) -> bool:
        return self.returns == Handle() or Handle(by_address=True) in self.arguments

    @property
    def success_codes(self) -> list[int]:
        return [code for code, meaning in {0: "ok", **(self.status or {})}.items() if meaning == "ok"]

    def failure(self, code: int) -> Exception:
        """What a Python kernel would raise in the place of this status. A null handle counts as the status 0."""
        kind = _REFUSALS.get((self.status or {}).get(code, ""), RuntimeError)
        return kind(f"{self.symbol} returned {'a null handle' if self.returns else code}")


def read_function(fields: Mapping[str, Node], names: Names) -> Function:
    """From those of a YAML mapping's fields that are in `KEYS`."""
    symbol = fields["symbol"].text()
    if not re.fullmatch(r"[A-Za-z_$.][\w$.]*", symbol, re.ASCII):  # It is written into C source.
        raise fields["symbol"].expected("the name of a C function")
    arguments = [_argument(item, names) for item in fields["arguments"].items()] if "arguments" in fields else []
    returns = _returned(fields["returns"], names) if "returns" in fields else None
    codes = fields["status"].mapping() if "status" in fields else {}
    status = {integer(Node(code, n.place)): n.choice("status", ("ok", *_REFUSALS)) for code, n in codes.items()}
    if status and isinstance(returns, Elements):
        raise fields["status"].error(f"{symbol} can't return both a status and {returns.name}")
    return Function(symbol, fields["symbol"], arguments, returns, status or None)


def read_helpers(node: Node | None, names: Names) -> list[Function]:
    """The functions under `init`, `create` or `destroy`. One with no arguments and no status may be just its name."""
    items = node.items() if node else []
    fields = ({"symbol": n} if isinstance(n.value, str) else n.fields(("symbol",), KEYS[1:]) for n in items)
    return [read_function(each, names) for each in fields]


def _argument(node: Node, names: Names) -> Argument:
    if node.value is None:  # which is how YAML reads `null` and `NULL`
        return Pointer(None)
    type, *rest = node.text("an array's name, or a C type and a value").split(maxsplit=1) or [""]
    pointers = [*names.inputs, *names.outputs, *names.scratch]
    if not rest:
        if type not in (*pointers, "handle"):
            raise node.error(unknown("array", type, pointers) + "; a number needs its C type, as in 'size_t n'")
        return Pointer(type) if type in pointers else Handle()
    [value] = rest
    if (type, value) == ("address_of", "handle"):
        return Handle(by_address=True)
    if value in names.inputs and type != "string":
        return Elements(ElementType.read(node, type), value)
    if type == "string[]":
        raise node.error("a list of strings can't be passed")
    number = expression(Node(value, node.place, node.key), names.values)
    return Number(number_type(node, type.removesuffix("[]")), number, is_list=type.endswith("[]"))


def _returned(node: Node, names: Names) -> Elements | Handle:
    match node.text().split():
        case ["handle"]:
            return Handle()
        case [type, name]:
            if name not in names.outputs:
                raise node.error(unknown("output", name, names.outputs))
            return Elements(ElementType.read(node, type), name)
    raise node.expected("a C type and an output, as in 'float y', or 'handle'")

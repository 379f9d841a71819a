"""The one small language of sizes and conditions. It is parsed and interpreted, never given to `eval`."""

import ast
import contextlib
import math
import operator
import re
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from opgauge.dtypes import DTYPES, bits_of
from opgauge.errors import unknown
from opgauge.formats import BLOCK_FORMATS, BlockFormat
from opgauge.spec.document import Node, Place

Scope = Mapping[str, Any]
_Compiled = Callable[[Scope], Any]

MAX_LENGTH = 300


def to_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _divide(a: float, b: float) -> float:
    """As IEEE 754 has it, since refusal rules meet zero scales."""
    return a / b if b else a * math.copysign(math.inf, b)


def _power(base: float, exponent: float) -> float:
    result = math.pow(base, exponent)  # in floats, so that 9**9**9 overflows at once
    return int(base**exponent) if isinstance(base + exponent, int) and exponent >= 0 else result


def _block_format(name: str) -> BlockFormat:
    if name not in BLOCK_FORMATS:
        raise ValueError(unknown("block format", str(name), BLOCK_FORMATS))
    return BLOCK_FORMATS[name]


_CONSTANTS = {"inf": math.inf, "nan": math.nan, "true": True, "false": False}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "max": max,
    "min": min,
    "rank": len,
    "product": math.prod,
    "product_before": lambda dims, axis: math.prod(dims[:axis]),
    "size_at": operator.getitem,
    "product_after": lambda dims, axis: math.prod(dims[axis:][1:]),
    "broadcast": np.broadcast_shapes,
    "position": lambda value, values: values.index(value),
    "float32": to_float32,
    "is_positive_normal": lambda value: 2.0**-126 <= to_float32(value) < math.inf,
    "dtype": str,  # an input's name stands for the name of its dtype
    "width": lambda dtype: bits_of(DTYPES[dtype]),
    "is_multiple": lambda value, step: value % step == 0 if step else value == 0,
    "block_size": lambda name: _block_format(name).size,
    "block_bytes": lambda name: _block_format(name).record.itemsize,
}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class Expression:
    """Numbers, names, quoted words, arithmetic, comparisons, `and`, `or`, `not`, and a few functions."""

    def __init__(self, text: str, place: Place, limit: int = MAX_LENGTH) -> None:
        self.text = " ".join(text.split())
        self.place = place
        self.names: list[str] = []
        if len(self.text) > limit:
            raise place.error(f"the expression is longer than the limit of {limit} characters")
        try:
            with warnings.catch_warnings(action="error", category=SyntaxWarning):  # which makes `1if` a SyntaxError
                self._evaluate = self._compile(ast.parse(self.text, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError):
            raise place.error(f"expected a number or an expression, found {self.text!r}") from None

    def __call__(self, scope: Scope) -> Any:
        try:
            return self._evaluate(scope)
        except KeyError as error:
            raise self.place.error(f"{self.text!r} needs {error}, which has no value here") from None
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            raise self.place.error(f"{self.text!r} has no value: {error}") from None

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type, tuple[str, Place]]:
        return Expression, (self.text, self.place)

    def _compile(self, tree: ast.expr) -> _Compiled:
        match tree:
            case ast.Constant(value=int() | float() | str() as value):
                return lambda scope: value
            case ast.Name(id=name) if name.lower() in _CONSTANTS:
                return lambda scope: _CONSTANTS[name.lower()]
            case ast.Name(id=name):
                self.names.append(name)
                return operator.itemgetter(name)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                parts = [self._compile(item) for item in items]
                return lambda scope: tuple(part(scope) for part in parts)
            case ast.Subscript(value=ast.Name() as items, slice=index):
                whole = self._compile(items)
                position = self._compile(index)
                return lambda scope: whole(scope)[position(scope)]
            case ast.UnaryOp(op=ast.Not() | ast.USub() as sign, operand=operand):
                inner = self._compile(operand)
                unary: Callable[[Any], Any] = operator.not_ if isinstance(sign, ast.Not) else operator.neg
                return lambda scope: unary(inner(scope))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                a, b, binary = self._compile(left), self._compile(right), _ARITHMETIC[type(op)]
                # Unary plus refuses words and lists, which `*` would repeat without limit.
                return lambda scope: binary(+a(scope), +b(scope))
            case ast.BoolOp(op=logic, values=values):
                parts = [self._compile(item) for item in values]
                if isinstance(logic, ast.And):
                    return lambda scope: all(part(scope) for part in parts)
                return lambda scope: any(part(scope) for part in parts)
            case ast.Compare(left=left, ops=ops, comparators=rest) if {*map(type, ops)} <= {*_COMPARISONS}:
                parts = [self._compile(item) for item in (left, *rest)]
                links = [(_COMPARISONS[type(op)], parts[i], parts[i + 1]) for i, op in enumerate(ops)]
                return lambda scope: all(test(a(scope), b(scope)) for test, a, b in links)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                if name not in _FUNCTIONS:
                    raise self.place.error(unknown("function", name, _FUNCTIONS))
                parts = [self._compile(item) for item in arguments]
                return lambda scope: _FUNCTIONS[name](*(part(scope) for part in parts))
        raise self.place.error(f"{ast.unparse(tree)!r} is not allowed in an expression")


def expression(node: Node, known: Collection[str]) -> Expression:
    result = Expression(node.text("an expression"), node.place)
    for name in result.names:
        if name not in known:
            raise node.error(unknown("name", name, known) if known else f"expected a number, found {name!r}")
    return result


def number(node: Node) -> float:
    """`1e-5`, `.inf`, `0x1p-23` or a constant expression. Whole numbers come back as `int`."""
    text = node.text("a number").lower().replace(".inf", "inf").replace(".nan", "nan")
    if re.fullmatch(r"[-+]?\d{1,20}", text):
        return int(text)
    with contextlib.suppress(ValueError, OverflowError):
        return float.fromhex(text) if "0x" in text else float(text)
    value = expression(node, ())({})
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > sys.float_info.max:
        raise node.expected("a number")
    return value


def integer(node: Node, least: float = -math.inf) -> int:
    value = number(node)
    if not abs(value) < 2**64 or value != int(value) or value < least:
        raise node.expected("a whole number" + (f" of at least {least}" if least > -math.inf else ""))
    return int(value)

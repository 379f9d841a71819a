"""Scalars and vectors with Python's operators. Python numbers, and scalars beside vectors, adapt to the other side."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from opgauge_iree.ir.builder import create

INDEX = "index"


def type_text(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def bits_of(element: str) -> int:
    return int(element[1:])


def _binary(for_floats: str, for_integers: str, swapped: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def method(self: "Value", other: "Operand") -> "Value":
        a, b = alike(other, self) if swapped else alike(self, other)
        return emit(f"arith.{for_floats if a.is_float else for_integers}", [a, b], a.element, a.lanes)

    return method


def _comparison(for_floats: int, for_integers: int) -> Callable[["Value", "Operand"], "Value"]:
    """The numbers are those of arith's predicates: ordered for floats, signed for integers."""

    def method(self: "Value", other: "Operand") -> "Value":
        a, b = alike(self, other)
        name, predicate = ("arith.cmpf", for_floats) if a.is_float else ("arith.cmpi", for_integers)
        return emit(name, [a, b], "i1", a.lanes, predicate=f"{predicate} : i64")

    return method


class Value:
    def __init__(self, ssa: Any, element: str, lanes: int = 0) -> None:
        self.ssa = ssa
        self.element = element
        self.lanes = lanes  # A scalar has none.

    @property
    def type(self) -> str:
        return type_text(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element.startswith("f")

    __add__, __radd__ = _binary("addf", "addi"), _binary("addf", "addi", True)
    __sub__, __rsub__ = _binary("subf", "subi"), _binary("subf", "subi", True)
    __mul__, __rmul__ = _binary("mulf", "muli"), _binary("mulf", "muli", True)
    __truediv__, __rtruediv__ = _binary("divf", ""), _binary("divf", "", True)
    __floordiv__, __mod__ = _binary("", "divui"), _binary("", "remui")  # of sizes, which are never negative
    __and__, __or__, __xor__ = _binary("", "andi"), _binary("", "ori"), _binary("", "xori")
    __lshift__, __rshift__, shift_right_signed = (_binary("", "shli"), _binary("", "shrui"), _binary("", "shrsi"))
    __lt__, __le__, __gt__, __ge__ = (_comparison(4, 2), _comparison(5, 3), _comparison(2, 4), _comparison(3, 5))
    equals, differs = _comparison(1, 0), _comparison(13, 1)
    below_unsigned = _comparison(-1, 6)

    def __neg__(self) -> "Value":
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.apply("math.absf")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is only known at run time: use select() or when()")

    def apply(self, name: str) -> "Value":
        return emit(name, [self], self.element, self.lanes)

    def to(self, element: str, signed: bool = False) -> "Value":
        """The same number in another type. An integer on either side has no sign unless `signed`."""
        if element == self.element:
            return self
        if INDEX in (element, self.element):
            if element.startswith("f"):
                # In two parts, since a CPU's sizes can pass 32 bits and a GPU may have no wider integers.
                high = self.shift_right_signed(16) if signed else self >> 16
                return high.to("i32").to(element, signed) * 2**16 + (self & 0xFFFF).to("i32").to(element)
            name = "index_cast" if signed else "index_castui"
        elif self.is_float != element.startswith("f"):
            integer = "si" if signed else "ui"
            name = f"fpto{integer}" if self.is_float else f"{integer}tofp"
        elif bits_of(element) < bits_of(self.element):
            name = "truncf" if self.is_float else "trunci"
        else:
            name = "extf" if self.is_float else "extsi" if signed else "extui"
        return emit(f"arith.{name}", [self], element, self.lanes)

    def bitcast(self, element: str) -> "Value":
        """The same bits in another type. A vector's lanes may split or join."""
        if element == self.element:
            return self
        if bits_of(element) == bits_of(self.element):
            return emit("arith.bitcast", [self], element, self.lanes)
        return emit("llvm.bitcast", [self], element, max(self.lanes, 1) * bits_of(self.element) // bits_of(element))

    def splat(self, lanes: int) -> "Value":
        return self if self.lanes == lanes else emit("vector.broadcast", [self], self.element, lanes)

    def lane(self, position: "Value | int") -> "Value":
        return emit("llvm.extractelement", [self, as_value(position, INDEX).to("i32")], self.element)

    def part(self, start: int, lanes: int) -> "Value":
        return shuffle(self, self, range(start, start + lanes))


Operand = Value | int | float


def emit(name: str, operands: Sequence[Value], element: str, lanes: int = 0, **attributes: str) -> Value:
    op = create(name, [operand.ssa for operand in operands], [type_text(element, lanes)], 0, **attributes)
    return Value(op.results[0], element, lanes)


def intrinsic(name: str, first: Value, *others: Value, like: Value | None = None) -> Value:
    """One of LLVM's. Its result has the type of `like`, or else of its first operand."""
    like = first if like is None else like
    segments = {"operandSegmentSizes": f"array<i32: {1 + len(others)}, 0>", "op_bundle_sizes": "array<i32>"}
    operands = [first, *others]
    return emit("llvm.call_intrinsic", operands, like.element, like.lanes, intrin=f'"llvm.{name}"', **segments)


def _literal(number: float, element: str) -> str:
    if element.startswith("f"):  # as bits, which also spells infinities
        return "0x" + struct.pack({"f32": ">f", "f64": ">d"}[element], number).hex()
    if element == "i1":
        return "true" if number else "false"
    half = 1 << (63 if element == INDEX else bits_of(element) - 1)
    return str((int(number) + half) % (2 * half) - half)


def constant(number: float | Sequence[float], element: str, lanes: int = 0) -> Value:
    if isinstance(number, Sequence):
        lanes, text = len(number), f"dense<[{', '.join(_literal(item, element) for item in number)}]>"
    else:
        text = f"dense<{_literal(number, element)}>" if lanes else _literal(number, element)
    typed = text if element == "i1" and not lanes else f"{text} : {type_text(element, lanes)}"
    return emit("arith.constant", [], element, lanes, value=typed)


def as_value(operand: Operand, element: str, lanes: int = 0) -> Value:
    return operand.splat(lanes or operand.lanes) if isinstance(operand, Value) else constant(operand, element, lanes)


def alike(*operands: Operand) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    element, lanes = values[0].element, max(value.lanes for value in values)
    return [as_value(operand, element, lanes) for operand in operands]


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = alike(if_true, if_false)
    lanes = max(condition.lanes, a.lanes)
    return emit("arith.select", [condition.splat(lanes), a.splat(lanes), b.splat(lanes)], a.element, lanes)


def any_lane(condition: Value) -> Value:
    return emit("llvm.bitcast", [condition], f"i{condition.lanes}").differs(0) if condition.lanes else condition


def minimum(a: Value, b: Operand) -> Value:
    """`b` if either is NaN, which makes it one instruction."""
    return select(a < b, a, b)


def maximum(a: Value, b: Operand) -> Value:
    """`b` if either is NaN, which makes it one instruction."""
    return select(a > b, a, b)


def at_most(a: Value, limit: float) -> Value:
    """A NaN stays."""
    return select(a > limit, limit, a)


def at_least(a: Value, limit: float) -> Value:
    """A NaN stays."""
    return select(a < limit, limit, a)


def ceil_div(a: Value, b: Value | int) -> Value:
    return (a + b - 1) // b


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    mask = f"array<i64: {', '.join(map(str, picks))}>"
    return emit("vector.shuffle", [a, b], a.element, len(picks), mask=mask)


def from_elements(elements: Sequence[Value]) -> Value:
    return emit("vector.from_elements", elements, elements[0].element, len(elements))


def concatenate(parts: Sequence[Value]) -> Value:
    """A power of two of vectors of one length, end to end."""
    if len(parts) == 1:
        return parts[0]
    halves = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return shuffle(*halves, range(2 * halves[0].lanes))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule, with the constant term first."""
    *lower, next_highest, highest = coefficients
    return functools.reduce(lambda total, c: total * x + c, reversed(lower), x * highest + next_highest)


def monic(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial over its highest coefficient, which saves a multiplication."""
    return polynomial(x, [c / coefficients[-1] for c in coefficients])

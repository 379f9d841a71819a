"""Loops and branches as Python's `for` and `with`. Each body runs once, to be recorded."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from opgauge_iree.ir.builder import block, create, variables
from opgauge_iree.ir.values import INDEX, Operand, Value, as_value


class Variable(Value):
    """A value that can be assigned inside loops and branches, and read after them."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.ssa, initial.element, initial.lanes)
        variables().append(self)

    def set(self, value: Operand) -> None:
        self.ssa = as_value(value, self.element, self.lanes).ssa

    def get(self) -> Value:
        """Its value now, which later assignments leave alone."""
        return Value(self.ssa, self.element, self.lanes)

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self


def assign(targets: Sequence[Variable], values: Sequence[Value]) -> None:
    """All at once, so that the values may be the targets themselves."""
    for target, value in zip(targets, [Value(v.ssa, v.element, v.lanes) for v in values], strict=True):
        target.set(value)


class _Carried:
    """Every variable in scope. The compiler drops those that a region leaves unchanged."""

    def __init__(self) -> None:
        self.all: list[Variable] = list(variables())
        self.types = [variable.type for variable in self.all]

    def values(self) -> list[Any]:
        return [variable.ssa for variable in self.all]

    def rebind(self, values: Sequence[Any]) -> None:
        variables()[:] = self.all
        for variable, value in zip(self.all, values, strict=True):
            variable.ssa = value


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    carried = _Carried()
    bounds = [as_value(bound, INDEX).ssa for bound in (start, stop, step)]
    op = create("scf.for", [*bounds, *carried.values()], carried.types, regions=1)
    with block(op.regions[0], [INDEX, *carried.types]) as (position, *arguments):
        carried.rebind(arguments)
        yield Value(position, INDEX)
        create("scf.yield", carried.values(), [])
    carried.rebind(op.results)


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    carried = _Carried()
    op = create("scf.while", carried.values(), carried.types, regions=2)
    with block(op.regions[0], carried.types) as arguments:
        carried.rebind(arguments)
        create("scf.condition", [condition().ssa, *carried.values()], [])
    with block(op.regions[1], carried.types) as arguments:
        carried.rebind(arguments)
        yield
        create("scf.yield", carried.values(), [])
    carried.rebind(op.results)


def branches(condition: Value | bool) -> Iterator[bool]:
    """Record the body twice: as it runs when the condition holds (True), and when it doesn't."""
    if isinstance(condition, bool):  # It is known already.
        yield condition
        return
    carried = _Carried()
    before = carried.values()
    op = create("scf.if", [condition.ssa], carried.types, regions=2)
    for region, holds in zip(op.regions, (True, False), strict=True):
        with block(region, []):
            carried.rebind(before)
            yield holds
            create("scf.yield", carried.values(), [])
    carried.rebind(op.results)


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    for holds in branches(condition):
        if holds:
            yield

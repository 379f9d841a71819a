"""One call of a C kernel with all its values worked out, and the base classes of the two ways to make it."""

import ctypes
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgauge.adapters.c.c_types import convert, ctypes_type
from opgauge.adapters.c.entries import Entry
from opgauge.adapters.c.functions import Argument, Elements, Number, Pointer
from opgauge.dtypes import DTYPES, Array, name_of
from opgauge.faults import Fault
from opgauge.spec.grammar import Scope
from opgauge.spec.model import Attributes, Inputs, Operation, layouts_of
from opgauge.staging import row_stride

Allocate = Callable[[str, int], Array]  # gives a scratch buffer, from its name and its bytes


class KernelFault(Exception):
    """A kernel did something that it must not."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.reason)
        self.fault = fault


class KernelLost(KernelFault):
    """The driver's process didn't survive the call."""


@dataclass
class BoundCall:
    entry: Entry
    arrays: Mapping[str, Array | None]  # by name, with the scratch buffers
    values: Sequence[Any]  # for each of the entry's operands: one of the arrays, a ctypes object, or None
    inputs: Collection[str] = ()  # the names of those arrays that are inputs
    runs: int = 1  # between creating its handle and destroying it

    @property
    def count(self) -> int:
        """The elements that a function in a loop has to go through."""
        return max((array.size for name in self.entry.looped if (array := self.arrays[name]) is not None), default=0)


class Invocation:
    """A call that is ready to be made. If a C function reports a failure, its step raises `Function.failure`."""

    def __init__(self) -> None:
        # Only a driver sets these. For a call in this process, the caller watches and times it.
        self.faults: list[Fault] = []
        self.seconds: float | None = None

    def create(self) -> None:
        """Make the handle, if there is none."""

    def run(self) -> None:
        raise NotImplementedError

    def destroy(self) -> None:
        """Destroy the handle, if there is one."""


class Program:
    """Some entries, built and loaded where they will run."""

    word_bits: int  # of a pointer there

    def invocation(self, call: BoundCall) -> Invocation:
        raise NotImplementedError

    def restart(self) -> bool:
        """Give the kernels a new process. False if they run in this one, and so can't have another."""
        return False


def bind(
    op: Operation,
    entries: Sequence[Entry],
    arguments: tuple[Inputs, Sequence[Array], Attributes],
    allocate: Allocate,
    word_bits: int,
) -> BoundCall:
    """Bind a call to the first entry that takes it. `arguments` are its inputs, its outputs and its attributes."""
    inputs, out, attributes = arguments
    scope = {name: a.default for name, a in op.attributes.items()} | op.bind(layouts_of(inputs), attributes)
    for tensor, array in zip(op.inputs, inputs, strict=True):
        # A C function gets only a pointer, so it can't refuse a wrong dtype itself.
        if array is not None and tensor.dtype in DTYPES and name_of(array.dtype) not in (tensor.dtype, *tensor.also):
            raise ValueError(f"{tensor.name} must be {tensor.dtype}")
    for entry in entries:
        if entry.contract.unmet(op, scope):
            continue
        arrays = dict(zip((tensor.name for tensor in op.inputs), inputs, strict=True))
        arrays |= zip(entry.contract.output_names(op), out, strict=True)
        scope |= {f"{name}_stride": row_stride(array) for name, array in arrays.items() if array is not None}
        if entry.when is None or entry.when(scope):
            call = bind_entry(entry, arrays | _scratch(entry, scope, allocate), scope, word_bits)
            call.inputs = [tensor.name for tensor in op.inputs]
            return call
    raise NotImplementedError("the mapping has no symbol for this call")


def bind_entry(entry: Entry, arrays: Mapping[str, Array | None], scope: Scope, word_bits: int) -> BoundCall:
    return BoundCall(entry, arrays, [_value(entry, operand, arrays, scope, word_bits) for operand in entry.operands])


def number_fields(value: Any) -> tuple[int, float]:
    """The fields `integer` and `real` of a `struct opgauge_value`, for a ctypes number or for None."""
    number = 0 if value is None else value.value
    return (0, number) if isinstance(number, float) else (ctypes.c_int64(number).value, 0.0)


def _scratch(entry: Entry, scope: Scope, allocate: Allocate) -> dict[str, Array | None]:
    buffers: dict[str, Array | None] = {}
    for name, formula in entry.scratch.items():
        size = formula(scope)
        if not isinstance(size, int) or size < 0:
            raise formula.place.error(f"{name}: {formula} is {size!r}, which is no number of bytes")
        buffers[name] = allocate(name, size)
    return buffers


def _value(entry: Entry, operand: Argument, arrays: Mapping[str, Array | None], scope: Scope, word_bits: int) -> Any:
    match operand:
        case Pointer(name=str(name)):
            return arrays[name]
        case Elements(type=type, name=name):
            if (array := arrays[name]) is None:
                raise entry.run.node.error(f"{name} is absent, so it can't be passed by value; say so in `where`")
            if not type.can_hold(array.dtype):
                raise entry.run.node.error(f"{name} is {name_of(array.dtype)}, which a {type.name} can't hold")
            return array
        case Number(is_list=False):
            return convert(operand.type, operand.value(scope), operand.value, word_bits)
        case Number():
            if not isinstance(items := operand.value(scope), tuple):
                raise operand.value.place.error(f"{operand.value} is {items!r}, which is no list")
            converted = [convert(operand.type, item, operand.value, word_bits) for item in items]
            return (ctypes_type(operand.type, word_bits) * len(items))(*converted)
    return None

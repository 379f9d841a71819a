"""Device buffers and a workgroup's shared memory, one element to a thread."""

from opgauge_iree.ir.builder import create
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value, as_value, emit


def _place(buffer: Buffer) -> list[Value]:
    return [buffer.memory, as_value(buffer.offset, INDEX)]


def load(buffer: Buffer) -> Value:
    return buffer.widen(emit("memref.load", _place(buffer), buffer.element))


def store(buffer: Buffer, value: Value) -> None:
    create("memref.store", [operand.ssa for operand in (buffer.narrow(value), *_place(buffer))], [])


def fetch_and_add(buffer: Buffer, amount: int) -> Value:
    operands = [as_value(amount, buffer.element), *_place(buffer)]
    return emit("memref.atomic_rmw", operands, buffer.element, kind="1 : i64")  # arith's number for addi


def barrier() -> None:
    """Every thread of the workgroup must reach it. It orders shared memory only."""
    create("gpu.barrier", [], [])

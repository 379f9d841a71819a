"""The best k candidates as a binary heap with the worst on top.

An entry is a key above an index in 64 bits, so one comparison orders by distance and then by index.
"""

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import Variable, branches, loop, repeat_while, when
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.tile import Span
from opgauge_iree.ir.values import INDEX, Value, as_value, constant, emit, maximum, minimum
from opgauge_iree.kernels.distances import NO_KEY, from_key, to_key


def unpack(entry: Value) -> tuple[Value, Value]:
    return (entry >> 32).to("i32"), entry.to("i32")


def empty_entry() -> Value:
    return constant(NO_KEY << 32, "i64")


def clear(entries: Buffer, count: Value) -> None:
    for place in loop(0, count):
        memory.store(entries + place, empty_entry())


def sink(heap: Buffer, size: Value, entry: Value, place: Value | int = 0) -> None:
    """Put the entry in that place, by default the worst one's, and let it settle."""
    hole = Variable(as_value(place, INDEX))
    child = Variable(2 * hole + 1)
    with repeat_while(lambda: child < size):
        left, right = memory.load(heap + child), memory.load(heap + minimum(child + 1, size - 1))
        worse, at = maximum(left, right), child + (right > left).to(INDEX)
        for sinks in branches(worse > entry):
            if sinks:
                memory.store(heap + hole, worse)
                hole.set(at)
            child.set(2 * at + 1 if sinks else size)
    memory.store(heap + hole, entry)


def offer(heap: Buffer, size: Value, entry: Value, place: Value | int = 0) -> None:
    with when(entry < memory.load(heap)):
        sink(heap, size, entry, place)


def offer_all(
    task: CpuTask, heap: Buffer, size: Value, distances: Buffer, columns: Span, candidates: Span, sign: int
) -> None:
    """Nearly all fail one vector comparison with the worst so far. The others are offered one by one.

    Until the heap is full it fills from the back, where sinking is short.
    """
    lanes, bits = task.lanes, f"i{task.lanes}"
    for start in loop(*columns, lanes):
        limit = from_key(unpack(memory.load(heap))[0])
        scores = memory.load(distances + start, lanes)
        better = ~(scores >= limit) if sign > 0 else ~(scores <= -limit)
        waiting = Variable(emit("llvm.bitcast", [better], bits))
        with repeat_while(lambda: waiting.differs(0)):  # noqa: B023 - called at once
            at = start + waiting.apply("math.cttz").to(INDEX)
            waiting.set(waiting & (waiting - 1))
            with when(at < columns.stop):  # the tile holds stale values past its end
                key = to_key(memory.load(distances + at) * sign)
                offer(heap, size, (key.to("i64") << 32) | at.to("i64"), maximum(size - 1 - (at - candidates.start), 0))

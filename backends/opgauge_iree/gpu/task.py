"""A task on a GPU. Neighbouring threads touch neighbouring elements, so every access is coalesced.

Short rows would leave most of a workgroup idle, so it splits into teams of a size chosen at launch. Reductions
go through shared memory, and assume no subgroup size.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opgauge_iree.gpu import memory
from opgauge_iree.ir.control import Variable, assign, loop, repeat_while, when
from opgauge_iree.ir.formats import Formats
from opgauge_iree.ir.task import Buffer, Merge, Strip, Task
from opgauge_iree.ir.values import INDEX, Operand, Value, as_value, bits_of, emit, minimum, select

THREADS = 128  # in a workgroup: the most that Vulkan guarantees
PIECE = 8 * THREADS


class GpuStrip(Strip):
    def __init__(self, start: Value, lane: Value, stop: Value) -> None:
        self.start = start
        self.position = start + lane
        self.live = self.is_live = self.position < stop

    def positions(self) -> Value:
        return self.position

    def short_positions(self) -> Value:
        return self.position.to("i32")

    def in_run(self, size: int) -> tuple[Value, Strip]:
        position = self.keep(self.position, self.start)
        return position // size, GpuStrip(as_value(0, INDEX), position % size, as_value(size, INDEX))

    def load(self, buffer: Buffer) -> Value:
        return self.keep(memory.load(buffer + self.keep(self.position, self.start)))

    def store(self, buffer: Buffer, value: Value) -> None:
        self.scatter(buffer, self.position, value)

    def gather(self, buffer: Buffer, offsets: Value) -> Value:
        return memory.load(buffer + offsets)

    def load_picked(self, buffer: Buffer, place: Callable[[Any], Any]) -> Value:
        return self.gather(buffer, place(self.position))

    def load_every(self, buffer: Buffer, step: int) -> Value:
        return self.gather(buffer, (self.position - self.start) * step)

    def load_where(self, buffer: Buffer, size: Value, offsets: Value, wanted: Value) -> Value:
        value = Variable(buffer.widen(as_value(0, buffer.element)))
        with when(wanted):
            value.set(self.gather(buffer, offsets.to(INDEX)))
        return value.get()

    def scatter(self, buffer: Buffer, offsets: Value, value: Value) -> None:
        with when(self.is_live):
            memory.store(buffer + offsets, value)

    def load_words(self, buffer: Buffer, count: Value) -> Value:
        per_word, bits = 4 // buffer.itemsize, 8 * buffer.itemsize
        places = [self.position * per_word + i for i in range(per_word)]
        codes = [select(at < count, memory.load(buffer + minimum(at, count - 1)).to("i32"), 0) for at in places]
        return functools.reduce(operator.or_, [code << bits * i for i, code in enumerate(codes)])

    def store_interleaved(self, buffer: Buffer, values: Sequence[Value]) -> None:
        with when(self.is_live):
            for i, value in enumerate(values):
                memory.store(buffer + (self.position * len(values) + i), value)


class GpuTask(Task):
    piece, lanes, most_lanes = PIECE, THREADS, THREADS

    def __init__(self, id: Value, count: Value, thread: Value, team: Value, formats: Formats) -> None:
        """`id` and `count` are those of workgroups."""
        self.id = id
        self.count = count
        self.thread = thread
        self.team = team
        self.formats = formats
        self.lane = thread & (team - 1)

    def shared(self, dtype: str, size: int) -> Buffer:
        buffer = Buffer(self.thread, dtype, self.formats)
        type = f"memref<{size}x{buffer.element}, #gpu.address_space<workgroup>>"
        return replace(buffer, memory=emit("memref.alloc", [], type, operandSegmentSizes="array<i32: 0, 0>"))

    def items(self, total: Value) -> Iterator[Value]:
        """A grid may be smaller than the work, so each workgroup strides on. Every thread makes the same number
        of turns, as barriers need: a team with nothing left repeats the last item, and stores the same values.
        """
        teams = as_value(THREADS, INDEX) // self.team
        for first in loop(self.id * teams, total, self.count * teams):
            yield minimum(first + self.thread // self.team, total - 1)

    def strips(self, stop: Value, start: Value | int = 0) -> Iterator[Strip]:
        for position in loop(start, stop, self.team):
            yield GpuStrip(position, self.lane, stop)

    def positions(self, count: Value) -> Iterator[Value]:
        """Each thread's own share of `count` positions. All make the same turns, and some sit the last one out."""
        for start in loop(0, count, self.team):
            with when(start + self.lane < count):
                yield start + self.lane

    def varying(self, value: Operand, element: str = "f32") -> Value:
        return as_value(value, element)

    def reduce(self, state: Sequence[Value], merge: Merge) -> Sequence[Value]:
        """A tree within each team."""
        slots = [self.shared(f"float{bits_of(value.element)}", THREADS) for value in state]
        own, half = [Variable(value) for value in state], Variable(self.team >> 1)

        def publish() -> None:
            for slot, value in zip(slots, own, strict=True):
                memory.store(slot + self.thread, value)

        publish()
        memory.barrier()
        with repeat_while(lambda: half > 0):
            with when(self.lane < half):
                assign(own, merge(own, [memory.load(slot + (self.thread + half)) for slot in slots]))
                publish()
            memory.barrier()
            half.set(half >> 1)
        result = [memory.load(slot + (self.thread - self.lane)) for slot in slots]
        memory.barrier()  # before the next item overwrites it
        return result

    def anywhere(self, condition: Value) -> Value:
        """In the whole workgroup, since a branch with a barrier in it must be taken by every team."""
        flag = self.shared("int32", 1)
        with when(self.thread.equals(0)):
            memory.store(flag, as_value(0, "i32"))
        memory.barrier()
        with when(condition):
            memory.fetch_and_add(flag, 1)
        memory.barrier()
        holds = memory.load(flag) > 0
        memory.barrier()  # before the next item clears it
        return holds

    def read(self, buffer: Buffer) -> Value:
        return memory.load(buffer)

    def write(self, buffer: Buffer, value: Value) -> None:
        with when(self.lane.equals(0)):
            memory.store(buffer, value)

    def byte_table(self, table: Buffer) -> Callable[[Value], Value]:
        entries = self.shared("int32", 256)
        for first in range(0, 256, THREADS):
            memory.store(entries + (self.thread + first), memory.load(table + (self.thread + first)))
        memory.barrier()
        return lambda code: memory.load(entries + code.to("i32").to(INDEX))

    def as_written(self, value: Value) -> Value:
        """A compiler can't see through an XOR with a zero that is known only at run time."""
        bits = f"i{bits_of(value.element)}"
        return (value.bitcast(bits) ^ (self.team >> 16).to("i32").to(bits)).bitcast(value.element)

"""A task on a CPU: whole strips in a tight loop, then one masked strip for the tail."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.byte_table import byte_table
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.ir.control import Variable, branches, loop, when
from opgauge_iree.ir.task import Buffer, Merge, Strip, Task
from opgauge_iree.ir.values import (
    INDEX,
    Operand,
    Value,
    any_lane,
    as_value,
    concatenate,
    constant,
    intrinsic,
    minimum,
    select,
    shuffle,
)

PIECE = 1 << 14
MOST_LANES = 64


class CpuStrip(Strip):
    def __init__(self, start: Value, lanes: int, count: Value | None) -> None:
        self.start = start
        self.lanes = lanes
        self.count = count
        self.live = None if count is None else memory.first_lanes(count, lanes)

    def positions(self) -> Value:
        return constant(range(self.lanes), INDEX) + self.start

    def short_positions(self) -> Value:
        return constant(range(self.lanes), "i32") + self.start.to("i32")

    def in_run(self, size: int) -> tuple[Value, Strip]:
        return self.start // size, CpuStrip(constant(0, INDEX), size, None)

    def load(self, buffer: Buffer) -> Value:
        return buffer.widen(memory.load(buffer + self.start, self.lanes, self.count))

    def load_swapped(self, buffer: Buffer) -> Value:
        if self.lanes == 1:
            return super().load_swapped(buffer)
        values = self.load(buffer)
        return shuffle(values, values, [lane ^ 1 for lane in range(self.lanes)])

    def store(self, buffer: Buffer, value: Value) -> None:
        memory.store(buffer + self.start, buffer.narrow(value), self.count)

    def gather(self, buffer: Buffer, offsets: Value) -> Value:
        return buffer.widen(memory.gather(buffer, offsets))

    def load_picked(self, buffer: Buffer, place: Callable[[Any], Any]) -> Value:
        picks = [place(lane) for lane in range(self.lanes)]
        stored = memory.load(buffer, max(picks) + 1)
        return buffer.widen(shuffle(stored, stored, picks))

    def load_every(self, buffer: Buffer, step: int) -> Value:
        stored = buffer.widen(memory.load(buffer, step * self.lanes))
        return shuffle(stored, stored, range(0, stored.lanes, step))

    def load_where(self, buffer: Buffer, size: Value, offsets: Value, wanted: Value) -> Value:
        first = offsets.lane(0)
        start = first.to(INDEX, signed=True)
        is_run = ~any_lane((constant(range(self.lanes), "i32") + first).differs(offsets))
        values = Variable(buffer.widen(constant(0, buffer.element, self.lanes)))
        for is_plain in branches(is_run & (start >= 0) & (start + self.lanes <= size)):
            if is_plain:
                values.set(buffer.widen(memory.load(buffer + start, self.lanes)))
                continue
            with when(any_lane(wanted)):  # An empty buffer has no first element to stand in for the others.
                values.set(self.gather(buffer, select(wanted, offsets, 0)))
        return select(wanted, values, 0)

    def scatter(self, buffer: Buffer, offsets: Value, value: Value) -> None:
        stored, offsets = buffer.narrow(value), offsets.to("i64")
        for lane in range(self.lanes) if self.count is None else loop(0, self.count):
            memory.store(buffer + offsets.lane(lane).to(INDEX), stored.lane(lane))

    def load_words(self, buffer: Buffer, count: Value) -> Value:
        per_word = 4 // buffer.itemsize
        first, lanes = self.start * per_word, self.lanes * per_word
        words = Variable(constant(0, "i32", self.lanes))
        for is_whole in branches(count - first >= lanes):  # a strip of whole words may still end in a partial one
            words.set(memory.load(buffer + first, lanes, None if is_whole else count - first).bitcast("i32"))
        return words

    def store_interleaved(self, buffer: Buffer, values: Sequence[Value]) -> None:
        # Neighbours join into 32-bit words first, so that nothing has to be narrowed.
        bits = [buffer.narrow(value).to("i32") for value in values]
        words = [low | (high << 16) for low, high in zip(bits[::2], bits[1::2], strict=True)]
        picks = [lane + part * self.lanes for lane in range(self.lanes) for part in range(len(words))]
        target = memory.reinterpret(buffer + self.start * len(values), "int32")
        memory.store(
            target, shuffle(words[0], words[-1], picks), None if self.count is None else self.count * len(words)
        )


class CpuTask(Task):
    piece, most_lanes = PIECE, MOST_LANES
    widest = "f64"
    _is_compact = False

    def __init__(self, isa: Isa, id: Value, count: Value, worker: Value) -> None:
        self.isa = isa
        self.id = id
        self.count = count
        self.worker = worker  # The threads of one launch are numbered from 0.
        self.fuses = "FMA3" in isa.features or isa.architecture == "aarch64"
        self.use_registers(4)  # enough independent sums to hide an addition's latency

    def use_registers(self, count: int, itemsize: int = 4) -> None:
        self.lanes = count * self.isa.register_bytes // itemsize

    def items(self, total: Value) -> Iterator[Value]:
        return loop(total * self.id // self.count, total * (self.id + 1) // self.count)

    def strips(self, stop: Value, start: Value | int = 0) -> Iterator[Strip]:
        if self._is_compact:
            for position in loop(start, stop, self.lanes):
                yield CpuStrip(position, self.lanes, minimum(stop - position, self.lanes))
            return
        yield from self.strips_of(self.lanes, stop, start)

    @staticmethod
    def strips_of(lanes: int, stop: Value, start: Value | int) -> Iterator[CpuStrip]:
        tail = (stop - start) % lanes
        for position in loop(start, stop - tail, lanes):
            yield CpuStrip(position, lanes, None)
        with when(tail > 0):
            yield CpuStrip(stop - tail, lanes, tail)

    def covering(self, stop: Value, start: Value | int = 0) -> Iterator[Strip]:
        usual = self.lanes
        done = Variable(as_value(start, INDEX))
        for lanes in sorted({usual, usual // 4 or 1, min(usual, 4), 1}, reverse=True):
            self.lanes = lanes
            rest = usual // 4 if lanes == usual else 0  # So short an end is left to a narrower strip.
            for position in loop(done.get(), select(stop >= lanes, stop - rest, 0), lanes):
                yield CpuStrip(minimum(position, stop - lanes), lanes, None)
                done.set(position + lanes)
        self.lanes = usual

    def fitted(self, length: Value) -> Iterator[None]:
        usual = self.lanes
        for fits in branches(length >= usual):
            self.lanes = usual if fits else max(usual // 4, 2)
            yield
        self.lanes = usual

    @contextlib.contextmanager
    def compactly(self) -> Iterator[None]:
        usual = self.lanes
        self.lanes = min(usual, self.isa.register_bytes // 4, 8)
        self._is_compact = True
        yield
        self._is_compact = False
        self.lanes = usual

    def look_up(self, table: Sequence[int], index: Value) -> Value:
        if "AVX2" in self.isa.features:
            return intrinsic("x86.avx2.pshuf.b", constant([*table, *table], "i8"), index)
        if "SSSE3" in self.isa.features or self.isa.architecture == "aarch64":
            name = "aarch64.neon.tbl1" if self.isa.architecture == "aarch64" else "x86.ssse3.pshuf.b.128"
            return concatenate([intrinsic(name, constant(table, "i8"), index.part(at, 16)) for at in (0, 16)])
        return super().look_up(table, index.to("i32")).to("i8")

    def anywhere(self, condition: Value) -> Value:
        return any_lane(condition)

    def varying(self, value: Operand, element: str = "f32") -> Value:
        return as_value(value, element, self.lanes)

    def reduce(self, state: Sequence[Value], merge: Merge) -> Sequence[Value]:
        while half := state[0].lanes // 2:
            state = merge([value.part(0, half) for value in state], [value.part(half, half) for value in state])
        return [value.lane(0) for value in state]

    def read(self, buffer: Buffer) -> Value:
        return buffer.widen(memory.load(buffer))

    def write(self, buffer: Buffer, value: Value) -> None:
        memory.store(buffer, buffer.narrow(value))

    def byte_table(self, table: Buffer) -> Callable[[Value], Value]:
        return byte_table(self.isa, table)

    def prefetch(self, buffer: Buffer) -> None:
        for offset in range(0, self.lanes, memory.CACHE_LINE // buffer.itemsize):
            memory.prefetch(buffer + offset)

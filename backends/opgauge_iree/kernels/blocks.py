"""Decoders of GGUF's block formats. A weight is a small integer code times a scale that a group of weights share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opgauge import BLOCK_FORMATS
from opgauge_iree.ir.runs import HALF_RUN, RUN, Run, runs
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import INDEX, Value, as_value, maximum, select
from opgauge_iree.plan import Plan, Slot

_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

Place = Callable[[Any], Any]  # from a group's number to a position in a field, for a `Value` or a Python integer


@dataclass(frozen=True)
class Block:
    """The memory of one block, by the names of its format's fields."""

    format: str
    start: Buffer

    def __getitem__(self, field: str) -> Buffer:
        return self.start + field_offset(self.format, field)


def field_offset(format: str, field: str) -> int:
    """Where a field starts in its block, in bytes."""
    fields = BLOCK_FORMATS[format].record.fields
    assert fields is not None
    return fields[field][1]


class Groups(ABC):
    """The fields that scales are made from: those of one group, or of a group for each lane."""

    block: Block
    number: Value  # of the group in its block

    @abstractmethod
    def byte(self, field: str, place: Place = lambda group: 0, signed: bool = False) -> Value: ...

    @abstractmethod
    def float16(self, field: str) -> Value: ...

    def from_float16(self, bits: Value) -> Value:
        return self.block.start.formats.widen(bits.to("i16"), "float16")


@dataclass
class _OneGroup(Groups):
    task: Task
    block: Block
    number: Value

    def byte(self, field: str, place: Place = lambda group: 0, signed: bool = False) -> Value:
        return self.task.read(self.block[field] + place(self.number)).to("i32", signed)

    def float16(self, field: str) -> Value:
        """It is read as two bytes, since a block may start at any address."""
        return self.from_float16(self.byte(field) | (self.byte(field, lambda group: 1) << 8))


@dataclass(frozen=True)
class Scale:
    """A weight is code·scale − offset."""

    scale: Value
    offset: Value | None = None
    factors: tuple[Value, Value] | None = None  # A scale that may be subnormal is the product of these normal floats.


@dataclass(frozen=True)
class Weights:
    """One run."""

    run: Run
    codes: Value  # They are signed.
    scales: list[Scale]  # There is one for all the lanes, or one for each half of them.

    def values(self) -> Value:
        """The weights as float32, rounded at most once, even on a device that flushes subnormals."""
        codes = self.codes.to("f32", signed=True)
        first = self.scales[0]
        if first.factors:
            return self.run.task.as_written(codes * first.factors[0]) * first.factors[1]
        scaled = codes * self.run.spread([each.scale for each in self.scales])
        return scaled if first.offset is None else scaled - first.offset


@dataclass(frozen=True)
class Decoder:
    codes: Callable[[Run, Block, Value], Value]  # of one run, from its number in the block
    scale: Callable[[Groups], Scale]
    lowest: int  # of the codes
    highest: int
    group: int = RUN  # weights that share a scale
    has_offset: bool = False
    has_tiny_scales: bool = False  # far below those of float16


def decode(run: Run, format: str, row: Buffer, number: Value) -> Weights:
    """The weights from 32·`number` on, of a row of uint8."""
    layout = BLOCK_FORMATS[format]
    per_block = layout.size // RUN
    return decode_part(run, Block(format, row + number // per_block * layout.record.itemsize), number % per_block)


def decode_part(run: Run, block: Block, part: Value | int) -> Weights:
    """One run of a block. Where `part` is a Python number, its shifts and offsets become constants."""
    decoder = DECODERS[block.format]
    part = as_value(part, INDEX)
    groups = [part] if decoder.group == RUN else [part * 2 + half for half in run.halves()]
    scales = [decoder.scale(_OneGroup(run.task, block, group)) for group in groups]
    return Weights(run, decoder.codes(run, block, part), scales)


def _bits(packed: Value, first: Value, count: int) -> Value:
    return (packed >> first.to(packed.element)) & ((1 << count) - 1)


def _float16_scale(groups: Groups) -> Scale:
    return Scale(groups.float16("scale"))


def _q8_0_codes(run: Run, block: Block, part: Value) -> Value:
    return run.bytes(block["codes"])


def _q4_0_codes(run: Run, block: Block, part: Value) -> Value:
    return run.nibbles(block["codes"], 16) - 8


def _q4_k_codes(run: Run, block: Block, part: Value) -> Value:
    return _bits(run.bytes(block["codes"] + part // 2 * RUN), part % 2 * 4, 4)


def _q4_k_scale(groups: Groups) -> Scale:
    """Each group has a 6-bit factor for the scale and another for the offset. Those of the last four are split."""
    shared = groups.byte("factors", lambda group: group % 4 + 8)

    def times_factor(field: str, first: int, low_bits: Value) -> Value:
        own = groups.byte("factors", lambda group: group % 4 + first)
        factor = select(groups.number < 4, own & 63, low_bits | (own >> 6 << 4))
        return groups.float16(field) * factor.to("f32", signed=True)

    return Scale(times_factor("scale", 0, shared & 15), times_factor("offset", 4, shared >> 4))


def _q6_k_codes(run: Run, block: Block, part: Value) -> Value:
    low = _bits(run.bytes(block["low"] + (part // 4 * 2 + part % 2) * RUN), part // 2 % 2 * 4, 4)
    high = _bits(run.bytes(block["high"] + part // 4 * RUN), part % 4 * 2, 2)
    return (low | (high << 4)) - 32


def _q6_k_scale(groups: Groups) -> Scale:
    factor = groups.byte("factors", lambda group: group, signed=True)
    return Scale(groups.float16("scale") * factor.to("f32", signed=True))


def _mxfp4_codes(run: Run, block: Block, part: Value) -> Value:
    return run.task.look_up(_DOUBLED_FLOAT4, run.nibbles(block["codes"], 16))


def _mxfp4_scale(groups: Groups) -> Scale:
    """The codes are twice their float4 values, so the scale is 2^(exponent − 128)."""
    exponent = groups.byte("scale")
    normal = select(exponent.equals(255), math.nan, ((maximum(exponent, 2) - 1) << 23).bitcast("f32"))
    rest = ((127 - maximum(2 - exponent, 0)) << 23).bitcast("f32")
    return Scale(normal * rest, factors=(rest, normal))


def _nvfp4_codes(run: Run, block: Block, part: Value) -> Value:
    return run.task.look_up(_DOUBLED_FLOAT4, run.nibbles(block["codes"] + part * 16, 8))


def _nvfp4_scale(groups: Groups) -> Scale:
    """Shifted into a float16, the bits of a float8 mean 2^−8 of its value. GGUF reads its NaN as 0."""
    bits = groups.byte("unsigned_scales", lambda group: group) & 0x7F
    return Scale(groups.from_float16(select(bits.equals(0x7F), 0, bits << 7)) * (2.0**8 / 2))


DECODERS = {
    "q8_0": Decoder(_q8_0_codes, _float16_scale, -128, 127),
    "q4_0": Decoder(_q4_0_codes, _float16_scale, -8, 7),
    "q4_k": Decoder(_q4_k_codes, _q4_k_scale, 0, 15, has_offset=True),
    "q6_k": Decoder(_q6_k_codes, _q6_k_scale, -32, 31, group=HALF_RUN),
    "mxfp4": Decoder(_mxfp4_codes, _mxfp4_scale, -12, 12, has_tiny_scales=True),
    "nvfp4": Decoder(_nvfp4_codes, _nvfp4_scale, -12, 12, group=HALF_RUN),
}


def dequantize_blocks(plan: Plan, blocks: Slot, y: Slot, *, format: str) -> None:
    count = y.size // RUN  # Rows are whole blocks, so together they make one long row.
    grid = plan.grid(count, RUN, y.size)
    plan.launch(_dequantize_blocks, grid, blocks, y, count, format=format, keep_subnormals=True)


def _dequantize_blocks(task: Task, blocks: Buffer, y: Buffer, count: Value, *, format: str) -> None:
    for number, run in runs(task, count):
        run.strip.store(y + number * RUN, decode(run, format, blocks, number).values())

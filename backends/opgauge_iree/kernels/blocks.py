"""Decoders of GGUF's block formats. Each turns one run of 32 weights into small integer codes and their scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from opgauge import BLOCK_FORMATS
from opgauge_iree.ir.runs import RUN, Run, runs
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import INDEX, Value, as_value, maximum, select
from opgauge_iree.plan import Plan, Slot

_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Weights:
    """A weight is code·scale − offset."""

    run: Run
    codes: Value  # They are signed.
    scales: list[Value]  # There is one for all the lanes, or one for each half of them.
    offset: Value | None = None
    factors: tuple[Value, Value] | None = None  # A scale that may be subnormal is the product of these normal floats.

    def values(self) -> Value:
        """The weights as float32, rounded at most once, even on a device that flushes subnormals."""
        codes = self.codes.to("f32", signed=True)
        if self.factors:
            return self.run.task.as_written(codes * self.factors[0]) * self.factors[1]
        scaled = codes * self.run.spread(self.scales)
        return scaled if self.offset is None else scaled - self.offset


@dataclass(frozen=True)
class _Block:
    """The memory of one block, by the names of its format's fields."""

    task: Task
    format: str
    start: Buffer

    def __getitem__(self, field: str) -> Buffer:
        return self.start + field_offset(self.format, field)

    def byte(self, field: str, index: Value | int = 0, signed: bool = False) -> Value:
        return self.task.read(self[field] + index).to("i32", signed)

    def float16(self, field: str) -> Value:
        """It is read as two bytes, since a block may start at any address."""
        bits = self.byte(field) | (self.byte(field, 1) << 8)
        return self.start.formats.widen(bits.to("i16"), "float16")


def field_offset(format: str, field: str) -> int:
    """Where a field starts in its block, in bytes."""
    fields = BLOCK_FORMATS[format].record.fields
    assert fields is not None
    return fields[field][1]


def decode(run: Run, format: str, row: Buffer, number: Value) -> Weights:
    """The weights from 32·`number` on, of a row of uint8."""
    layout = BLOCK_FORMATS[format]
    per_block = layout.size // RUN
    return decode_part(run, format, row + number // per_block * layout.record.itemsize, number % per_block)


def decode_part(run: Run, format: str, block: Buffer, part: Value | int) -> Weights:
    """One run of a block. Where `part` is a Python number, its shifts and offsets become constants."""
    return _DECODERS[format](run, _Block(run.task, format, block), as_value(part, INDEX))


def _bits(packed: Value, first: Value, count: int) -> Value:
    return (packed >> first.to(packed.element)) & ((1 << count) - 1)


def _q8_0(run: Run, block: _Block, part: Value) -> Weights:
    return Weights(run, run.bytes(block["codes"]), [block.float16("scale")])


def _q4_0(run: Run, block: _Block, part: Value) -> Weights:
    return Weights(run, run.nibbles(block["codes"], 16) - 8, [block.float16("scale")])


def _q4_k(run: Run, block: _Block, part: Value) -> Weights:
    """Each part has a 6-bit factor for the scale and another for the offset. Those of the last four parts are split."""
    shared = block.byte("factors", part % 4 + 8)

    def times_factor(field: str, first: int, low_bits: Value) -> Value:
        own = block.byte("factors", part % 4 + first)
        return block.float16(field) * select(part < 4, own & 63, low_bits | (own >> 6 << 4)).to("f32", signed=True)

    codes = _bits(run.bytes(block["codes"] + part // 2 * RUN), part % 2 * 4, 4)
    return Weights(run, codes, [times_factor("scale", 0, shared & 15)], times_factor("offset", 4, shared >> 4))


def _q6_k(run: Run, block: _Block, part: Value) -> Weights:
    def scale(half: Value) -> Value:
        return block.float16("scale") * block.byte("factors", part * 2 + half, signed=True).to("f32", signed=True)

    low = _bits(run.bytes(block["low"] + (part // 4 * 2 + part % 2) * RUN), part // 2 % 2 * 4, 4)
    high = _bits(run.bytes(block["high"] + part // 4 * RUN), part % 4 * 2, 2)
    return Weights(run, (low | (high << 4)) - 32, run.for_halves(scale))


def _mxfp4(run: Run, block: _Block, part: Value) -> Weights:
    """The codes are twice their float4 values, so the scale is 2^(exponent − 128)."""
    exponent = block.byte("scale")
    normal = select(exponent.equals(255), math.nan, ((maximum(exponent, 2) - 1) << 23).bitcast("f32"))
    rest = ((127 - maximum(2 - exponent, 0)) << 23).bitcast("f32")
    codes = run.task.look_up(_DOUBLED_FLOAT4, run.nibbles(block["codes"], 16))
    return Weights(run, codes, [normal * rest], factors=(rest, normal))


def _nvfp4(run: Run, block: _Block, part: Value) -> Weights:
    def scale(half: Value) -> Value:
        """Shifted into a float16, the bits of a float8 mean 2^−8 of its value. GGUF reads its NaN as 0."""
        bits = block.byte("unsigned_scales", part * 2 + half) & 0x7F
        shifted = select(bits.equals(0x7F), 0, bits << 7)
        return block.start.formats.widen(shifted.to("i16"), "float16") * (2.0**8 / 2)

    codes = run.task.look_up(_DOUBLED_FLOAT4, run.nibbles(block["codes"] + part * 16, 8))
    return Weights(run, codes, run.for_halves(scale))


_DECODERS: dict[str, Callable[[Run, _Block, Value], Weights]] = {
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q4_k": _q4_k,
    "q6_k": _q6_k,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}


def dequantize_blocks(plan: Plan, blocks: Slot, y: Slot, *, format: str) -> None:
    count = y.size // RUN  # Rows are whole blocks, so together they make one long row.
    grid = plan.grid(count, RUN, y.size)
    plan.launch(_dequantize_blocks, grid, blocks, y, count, format=format, keep_subnormals=True)


def _dequantize_blocks(task: Task, blocks: Buffer, y: Buffer, count: Value, *, format: str) -> None:
    for number, run in runs(task, count):
        run.strip.store(y + number * RUN, decode(run, format, blocks, number).values())

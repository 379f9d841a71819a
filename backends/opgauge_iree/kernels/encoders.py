"""Encoders of GGUF's block formats. Each takes its scales from a block's extremes, and then the nearest codes.

An item of work is one block. The lanes hold it as a list of strips, which are so narrow that all the codes of one byte
fall to the same lane.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opgauge import BLOCK_FORMATS
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.values import INDEX, Value, constant, maximum, minimum, select
from opgauge_iree.kernels.blocks import field_offset
from opgauge_iree.plan import Plan, Slot

_LARGEST_FLOAT16 = 65504
_LARGEST_FLOAT8 = 448
_ROUNDER = 1.5 * 2**23  # A sum with this is rounded to a whole number, which its low bits then hold.
_ROUNDER_BITS = 0x4B400000

Part = Sequence[Value]  # the strips that share a scale
Choice = Callable[[Value, Value], Value]


def quantize_blocks(plan: Plan, x: Slot, blocks: Slot, *, format: str) -> None:
    count = x.size // BLOCK_FORMATS[format].size  # Rows are whole blocks, so together they make one long row.
    grid = plan.grid(count, _lanes(format), 3 * x.size)
    plan.launch(_quantize_blocks, grid, x, blocks, count, format=format, keep_subnormals=True)


def _lanes(format: str) -> int:
    """The shortest distance between two values whose codes share a byte."""
    return 8 if format == "nvfp4" else 16


def _quantize_blocks(task: Task, x: Buffer, blocks: Buffer, count: Value, *, format: str) -> None:
    layout = BLOCK_FORMATS[format]
    task.lanes = _lanes(format)
    for number in task.items(count):
        for strip in task.strips(constant(task.lanes, INDEX)):
            values = [strip.load(x + number * layout.size + at) for at in range(0, layout.size, task.lanes)]
            _ENCODERS[format](_Block(task, strip, format, values, blocks + number * layout.record.itemsize))


@dataclass(frozen=True)
class _Block:
    """One block's values, and the memory of its fields."""

    task: Task
    strip: Strip
    format: str
    values: Part
    start: Buffer

    def parts(self, size: int) -> list[Part]:
        count = size // self.task.lanes
        return [self.values[at : at + count] for at in range(0, len(self.values), count)]

    def choose(self, choice: Choice, parts: Sequence[Part]) -> Sequence[Value]:
        """The one value of each part that `choice` prefers to all the others. It is uniform."""
        own = [functools.reduce(choice, part) for part in parts]
        return self.task.reduce(own, lambda a, b: [*map(choice, a, b)])

    def largest_magnitudes(self, size: int) -> Sequence[Value]:
        return self.choose(maximum, [[*map(abs, part)] for part in self.parts(size)])

    def write_bytes(self, field: str, values: Sequence[Value]) -> None:
        for i, value in enumerate(values):
            self.task.write(self.start + (field_offset(self.format, field) + i), value)

    def write_float16(self, field: str, value: Value) -> Value:
        """Returns the value as it is stored."""
        formats = self.start.formats
        stored = formats.narrow(_clamp(value, -_LARGEST_FLOAT16, _LARGEST_FLOAT16), "float16")
        self.write_bytes(field, [stored.to("i32"), stored.to("i32") >> 8])
        return formats.widen(stored, "float16")

    def write_codes(self, field: str, codes: Sequence[Value], span: int, bits: int) -> None:
        """Each `span` bytes take `span` codes in their lowest bits, the next `span` in the bits above, and so on."""
        lanes = self.task.lanes
        apart = span // lanes
        per_byte = 8 // bits
        for i in range(len(codes) // per_byte):
            sharing = codes[i // apart * apart * per_byte + i % apart :: apart][:per_byte]
            packed = functools.reduce(operator.or_, [code << bits * place for place, code in enumerate(sharing)])
            self.strip.store(self.start + (field_offset(self.format, field) + i * lanes), packed)


def _clamp(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, low), high)


def _rounded(x: Value) -> Value:
    return (x + _ROUNDER).bitcast("i32") - _ROUNDER_BITS


def _farther_from_zero(a: Value, b: Value) -> Value:
    return select(abs(a) > abs(b), a, b)


def _in_steps(values: Part, scale: Value) -> list[Value]:
    """The values in units of the scale, or 0 if that is 0."""
    reciprocal = select(scale.equals(0), 0, 1 / scale)
    return [value * reciprocal for value in values]


def _codes(values: Part, scale: Value, low: int, high: int) -> list[Value]:
    return [_rounded(_clamp(steps, low, high)) for steps in _in_steps(values, scale)]


def _float4(x: Value) -> Value:
    """The codes 0 to 7 mean 0, ½, 1, 1½, 2, 3, 4 and 6. They lie on three lines, of which the lowest applies."""
    size = abs(x)
    code = functools.reduce(minimum, [size + 2, size * 0.5 + 4], size * 2)
    return _rounded(minimum(code, 7)) | (x.bitcast("i32") >> 31 << 3)


def _q8_0(block: _Block) -> None:
    [largest] = block.largest_magnitudes(32)
    scale = block.write_float16("scale", largest * (1 / 127))
    block.write_codes("codes", _codes(block.values, scale, -127, 127), span=32, bits=8)


def _q4_0(block: _Block) -> None:
    """The extreme gets the code −8, which has no positive twin."""
    [extreme] = block.choose(_farther_from_zero, [block.values])
    scale = block.write_float16("scale", extreme * (1 / -8))
    block.write_codes("codes", [code + 8 for code in _codes(block.values, scale, -8, 7)], span=16, bits=4)


def _q4_k(block: _Block) -> None:
    def share(field: str, wanted: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Write one unit for all the parts. Returns each part's 6-bit factor, and its product with the unit."""
        unit = block.write_float16(field, functools.reduce(maximum, wanted) * (1 / 63))
        factors = _codes(wanted, unit, 0, 63)
        return factors, [factor.to("f32", signed=True) * unit for factor in factors]

    parts = block.parts(32)
    depths = [-minimum(lowest, 0) for lowest in block.choose(minimum, parts)]
    steps = [(highest + depth) * (1 / 15) for highest, depth in zip(block.choose(maximum, parts), depths, strict=True)]
    of_scale, scales = share("scale", steps)
    of_offset, offsets = share("offset", depths)
    own = [factors[i] | (factors[i + 4] >> 4 << 6) for factors in (of_scale, of_offset) for i in range(4)]
    shared = [(of_scale[i] & 15) | (of_offset[i] << 4) for i in range(4, 8)]
    block.write_bytes("factors", own + shared)
    codes = []
    for part, scale, offset in zip(parts, scales, offsets, strict=True):
        codes += _codes([value + offset for value in part], scale, 0, 15)
    block.write_codes("codes", codes, span=32, bits=4)


def _q6_k(block: _Block) -> None:
    parts = block.parts(16)
    steps = [extreme * (1 / -32) for extreme in block.choose(_farther_from_zero, parts)]
    unit = block.write_float16("scale", functools.reduce(_farther_from_zero, steps) * (1 / -128))
    factors = _codes(steps, unit, -128, 127)
    block.write_bytes("factors", factors)
    codes = []
    for part, factor in zip(parts, factors, strict=True):
        codes += [code + 32 for code in _codes(part, factor.to("f32", signed=True) * unit, -32, 31)]
    block.write_codes("low", [code & 15 for code in codes], span=64, bits=4)
    block.write_codes("high", [code >> 4 for code in codes], span=32, bits=2)


def _mxfp4(block: _Block) -> None:
    """By OCP's rule, the largest magnitude lands between 4 and 8, and is cut off at 6."""
    [largest] = block.largest_magnitudes(32)
    exponent = maximum((largest.bitcast("i32") >> 23) - 2, 0)
    block.write_bytes("scale", [exponent])
    reciprocal = ((2 * 127 - exponent) << 23).bitcast("f32")
    block.write_codes("codes", [_float4(value * reciprocal) for value in block.values], span=16, bits=4)


def _nvfp4(block: _Block) -> None:
    """A float8 has the bits of a float16 that is 2^8 times smaller, without the last 7."""
    formats = block.start.formats
    scales = []
    codes = []
    for part, largest in zip(block.parts(16), block.largest_magnitudes(16), strict=True):
        shifted = formats.narrow(minimum(largest * (1 / 6), _LARGEST_FLOAT8) * 2.0**-8, "float16")
        scales.append((shifted.to("i32") + 64) >> 7)
        scale = formats.widen((scales[-1] << 7).to("i16"), "float16") * 2.0**8
        codes += [_float4(steps) for steps in _in_steps(part, scale)]
    block.write_bytes("unsigned_scales", scales)
    block.write_codes("codes", codes, span=8, bits=4)


_ENCODERS: dict[str, Callable[[_Block], None]] = {
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q4_k": _q4_k,
    "q6_k": _q6_k,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}

"""A quantized product with a row or two, on a processor that multiplies pairs of 16-bit integers.

Each weight is used once, so turning it into a float would be most of the work. Instead each run of x becomes whole
numbers with one scale. They have two parts and 27 bits in all, so the largest of a run loses nothing, and no other
moves by more than an eighth of that one's rounding error. The level `int8` leaves out the low part.
"""

import math
from dataclasses import dataclass

from opgauge import BLOCK_FORMATS
from opgauge_iree.ir.control import Variable, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.runs import RUN, Run, runs
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, concatenate, constant, maximum, select, shuffle
from opgauge_iree.kernels.blocks import Weights, decode, decode_part
from opgauge_iree.plan import Plan, Slot
from opgauge_iree.records import record

MOST_ROWS = 2
_HIGH_BITS = 13  # so that four products with a code in the upper byte fit in 31 bits
_LOW_BITS = 14
_WORDS = RUN // 4  # Each has four codes.
_ROUNDING = 1.5 * 2**23  # A float32 beside it is a whole number, which its low bits hold.
_USUAL = 2.0**60  # A run whose largest is above this, or below its reciprocal, is multiplied as floats.
_BYTES_AHEAD = 1024


@dataclass(frozen=True)
class Activations:
    floats: Buffer
    parts: Buffer  # For each run: the high parts of its even elements, those of its odd ones, and then the low parts.
    scales: Buffer
    sums: Buffer


def plan_fixed_point(plan: Plan, x: Slot, blocks: Slot, y: Slot, format: str) -> None:
    """x and y are float32."""
    (n, row_bytes), count = blocks.shape, x.size // RUN
    m = y.size // n
    scales, sums = (plan.scratch("float32", count) for _ in range(2))
    activations = record(Activations, floats=x, parts=plan.scratch("int32", x.size), scales=scales, sums=sums)
    plan.launch(_to_fixed_point, plan.grid(count, RUN, x.size), activations, count)
    grid = plan.grid(n, RUN, n * x.size // 2)
    plan.launch(
        _multiply,
        grid,
        activations,
        blocks,
        y,
        m,
        n,
        count // m,
        row_bytes,
        format=format,
        has_low="int8" not in plan.precision,
    )


def _to_fixed_point(task: Task, x: Activations, count: Value) -> None:
    for number, run in runs(task, count):
        values = run.strip.load(x.floats + number * RUN)
        [largest] = task.reduce([abs(values).bitcast("i32")], lambda a, b: [maximum(a[0], b[0])])
        power = (largest & 0x7F800000).bitcast("f32")  # Each value is below twice this.
        is_usual = (power < _USUAL) & (power > 1 / _USUAL)
        unit = select(is_usual, power, 1) * 2.0 ** (1 - _HIGH_BITS)
        scaled = values * (1 / unit)
        high = task.as_written(scaled + _ROUNDING)
        low = (scaled - task.as_written(high - _ROUNDING)) * 2.0**_LOW_BITS + _ROUNDING
        for i, part in enumerate((high, low)):
            short = part.bitcast("i32").to("i16")
            words = shuffle(short, short, [*range(0, RUN, 2), *range(1, RUN, 2)]).bitcast("i32")
            task.write(x.parts + (number * RUN + i * 2 * _WORDS), words)
        task.write(x.scales + number, select(is_usual | largest.equals(0), unit / 256, math.nan))
        task.write(x.sums + number, task.sum(values))


def _multiply(
    task: Task,
    x: Activations,
    blocks: Buffer,
    y: Buffer,
    m: Value,
    n: Value,
    count: Value,
    row_bytes: Value,
    *,
    format: str,
    has_low: bool,
) -> None:
    """Each row of x has `count` runs."""
    layout = BLOCK_FORMATS[format]
    per_block = layout.size // RUN
    for column, run in runs(task, n):
        weights = blocks + column * row_bytes
        for row in loop(0, m):
            total = Variable(constant(0, "f32", _WORDS))
            offsets = Variable(constant(0, "f32"))
            for number in loop(0, count // per_block):
                block = weights + number * layout.record.itemsize
                for line in range(0, layout.record.itemsize, 64):
                    task.prefetch(block + (line + _BYTES_AHEAD))
                for part in range(per_block):
                    decoded = decode_part(run, format, block, part)
                    place = row * count + number * per_block + part
                    total += _product(task, decoded, x, place, has_low)
                    if decoded.offset is not None:
                        offsets += decoded.offset * task.read(x.sums + place)
            result = Variable(task.sum(total) - offsets)
            with when(~is_finite(result)):
                result.set(_in_floats(run, format, weights, x.floats + row * count * RUN, count))
            task.write(y + (row * n + column), result)


def _product(task: Task, weights: Weights, x: Activations, run: Value, has_low: bool) -> Value:
    """Each lane has the sum for four weights, without their offset."""
    pairs = weights.codes.bitcast("i16")
    even, odd = (codes.bitcast("i32") for codes in (pairs << 8, pairs & 0xFF00))

    def times(part: Buffer) -> Value:
        return (task.multiply_pairs(even, part) + task.multiply_pairs(odd, part + _WORDS)).to("f32", signed=True)

    sums = times(x.parts + run * RUN)
    if has_low:
        sums += times(x.parts + (run * RUN + 2 * _WORDS)) * 2.0**-_LOW_BITS
    sums *= task.read(x.scales + run)
    if weights.factors:
        return sums * weights.factors[0] * weights.factors[1]
    return sums * concatenate([scale.splat(_WORDS // len(weights.scales)) for scale in weights.scales])


def _in_floats(run: Run, format: str, weights: Buffer, x: Buffer, count: Value) -> Value:
    """In the widest floats, so that nothing overflows on the way."""
    task = run.task
    total = Variable(task.varying(0, task.widest))
    for number in loop(0, count):
        values = decode(run, format, weights, number).values()
        total += values.to(task.widest) * run.strip.load(x + number * RUN).to(task.widest)
    return task.sum(total).to("f32")

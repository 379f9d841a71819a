"""Turns each run of x into whole numbers with one scale.

By default they have two parts and 27 bits in all, so the largest of a run loses nothing, and no other moves by more
than an eighth of that one's rounding error. At the level `int8` they are bytes, as in ggml.

A run that is too large or too small for that gets a scale of NaN, so that its products are made again in floats.
"""

import math
from dataclasses import dataclass

from opgauge_iree.ir.runs import HALF_RUN, RUN, runs
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, from_elements, maximum, select, shuffle
from opgauge_iree.kernels.blocks import DECODERS
from opgauge_iree.plan import Plan, Slot
from opgauge_iree.records import Record, record

WORDS = RUN // 4  # Each has four codes.
LOW_BITS = 14
_HIGH_BITS = 13  # so that four products with a code in the upper byte fit in 31 bits
LARGEST_BYTE = 127
_ROUNDING = 1.5 * 2**23  # A float32 beside it is a whole number, which its low bits hold.
_USUAL = 2.0**60  # The largest of a usual run lies between this and its reciprocal.


@dataclass(frozen=True)
class Activations:
    """Each buffer has the runs of all rows, one after another."""

    floats: Buffer
    # In two parts, a run has the high parts of its even elements, those of its odd ones, and then the low parts.
    words: Buffer
    scales: Buffer
    sums: Buffer  # They meet the weights' offsets.
    # Only for bytes: what `lift_of` adds to the products of each word, and to those of each half and the whole run.
    word_excess: Buffer
    excess: Buffer


def lift_of(format: str) -> int | None:
    """What makes the codes unsigned, as one side of x86's product of bytes must be. None if its sums would overflow."""
    decoder = DECODERS[format]
    return -decoder.lowest if decoder.highest - decoder.lowest < 128 else None


def plan_activations(plan: Plan, x: Slot, format: str, in_bytes: bool) -> Record:
    count = x.size // RUN
    activations = record(
        Activations,
        floats=x,
        words=plan.scratch("int32", count * (WORDS if in_bytes else RUN)),
        scales=plan.scratch("float32", count + WORDS),  # A last vector of them may reach past the end.
        sums=plan.scratch("float32", count),
        word_excess=plan.scratch("int32", count * WORDS * in_bytes),
        excess=plan.scratch("int32", count * 4 * in_bytes),
    )
    grid = plan.grid(count, RUN, x.size)
    if in_bytes:
        plan.launch(_to_bytes, grid, activations, count, lift_of(format) or 0)
    else:
        plan.launch(_to_two_parts, grid, activations, count)
    return activations


def _largest(task: Task, values: Value) -> tuple[Value, Value]:
    """The largest size, or 1 where that is not usual; and whether whole numbers can stand for these values."""
    [bits] = task.reduce([abs(values).bitcast("i32")], lambda a, b: [maximum(a[0], b[0])])
    largest = bits.bitcast("f32")
    is_usual = (largest < _USUAL) & (largest > 1 / _USUAL)
    return select(is_usual, largest, 1), is_usual | bits.equals(0)


def _to_two_parts(task: Task, x: Activations, count: Value) -> None:
    for number, run in runs(task, count):
        values = run.strip.load(x.floats + number * RUN)
        largest, fits = _largest(task, values)
        power = (largest.bitcast("i32") & 0x7F800000).bitcast("f32")  # Each value is below twice this.
        unit = power * 2.0 ** (1 - _HIGH_BITS)
        scaled = values * (1 / unit)
        high = task.as_written(scaled + _ROUNDING)
        low = (scaled - task.as_written(high - _ROUNDING)) * 2.0**LOW_BITS + _ROUNDING
        for i, part in enumerate((high, low)):
            short = part.bitcast("i32").to("i16")
            words = shuffle(short, short, [*range(0, RUN, 2), *range(1, RUN, 2)]).bitcast("i32")
            task.write(x.words + (number * RUN + i * 2 * WORDS), words)
        task.write(x.scales + number, select(fits, unit / 256, math.nan))
        task.write(x.sums + number, task.sum(values))


def _to_bytes(task: Task, x: Activations, count: Value, lift: Value) -> None:
    for number, run in runs(task, count):
        values = run.strip.load(x.floats + number * RUN)
        largest, fits = _largest(task, values)
        codes = (values * (LARGEST_BYTE / largest) + _ROUNDING).bitcast("i32") << 24
        codes = codes.shift_right_signed(24)
        words = codes.to("i8").bitcast("i32")
        by_word = sum(((words << shift).shift_right_signed(24) for shift in (8, 16, 24)), words.shift_right_signed(24))
        first, second = (task.sum(by_word.part(at // 4, HALF_RUN // 4)) for at in (0, HALF_RUN))
        scale = select(fits, largest / LARGEST_BYTE, math.nan)
        task.write(x.words + number * WORDS, words)
        task.write(x.scales + number, scale)
        task.write(x.sums + number, scale * (first + second).to("f32", signed=True))
        task.write(x.word_excess + number * WORDS, by_word * lift.to("i32"))
        task.write(x.excess + number * 4, from_elements([first, second, first + second, first]) * lift.to("i32"))

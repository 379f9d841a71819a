"""Rotary position embedding. The lanes compute the sines of their pairs once, then turn those pairs in many heads."""

import numpy as np

from opgauge_iree.ir.angles import cosine_and_sine, in_ticks
from opgauge_iree.ir.control import branches, loop, when
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.values import Value, select
from opgauge_iree.plan import Plan, Slot

_AHEAD = 512  # how many elements ahead to prefetch


def rope(plan: Plan, x: Slot, positions: Slot, y: Slot, *, base: float, rotary: int, interleaved: bool) -> None:
    if not x.size:
        return
    tokens, heads, d = x.shape
    frequencies = base ** (-np.arange(0, rotary, 2) / max(rotary, 1))
    if interleaved:  # A lane has one component. The first of a pair subtracts its sine, so its angle is negated.
        frequencies = np.outer(frequencies, [-1, 1]).ravel()
    ticks, fractions = map(plan.constant, in_ticks(frequencies))
    group = max(plan.piece // d, 1)  # of heads, in one item of work
    grid = plan.grid(tokens * -(-heads // group), max(len(frequencies), d - rotary), 2 * x.size)
    sizes = (tokens, heads, group, d, rotary, int(interleaved))
    plan.launch(_rope, grid, x, positions, y, ticks, fractions, *sizes, keep_subnormals=True)


def _rope(
    task: Task,
    x: Buffer,
    positions: Buffer,
    y: Buffer,
    ticks: Buffer,
    fractions: Buffer,
    tokens: Value,
    heads: Value,
    group: Value,
    d: Value,
    rotary: Value,
    interleaved: Value,
) -> None:
    def load(strip: Strip, place: Value) -> Value:
        for buffer in (x, y):
            task.prefetch(buffer + (place + strip.start + _AHEAD))
        return strip.load(x + place)

    task.lanes = task.most_lanes  # A usual head is then one strip, so memory is met in order.
    half = rotary // 2
    for token, start, stop in task.pieces(tokens, heads, group):
        places = ((token * heads + start) * d, (token * heads + stop) * d)  # where these heads start and end
        position = task.read(positions + token)
        for strip in task.covering(select(interleaved > 0, rotary, half)):
            cosine, sine = cosine_and_sine(strip.load(ticks), strip.load(fractions), position)
            for is_interleaved in branches(interleaved > 0):
                for head in loop(*places, d):
                    first = load(strip, head)
                    if is_interleaved:
                        strip.store(y + head, first * cosine + strip.load_swapped(x + head) * sine)
                    else:
                        second = load(strip, head + half)
                        strip.store(y + head, first * cosine - second * sine)
                        strip.store(y + head + half, second * cosine + first * sine)
        with when(rotary < d):
            for head in loop(*places, d):
                for strip in task.covering(d - rotary):
                    strip.store(y + head + rotary, load(strip, head + rotary))

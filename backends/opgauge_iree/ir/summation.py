"""Sums whose error doesn't grow with their length."""

from collections.abc import Iterator, Sequence

from opgauge_iree.ir.control import Variable, assign, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Task
from opgauge_iree.ir.values import Value, constant, select

BLOCK_STEPS = 512  # additions in one lane, which leave 15 bits even if every one rounds the same way


def add_exactly(task: Task, a: Value, b: Value) -> tuple[Value, Value]:
    """Knuth's two-sum, which needs no comparison. Beside the largest float, the error may come out as NaN."""
    keep = task.as_written
    total = keep(a + b)
    b_part = keep(total - a)
    return total, keep(a - keep(total - b_part)) + keep(b - b_part)


def set_aside(task: Task, total: Value, part: Value) -> tuple[Value, Value]:
    """Move `part` into `total`. Gives the new total, and what didn't fit in it."""
    rounded, error = add_exactly(task, total, part)
    return rounded, select(is_finite(error), error, 0)


def in_blocks(task: Task, sums: Sequence[Variable], length: Value, size: int) -> Iterator[tuple[Value, Value]]:
    """The start and stop of each block of a range, for a body that adds to `sums`.

    A float32 sum rounds away more of each term as it grows, and after 2^24 equal terms it stops growing. So the sums
    are set aside between blocks, and are whole again after the last.
    """
    whole = length - length % size
    yield whole, length  # which is all of a usual range
    with when(whole > 0):
        totals = [Variable(constant(0, part.element, part.lanes)) for part in sums]
        for start in loop(0, whole, size):
            for total, part in zip(totals, sums, strict=True):
                assign([total, part], set_aside(task, total, part))
            yield start, start + size
        for total, part in zip(totals, sums, strict=True):
            part.set(part + total)

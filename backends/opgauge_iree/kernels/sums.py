"""Error-free addition, and Sum2."""

from collections.abc import Sequence

from opgauge_iree.ir.control import Variable, assign
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, ceil_div, select
from opgauge_iree.plan import Plan, Slot


def two_sum(plan: Plan, a: Slot, b: Slot, total: Slot, error: Slot) -> None:
    plan.launch(_two_sums, plan.elementwise_grid(1, a.size, cost=2), a, b, total, error, 1, a.size)


def compensated_sum(plan: Plan, x: Slot, total: Slot) -> None:
    rows, n = total.size, x.shape[-1]
    if (piece := plan.row_piece(rows, n)) < n:
        # Each piece leaves its sum and its error, and those are then summed like any other row.
        pieces = -(-n // piece)
        partial = plan.scratch(x.dtype, rows * pieces * 2)
        plan.launch(_sum_pieces, plan.grid(rows * pieces, piece, x.size), x, partial, rows, n, piece)
        x, n = partial, pieces * 2
    plan.launch(_sum_rows, plan.grid(rows, n, rows * (n + 64)), x, total, rows, n)


def _add_exactly(task: Task, a: Value, b: Value) -> tuple[Value, Value]:
    """Knuth's two-sum, which needs no comparison."""
    keep = task.as_written
    total = keep(a + b)
    b_part = keep(total - a)
    return total, keep(a - keep(total - b_part)) + keep(b - b_part)


def _two_sums(task: Task, a: Buffer, b: Buffer, total: Buffer, error: Buffer, rows: Value, n: Value) -> None:
    task.use_registers(2, a.itemsize)
    for _, strip in task.elements(rows, n):
        for buffer, value in zip((total, error), _add_exactly(task, strip.load(a), strip.load(b)), strict=True):
            strip.store(buffer, value)


def _sum2(task: Task, x: Buffer, start: Value | int, stop: Value) -> tuple[Value, Value]:
    def merge(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        total, error = _add_exactly(task, left[0], right[0])
        return [total, left[1] + right[1] + error]

    total, errors = (Variable(task.varying(0, x.element)) for _ in range(2))
    for strip in task.strips(stop, start):
        rounded, error = _add_exactly(task, total, strip.load(x))
        assign([total, errors], [rounded, errors + error])
    whole, correction = task.reduce([total, errors], merge)
    return whole, select(is_finite(whole), correction, 0)  # an infinite sum has a NaN for its error


def _sum_rows(task: Task, x: Buffer, totals: Buffer, rows: Value, n: Value) -> None:
    task.use_registers(4, x.itemsize)
    for row in task.rows(rows, n):
        total, error = _sum2(task, x + row * n, 0, n)
        task.write(totals + row, total + error)


def _sum_pieces(task: Task, x: Buffer, partial: Buffer, rows: Value, n: Value, piece: Value) -> None:
    task.use_registers(4, x.itemsize)
    for row, start, stop in task.pieces(rows, n, piece):
        for i, value in enumerate(_sum2(task, x + row * n, start, stop)):
            task.write(partial + ((row * ceil_div(n, piece) + start // piece) * 2 + i), value)

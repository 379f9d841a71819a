"""Error-free addition, and Sum2."""

from collections.abc import Callable, Sequence

from opgauge_iree.ir.control import Variable, assign, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.summation import add_exactly, set_aside
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, ceil_div, select
from opgauge_iree.plan import Plan, Slot

_HEADROOM = 2.0**64  # more than any row has terms

_Add = Callable[[Task, Value, Value], tuple[Value, Value]]


def two_sum(plan: Plan, a: Slot, b: Slot, total: Slot, error: Slot) -> None:
    plan.launch(
        _two_sums, plan.elementwise_grid(1, a.size, cost=2), a, b, total, error, 1, a.size, keep_subnormals=True
    )


def compensated_sum(plan: Plan, x: Slot, total: Slot) -> None:
    rows, n = total.size, x.shape[-1]
    partial, terms = None, n
    if (piece := plan.row_piece(rows, n)) < n:
        # Each piece leaves its sum and its error, and those are then summed like any other row.
        pieces = -(-n // piece)
        terms = 2 * pieces
        partial = plan.scratch(x.dtype, rows * terms)
        grid = plan.grid(rows * pieces, piece, x.size)
        plan.launch(_sum_pieces, grid, x, partial, rows, n, piece, keep_subnormals=True)
    grid = plan.grid(rows, terms, rows * (terms + 64))
    plan.launch(_sum_rows, grid, x, partial, total, rows, n, terms, keep_subnormals=True)


def _two_sums(task: Task, a: Buffer, b: Buffer, total: Buffer, error: Buffer, rows: Value, n: Value) -> None:
    """Dekker's form. Knuth's saves the comparison, but can overflow on the way to a finite result."""
    task.use_registers(2, a.itemsize)
    for _, strip in task.elements(rows, n):
        left, right = strip.load(a), strip.load(b)
        is_left_larger = abs(left) >= abs(right)
        larger, smaller = select(is_left_larger, left, right), select(is_left_larger, right, left)
        rounded = task.as_written(left + right)
        strip.store(total, rounded)
        strip.store(error, smaller - task.as_written(rounded - larger))


def _merge_lanes(task: Task, total: Value, errors: Value, add: _Add) -> Sequence[Value]:
    def merge(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        rounded, error = add(task, left[0], right[0])
        return [rounded, left[1] + right[1] + error]

    return task.reduce([total, errors], merge)


def _sum2(task: Task, x: Buffer, start: Value | int, stop: Value) -> Sequence[Value]:
    """The sum and its error. If anything overflowed, one of them isn't finite."""
    total, errors = (Variable(task.varying(0, x.element)) for _ in range(2))
    for strip in task.strips(stop, start):
        rounded, error = add_exactly(task, total, strip.load(x))
        assign([total, errors], [rounded, errors + error])
    return _merge_lanes(task, total, errors, add_exactly)


def _sum_without_overflow(task: Task, x: Buffer, n: Value) -> Value:
    """The large terms are scaled down. The small ones would not survive that, so they are summed apart."""

    def sum_of(term: Callable[[Value], Value]) -> Value:
        total, errors = (Variable(task.varying(0, x.element)) for _ in range(2))
        for strip in task.strips(n):
            rounded, error = set_aside(task, total, task.as_written(term(strip.load(x))))
            assign([total, errors], set_aside(task, rounded, task.as_written(errors + error)))
        whole, correction = _merge_lanes(task, total, errors, set_aside)
        return task.as_written(whole + correction)

    large = sum_of(lambda value: select(abs(value) >= 1, value * (1 / _HEADROOM), 0))
    return large * _HEADROOM + sum_of(lambda value: select(abs(value) >= 1, 0, value))


def _sum_rows(
    task: Task, x: Buffer, partial: Buffer | None, totals: Buffer, rows: Value, n: Value, terms: Value
) -> None:
    """Each row has that many `terms`: its own elements, or what its pieces left in `partial`."""
    task.use_registers(4, x.itemsize)
    for row in task.rows(rows, terms):
        rounded, error = _sum2(task, (partial or x) + row * terms, 0, terms)
        total = Variable(rounded + error)
        with when(task.anywhere(~is_finite(total))), task.compactly():
            total.set(select(is_finite(total), total, _sum_without_overflow(task, x + row * n, n)))
        task.write(totals + row, total)


def _sum_pieces(task: Task, x: Buffer, partial: Buffer, rows: Value, n: Value, piece: Value) -> None:
    task.use_registers(4, x.itemsize)
    for row, start, stop in task.pieces(rows, n, piece):
        for i, value in enumerate(_sum2(task, x + row * n, start, stop)):
            task.write(partial + ((row * ceil_div(n, piece) + start // piece) * 2 + i), value)

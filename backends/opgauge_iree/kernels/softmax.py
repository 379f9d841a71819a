"""Softmax and its logarithm: one pass for the maximum, one for the sum, and one for the result.

A long row is cut into pieces, so that many tasks can share it. A first launch finds each piece's own maximum and sum,
and a second merges them and writes the result.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from opgauge_iree.ir.control import Variable
from opgauge_iree.ir.exponential import exp_minus
from opgauge_iree.ir.functions import log
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import Value, ceil_div, maximum
from opgauge_iree.kernels.axis import Axis, Step, Walk, walk_over, walks
from opgauge_iree.plan import Plan, Slot

_FEW_ROWS = 8  # With more, a CPU does better to keep each row in its cache until it is done.
_MOST_PIECES = 1024  # of one row, since each piece merges the sums of all
_LOWEST = -(2 - 2**-23) * 2.0**127


def softmax(plan: Plan, x: Slot, y: Slot, *, axis: int) -> None:
    along = Axis(plan, x, axis, cost=4)
    if piece := _piece(plan, x, along):
        memo = None
        if plan.remembers:
            memo = y if y.dtype == "float32" else plan.scratch("float32", x.size)
        _plan_pieces(plan, _softmax_of_pieces, x, y, memo, x.shape[axis], piece)
    else:
        plan.launch(_softmax, along.grid, x, y, along.memo(), *along.arguments)


def log_softmax(plan: Plan, x: Slot, y: Slot, *, axis: int) -> None:
    along = Axis(plan, x, axis, cost=4)
    if piece := _piece(plan, x, along):
        _plan_pieces(plan, _log_softmax_of_pieces, x, y, None, x.shape[axis], piece)
    else:
        plan.launch(_log_softmax, along.grid, x, y, *along.arguments)


def _piece(plan: Plan, x: Slot, along: Axis) -> int | None:
    """The length of a piece, if rows should be cut."""
    if not along.rows or (plan.remembers and along.rows >= _FEW_ROWS):
        return None
    n = x.size // along.rows
    longest = plan.row_piece(along.rows, n)
    return max(longest // 4, -(-n // _MOST_PIECES)) if n > longest else None


def _plan_pieces(
    plan: Plan, finish: Callable[..., None], x: Slot, y: Slot, memo: Slot | None, n: int, piece: int
) -> None:
    rows = x.size // n
    count = rows * -(-n // piece)
    maxima, sums = (plan.scratch("float32", count) for _ in range(2))
    grid = plan.grid(count, piece, 4 * x.size)
    for kernel in (_sum_pieces, finish):
        plan.launch(kernel, grid, x, y, memo, maxima, sums, rows, n, piece)


def _largest(task: Task, walk: Walk, x: Buffer) -> Value:
    """It may miss a NaN, which then reaches the sum through its own term."""
    largest = Variable(task.varying(-math.inf))
    for step in walk.once():
        largest.set(maximum(walk.keep(step, step.load(x), -math.inf), largest))
    return walk.reduce(largest, maximum)


def _term(task: Task, step: Step, x: Buffer, largest: Value) -> Value:
    return exp_minus(task, largest - step.load(x))


def _sum(task: Task, walk: Walk, x: Buffer, y: Buffer, largest: Value, memo: Buffer | None) -> Value:
    """This pass is all arithmetic, so it also fetches what the next two need."""
    total = Variable(task.varying(0))
    for step in walk.adding_to(total):
        task.prefetch(step.place(y))
        task.prefetch(step.place(x, upcoming=True))
        total += walk.keep(step, term := _term(task, step, x, largest), 0)
        if memo:
            step.remember(memo, term)
    return walk.reduce(total, operator.add)


def _term_again(task: Task, step: Step, x: Buffer, largest: Value, memo: Buffer | None) -> Value:
    return step.recall(memo) if memo else _term(task, step, x, largest)


def _write_log_softmax(task: Task, walk: Walk, x: Buffer, y: Buffer, largest: Value, total: Value) -> None:
    logarithm = log(total)
    for step in walk.covering():
        step.store(y, task.as_written(step.load(x) - largest) - logarithm)


def _softmax(task: Task, x: Buffer, y: Buffer, room: Buffer | None, *axis: Any) -> None:
    for walk in walks(task, *axis):
        largest, memo = _largest(task, walk, x), None if walk.is_short else room
        factor = 1 / _sum(task, walk, x, y, largest, memo)
        for step in walk.covering():
            step.store(y, _term_again(task, step, x, largest, memo) * factor)


def _log_softmax(task: Task, x: Buffer, y: Buffer, *axis: Any) -> None:
    for walk in walks(task, *axis):
        largest = _largest(task, walk, x)
        _write_log_softmax(task, walk, x, y, largest, _sum(task, walk, x, y, largest, None))


def _pieces(task: Task, rows: Value, n: Value, piece: Value) -> Iterator[tuple[Value, Walk, Walk]]:
    """This task's pieces. Each has its number, a walk over its elements, and one over the numbers of its row."""
    per_row = ceil_div(n, piece)
    for row, start, stop in task.pieces(rows, n, piece):
        elements = walk_over(task, row * n + start, stop - start)
        yield row * per_row + start // piece, elements, walk_over(task, row * per_row, per_row)


def _sum_pieces(
    task: Task, x: Buffer, y: Buffer, memo: Buffer | None, maxima: Buffer, sums: Buffer, *sizes: Value
) -> None:
    for number, walk, _ in _pieces(task, *sizes):
        largest = _largest(task, walk, x)
        task.write(maxima + number, largest)
        # A piece may be all −∞ while its row isn't. Its terms are then 0, and not NaN.
        task.write(sums + number, _sum(task, walk, x, memo or y, maximum(largest, _LOWEST), memo))


def _merge(task: Task, walk: Walk, maxima: Buffer, sums: Buffer) -> tuple[Value, Value]:
    """A row's maximum and sum, from those of its pieces."""
    largest = _largest(task, walk, maxima)
    total = Variable(task.varying(0))
    for step in walk.once():
        total += walk.keep(step, _term(task, step, maxima, largest) * step.load(sums), 0)
    return largest, walk.reduce(total, operator.add)


def _softmax_of_pieces(
    task: Task, x: Buffer, y: Buffer, memo: Buffer | None, maxima: Buffer, sums: Buffer, *sizes: Value
) -> None:
    for number, walk, whole_row in _pieces(task, *sizes):
        largest, total = _merge(task, whole_row, maxima, sums)
        # The terms in the memo were measured from the piece's own maximum.
        factor = (exp_minus(task, largest - task.read(maxima + number)) if memo else 1) / total
        for step in walk.once():  # since the memo may be y itself
            step.store(y, _term_again(task, step, x, largest, memo) * factor)


def _log_softmax_of_pieces(
    task: Task, x: Buffer, y: Buffer, memo: None, maxima: Buffer, sums: Buffer, *sizes: Value
) -> None:
    for _, walk, whole_row in _pieces(task, *sizes):
        _write_log_softmax(task, walk, x, y, *_merge(task, whole_row, maxima, sums))

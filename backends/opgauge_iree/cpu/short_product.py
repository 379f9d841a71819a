"""The CPU's matrix product for a few rows.

Each element of b is then used so seldom that staging it would cost more than the arithmetic. So b streams by in its
own order, a few rows at a time, and the sums wait in the cache.
"""

from collections.abc import Iterator

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.slow_paths import BLOCK_DEPTH, Vectors, mend_row, set_sums_aside
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import Variable, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Buffer, Strip
from opgauge_iree.ir.values import INDEX, Value, constant, select
from opgauge_iree.kernels.matmul import pair_of
from opgauge_iree.kernels.overflow import may_overflow

MOST_ROWS = 6
MOST_SUMS = 4096  # of one task, so that they stay in the L1 cache
ROOM = 2 * MOST_SUMS  # for a task's sums, and for what it sets aside of long ones
_DEPTH = 8
_WORTH_ALIGNING = 512  # columns


def multiply(
    task: CpuTask,
    a_stack: Buffer,
    b_stack: Buffer,
    y: Buffer,
    pairs: Buffer,
    sums: Buffer,
    count: Value,
    m: Value,
    k: Value,
    n: Value,
    a_stride: Value,
    b_stride: Value,
    piece: Value,
) -> None:
    sums += task.id * ROOM
    totals = sums + MOST_SUMS
    for matrix, start, stop in task.pieces(count, n, piece):
        a, b = pair_of(task, pairs, matrix, a_stack, b_stack, m * k, k * n)
        width, whole = stop - start, k - k % _DEPTH
        for strip in task.strips(m * piece):
            strip.store(sums, task.varying(0))
        for begin, end, depth in ((0, whole, _DEPTH), (whole, k, 1)):
            for first in loop(begin, end, depth):
                for row in loop(0, m):
                    factors = [task.read(a + (row * a_stride + first + i)) for i in range(depth)]
                    for strip in _strips(task, b + start, b_stride, width):
                        total = strip.load(sums + row * piece)
                        for i, factor in enumerate(factors):
                            total += factor * strip.load(b + ((first + i) * b_stride + start))
                        strip.store(sums + row * piece, total)
                done = first + depth
                with when((k > BLOCK_DEPTH) & ((done % BLOCK_DEPTH).equals(0) | done.equals(k))):
                    set_sums_aside(task, sums, totals, m * piece, done.equals(BLOCK_DEPTH), done.equals(k))
        for row in loop(0, m):
            out = y + ((matrix * m + row) * n + start)
            checksum = Variable(task.varying(0))  # which is finite only if all the products are
            for strip in task.strips(width):
                strip.store(out, products := strip.load(sums + row * piece))
                checksum += products
            if may_overflow("inner_product", b):
                with when(task.anywhere(~is_finite(checksum))):
                    columns = Vectors(b + start, width, k, constant(1, INDEX), b_stride)
                    mend_row(task, "inner_product", constant(0, "f32"), a + row * a_stride, columns, out)


def _strips(task: CpuTask, b: Buffer, stride: Value, width: Value) -> Iterator[Strip]:
    """NumPy's large arrays start 16 bytes into a cache line. After a short first strip, no load straddles two."""
    head: Value | int = 0
    if b.itemsize == 4:  # a partial strip of a narrower type costs more than this saves
        pays = (stride * b.itemsize % memory.CACHE_LINE).equals(0) & (width >= _WORTH_ALIGNING)
        head = select(pays, memory.until_line(b), 0)
        yield from task.strips(head)
    yield from task.strips(width, head)

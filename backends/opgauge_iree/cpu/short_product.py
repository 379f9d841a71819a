"""The CPU's matrix product for a few rows.

Each element of b is then used so seldom that staging it would cost more than the arithmetic. So b streams by in its
own order, a few rows at a time, and the sums wait in the cache.
"""

from collections.abc import Iterator

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import loop
from opgauge_iree.ir.task import Buffer, Strip
from opgauge_iree.ir.values import Value, select
from opgauge_iree.kernels.matmul import pair_of

MOST_ROWS = 6
MOST_SUMS = 4096  # of one task, so that they stay in the L1 cache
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
    sums += task.id * MOST_SUMS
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
        for row in loop(0, m):
            for strip in task.strips(width):
                strip.store(y + ((matrix * m + row) * n + start), strip.load(sums + row * piece))


def _strips(task: CpuTask, b: Buffer, stride: Value, width: Value) -> Iterator[Strip]:
    """NumPy's large arrays start 16 bytes into a cache line. After a short first strip, no load straddles two."""
    head: Value | int = 0
    if b.itemsize == 4:  # a partial strip of a narrower type costs more than this saves
        pays = (stride * b.itemsize % memory.CACHE_LINE).equals(0) & (width >= _WORTH_ALIGNING)
        head = select(pays, memory.until_line(b), 0)
        yield from task.strips(head)
    yield from task.strips(width, head)

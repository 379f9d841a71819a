"""The CPU's matrix product for a few rows.

Each element of b is then used so seldom that staging it would cost more than the arithmetic. So b streams by in its
own order, a few rows at a time, and the sums wait in the cache.
"""

from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import loop
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import Value
from opgauge_iree.kernels.matmul import pair_of

MOST_ROWS = 6
MOST_SUMS = 4096  # of one task, so that they stay in the L1 cache
_DEPTH = 8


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
                    for strip in task.strips(width):
                        total = strip.load(sums + row * piece)
                        for i, factor in enumerate(factors):
                            total += factor * strip.load(b + ((first + i) * b_stride + start))
                        strip.store(sums + row * piece, total)
        for row in loop(0, m):
            for strip in task.strips(width):
                strip.store(y + ((matrix * m + row) * n + start), strip.load(sums + row * piece))

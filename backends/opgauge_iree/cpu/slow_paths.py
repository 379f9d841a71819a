"""What the CPU's schedules for distances and products do about very long vectors, and about overflow."""

from dataclasses import dataclass

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.control import loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.summation import set_aside
from opgauge_iree.ir.task import Buffer, Strip
from opgauge_iree.ir.values import Value, select
from opgauge_iree.kernels.overflow import remeasured

BLOCK_DEPTH = 4096  # terms of a sum before it is set aside, which leave 12 bits even if every one rounds the same way


def set_sums_aside(
    task: CpuTask, sums: Buffer, totals: Buffer, count: Value | int, is_first: Value, is_last: Value
) -> None:
    """As `in_blocks` does after each block, for sums in memory. `count` is a whole number of registers."""
    lanes = task.isa.register_bytes // 4
    for at in loop(0, count, lanes):
        before = select(is_first, 0, memory.load(totals + at, lanes))
        total, rest = set_aside(task, before, memory.load(sums + at, lanes))
        memory.store(totals + at, total)
        memory.store(sums + at, select(is_last, total + rest, rest))


@dataclass(frozen=True)
class Vectors:
    first: Buffer
    count: Value
    d: Value
    stride: Value  # between vectors
    component_stride: Value


def mend_row(task: CpuTask, metric: str, p: Value, query: Buffer, vectors: Vectors, out: Buffer) -> None:
    """Measure again those of one query's distances in `out` that aren't finite."""

    def mend(strip: Strip) -> None:
        def components(k: Value) -> tuple[Value, Value]:
            others = strip.load_strided(vectors.first + k * vectors.component_stride, vectors.stride)
            return task.read(query + k).splat(others.lanes), others

        distances = strip.load(out)
        with when(task.anywhere(~is_finite(distances))):
            strip.store(out, remeasured(task, metric, distances, components, vectors.d, p))

    with task.compactly():
        for strip in task.strips(vectors.count):
            mend(strip)

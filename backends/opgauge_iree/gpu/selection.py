"""Selection and merging on the device.

Each tile of distances is merged with the best so far by a radix selection, which works for any k. Only the
survivors of the last tile are sorted. A candidate is a key and an index, and ties go to the lower index.
"""

from collections.abc import Callable, Iterator

from opgauge_iree.gpu import memory
from opgauge_iree.gpu.task import THREADS, GpuTask
from opgauge_iree.ir.control import Variable, assign, loop, repeat_while, when
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value, constant, maximum, select
from opgauge_iree.kernels.distances import NO_KEY, neighbour, to_key

_SIGN_BIT = 1 << 31
_BINS, _GROUP = 256, 16

Candidates = Callable[[], Iterator[tuple[Value, Value]]]


def _measured(distances: Buffer, at: Value, first: Value | int, sign: Value) -> tuple[Value, Value]:
    return to_key(memory.load(distances + at) * sign), (first + at).to("i32")


def _kept(pairs: Buffer, at: Value) -> tuple[Value, Value]:
    return memory.load(pairs + 2 * at), memory.load(pairs + (2 * at + 1))


def merge_tile(
    task: GpuTask,
    tile: Buffer,
    before: Buffer,
    after: Buffer,
    rows: Value,
    columns: Value,
    first: Value,
    had: Value,
    keep: Value,
    sign: Value,
) -> None:
    """For each row, the best `keep` among the tile and the `had` candidates in `before`, in any order."""
    bins, groups, written = (task.shared("int32", size) for size in (_BINS, _BINS // _GROUP, 1))
    for row in task.items(rows):

        def candidates(row: Value = row) -> Iterator[tuple[Value, Value]]:
            for at in task.positions(columns):
                yield _measured(tile + row * columns, at, first, sign)
            for at in task.positions(had):
                yield _kept(before, row * had + at)

        task.write(written, constant(0, "i32"))
        memory.barrier()
        is_kept = _select(task, candidates, columns + had, keep, bins, groups)
        for key, index in candidates():
            with when(is_kept(key, index)):
                place = 2 * (row * keep + memory.fetch_and_add(written, 1).to(INDEX))
                memory.store(after + place, key)
                memory.store(after + (place + 1), index)
        memory.barrier()


def _select(
    task: GpuTask, candidates: Candidates, count: Value, keep: Value, bins: Buffer, groups: Buffer
) -> Callable[[Value, Value], Value]:
    """Find the leading bytes of the last candidate to keep, as few as settle it. Gives the test for keeping one."""
    prefix, mask = ([Variable(constant(0, "i32")) for _ in range(2)] for _ in range(2))
    wanted, matching, turn = Variable(keep.to("i32")), Variable(count.to("i32")), Variable(constant(0, "i32"))

    def known_part(key: Value, index: Value) -> list[Value]:
        return [(key ^ _SIGN_BIT) & mask[0], index & mask[1]]  # unsigned, the key sorts as its bytes do

    with repeat_while(lambda: matching > wanted):
        in_key, shift = turn < 4, 24 - 8 * (turn & 3)
        for first in range(0, _BINS, THREADS):
            memory.store(bins + (task.thread + first), constant(0, "i32"))
        memory.barrier()
        for key, index in candidates():
            high, low = known_part(key, index)
            with when(high.equals(prefix[0]) & low.equals(prefix[1])):
                memory.fetch_and_add(bins + ((select(in_key, key ^ _SIGN_BIT, index) >> shift) & 255).to(INDEX), 1)
        memory.barrier()
        with when(task.thread < _BINS // _GROUP):
            counts = [memory.load(bins + (task.thread * _GROUP + i)) for i in range(_GROUP)]
            memory.store(groups + task.thread, sum(counts[1:], counts[0]))
        memory.barrier()
        start = _bin_holding(groups, wanted) * _GROUP
        digit = start + _bin_holding(bins + start, wanted)
        matching.set(memory.load(bins + digit))
        memory.barrier()
        for word, is_current in enumerate((in_key, ~in_key)):
            prefix[word].set(prefix[word] | select(is_current, digit.to("i32") << shift, 0))
            mask[word].set(mask[word] | select(is_current, constant(255, "i32") << shift, 0))
        turn += 1

    def is_kept(key: Value, index: Value) -> Value:
        high, low = known_part(key, index)
        return high.below_unsigned(prefix[0]) | (high.equals(prefix[0]) & (low <= prefix[1]))

    return is_kept


def _bin_holding(bins: Buffer, wanted: Variable) -> Value:
    """Which of 16 bins the wanted candidate is in. Those before it come off `wanted`."""
    found, total, before = constant(0, INDEX), constant(0, "i32"), constant(0, "i32")
    for i in range(_GROUP - 1):
        total = total + memory.load(bins + i)
        found, before = select(total < wanted, i + 1, found), select(total < wanted, total, before)
    wanted.set(wanted - before)
    return found


def sort_best(
    task: GpuTask,
    best: Buffer,
    distances: Buffer,
    indices: Buffer,
    first: Value,
    rows: Value,
    count: Value,
    k: Value,
    sign: Value,
) -> None:
    """Each thread counts the candidates ahead of its own, which is its place.

    `best` is what `merge_tile` left, or else a whole row of distances. `indices` is seen as 32-bit halves.
    """

    def candidate(row: Value, at: Value) -> tuple[Value, Value]:
        if best.dtype == "float32":
            return _measured(best + row * count, at, 0, sign)
        return _kept(best, row * count + at)

    for row, strip in task.elements(rows, maximum(count, k)):
        own = strip.positions()
        key, index, place = Variable(constant(NO_KEY, "i32")), Variable(constant(0, "i32")), Variable(own)
        with when(own < count):
            assign([key, index, place], [*candidate(row, own), constant(0, INDEX)])
            for at in loop(0, count):
                other_key, other_index = candidate(row, at)
                is_ahead = (other_key < key) | (other_key.equals(key) & (other_index < index))
                place.set(select(is_ahead, place + 1, place))
        distance, found = neighbour(key, index, sign)
        with when(place < k):
            at = (first + row) * k + place
            strip.scatter(distances, at, distance)
            strip.scatter(indices, 2 * at, found)
            strip.scatter(indices, 2 * at + 1, found.shift_right_signed(31))

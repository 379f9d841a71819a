"""The GPU's schedule for distances.

A workgroup makes a tile of 32 by 64. It stages 16 components of those queries and vectors at a time in shared
memory, and each thread keeps 4 by 4 states in registers.
"""

from opgauge_iree.gpu import memory
from opgauge_iree.gpu.task import THREADS, GpuTask
from opgauge_iree.ir.control import Variable, assign, loop, when
from opgauge_iree.ir.functions import is_finite
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value, as_value, ceil_div, minimum, select
from opgauge_iree.kernels.matmul import pair_of
from opgauge_iree.kernels.metrics import METRICS, Metric
from opgauge_iree.kernels.overflow import may_overflow, remeasured

ROWS, COLUMNS = 32, 64
_DEPTH, _EACH = 16, 4
_IN_A_TURN = 4  # components. With fewer, a row as long as a vocabulary takes more loop turns than llvmpipe allows.
_ACROSS = COLUMNS // _EACH  # threads side by side


class _Panel:
    """Some components of some rows in shared memory, component-major, with each feature in a plane of its own."""

    def __init__(self, task: GpuTask, metric: Metric, rows: int) -> None:
        self.task, self.metric, self.rows = task, metric, rows
        self.pitch = rows + 1  # odd, so that a column falls in different banks
        self.planes = [task.shared("float32", _DEPTH * self.pitch) for _ in range(metric.feature_count)]

    def stage(self, source: Buffer, strides: tuple[Value, Value], rows: Value, depth: Value) -> None:
        """Threads follow whichever of the source's axes is contiguous. What lies outside it is 0."""
        for first in range(0, self.rows * _DEPTH, THREADS):
            at, is_row_major = self.task.thread + first, strides[1].equals(1)
            row, k = (
                select(is_row_major, at // _DEPTH, at % self.rows),
                select(is_row_major, at % _DEPTH, at // self.rows),
            )
            inside = (row < rows) & (k < depth)
            value = select(inside, memory.load(source + select(inside, row * strides[0] + k * strides[1], 0)), 0)
            for plane, feature in zip(self.planes, self.metric.features(value), strict=True):
                memory.store(plane + (k * self.pitch + row), feature)

    def features(self, row: Value, k: Value) -> list[Value]:
        return [memory.load(plane + (k * self.pitch + row)) for plane in self.planes]


def distance_tiles(
    task: GpuTask,
    out: Buffer,
    pairs: Buffer | None,
    count: Value,
    first_query: Value,
    m: Value,
    first_vector: Value,
    n: Value,
    p: Value,
    queries: Buffer,
    vectors: Buffer,
    query_stride: Value,
    vector_stride: Value,
    component_stride: Value,
    d: Value,
    *,
    metric: str,
) -> None:
    """The distances from m queries to n vectors, into a dense matrix; for each of `count` pairs of matrices."""
    rule = METRICS[metric]
    left, right = _Panel(task, rule, ROWS), _Panel(task, rule, COLUMNS)
    # A thread's own rows and columns are spread out, so that neighbouring threads store side by side.
    rows = [task.thread // _ACROSS + i * ROWS // _EACH for i in range(_EACH)]
    columns = [task.thread % _ACROSS + j * _ACROSS for j in range(_EACH)]
    across = ceil_div(n, COLUMNS)
    tiles = ceil_div(m, ROWS) * across
    for item in task.items(count * tiles):
        tile, matrix = item % tiles, item // tiles
        these, those = pair_of(task, pairs, matrix, queries, vectors, m * d, n * d)
        top, start = tile // across * ROWS, tile % across * COLUMNS
        states = [[[Variable(task.varying(0)) for _ in range(rule.states)] for _ in columns] for _ in rows]
        for done in loop(0, d, _DEPTH):
            a, b = (first_query + top) * query_stride + done, (first_vector + start) * vector_stride
            left.stage(these + a, (query_stride, as_value(1, INDEX)), m - top, d - done)
            right.stage(those + (b + done * component_stride), (vector_stride, component_stride), n - start, d - done)
            memory.barrier()
            with when((rows[0] < m - top) & (columns[0] < n - start)):
                for first in loop(0, minimum(d - done, _DEPTH), _IN_A_TURN):
                    for k in (first + i for i in range(_IN_A_TURN)):
                        others = [right.features(column, k) for column in columns]
                        for row, row_states in zip(rows, states, strict=True):
                            own = left.features(row, k)
                            for other, state in zip(others, row_states, strict=True):
                                assign(state, rule.step(state, own, other, p))
            memory.barrier()
        checksum = Variable(task.varying(0))  # which is finite only if all of this thread's distances are
        for row, row_states in zip(rows, states, strict=True):
            values = [rule.final(state) for state in row_states]
            for column, value in zip(columns, values, strict=True):
                with when((row < m - top) & (column < n - start)):
                    memory.store(out + ((matrix * m + top + row) * n + start + column), value)
                    checksum += value
        if may_overflow(metric, vectors):
            with when(~is_finite(checksum)):
                for each in loop(0, _EACH * _EACH):
                    row = top + rows[0] + each // _EACH * (ROWS // _EACH)
                    column = start + columns[0] + each % _EACH * _ACROSS
                    query = these + (first_query + row) * query_stride
                    vector = those + (first_vector + column) * vector_stride
                    with when((row < m) & (column < n)):
                        place = out + ((matrix * m + row) * n + column)
                        memory.store(
                            place, _mended(task, metric, memory.load(place), query, vector, component_stride, d, p)
                        )


def _mended(
    task: GpuTask, metric: str, distance: Value, query: Buffer, vector: Buffer, stride: Value, d: Value, p: Value
) -> Value:
    """One thread's distance, measured again unless it is finite. The vector's components are `stride` apart."""
    return remeasured(
        task, metric, distance, lambda k: (memory.load(query + k), memory.load(vector + k * stride)), d, p
    )


def small_products(
    task: GpuTask, out: Buffer, pairs: Buffer, a: Buffer, b: Buffer, total: Value, m: Value, n: Value, k: Value
) -> None:
    """A stack of products that would each leave most of a tile empty. A thread makes one of the `total` elements."""
    for item in task.items(ceil_div(total, THREADS)):
        at = item * THREADS + task.thread
        with when(at < total):
            left, right = pair_of(task, pairs, at // (m * n), a, b, m * k, k * n)
            row = left + at // n % m * k
            column = right + at % n
            product = Variable(task.varying(0))
            for i in loop(0, k):
                product += memory.load(row + i) * memory.load(column + i * n)
            if may_overflow("inner_product", a):
                product.set(_mended(task, "inner_product", product, row, column, n, k, task.varying(0)))
            memory.store(out + at, product)

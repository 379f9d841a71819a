"""The slow path of distances and products, for a pair whose arithmetic overflowed on the way to a result that may fit.

Every metric's usual arithmetic ends in an infinity or a NaN when that happens, so the result itself is the signal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opgauge_iree.ir.control import Variable, repeat_while
from opgauge_iree.ir.functions import log, power
from opgauge_iree.ir.task import Task
from opgauge_iree.ir.values import INDEX, Operand, Value, any_lane, at_least, constant, maximum, select
from opgauge_iree.kernels.metrics import GAP_SHIFT, canberra_term


@dataclass(frozen=True)
class _SlowMetric:
    """A metric as sums of `terms` that can't overflow, and a `final` value of those sums."""

    terms: Callable[[Task, Value, Value, Operand], Sequence[Value]]
    sums: int = 1
    final: Callable[[Task, Sequence[Value]], Value] = lambda task, sums: sums[0]


def _scaled(task: Task, a: Value, b: Value, factor: Value | float) -> tuple[Value, Value]:
    return task.as_written(a * factor), task.as_written(b * factor)


def _is_huge(a: Value, b: Value) -> Value:
    return maximum(abs(a), abs(b)) > 2.0**100


def _with_headroom(task: Task, a: Value, b: Value) -> tuple[Value, Value]:
    """A pair in the same ratio, whose sum is in range."""
    return _scaled(task, a, b, select(_is_huge(a, b), 0.125, constant(1, "f32")))


def _inner_product(task: Task, a: Value, b: Value, p: Operand) -> Sequence[Value]:
    a, b = _scaled(task, a.to(task.widest), b.to(task.widest), 2.0**-80)
    return [task.as_written(a * b)]  # fused with the sum, products that cancel would leave a rounding error


def _lp(task: Task, a: Value, b: Value, p: Operand) -> Sequence[Value]:
    shift = select(_is_huge(a, b), -1, constant(GAP_SHIFT, "i32"))
    a, b = _scaled(task, a, b, ((shift + 127) << 23).bitcast("f32"))
    return [power(abs(a - b), p, shift)]


def _bray_curtis(task: Task, a: Value, b: Value, p: Operand) -> Sequence[Value]:
    a, b = _scaled(task, a.to(task.widest), b.to(task.widest), 2.0**-40)
    return [abs(a - b), abs(a + b)]


def _jensen_shannon(task: Task, a: Value, b: Value, p: Operand) -> Sequence[Value]:
    """By its definition, where each logarithm is of a ratio."""
    small_a, small_b = _with_headroom(task, a, b)
    both = select((small_a + small_b).equals(0), 1, small_a + small_b)
    return [a * task.as_written(0.5 * log(2 * small_a / both)) + b * task.as_written(0.5 * log(2 * small_b / both))]


# The terms of l1, l2 and linf only ever add to the result, so those overflow only when it does.
_SLOW_METRICS = {
    "inner_product": _SlowMetric(_inner_product, final=lambda task, sums: task.as_written(sums[0] * 2.0**80) * 2.0**80),
    "lp": _SlowMetric(_lp),
    "canberra": _SlowMetric(lambda task, a, b, p: [canberra_term(*_with_headroom(task, a, b))]),
    "bray_curtis": _SlowMetric(_bray_curtis, sums=2, final=lambda task, sums: sums[0] / sums[1]),
    "jensen_shannon": _SlowMetric(_jensen_shannon, final=lambda task, sums: at_least(sums[0], 0)),
}


def may_overflow(metric: str, dtype: str) -> bool:
    """Whether a result that fits can be lost on the way. float16 is too small for that."""
    return metric in _SLOW_METRICS and dtype != "float16"


def remeasured(
    task: Task,
    metric: str,
    components: Callable[[Value], tuple[Value, Value]],
    d: Value,
    p: Operand = 0,
    lanes: int = 0,
) -> Value:
    """The distance of each lane's pair, from its d `components`."""
    slow = _SLOW_METRICS[metric]
    sums = [Variable(constant(0, task.widest, lanes)) for _ in range(slow.sums)]
    k = Variable(constant(0, INDEX))
    # Only an input that isn't finite makes a sum NaN. Stopping there keeps a matrix of NaNs quick.
    with repeat_while(lambda: (k < d) & any_lane(sums[0].equals(sums[0]))):
        a, b = components(k.get())
        for total, term in zip(sums, slow.terms(task, a, b, p), strict=True):
            total.set(total + term.to(task.widest))
        k += 1
    return slow.final(task, sums).to("f32")

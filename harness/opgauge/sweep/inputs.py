"""Which operations can be swept, and their inputs in order."""

import bisect
import contextlib
import math
from collections.abc import Mapping

import numpy as np

from opgauge.cases.case import Case
from opgauge.cases.expand import sweeps_of
from opgauge.dtypes import DTYPES, Array, DType, bits_of, float_format, is_float, round_to
from opgauge.judge.reference import evaluate_reference
from opgauge.run.case_runner import CaseRunner
from opgauge.run.scheduler import JudgeProcess
from opgauge.spec.document import Node
from opgauge.spec.model import Dims, Operation

MAX_BITS = 32


def count_of(dtype: DType) -> int:
    return 2 if dtype == np.bool_ else 1 << bits_of(dtype)


def values_at(positions: range, dtype: DType) -> Array:
    """Every bit pattern has a position. They rise by value, with the negative NaNs first and the others last."""
    bits = np.arange(positions.start, positions.stop, dtype=f"u{dtype.itemsize}")
    half = count_of(dtype) // 2
    has_sign_bit = is_float(dtype) and float_format(dtype).lowest < 0
    if has_sign_bit:
        bits[: max(half - positions.start, 0)] ^= half - 1
    if has_sign_bit or dtype.kind == "i":
        bits ^= half
    return bits.view(dtype)


def value_at(position: int, dtype: DType) -> Array:
    return values_at(range(position, position + 1), dtype)


def positions_between(ends: tuple[float, float] | None, dtype: DType) -> range:
    """All positions, or those from one value to another, as the dtype rounds them."""
    every = range(count_of(dtype))
    if ends is None:
        return every

    def key(position: int) -> tuple[int, float]:
        value = float(value_at(position, dtype)[0])
        return ((-1 if position < len(every) // 2 else 1), 0) if math.isnan(value) else (0, value)

    low, high = (float(round_to(end, dtype)) if is_float(dtype) else end for end in ends)
    return range(bisect.bisect_left(every, (0, low), key=key), bisect.bisect_right(every, (0, high), key=key))


def as_input(op: Operation, values: Array) -> Array:
    """One long row, in as many dimensions as the spec asks for."""
    return values.reshape(*(1 for entry in op.inputs[0].shape[:-1] if not isinstance(entry, Dims)), -1)


def sweep_cases(op: Operation, settings: Mapping[str, Node], timeout: float) -> list[Case]:
    """The cases that can be swept: those that are elementwise, in a dtype of at most `MAX_BITS` bits."""
    cases = [case for case in sweeps_of(op, settings) if 8 * DTYPES[case.dtype].itemsize <= MAX_BITS]
    with contextlib.closing(JudgeProcess([op], 0, timeout)) as judge:  # where a reference that hangs can be stopped
        return [case for case in cases if judge.call(_is_elementwise, case)]


def _is_elementwise(runner: CaseRunner, case: Case) -> bool:
    """Whether the reference gives the same result for a value alone as for that value in a row of others."""
    op = runner.ops[case.op]
    dtype = DTYPES[case.dtype]
    values = round_to(np.random.default_rng(0).uniform(0, 4, 6) * [1, -1, 1, 9, -1, 30], dtype)

    def results(part: Array) -> Array:
        op.validate(inputs := [as_input(op, part)], case.attributes)
        return evaluate_reference(op, inputs, case.attributes)[0].value.reshape(-1)

    try:
        with runner.judging(case):
            apart = np.concatenate([results(part) for part in np.split(values, len(values))])
            return np.allclose(results(values), apart, rtol=1e-9, atol=0, equal_nan=True)
    except (ValueError, NotImplementedError):  # its sizes aren't free
        return False

"""The matrix product: the inner products of a's rows with b's columns."""

import math
from dataclasses import replace

import numpy as np

from opgauge_iree.kernels.distances import measure
from opgauge_iree.plan import Plan, Slot


def matmul(plan: Plan, a: Slot, b: Slot, y: Slot) -> None:
    if not y.size:
        return
    (*a_stack, m, k), (*b_stack, _, n) = a.shape, b.shape
    rows, columns = a, replace(b, shape=(n, k), strides=b.strides[::-1])
    if a_stack or b_stack:
        if plan.unreadable:  # stacks must be dense, so the call is planned again with copies
            return
        if math.prod(b_stack) == 1:  # one b for all, so the stack is one tall matrix
            m, a_stack, b_stack = m * math.prod(a_stack), [], []
        rows, columns = replace(a, shape=(m, k), strides=(k, 1)), replace(columns, strides=(1, n))
    numbered = [np.arange(math.prod(stack), dtype=np.int32).reshape(stack) for stack in (a_stack, b_stack)]
    pairs = np.stack(np.broadcast_arrays(*numbered), axis=-1).reshape(-1, 2)
    measure(plan, "inner_product", 0.0, rows, columns, y, pairs=pairs)

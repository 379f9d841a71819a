"""What a call has to do, whichever kernel makes it."""

import math
from dataclasses import dataclass

from opgauge.cases.case import Case
from opgauge.cases.views import View
from opgauge.contract import Contract
from opgauge.dtypes import is_float
from opgauge.spec.model import Layout, Operation


@dataclass(frozen=True)
class Work:
    size: int  # the bytes of all its arrays
    flops: float  # the spec's usual count, in which rates are given
    # No kernel can do with less than these.
    least_read: float
    least_written: float
    least_flops: float
    operand_bits: int  # of the narrowest products that it may use: 8, 16, 32 or 64


def work_of(op: Operation, case: Case, contract: Contract) -> Work:
    scope = case.scope(op)
    inputs = {name: draw.layout for name, draw in case.draws.items() if draw}
    layouts = dict(zip((output.name for output in op.outputs), op.output_layouts(scope), strict=True))
    read = {name: _bytes(layout, case.views.get(name)) for name, layout in inputs.items()}
    written = {name: _bytes(layouts[name]) for name in contract.output_names(op)}
    shares = {name: share(scope) for name, share in op.least_read.items()}
    flops = float(op.flops(scope)) if op.flops else 0.0
    return Work(
        size=sum(read.values()) + sum(written.values()),
        flops=flops,
        least_read=sum(size * shares.get(name, 1) for name, size in read.items()),
        least_written=sum(written[each.name] for each in op.outputs if each.name in written and not each.optional),
        least_flops=float(op.least_flops(scope)) if op.least_flops else flops,
        operand_bits=_operand_bits(op, inputs, contract),
    )


def _bytes(layout: Layout, view: View | None = None) -> int:
    shape, dtype = layout
    if view:  # A broadcast row is in memory only once.
        shape = tuple(size for size, stride in zip(shape, view.strides(shape), strict=True) if stride or not size)
    return math.prod(shape) * dtype.itemsize


def _operand_bits(op: Operation, inputs: dict[str, Layout], contract: Contract) -> int:
    """Integers and packed blocks may be multiplied a byte at a time. A precision level may narrow floats."""
    dtypes = [inputs[tensor.name][1] for tensor in op.inputs if tensor.name in inputs and not tensor.index]
    widths = [8 * dtype.itemsize if is_float(dtype) else 8 for dtype in dtypes]
    widths += [bits for level, bits in (("tf32", 16), ("int8", 8)) if level in contract.level]
    return min(widths, default=8)

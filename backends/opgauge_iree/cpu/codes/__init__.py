"""Quantized products on x86 that multiply the weights' codes as integers, which costs less than making them floats."""

from opgauge_iree.cpu.codes import panels, rows
from opgauge_iree.cpu.codes.activations import plan_activations
from opgauge_iree.cpu.codes.operands import Operands
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.ir.runs import HALF_RUN, RUN
from opgauge_iree.kernels.blocks import DECODERS
from opgauge_iree.plan import Plan, Product, Slot
from opgauge_iree.records import record

_MOST_ROWS = 2  # that are each multiplied on their own


def plan_product(
    plan: Plan, isa: Isa, threads: int, product: Product, arrays: tuple[Slot, Slot, Slot], format: str
) -> bool:
    """x and y are float32. Gives False where a tile of floats is as fast."""
    x, blocks, y = arrays
    m, n, k = product.m, product.n, product.depth
    in_bytes = "int8" in plan.precision and "AVX2" in isa.features
    has_few_rows = m <= _MOST_ROWS
    if isa.architecture != "x86_64" or not (m * n * k) or not (in_bytes or has_few_rows):
        return False
    room = k // HALF_RUN + rows.LANES if has_few_rows else panels.ROOM
    operands = record(
        Operands,
        x=plan_activations(plan, x, format, in_bytes),
        blocks=blocks,
        y=y,
        m=m,
        n=n,
        count=k // RUN,
        row_bytes=blocks.shape[1],
        scratch=plan.scratch("float32", threads * (share := -(-room // 32) * 32)),  # so that no cache line is shared
        share=share,
    )
    if has_few_rows:
        plan.launch(rows.multiply, plan.grid(n, RUN, m * n * k // 2), operands, format=format, in_bytes=in_bytes)
    else:
        items = -(-n // panels.COLUMNS) * -(-m // panels.ROWS)
        grid = plan.grid(items, RUN, product.work // 2)
        plan.launch(panels.multiply, grid, operands, DECODERS[format].group // 4, format=format)
    return True

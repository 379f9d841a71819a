"""Products with packed weights, which are decoded as a tile reads them and never expanded in memory."""

from opgauge import BLOCK_FORMATS
from opgauge_iree.ir.runs import RUN, Run
from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.tile import Line, Matrix
from opgauge_iree.ir.values import INDEX, Value
from opgauge_iree.kernels.blocks import decode
from opgauge_iree.kernels.products import Dot, Tiles, launch_tiles
from opgauge_iree.plan import Plan, Product, Slot

_SCALED_BLOCK = 128


def quantized_matmul(plan: Plan, x: Slot, blocks: Slot, y: Slot, *, format: str) -> None:
    """16-bit activations pass through float32 copies, so that each format has one kernel."""
    (m, k), n = x.shape, blocks.shape[0]
    wide_x, wide_y = (each if each.dtype == "float32" else plan.scratch("float32", each.size) for each in (x, y))
    _plan_conversion(plan, x, wide_x)
    product = Product(1, m, n, k, is_transposed=True)
    if not plan.multiply_codes(product, wide_x, blocks, wide_y, format):
        launch_tiles(plan, _quantized_matmul, product, wide_x, blocks, blocks.shape[1], wide_y, format=format)
    _plan_conversion(plan, wide_y, y)


def _plan_conversion(plan: Plan, source: Slot, target: Slot) -> None:
    if source is not target:
        plan.launch(_convert, plan.elementwise_grid(1, source.size), source, target, 1, source.size)


def _convert(task: Task, source: Buffer, target: Buffer, rows: Value, size: Value) -> None:
    for _, strip in task.elements(rows, size):
        strip.store(target, strip.load(source))


def _quantized_matmul(
    task: Task, tiles: Tiles, x: Buffer, blocks: Buffer, row_bytes: Value, y: Buffer, *, format: str
) -> None:
    def weights_of(column: Value) -> Line:
        def decoded(strip: Strip) -> Value:
            number, lanes = strip.in_run(RUN)
            return strip.keep(decode(Run(task, lanes), format, blocks + column * row_bytes, number).values())

        return decoded

    activations = Matrix(lambda row: x + row * tiles.depth, x.dtype)
    weights = Matrix(weights_of, "float32", is_transposed=True, run=RUN, block=BLOCK_FORMATS[format].size)
    for _, tile in tiles.share(task):
        Dot(task, tile, activations, weights, tiles.depth).store(y, tiles.n)


def scaled_matmul(
    plan: Plan, a: Slot, b: Slot, scale_a: Slot, scale_b: Slot, y: Slot, *, scaling: str, out_dtype: str
) -> None:
    """a is scaled into a float32 copy, and b's scales are spread out to one for each column."""
    (m, k), n = a.shape, b.shape[1]
    if not y.size:
        return
    depth = _SCALED_BLOCK if scaling == "block" else max(k, 1)  # of one scale
    scaled = plan.scratch("float32", m * k)
    scales_stride = scale_a.shape[1] * (scaling != "tensor")
    plan.launch(
        _scale_rows, plan.grid(m * -(-k // depth), depth, m * k), a, scale_a, scaled, m, k, depth, scales_stride
    )
    count, given = scale_b.shape
    width = {"tensor": n, "row": 1, "block": _SCALED_BLOCK}[scaling]
    spread = plan.scratch("float32", count * n)
    plan.launch(_spread_scales, plan.elementwise_grid(count, n), scale_b, spread, count, n, given, width)
    launch_tiles(plan, _scaled_matmul, Product(1, m, n, k, is_transposed=False), scaled, b, spread, depth, y)


def _scale_rows(
    task: Task, a: Buffer, scales: Buffer, out: Buffer, m: Value, k: Value, depth: Value, stride: Value
) -> None:
    for row, start, stop in task.pieces(m, k, depth):
        scale = task.read(scales + (row * stride + start // depth))
        for strip in task.strips(stop, start):
            strip.store(out + row * k, strip.load(a + row * k) * scale)


def _spread_scales(task: Task, scales: Buffer, out: Buffer, count: Value, n: Value, given: Value, width: Value) -> None:
    for row, strip in task.elements(count, n):
        own = strip.keep(strip.short_positions() // width.to("i32"))
        strip.store(out + row * n, strip.gather(scales + row * given, own.to(INDEX)))


def _scaled_matmul(task: Task, tiles: Tiles, a: Buffer, b: Buffer, scales: Buffer, depth: Value, y: Buffer) -> None:
    def row_of_b(k: Value) -> Line:
        row_scales = scales + k // depth * tiles.n
        return lambda strip: strip.load(b + k * tiles.n) * strip.load(row_scales)

    left = Matrix(lambda row: a + row * tiles.depth, a.dtype)
    for _, tile in tiles.share(task):
        Dot(task, tile, left, Matrix(row_of_b, "float32"), tiles.depth).store(y, tiles.n)

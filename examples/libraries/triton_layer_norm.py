"""A Triton layer norm that returns only y. Without a GPU, set TRITON_INTERPRET=1 to run it in Triton's interpreter."""

import triton
import triton.language as tl

import opgauge

OPGAUGE_TORCH_DEVICE = "auto"


@triton.jit
def _normalize(x, scale, bias, y, batch, n, epsilon, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < batch) & (columns < n)
    tile = tl.load(x + rows * n + columns, inside, 0).to(tl.float32)
    centred = tl.where(inside, tile - tl.sum(tile, 1, keep_dims=True) / n, 0)
    result = centred / tl.sqrt(tl.sum(centred * centred, 1, keep_dims=True) / n + epsilon)
    if scale is not None:
        result *= tl.load(scale + columns, columns < n).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + columns, columns < n).to(tl.float32)
    tl.store(y + rows * n + columns, result, inside)


@opgauge.implements("layer_norm", outputs=["y"], layouts="contiguous")
def layer_norm(x, scale, bias, *, epsilon, out):
    n = x.shape[-1]
    batch = x.numel() // n
    columns = triton.next_power_of_2(n)
    rows = max(8192 // columns, 1)
    _normalize[(triton.cdiv(batch, rows),)](x, scale, bias, out, batch, n, epsilon, rows, columns)

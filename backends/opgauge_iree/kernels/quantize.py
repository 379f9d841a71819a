"""Codes packed into 32-bit words, the first in the most significant bits. A lane works on one word."""

import functools
import math
import operator

import numpy as np

from opgauge import DTYPES, round_to
from opgauge_iree.ir.control import Variable, loop
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.values import INDEX, Value, ceil_div, minimum
from opgauge_iree.plan import Plan, Slot

_WORDS_PER_ITEM = 64  # of a transposed row


def pack_uint32(plan: Plan, x: Slot, packed: Slot) -> None:
    rows, n = math.prod(x.shape[:-1]), x.shape[-1]
    if n * x.itemsize % 4 == 0:  # no row is padded, so they make one
        rows, n = 1, x.size
    plan.launch(_pack, plan.elementwise_grid(rows, -(-n * x.itemsize // 4)), x, packed, rows, n)


def dequantize(
    plan: Plan,
    packed: Slot,
    y: Slot,
    *,
    bits: int,
    range_min: float,
    range_max: float,
    mode: str,
    transpose_output: bool,
) -> None:
    def bf16(value: float) -> float:
        return float(round_to(value, DTYPES["bfloat16"]))

    low = bf16(range_min)
    step = bf16(bf16(bf16(range_max) - low) / bf16(2.0**bits - 1))
    batch, n = [size for size in packed.shape[:-1] if size != 1], packed.shape[-1]
    launch = functools.partial(plan.launch, bits=bits, keep_subnormals=True)  # a subnormal step has normal multiples
    if not (transpose_output and batch):
        launch(_dequantize, plan.elementwise_grid(1, packed.size, 4), packed, y, 1, packed.size, step, low)
    elif y.size:
        rows, blocks = math.prod(batch), -(-n // _WORDS_PER_ITEM)
        piece = plan.column_piece
        sizes = plan.constant(np.array(batch, np.int32))
        grid = plan.grid(blocks * -(-rows // piece), min(rows, piece), 2 * y.size)
        launch(_dequantize_reversed, grid, packed, y, sizes, len(batch), rows, n, piece, step, low)


def _codes(word: Value, bits: int) -> list[Value]:
    """From the most significant down."""
    return [(word >> shift) & (2**bits - 1) for shift in range(32 - bits, -1, -bits)]


def _pack(task: Task, x: Buffer, packed: Buffer, rows: Value, n: Value) -> None:
    task.use_registers(1)
    bits = 8 * x.itemsize
    words = ceil_div(n, 32 // bits)
    for row, strip in task.elements(rows, words):
        last_first = _codes(strip.load_words(x + row * n, n), bits)
        word = functools.reduce(operator.or_, [code << bits * i for i, code in enumerate(last_first)])
        strip.store(packed + row * words, word)


def _decode(y: Buffer, word: Value, step: Value, low: Value, bits: int) -> list[Value]:
    """Products and sums of bfloat16 values round the same through float32 as they would directly."""
    round_to_bfloat16 = y.formats.round_to_bfloat16
    codes = [code.to("f32") for code in _codes(word, bits)]
    codes = codes if bits <= 8 else [*map(round_to_bfloat16, codes)]
    return [round_to_bfloat16(code * step) + low for code in codes]


def _dequantize(
    task: Task, packed: Buffer, y: Buffer, rows: Value, n: Value, step: Value, low: Value, *, bits: int
) -> None:
    task.use_registers(1)
    for _, strip in task.elements(rows, n):
        strip.store_interleaved(y, _decode(y, strip.load(packed), step, low, bits))


def _dequantize_reversed(
    task: Task,
    packed: Buffer,
    y: Buffer,
    sizes: Buffer,
    rank: Value,
    rows: Value,
    n: Value,
    piece: Value,
    step: Value,
    low: Value,
    *,
    bits: int,
) -> None:
    """Lanes run along the output's rows, and each reads from the input row whose index is its own, reversed."""
    for block, start, stop in task.pieces(ceil_div(n, _WORDS_PER_ITEM), rows, piece):
        for strip in task.covering(stop, start):
            rest, source = Variable(strip.keep(strip.positions()).to("i32")), Variable(task.varying(0, "i32"))
            for axis in loop(0, rank - 1):
                size = task.read(sizes + axis)
                source.set(source * size + rest % size)
                rest.set(rest // size)
            offsets = (source * task.read(sizes + (rank - 1)) + rest).to(INDEX) * n
            for word in loop(block * _WORDS_PER_ITEM, minimum((block + 1) * _WORDS_PER_ITEM, n)):
                values = _decode(y, strip.gather(packed + word, offsets), step, low, bits)
                for i, value in enumerate(values):
                    strip.store(y + (word * len(values) + i) * rows, value)

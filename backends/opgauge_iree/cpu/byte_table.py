"""A 256-entry lookup with each instruction set's byte shuffles, which are many times faster than a gather."""

import functools
from collections.abc import Callable

from opgauge_iree.cpu import memory
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import Value, concatenate, intrinsic, select

_PSHUFB = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}


def byte_table(isa: Isa, table: Buffer) -> Callable[[Value], Value]:
    width = isa.register_bytes
    if isa.architecture == "aarch64":
        in_register = functools.partial(_neon, [memory.load(table + at, 16) for at in range(0, 256, 16)])
    elif "AVX512VBMI" in isa.features:
        in_register = functools.partial(_vbmi, [memory.load(table + at, 64) for at in range(0, 256, 64)])
    elif "SSSE3" in isa.features:
        rows = [concatenate([memory.load(table + at, 16)] * (width // 16)) for at in range(0, 256, 16)]
        in_register = functools.partial(_pshufb, rows)
    else:
        return functools.partial(memory.gather, table)

    def look_up(codes: Value) -> Value:
        if codes.lanes <= 4:
            return memory.gather(table, codes)
        if codes.lanes < width:
            return in_register(concatenate([codes] * (width // codes.lanes))).part(0, codes.lanes)
        return concatenate([in_register(codes.part(at, width)) for at in range(0, codes.lanes, width)])

    return look_up


def _neon(rows: list[Value], codes: Value) -> Value:
    """Each instruction covers 64 entries, and TBX leaves a lane alone when its code is outside them."""
    result = intrinsic("aarch64.neon.tbl4", *rows[:4], codes)
    for first in (4, 8, 12):
        result = intrinsic("aarch64.neon.tbx4", result, *rows[first : first + 4], codes - 16 * first)
    return result


def _vbmi(quarters: list[Value], codes: Value) -> Value:
    """Each permutation covers 128 entries, and the top bit chooses between the two."""
    low, high = (intrinsic("x86.avx512.vpermi2var.qi.512", quarters[i], codes, quarters[i + 1]) for i in (0, 2))
    return select(codes < 0, high, low)


def _pshufb(rows: list[Value], codes: Value) -> Value:
    """A shuffle covers 16 entries by the low four bits, and gives 0 where the top bit is set. So two of them
    together settle the top bit, and a tree of blends settles the three below it.
    """
    shuffle = functools.partial(intrinsic, _PSHUFB[codes.lanes])
    flipped = codes ^ 0x80
    candidates = [shuffle(rows[i], codes) | shuffle(rows[i + 8], flipped) for i in range(8)]
    for bit in (4, 5, 6):
        is_set = (codes.bitcast("i16") << (7 - bit)).bitcast("i8") < 0  # there is no shift of bytes
        candidates = [select(is_set, odd, even) for even, odd in zip(candidates[::2], candidates[1::2], strict=True)]
    return candidates[0]

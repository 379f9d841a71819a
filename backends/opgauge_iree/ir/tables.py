"""A table of 16 signed bytes, which is small enough to stay in a register."""

from collections.abc import Sequence

from opgauge_iree.ir.task import Task
from opgauge_iree.ir.values import Value, concatenate, constant, intrinsic, select


def look_up(task: Task, table: Sequence[int], index: Value) -> Value:
    """`index` is a CPU's vector of 32 bytes, or a GPU thread's 32-bit integer."""
    if not index.lanes:
        return _in_words(table, index)
    isa = vars(task)["isa"]
    if "AVX2" in isa.features:
        return intrinsic("x86.avx2.pshuf.b", constant([*table, *table], "i8"), index)
    if "SSSE3" in isa.features or isa.architecture == "aarch64":
        name = "aarch64.neon.tbl1" if isa.architecture == "aarch64" else "x86.ssse3.pshuf.b.128"
        return concatenate([intrinsic(name, constant(table, "i8"), index.part(at, 16)) for at in (0, 16)])
    return _in_words(table, index.to("i32")).to("i8")


def _in_words(table: Sequence[int], index: Value) -> Value:
    """The upper two bits of the index choose one of four words, and the lower two choose a byte of it."""
    words = [sum(entry % 256 << 8 * i for i, entry in enumerate(table[at : at + 4])) for at in range(0, 16, 4)]
    is_odd = (index & 4).differs(0)
    low, high = (select(is_odd, constant(odd, "i32"), even) for even, odd in (words[:2], words[2:]))
    return (select(index < 8, low, high) << (24 - (index & 3) * 8)).shift_right_signed(24)

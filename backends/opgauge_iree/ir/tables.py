"""A table of 16 signed bytes, which is small enough to stay in a register."""

from collections.abc import Sequence

from opgauge_iree.ir.values import Value, constant, select


def look_up_in_words(table: Sequence[int], index: Value) -> Value:
    """The upper two bits of the index choose one of four words, and the lower two choose a byte of it."""
    words = [sum(entry % 256 << 8 * i for i, entry in enumerate(table[at : at + 4])) for at in range(0, 16, 4)]
    is_odd = (index & 4).differs(0)
    low, high = (select(is_odd, constant(odd, "i32"), even) for even, odd in (words[:2], words[2:]))
    return (select(index < 8, low, high) << (24 - (index & 3) * 8)).shift_right_signed(24)

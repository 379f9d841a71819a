"""Loads and stores at raw addresses.

A buffer's memory is its address, passed as a number. IREE's own bindings assume 64-byte alignment, which
NumPy's arrays don't have, and importing one costs more than a small kernel.
"""

from opgauge_iree.ir.builder import create
from opgauge_iree.ir.control import Variable, loop, when
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value, as_value, bits_of, constant, emit, from_elements, select

CACHE_LINE = 64
_POINTER = "!llvm.ptr"
_UNALIGNED = "1 : i64"


def pointer(buffer: Buffer) -> Value:
    base = emit("llvm.inttoptr", [buffer.memory], _POINTER)
    offset = as_value(buffer.offset, INDEX).to("i64", signed=True)
    dynamic = f"array<i32: {-(2**31)}>"  # LLVM's mark for an index that is an operand
    return emit("llvm.getelementptr", [base, offset], _POINTER, rawConstantIndices=dynamic, elem_type=buffer.element)


def first_lanes(count: Value, lanes: int, element: str = "i32") -> Value:
    """A mask of `count` ≤ `lanes` lanes. Comparing in the data's own width saves a conversion."""
    width = f"i{bits_of(element)}"
    return constant(range(lanes), width) < count.to(width)


def load(buffer: Buffer, lanes: int = 0, count: Value | None = None) -> Value:
    """Elements as they are stored. With a `count`, the lanes past it are 0 and their memory isn't touched."""
    if count is None:
        return emit("llvm.load", [pointer(buffer)], buffer.element, lanes, alignment=_UNALIGNED)
    if buffer.itemsize >= 4:
        operands = [pointer(buffer), first_lanes(count, lanes, buffer.element), constant(0, buffer.element, lanes)]
        return emit("llvm.intr.masked.load", operands, buffer.element, lanes, alignment=_UNALIGNED)
    # Most instruction sets mask only 32-bit words, so the last, partial word is put together by hand.
    size, data = count * buffer.itemsize, reinterpret(buffer, "uint8")
    words = load(reinterpret(buffer, "int32"), lanes * buffer.itemsize // 4, size // 4)
    last = Variable(constant(0, "i32"))
    for at in loop(size - size % 4, size):
        last.set(last | (load(data + at).to("i32") << (at % 4 * 8).to("i32")))
    is_last = constant(range(words.lanes), "i32").equals((size // 4).to("i32"))
    return select(is_last, last, words).bitcast(buffer.element)


def store(buffer: Buffer, value: Value, count: Value | None = None) -> None:
    """With a `count`, only so many lanes are stored."""
    if count is None:
        create("llvm.store", [value.ssa, pointer(buffer).ssa], [], alignment=_UNALIGNED)
        return
    # One plain store for each bit of the count. A masked store takes over ten cycles on AMD's processors before Zen 4.
    with when(count.equals(value.lanes)):
        store(buffer, value)
    while half := value.lanes // 2:
        has_half = (count & half).differs(0)
        with when(has_half):
            store(buffer + (count & -value.lanes), value.part(0, half))
        value = select(has_half, value.part(half, half), value.part(0, half))


def prefetch(buffer: Buffer) -> None:
    create("llvm.intr.prefetch", [pointer(buffer).ssa], [], rw="0 : i32", hint="3 : i32", cache="1 : i32")


def gather(buffer: Buffer, offsets: Value) -> Value:
    """Lane by lane: gather instructions are no faster on most processors."""
    offsets = offsets.to("i64")
    return from_elements([load(buffer + offsets.lane(lane).to(INDEX)) for lane in range(offsets.lanes)])


def reinterpret(buffer: Buffer, dtype: str) -> Buffer:
    address = buffer.memory + as_value(buffer.offset, INDEX).to("i64") * buffer.itemsize
    return Buffer(address, dtype, buffer.formats)


def until_line(buffer: Buffer) -> Value:
    """The elements before the next cache line starts."""
    return ((0 - reinterpret(buffer, "uint8").memory) & (CACHE_LINE - 1)).to(INDEX) // buffer.itemsize


def take_next(counter: Buffer) -> Value:
    """Add 1 atomically, and give the value before. The numbers are LLVM's for `add` and `monotonic`."""
    operands = [pointer(counter), constant(1, counter.element)]
    return emit("llvm.atomicrmw", operands, counter.element, bin_op="1 : i64", ordering="2 : i64").to(INDEX)

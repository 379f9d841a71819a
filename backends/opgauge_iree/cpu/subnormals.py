"""IREE runs every dispatch with the processor set to flush subnormals. A kernel that needs them turns that off."""

import contextlib
from collections.abc import Iterator

from opgauge_iree.cpu.isa import Isa
from opgauge_iree.ir.builder import create
from opgauge_iree.ir.values import Value, emit

# For each architecture: how to read its floating-point mode into a register, how to set it, and the bits that flush.
# x86 moves the mode only through memory, so that goes by the stack, past the 128 bytes that a function may be using.
_ON_STACK = "leaq -136(%rsp), %rsp; {}; leaq 136(%rsp), %rsp"
_MODES = {
    "x86_64": (
        _ON_STACK.format("stmxcsr (%rsp); movl (%rsp), ${0:k}"),
        _ON_STACK.format("movq $0, (%rsp); ldmxcsr (%rsp)"),
        1 << 15 | 1 << 6,
    ),
    "aarch64": ("mrs $0, fpcr", "msr fpcr, $0", 1 << 24),
}


@contextlib.contextmanager
def keeping_subnormals(isa: Isa) -> Iterator[None]:
    read, write, flushing = _MODES[isa.architecture]

    def set_mode(mode: Value) -> None:
        # Claiming to change memory keeps the kernel's loads and stores, and so its arithmetic, between the two.
        attributes = {"asm_string": f'"{write}"', "constraints": '"r,~{memory}"', "has_side_effects": "unit"}
        create("llvm.inline_asm", [mode.ssa], [], 0, **attributes)

    usual = emit("llvm.inline_asm", [], "i64", asm_string=f'"{read}"', constraints='"=r"', has_side_effects="unit")
    set_mode(usual & ~flushing)
    yield
    set_mode(usual)

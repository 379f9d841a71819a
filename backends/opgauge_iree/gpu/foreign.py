"""Compiles a user's module for a GPU, and mends on the way what IREE would get wrong there."""

from collections.abc import Sequence
from typing import Any

from opgauge_iree import cache
from opgauge_iree.gpu import spirv
from opgauge_iree.ir.builder import bindings

_STAGE = "executable-targets"  # the kernels are generated, and the host's code that launches them is still abstract
_ROUNDED = ("spirv.FAdd", "spirv.FSub", "spirv.FMul", "spirv.FDiv")
_WORD = 4  # bytes


def compile_foreign(source: str, flags: Sequence[str]) -> bytes:
    ir = bindings()
    # Launches then name their buffers directly, and not through a table whose entries could be empty.
    flags = [*flags, "--iree-hal-indirect-command-buffers=false"]
    halfway = cache.compile_module(source, [*flags, f"--compile-to={_STAGE}"], "auto")
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(halfway.decode())
        for name, mend in _MENDS.items():
            for op in _find(module.operation, name):
                mend(op)
        return cache.compile_module(str(module), [*flags, f"--compile-from={_STAGE}"])


def _find(root: Any, *names: str) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        if op.name in names:
            found.append(op.opview)
        return bindings().WalkResult.ADVANCE

    root.walk(visit)
    return found


def _index(name: str, *operands: Any | int) -> Any:
    """The result of one of arith's operations on indices."""
    from iree.compiler.dialects import arith

    index = bindings().IndexType.get()
    values = [arith.constant(index, operand) if isinstance(operand, int) else operand for operand in operands]
    return getattr(arith, name)(*values)


def _skip_empty_grid(export: Any) -> None:
    """IREE drops a launch only if all three sizes of its grid are 0, and CUDA refuses it if any is."""
    *_, end = export.regions[0].blocks[0].operations
    x, y, z = end.operands
    with bindings().InsertionPoint(end):
        zero_or_one = _index("minui", _index("minui", x, y), _index("minui", z, 1))
        for axis, size in enumerate((x, y, z)):
            end.operands[axis] = _index("muli", size, zero_or_one)


def _bind_a_word_at_least(commands: Any) -> None:
    """Vulkan can't bind an empty range, which a sum of no terms would read."""
    with bindings().InsertionPoint(commands):  # no arithmetic may stand among them
        for dispatch in _find(commands.operation, "stream.cmd.dispatch"):
            count = len(dispatch.attributes["resource_accesses"])
            for place in range(len(dispatch.operands))[-count:]:  # the lengths of the ranges come last
                dispatch.operands[place] = _index("maxui", dispatch.operands[place], _WORD)


def _leave_room_for_a_word(allocation: Any) -> None:
    """An empty range may lie at the very end of a buffer."""
    with bindings().InsertionPoint(allocation):
        allocation.operands[0] = _index("addi", allocation.operands[0], _WORD)


def _keep_arithmetic_as_written(shader: Any) -> None:
    """MLIR's floats follow IEEE 754, but a Vulkan driver may rearrange them and ignore NaN unless it is told not to."""
    ir = bindings()
    for op in _find(shader.operation, *_ROUNDED):
        op.attributes["no_contraction"] = ir.UnitAttr.get()
    for entry in _find(shader.operation, "spirv.EntryPoint"):
        for mode in spirv.preserving_modes(entry.attributes["fn"].value, str(shader)):
            scratch = ir.Module.parse(mode)
            scratch.body.operations[0].move_after(entry)
    needs = str(shader.attributes["vce_triple"])
    needs = needs.replace("[", "[SignedZeroInfNanPreserve, ", 1).replace("], [", "], [SPV_KHR_float_controls, ")
    shader.attributes["vce_triple"] = ir.Attribute.parse(needs.replace(", ]", "]"))


_MENDS = {
    "hal.executable.export": _skip_empty_grid,
    "stream.cmd.execute": _bind_a_word_at_least,
    "stream.resource.alloca": _leave_room_for_a_word,
    "spirv.module": _keep_arithmetic_as_written,
}

"""Compiles a program for Vulkan or CUDA."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opgauge import DTYPES, Inputs
from opgauge_iree.gpu import memory, spirv
from opgauge_iree.gpu.plan import GpuPlan
from opgauge_iree.gpu.task import THREADS, GpuTask
from opgauge_iree.ir.builder import build_module, skeleton
from opgauge_iree.ir.control import Variable, loop, when
from opgauge_iree.ir.formats import Formats
from opgauge_iree.ir.task import Buffer, element_of
from opgauge_iree.ir.values import INDEX, Value, constant
from opgauge_iree.plan import Plan, Program
from opgauge_iree.target import Target

CUDA_ARCHITECTURES = ("sm_60", "sm_70", "sm_80")  # the driver compiles their PTX for any later GPU
SMALL_DEVICE = 4 << 30

# The host side sees each buffer as bytes, and updates it in place. The first one is the status word.
_DISPATCH = """
func.func @{name}({bindings}, {scalars}) attributes {{translation_info = #iree_codegen.translation_info<
    pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1]>}} {{
  %id = stream.dispatch.workgroup.id[0] : index
  %count = stream.dispatch.workgroup.count[0] : index
  %thread = gpu.thread_id x
  %zero = arith.constant 0 : index
  %limit = arith.constant 2147483647 : index
  {subspans}
  return
}}
"""
_HOST = """
util.func public @main({buffers}, %count: i32, {scalars}) attributes {{iree.abi.stub}} {{
  %groups = arith.index_cast %count : i32 to index
  {imports}
  %after:{total} = flow.dispatch @executable::@{name}[%groups]({operands}) : ({types}) -> ({tensors})
  {exports}
  util.return
}}
"""


@dataclass(frozen=True)
class GpuTarget(Target):
    name: str  # vulkan, or one of CUDA_ARCHITECTURES
    device_bytes: int = SMALL_DEVICE
    buffer_bytes: int = sys.maxsize  # the most that a kernel can reach of one buffer
    subgroup: int | None = None  # a Vulkan device's size, if it has only one

    @property
    def driver(self) -> str:
        return "vulkan" if self.name == "vulkan" else "cuda"

    @property
    def flags(self) -> tuple[str, ...]:
        if self.driver == "vulkan":
            return (spirv.target_flag(),)  # our own kernels use no subgroup operations, so they suit every device
        return "--iree-hal-target-device=cuda", f"--iree-cuda-target={self.name}"

    @property
    def foreign_flags(self) -> tuple[str, ...]:
        return (spirv.target_flag(self.subgroup),) if self.driver == "vulkan" else self.flags

    def new_plan(self, names: Sequence[str], arrays: Inputs) -> Plan:
        return GpuPlan(names, arrays, self.device_bytes, self.buffer_bytes)

    def module(self, program: Program) -> str:
        is_vulkan = self.driver == "vulkan"
        formats = Formats(converts_float16=not is_vulkan, has_short_nans=False)
        dtypes = ["int32", *(type for type in program.leaves if type in DTYPES)]
        types = ["i32", *("f32" if type == "f32" else "i32" for type in program.leaves if type not in DTYPES)]

        def body(parameters: list[Any], prologue: list[Any]) -> None:
            buffers = (
                Buffer(Value(memref, ""), dtype, formats) for memref, dtype in zip(prologue[5:], dtypes, strict=True)
            )
            scalars = map(Value, parameters[len(dtypes) :], types)
            status, team = next(buffers), next(scalars).to(INDEX)
            id, count, thread = (Value(ssa, INDEX) for ssa in prologue[:3])
            arguments = program.arguments(lambda type: next(buffers) if type in DTYPES else next(scalars).to(type))
            program.kernel(GpuTask(id, count, thread, team, formats), *arguments, **dict(program.options))
            if is_vulkan:
                _report_loop_limit(status, team)

        text = build_module(_fill_skeleton(program.name, dtypes, types), body)
        return _preserve_special_values(text, program.name) if is_vulkan else _allow_fusing(text)


def _preserve_special_values(module: str, function: str) -> str:
    """The compiler carries SPIR-V operations that follow a function over into its shader."""
    before, host = module.split("util.func", 1)
    kernel, *closing = before.rsplit("}", 2)  # the last two braces end the inner module and the executable
    modes = "\n".join(spirv.preserving_modes(function, kernel))
    return "}".join([kernel + modes, *closing]) + "util.func" + host


def _allow_fusing(module: str) -> str:
    """A product and the sum that takes it become one `fma` in PTX only if both allow it.

    All other sums keep their own rounding, as do those behind `Task.as_written`.
    """
    products = set(re.findall(r"(%\w+) = arith\.mulf", module))

    def allow(operation: re.Match[str]) -> str:
        return operation[0] + " fastmath<contract>" * bool(products.intersection(operation.groups()))

    return re.sub(r"(%\w+) = arith\.(?:add|sub|mul)f ([%#\w]+), ([%#\w]+)", allow, module)


def _report_loop_limit(status: Buffer, team: Value) -> None:
    """Mesa's software driver lets a thread take 65,535 loop turns in all, then silently ends every loop after
    one turn. So end with a loop that needs a few, and tell the host if it is cut short.
    """
    turns = (team & 2).to("i32") + 2
    product = Variable(constant(1, "i32"))
    for _ in loop(0, turns.to(INDEX)):
        product.set(product * 2)
    with when(product.differs(constant(1, "i32") << turns)):
        memory.store(status, constant(1, "i32"))


def _fill_skeleton(name: str, dtypes: Sequence[str], scalars: Sequence[str]) -> str:
    def each(text: str, separator: str = ", ") -> str:
        return separator.join(text.format(i=i, element=element_of(dtype)) for i, dtype in enumerate(dtypes))

    sized = "tensor<?xi8>{{%size{i}}}"
    measure = "%size{i} = hal.buffer.length<%b{i} : !hal.buffer> : index\n"
    return skeleton(_DISPATCH, _HOST).format(
        name=name,
        threads=THREADS,
        total=len(dtypes),
        bindings=each("%b{i}: !stream.binding"),
        buffers=each("%b{i}: !hal.buffer"),
        scalars=", ".join(f"%s{i}: {type}" for i, type in enumerate(scalars)),
        subspans=each(
            "%m{i} = stream.binding.subspan %b{i}[%zero] : !stream.binding -> memref<?x{element}>{{%limit}}", "\n"
        ),
        imports=each(
            measure + "%t{i} = hal.tensor.import %b{i} : !hal.buffer -> " + sized,
            "\n",
        ),
        operands=", ".join([each("%t{i}"), *(f"%s{i}" for i in range(len(scalars)))]),
        types=", ".join([each(sized), *scalars]),
        tensors=each("%t{i}{{%size{i}}}"),
        exports=each(
            "%e{i} = hal.tensor.export %after#{i} : "
            + sized
            + " -> !hal.buffer\nutil.optimization_barrier %e{i} : !hal.buffer",
            "\n",
        ),
    )

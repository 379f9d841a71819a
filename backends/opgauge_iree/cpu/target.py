"""Compiles a program for one instruction set."""

from collections.abc import Sequence
from typing import Any

from opgauge import DTYPES, Inputs
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.plan import CpuPlan
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.builder import build_module
from opgauge_iree.ir.formats import Formats
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value
from opgauge_iree.plan import Plan, Program
from opgauge_iree.target import Target

# Arrays arrive as addresses. The anchor is there only so that the dispatch has an effect that IREE can see.
_SKELETON = """
stream.executable private @executable {{
  stream.executable.export public @{name} workgroups(%tasks: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %tasks, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{name}(%anchor: !stream.binding, {parameters}) {{
      %id = stream.dispatch.workgroup.id[0] : index
      %count = stream.dispatch.workgroup.count[0] : index
      %zero = arith.constant 0 : index
      %unused = stream.binding.subspan %anchor[%zero] : !stream.binding -> memref<64xi8>
      return
    }}
  }}
}}
util.func public @main(%anchor: !hal.buffer, %count: i64, {parameters}) attributes {{iree.abi.stub}} {{
  %tasks = arith.index_cast %count : i64 to index
  %before = hal.tensor.import %anchor : !hal.buffer -> tensor<64xi8>
  %after = flow.dispatch @executable::@{name}[%tasks](%before, {arguments}) : (tensor<64xi8>, {types}) -> %before
  %done = hal.tensor.export %after : tensor<64xi8> -> !hal.buffer
  util.optimization_barrier %done : !hal.buffer
  util.return
}}
"""


class CpuTarget(Target):
    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa, self.threads, self.name = isa, threads, isa.name

    @property
    def flags(self) -> tuple[str, ...]:
        isa = self.isa
        return (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={isa.architecture}-unknown-linux-gnu",
            f"--iree-llvmcpu-target-cpu={isa.cpu}",
            f"--iree-llvmcpu-target-cpu-features={isa.llvm_features}",
            "--iree-llvmcpu-debug-symbols=false",
        )

    def new_plan(self, names: Sequence[str], arrays: Inputs) -> Plan:
        return CpuPlan(names, arrays, self.isa, self.threads)

    def module(self, program: Program) -> str:
        types = ["f32" if type == "f32" else "i64" for type in program.types if type]

        # A NaN here is either the default one or comes from a 16-bit input, so its low bits are 0.
        formats = Formats(
            converts_float16="F16C" in self.isa.features or self.isa.architecture == "aarch64", has_short_nans=True
        )

        def body(parameters: list[Any], prologue: list[Any]) -> None:
            values = map(Value, parameters[1:], types)
            arguments = [
                None
                if type is None
                else Buffer(next(values), type, formats)
                if type in DTYPES
                else next(values).to(type)
                for type in program.types
            ]
            task = CpuTask(self.isa, Value(prologue[0], INDEX), Value(prologue[1], INDEX))
            program.kernel(task, *arguments, **dict(program.options))

        skeleton = _SKELETON.format(
            name=program.name,
            parameters=", ".join(f"%a{i}: {type}" for i, type in enumerate(types)),
            arguments=", ".join(f"%a{i}" for i in range(len(types))),
            types=", ".join(types),
        )
        return build_module(skeleton, body)

"""Compiles a program for one instruction set."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from opgauge import DTYPES, Inputs
from opgauge_iree.cpu import memory
from opgauge_iree.cpu.isa import Isa
from opgauge_iree.cpu.plan import CpuPlan
from opgauge_iree.cpu.subnormals import keeping_subnormals
from opgauge_iree.cpu.task import CpuTask
from opgauge_iree.ir.builder import build_module, skeleton
from opgauge_iree.ir.control import Variable, repeat_while
from opgauge_iree.ir.formats import Formats
from opgauge_iree.ir.task import Buffer
from opgauge_iree.ir.values import INDEX, Value
from opgauge_iree.plan import Plan, Program
from opgauge_iree.target import Target

# A dispatch gets the address of a block of 64-bit words: the next task, the next worker, the number of tasks, the
# addresses of its arrays, then its numbers. Each workgroup takes tasks until none are left. `main` runs one workgroup
# and waits; `start` hands some to a pool and returns. The anchor gives the dispatch an effect that IREE can see.
_DISPATCH = """
func.func @{name}(%anchor: !stream.binding, %block: i64) {{
  %zero = arith.constant 0 : index
  %unused = stream.binding.subspan %anchor[%zero] : !stream.binding -> memref<64xi8>
  return
}}
"""
_HOST = """
util.func public @main(%anchor: !hal.buffer, %block: i64) attributes {{iree.abi.stub}} {{
  %one = arith.constant 1 : index
  %before = hal.tensor.import %anchor : !hal.buffer -> tensor<64xi8>
  %after = flow.dispatch @executable::@{name}[%one](%before, %block) : (tensor<64xi8>, i64) -> %before
  %done = hal.tensor.export %after : tensor<64xi8> -> !hal.buffer
  util.optimization_barrier %done : !hal.buffer
  util.return
}}
util.func public @start(%anchor: !hal.buffer, %block: i64, %count: i64, %signal: !hal.fence)
    attributes {{iree.abi.stub}} {{
  %groups = arith.index_cast %count : i64 to index
  %before = hal.tensor.import %anchor : !hal.buffer -> tensor<64xi8>
  %after = flow.dispatch @executable::@{name}[%groups](%before, %block) : (tensor<64xi8>, i64) -> %before
  %ready = hal.tensor.barrier join(%after : tensor<64xi8>) => %signal : !hal.fence
  %done = hal.tensor.export %ready : tensor<64xi8> -> !hal.buffer
  util.optimization_barrier %done : !hal.buffer
  util.return
}}
"""


class CpuTarget(Target):
    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa = isa
        self.threads = threads
        self.name = isa.name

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
        # A NaN here is either the default one or comes from a 16-bit input, so its low bits are 0.
        formats = Formats("F16C" in self.isa.features or self.isa.architecture == "aarch64", has_short_nans=True)

        def body(parameters: list[Any], prologue: list[Any]) -> None:
            with keeping_subnormals(self.isa) if program.keeps_subnormals else contextlib.nullcontext():
                take_tasks(Buffer(Value(parameters[1], "i64"), "int64", formats))

        def take_tasks(block: Buffer) -> None:
            words = (memory.load(block + i) for i in itertools.count(2))
            count = next(words).to(INDEX)
            buffers = iter([Buffer(next(words), type, formats) for type in program.leaves if type in DTYPES])

            def argument(type: str) -> Buffer | Value:
                if type in DTYPES:
                    return next(buffers)
                return next(words).to(INDEX) if type == INDEX else next(words).to("i32").bitcast(type)

            arguments = program.arguments(argument)
            worker = memory.take_next(block + 1)
            id = Variable(memory.take_next(block))
            with repeat_while(lambda: id < count):
                program.kernel(CpuTask(self.isa, id.get(), count, worker), *arguments, **dict(program.options))
                id.set(memory.take_next(block))

        return build_module(skeleton(_DISPATCH, _HOST).format(name=program.name), body)

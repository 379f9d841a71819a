"""The backend that calls the C functions of a mapping."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opgauge.adapters.c import sanitizer
from opgauge.adapters.c.build import Toolchain
from opgauge.adapters.c.calls import Allocate, Invocation, KernelFault, Program, bind
from opgauge.adapters.c.code import check_symbols
from opgauge.adapters.c.driver import BuiltDriver, RunningDriver
from opgauge.adapters.c.entries import Entry
from opgauge.adapters.c.in_process import InProcessProgram, Library
from opgauge.adapters.c.mapping import MappingFile
from opgauge.backend import Backend, Kernel
from opgauge.contract import Contract
from opgauge.dtypes import Array, DType
from opgauge.errors import SetupError, unknown
from opgauge.faults import Fault
from opgauge.spec.document import Place
from opgauge.spec.model import Attributes, Inputs, Operation
from opgauge.staging import aligned_bytes

SCRATCH_ALIGNMENT = 16  # as `malloc` gives


class CBackend(Backend):
    def __init__(self, mapping: MappingFile, sanitize: bool = False, driver: type[BuiltDriver] | None = None) -> None:
        """Kernels run in this process, unless they need a driver: on a runner, or under a sanitizer or a debugger."""
        self.name = mapping.name
        self.mapping = mapping
        self.on_host = not mapping.runner
        if sanitize:
            sanitizer.require_instrumented(mapping)
        self._toolchain = Toolchain(mapping, sanitizer.FLAGS if sanitize else ())
        self._driver = driver or RunningDriver
        self._library = None if mapping.runner or sanitize or driver else Library(self._toolchain)  # in this process
        self._programs: dict[str, Program] = {}

    def device(self) -> str:
        return f"{shlex.join(self.mapping.runner) or 'host'}, through {self.mapping.code_name}"

    def supports(self, op: Operation) -> bool:
        entries = self.mapping.entries(op)
        # An entry that is one call into a built library may name a symbol of that library's dependencies, as in 0.1.0.
        is_plain = self._library and not self.mapping.sources
        if checked := [entry for entry in entries if not (is_plain and entry.is_one_call)]:
            check_symbols(self._toolchain, checked)
        return bool(entries)

    def contract(self, op: Operation) -> Sequence[Contract]:
        self.program(op)  # now, so that building it doesn't count against the time that a call may take
        return [entry.contract for entry in self.mapping.entries(op)]

    def kernel_names(self) -> Mapping[str, Place | None]:
        return {name: node.place for name, node in self.mapping.kernels.items()}

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        return CKernel(op, self.mapping.entries(op), self.program(op), attributes)

    def program(self, op: Operation) -> Program:
        if op.name not in self._programs:
            entries = self.mapping.entries(op)
            self._programs[op.name] = (
                InProcessProgram(self._library, entries) if self._library else self._driver(self._toolchain, entries)
            )
        return self._programs[op.name]


class CKernel(Kernel):
    """A handle is made in `upload` and destroyed in `download`, so that a benchmark times neither."""

    def __init__(self, op: Operation, entries: Sequence[Entry], program: Program, attributes: Attributes) -> None:
        self.op = op
        self.entries = entries
        self.program = program
        self.attributes = attributes
        self.allocate: Allocate = self._plain_scratch  # A caller that has guarded memory can offer that instead.
        self.report: Callable[[Fault], None] = _raise  # gets each fault that the driver saw
        self.reuses_handle = False  # If so, each handle is run twice, which shows state that the first run leaves.
        self._alignment = max(SCRATCH_ALIGNMENT, *(entry.contract.alignment for entry in entries))

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> tuple[Invocation, tuple[Array, ...]]:
        call = bind(self.op, self.entries, (inputs, out, self.attributes), self.allocate, self.program.word_bits)
        if self.reuses_handle and call.entry.create and not call.entry.contract.in_place:
            call.runs = 2
        invocation = self.program.invocation(call)
        invocation.create()
        return invocation, tuple(out)

    def call(self, arguments: Any) -> Any:
        invocation: Invocation = arguments[0]
        try:
            invocation.run()
        finally:
            while invocation.faults:
                self.report(invocation.faults.pop(0))
        self.own_seconds = invocation.seconds
        return arguments

    def download(self, results: Any) -> Any:
        invocation, out = results
        invocation.destroy()
        return out

    def _plain_scratch(self, name: str, size: int) -> Array:
        return aligned_bytes(size, self._alignment)


def _raise(fault: Fault) -> None:
    raise KernelFault(fault)


def load_mapping(path: Path, options: Mapping[str, str]) -> Backend:
    for key in options.keys() - {"sanitize"}:
        raise SetupError(unknown("option of a C mapping", key, ["sanitize", "precision"]))
    if options.get("sanitize", "address") != "address":
        raise SetupError(unknown("sanitizer", options["sanitize"], ["address"]))
    return CBackend(MappingFile(path), sanitize="sanitize" in options)

"""Makes the calls of a record under gdb. The C driver reads them from a file, so gdb's `run` can repeat them."""

import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from opgauge.adapters.c.backend import CBackend
from opgauge.adapters.c.driver import Recorder
from opgauge.adapters.c.mapping import MAPPING_SUFFIXES, MappingFile
from opgauge.errors import SetupError
from opgauge.faults import Fault
from opgauge.isolation.caller import KernelCaller
from opgauge.isolation.record import CallRecord
from opgauge.plugins import InMemory, NamedSource, Source
from opgauge.spec.model import Operation

_STOP_AT_FAULT = Path(__file__).with_name("stop_at_fault.gdb")


class Debugger:
    def __init__(self, source: Source) -> None:
        if not (isinstance(source, NamedSource) and source.path and source.path.suffix.lower() in MAPPING_SUFFIXES):
            raise SetupError(f"--gdb needs a C mapping, and {source.label} is none; --in-process suits any debugger")
        mapping = MappingFile(source.path)
        if mapping.runner:
            raise mapping.fields["runner"].error("--gdb works only on this machine; --sanitize address finds the line")
        if not shutil.which("gdb"):
            raise SetupError("--gdb needs gdb, which is not installed")
        self._is_sanitized = "sanitize" in dict(source.options)
        self._backend = CBackend(mapping, self._is_sanitized, driver=Recorder)

    def run(self, op: Operation, record: CallRecord, faults: Sequence[Fault]) -> None:
        """If one of the `faults` is a bad access or a crash, gdb stops there. Otherwise it stops in the first call."""
        caller = KernelCaller(InMemory(self._backend.name, self._backend), is_in_process=True)
        caller.learn(op)
        for _ in caller.perform(record):
            pass
        recorder = self._backend.program(op)
        assert isinstance(recorder, Recorder)
        if any(fault.kind in ("crash", "overrun") for fault in faults):
            stops = ["on_sanitizer_report"] * self._is_sanitized
        else:
            stops = recorder.symbols
        commands = ["set breakpoint pending on", *(f"break '{symbol}'" for symbol in stops), "run"]
        with tempfile.NamedTemporaryFile(prefix="opgauge-calls-") as calls:
            calls.write(recorder.requests)
            calls.flush()
            options = [*(f"--eval-command={command}" for command in commands), f"--command={_STOP_AT_FAULT}"]
            handler = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for gdb.
            try:
                subprocess.run(["gdb", "-q", *options, "--args", recorder.folder / "driver", calls.name], check=False)
            finally:
                signal.signal(signal.SIGINT, handler)

"""Calls C kernels in this process, through ctypes."""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.adapters.c import binaries
from opgauge.adapters.c.build import Toolchain, digest
from opgauge.adapters.c.calls import BoundCall, Invocation, Program, bind_entry, number_fields
from opgauge.adapters.c.code import library_arguments, missing_symbol
from opgauge.adapters.c.entries import Entry
from opgauge.adapters.c.functions import Function
from opgauge.adapters.c.glue import glue, symbols_of

_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_void_p)
_initialized: set[tuple[int, str]] = set()  # so that `init` runs once, however often a library is loaded


class _Value(ctypes.Structure):
    """This and `_Call` are the structures of opgauge_call.h."""

    _fields_ = (("pointer", ctypes.c_void_p), ("integer", ctypes.c_int64), ("real", ctypes.c_double))


class _Call(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.POINTER(_Value)),
        ("count", ctypes.c_size_t),
        ("handle", ctypes.c_void_p),
        ("is_created", ctypes.c_int32),
        ("failed", ctypes.c_int32),
        ("status", ctypes.c_int32),
    )


_Steps = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Call)) * 3


class Library:
    """All of a mapping's code, loaded and initialized."""

    def __init__(self, toolchain: Toolchain) -> None:
        self.mapping = mapping = toolchain.mapping
        self.toolchain = toolchain
        self.file = self._file()
        self._loaded = self._load(self.file)
        for entry in mapping.init:
            if (key := (self._loaded._handle, entry.run.symbol)) not in _initialized:
                self._initialize(entry)
                _initialized.add(key)

    def function(self, function: Function) -> Any:
        try:
            return self._loaded[function.symbol]
        except AttributeError:
            raise missing_symbol(self.mapping, function) from None

    def _file(self) -> Path | str:
        mapping = self.mapping
        is_static = bool(mapping.library and binaries.is_archive(mapping.library))
        if not mapping.sources and not is_static:
            return mapping.library or str(mapping.system_library)
        named = library_arguments(mapping, is_portable=False)
        # The linker would drop whatever nothing refers to yet.
        libraries = ["-Wl,--no-as-needed,--whole-archive", *named, "-Wl,--no-whole-archive"]
        if mapping.library and not is_static:  # Load it first, so that no installed library takes its place.
            self._load(mapping.library)
        # Without -Bsymbolic, the sources' calls to their own `expf` would go to the one that Python has loaded.
        return self.toolchain.link(["-shared", "-Wl,-Bsymbolic", *self.toolchain.compile_sources(), *libraries], ".so")

    def _load(self, file: Path | str) -> ctypes.CDLL:
        try:
            return ctypes.CDLL(str(file))
        except OSError as error:
            cause = str(error)
        theirs = binaries.processor_of(file) if isinstance(file, Path) else None
        ours = binaries.processor_of(Path(sys.executable))
        if theirs and theirs != ours:  # The loader's own words for this are "No such file or directory".
            cause = f"it is built for {theirs}, and this machine is {ours}; a `runner` can run it elsewhere"
        elif file == self.mapping.library and not Path(file).exists():
            cause = f"there is no file {file}; name an installed library under `system_library`"
        raise self.mapping.code.error(f"can't load it: {cause}")

    def _initialize(self, entry: Entry) -> None:
        try:
            _Direct(self.function(entry.run), bind_entry(entry, {}, {}, _WORD_BITS)).run()
        except (ValueError, RuntimeError) as error:
            raise entry.run.node.error(str(error)) from None


class InProcessProgram(Program):
    """ctypes calls an entry that `is_one_call` directly, so that needs no compiler. The others go through glue."""

    word_bits = _WORD_BITS

    def __init__(self, library: Library, entries: Sequence[Entry]) -> None:
        self._functions = {f.symbol: library.function(f) for entry in entries for f in entry.functions}
        self._steps: dict[Entry, Any] = {}
        self._library = library
        if glued := [entry for entry in entries if not entry.is_one_call]:
            self._steps = dict(zip(glued, self._load_glue(glued), strict=True))

    def invocation(self, call: BoundCall) -> Invocation:
        if call.entry in self._steps:
            return _ThroughGlue(self._steps[call.entry], call)
        return _Direct(self._functions[call.entry.run.symbol], call)

    def _load_glue(self, entries: Sequence[Entry]) -> Any:
        symbols = symbols_of(entries)
        toolchain = self._library.toolchain
        # Two libraries with the same signatures must not share one table, so each gets a file of its own.
        identity = digest(repr([self._library.file, symbols]).encode())
        text = f'{glue(entries, is_linked=False)}char opgauge_library[] = "{identity}";\n'
        loaded = ctypes.CDLL(str(toolchain.link(["-shared", toolchain.compile_ours(text)], ".so")))
        table = (ctypes.c_void_p * len(symbols)).in_dll(loaded, "opgauge_functions")
        table[:] = [ctypes.cast(self._functions[symbol], ctypes.c_void_p).value for symbol in symbols]
        return (_Steps * len(entries)).in_dll(loaded, "opgauge_entries")


class _Direct(Invocation):
    def __init__(self, address: Any, call: BoundCall) -> None:
        super().__init__()
        self._address = address
        self._call = call  # which keeps the arrays alive
        self._arguments = [ctypes.c_void_p(v.ctypes.data) if isinstance(v, np.ndarray) else v for v in call.values]
        self._success_codes = call.entry.run.success_codes if call.entry.run.status else None

    def run(self) -> None:
        code = self._address(*self._arguments)
        if self._success_codes is not None and code not in self._success_codes:
            raise self._call.entry.run.failure(code)


class _ThroughGlue(Invocation):
    def __init__(self, steps: Any, call: BoundCall) -> None:
        super().__init__()
        self._create, self._run, self._destroy = steps
        self._call = call
        self._state = _Call((_Value * len(call.values))(*map(_packed, call.values)), call.count)

    def create(self) -> None:
        if not self._state.is_created:
            self._step(self._create)

    def run(self) -> None:
        self.create()
        for _ in range(self._call.runs):
            self._step(self._run)

    def destroy(self) -> None:
        self._step(self._destroy)

    def _step(self, step: Any) -> None:
        state = self._state
        step(state)
        if state.failed:
            self._destroy(state)
            failed = self._call.entry.functions[state.failed - 1]
            state.failed = 0
            raise failed.failure(state.status)


def _packed(value: Any) -> _Value:
    if isinstance(value, np.ndarray):
        return _Value(value.ctypes.data, value.itemsize)
    if isinstance(value, ctypes.Array):
        return _Value(ctypes.addressof(value))
    return _Value(None, *number_fields(value))

"""Calls C kernels through driver.c: in a process of their own, which may be on another machine."""

import contextlib
import ctypes
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from opgauge.adapters.c import binaries, runner, sanitizer
from opgauge.adapters.c.build import Toolchain
from opgauge.adapters.c.calls import BoundCall, Invocation, KernelLost, Program, bind_entry
from opgauge.adapters.c.code import library_arguments
from opgauge.adapters.c.entries import Entry
from opgauge.adapters.c.glue import glue
from opgauge.adapters.c.messages import RESTART, Request
from opgauge.adapters.c.runner import MARK, Connection, Disconnected
from opgauge.errors import SetupError
from opgauge.faults import Fault, changed_mode, mode_words

SOURCE = Path(__file__).with_name("driver.c")
_DONE, _ENDED, _NO_MEMORY, _REPORT = range(4)  # the kinds of reply


def build_driver(toolchain: Toolchain, entries: Sequence[Entry]) -> Path:
    """Gives a folder with the driver and any shared library that it needs."""
    mapping = toolchain.mapping
    library = mapping.library
    ours = [toolchain.compile_ours(text) for text in (SOURCE.read_text(), glue(entries, is_linked=True))]
    inputs: list[Path | str] = [*ours, *toolchain.compile_sources(), *library_arguments(mapping, is_portable=True)]
    try:
        driver = toolchain.link([*inputs, "-Wl,-rpath,$ORIGIN"], ".driver")  # to find a library in its own folder
    except SetupError:
        wanted = binaries.processor_of(ours[0])
        if library and (found := binaries.processor_of(library)) and wanted and found != wanted:
            raise mapping.fields["library"].error(f"it is built for {found}, and `compiler` is for {wanted}") from None
        raise
    return runner.package(driver, library if library and not binaries.is_archive(library) else None)


class BuiltDriver(Program):
    def __init__(self, toolchain: Toolchain, entries: Sequence[Entry]) -> None:
        self.mapping = toolchain.mapping
        self.entries = [*entries, *self.mapping.init]
        self.folder = build_driver(toolchain, self.entries)

    def invocation(self, call: BoundCall) -> Invocation:
        return _DriverInvocation(self, Request(self.entries.index(call.entry), call))

    def init_requests(self) -> list[Request]:
        calls = [bind_entry(entry, {}, {}, self.word_bits) for entry in self.mapping.init]
        return [Request(self.entries.index(call.entry), call, is_init=True) for call in calls]

    def perform(self, request: Request, invocation: Invocation) -> None:
        """Make the call, and leave in `invocation` what was seen of it."""
        raise NotImplementedError


class Recorder(BuiltDriver):
    """Makes no call, but keeps the requests for a driver that a debugger will start on this machine."""

    word_bits = 8 * ctypes.sizeof(ctypes.c_void_p)

    def __init__(self, toolchain: Toolchain, entries: Sequence[Entry]) -> None:
        super().__init__(toolchain, entries)
        self.requests = b"".join(part for request in self.init_requests() for part in request.parts())
        self.symbols: list[str] = []  # of the kernels that they call

    def perform(self, request: Request, invocation: Invocation) -> None:
        self.requests += b"".join(request.parts())
        self.symbols = list(dict.fromkeys([*self.symbols, request.call.entry.run.symbol]))


class RunningDriver(BuiltDriver):
    def __init__(self, toolchain: Toolchain, entries: Sequence[Entry]) -> None:
        super().__init__(toolchain, entries)
        self._connection: Connection | None = None
        self._is_initialized = False
        self._turn = threading.Lock()
        self._ready()

    def perform(self, request: Request, invocation: Invocation) -> None:
        with self._turn:
            self._exchange(self._ready(), request, invocation)

    def restart(self) -> bool:
        if self._connection and self._is_initialized:
            with contextlib.suppress(KernelLost):  # The driver answers that its process has ended.
                self._exchange(self._connection, None, Invocation())
        return True

    def _ready(self) -> Connection:
        if not self._connection:
            self._connection = runner.connect(self.mapping, self.folder)
            self.word_bits = self._connection.word_bits
            self._disconnect = weakref.finalize(self, self._connection.close)
        connection = self._connection
        for request in () if self._is_initialized else self.init_requests():
            try:
                self._exchange(connection, request, Invocation())
            except (ValueError, RuntimeError, KernelLost) as error:
                raise request.call.entry.run.node.error(str(error)) from None
        self._is_initialized = True
        return connection

    def _exchange(self, connection: Connection, request: Request | None, invocation: Invocation) -> None:
        """With no request, the driver is asked for a new process."""
        try:
            connection.send([*request.parts()] if request else [RESTART])
            failure = self._receive(connection, request, invocation)
        except BaseException as error:  # Also on Ctrl-C, or the next call would read this one's reply.
            self._forget_connection()
            if isinstance(error, Disconnected):
                raise KernelLost(Fault("crash", str(error))) from None
            raise
        if failure:
            raise failure

    def _receive(self, connection: Connection, request: Request | None, invocation: Invocation) -> Exception | None:
        """Read one reply, and any reports of a sanitizer before it. Gives what to raise for it."""
        while (kind := _kind_of_reply(connection)) == _REPORT and request:
            report = _take_report(connection, request)
            print(report.shown, end="", file=sys.stderr)
            invocation.faults.append(report.fault(self.mapping.folder))
        if kind == _DONE and request:
            failure = _take_outcome(connection, request, invocation)
        elif kind == _NO_MEMORY:
            failure = MemoryError("the target has too little memory for the arrays")
        elif kind == _ENDED:
            goes_on, length = _words(connection, 2)
            cause = connection.receive(length).decode()
            if not goes_on:
                raise Disconnected(cause)
            self._is_initialized = False
            # If the sanitizer ended the process, its report says more than the exit status does.
            is_explained = invocation.faults and cause == sanitizer.ENDING
            failure = KernelLost(invocation.faults.pop() if is_explained else Fault("crash", cause))
        else:
            raise Disconnected("the driver's reply is damaged")
        _expect_mark(connection)
        return failure

    def _forget_connection(self) -> None:
        self._disconnect()
        self._connection = None
        self._is_initialized = False


class _DriverInvocation(Invocation):
    """The driver takes all the steps at once, so that a call costs one round trip. It times the kernel itself."""

    def __init__(self, program: BuiltDriver, request: Request) -> None:
        super().__init__()
        self._program = program
        self._request = request

    def run(self) -> None:
        self._program.perform(self._request, self)


def _take_outcome(connection: Connection, request: Request, invocation: Invocation) -> Exception | None:
    failed, status, nanoseconds, mode_before, mode_after = _words(connection, 5)
    for buffer in request.buffers:
        buffer.take_back(connection.receive(buffer.window.size))
    invocation.seconds = max(nanoseconds, 1) / 1e9
    if mode_after != mode_before:
        invocation.faults.append(Fault("state", changed_mode(mode_words(mode_after >> bit & 1 for bit in range(4)))))
    return request.call.entry.functions[failed - 1].failure(status) if failed else None


def _take_report(connection: Connection, request: Request) -> sanitizer.Report:
    buffer, is_before, size, is_write, length = _words(connection, 5)
    text = connection.receive(length).decode(errors="replace")
    _expect_mark(connection)
    array = request.buffers[buffer].name if buffer >= 0 else None
    return sanitizer.Report(text, array, is_before=bool(is_before), access_bytes=size, is_write=bool(is_write))


def _kind_of_reply(connection: Connection) -> int:
    _expect_mark(connection)
    return _words(connection, 1)[0]


def _words(connection: Connection, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", connection.receive(8 * count))


def _expect_mark(connection: Connection) -> None:
    if connection.receive(len(MARK)) != MARK:
        raise Disconnected("the driver's reply is damaged")

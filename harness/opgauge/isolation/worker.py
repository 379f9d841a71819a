"""An object that lives in another process, where a crash, a hang or a leak can't reach its owner."""

import contextlib
import faulthandler
import math
import os
import pickle
import re
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, NoReturn

import psutil

from opgauge.errors import SetupError
from opgauge.isolation import forkserver

_POLL_SECONDS = 0.02
_KEPT_OUTPUT = 4000  # bytes
_RESULT, _ITEM, _ERROR = "result", "item", "error"  # the kinds of reply


class WorkerLost(Exception):
    """The worker is gone. `kind` is crash, hang or memory."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


class Worker[T]:
    """Holds `make()` in a process of its own. `call` runs one of its methods there."""

    def __init__(self, make: Callable[[], T], timeout: float = math.inf, python: str = sys.executable) -> None:
        self.timeout = timeout
        self.max_memory = math.inf  # bytes resident
        self._printed = b""
        channel, their_channel = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        self._output, their_output = socket.socketpair()
        with their_channel, their_lifeline, their_output:
            forkserver.fork(their_channel.fileno(), their_lifeline.fileno(), their_output.fileno(), python)
        self._channel = Connection(channel.detach())
        self._reports = self._lifeline.makefile("rb", buffering=0)
        self._events = select.poll()
        for source in (self._channel, self._lifeline, self._output):
            self._events.register(source, select.POLLIN)
        self._next_check = 0.0
        try:
            if not (pid := self._reports.readline()):
                raise SetupError(f"can't start a worker process with {python}, which must have opgauge installed")
            self._process = psutil.Process(int(pid))
            self._channel.send((Path.cwd(), sys.path if python == sys.executable else None, dict(os.environ)))
            self._request(make)
        except BaseException:
            self.close()
            raise

    def call[**P, R](self, method: Callable[Concatenate[T, P], R], *arguments: P.args, **keywords: P.kwargs) -> R:
        result: R = self._request((method, arguments, keywords))
        return result

    def stream[**P, R](
        self, method: Callable[Concatenate[T, P], Iterator[R]], *arguments: P.args, **keywords: P.kwargs
    ) -> Iterator[R]:
        """A generator's items as they come, so that those before a crash aren't lost. Each has the whole timeout."""
        self._send((method, arguments, keywords))
        while (reply := self._receive())[0] == _ITEM:
            yield reply[1]

    @property
    def printed(self) -> str:
        """The end of what it printed during the last call."""
        return self._printed.decode(errors="replace")

    @property
    def memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(self._process.memory_info().rss)
        return 0

    def pause(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.suspend()

    def resume(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.resume()

    def kill(self) -> None:
        """Safe from any thread: a call in progress raises WorkerLost."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        for held in (self._reports, self._lifeline, self._channel, self._output):
            held.close()

    def _request(self, request: Any) -> Any:
        self._send(request)
        return self._receive()[1]

    def _send(self, request: Any) -> None:
        self._printed = b""
        message = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        try:
            self._channel.send_bytes(message)
        except OSError:
            raise self._crash() from None

    def _receive(self) -> tuple[str, Any]:
        try:
            self._wait()
            kind, content = self._channel.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        if kind == _ERROR:
            raise content
        return kind, content

    def _wait(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            ready = dict(self._events.poll(1000 * _POLL_SECONDS))
            if self._output.fileno() in ready and self._read_output() and time.monotonic() < deadline:
                ready = {}  # first take all that it has printed
            if (now := time.monotonic()) > self._next_check and self.max_memory < math.inf:
                self._next_check = now + _POLL_SECONDS
                if self.memory > self.max_memory:
                    raise WorkerLost("memory", f"used more than {self.max_memory / 2**30:.1f} GiB of memory")
            if self._channel.fileno() in ready:
                return
            if self._lifeline.fileno() in ready:
                raise EOFError
            if now > deadline:
                raise WorkerLost("hang", f"no answer within {self.timeout:g} s")

    def _read_output(self) -> bool:
        if text := self._output.recv(1 << 16):
            self._printed = (self._printed + text)[-_KEPT_OUTPUT:]
        else:
            self._events.unregister(self._output)
        return bool(text)

    def _crash(self) -> WorkerLost:
        if not select.select([self._lifeline], [], [], 1)[0]:
            self.kill()  # it closed its channel but lives on
        report = self._reports.readline()
        self._output.setblocking(False)
        with contextlib.suppress(OSError, KeyError):
            while self._read_output():
                pass
        code = int(report or -signal.SIGKILL)
        names = {number.value: number.name for number in signal.Signals}
        cause = f"exited with status {code}" if code >= 0 else f"killed by {names.get(-code, f'signal {-code}')}"
        # The fault handler lists the Python frames, innermost first. Ours and the libraries' say little.
        printed, _, frames = self.printed.partition("Fatal Python error")
        self._printed = printed.encode()
        for file, line in re.findall(r'File "(.+)", line (\d+)', frames):
            if not file.startswith((str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")):
                return WorkerLost("crash", f"{cause} ({Path(file).name}:{line})")
        return WorkerLost("crash", cause)


def serve_requests(descriptor: int) -> NoReturn:
    """The worker's side."""
    try:
        os.set_inheritable(descriptor, False)
        channel = Connection(descriptor)
        folder, import_path, environment = channel.recv()
        sys.path[:] = import_path or sys.path
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a thousand crashing cases would fill the disk
        faulthandler.enable(all_threads=False)
        sys.stdout = sys.stderr
        held: list[object] = []

        def reply(kind: str, content: Any) -> None:
            with contextlib.suppress(ValueError, OSError):
                sys.stderr.flush()
            channel.send_bytes(pickle.dumps((kind, content), pickle.HIGHEST_PROTOCOL))

        while True:
            message = channel.recv_bytes()
            try:
                if not held:
                    held.append(pickle.loads(message)())
                    reply(_RESULT, None)
                    continue
                method, arguments, keywords = pickle.loads(message)
                result = method(held[0], *arguments, **keywords)
                for item in result if isinstance(result, Generator) else ():
                    reply(_ITEM, item)
                reply(_RESULT, None if isinstance(result, Generator) else result)
            except SetupError as error:
                reply(_ERROR, SetupError(str(error)))
            except Exception:  # as text: unpickling a stranger's exception would import its module
                reply(_ERROR, RuntimeError(f"in a worker:\n{traceback.format_exc()}"))
    finally:
        os._exit(0)

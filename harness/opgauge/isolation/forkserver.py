"""A clean process that has imported NumPy and the harness, and forks a worker in a few milliseconds.

It never loads a backend, so it has no threads and is safe to fork. Unlike `multiprocessing`'s, it doesn't
import the caller's `__main__`, and workers can ask it for workers of their own.
"""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
from typing import NamedTuple

_STOP_SECONDS = 5

_lock = threading.Lock()
_has_forked = False


class _Server(NamedTuple):
    control: socket.socket
    process: "subprocess.Popen[bytes] | None"  # None in a worker, which shares the server that forked it


_servers: dict[str, _Server] = {}  # by their Python


def start(python: str = sys.executable) -> socket.socket:
    """Start the server if it isn't running. Call this early, and it imports while the caller does."""
    with _lock:
        server = _servers.get(python)
        if not server or (server.process and server.process.poll() is not None):
            control, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [python, "-P", "-c", f"import {__name__} as s; s.serve({theirs.fileno()})"],
                    # Dask sets this for its workers, and it makes every large temporary fault its pages in anew.
                    env={key: value for key, value in os.environ.items() if key != "MALLOC_TRIM_THRESHOLD_"},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C goes to the front alone, which stops its workers
                )
            atexit.register(_stop, control, process, os.getpid())
            server = _servers[python] = _Server(control, process)
        return server.control


def _stop(control: socket.socket, server: "subprocess.Popen[bytes]", owner: int) -> None:
    """Wait for the workers to go, so that none outlives the run. If we are killed instead, they go by themselves."""
    if os.getpid() == owner and _has_forked:  # A forked copy of us must leave the server alone.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired, KeyboardInterrupt):
            control.shutdown(socket.SHUT_WR)
            server.wait(_STOP_SECONDS)


def fork(channel: int, lifeline: int, output: int, python: str) -> None:
    """Ask for a worker that serves `channel` and prints to `output`.

    `lifeline` gets its process id, then its exit code, a line each. Closing the lifeline kills the worker.
    """
    global _has_forked
    control = start(python)
    _has_forked = True
    socket.send_fds(control, [b"."], [channel, lifeline, output, control.fileno()])


def _make_pools_fork() -> None:
    """A kernel may use `multiprocessing`, and only a forked child has the kernel file's module.

    Python 3.14 no longer forks by default. `set_start_method` would make the kernel's own call of it raise.
    """
    import multiprocessing

    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]


def serve(descriptor: int) -> None:
    import gc

    import opgauge.run.scheduler  # noqa: F401 - all that a worker needs, imported once
    from opgauge.isolation import watcher
    from opgauge.isolation.worker import serve_requests

    _make_pools_fork()
    gc.freeze()  # or each worker's first collection would copy every page
    requests = socket.socket(fileno=descriptor)
    alive, kept_open = os.pipe()  # The watchers read the end of this pipe when the server ends.
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        channel, lifeline, output, control = descriptors
        if not os.fork():
            requests.close()
            os.close(kept_open)
            watcher.adopt_orphans()
            if worker := os.fork():
                watcher.watch(worker, lifeline, alive, [channel, output, control])
            os.close(alive)
            _servers[sys.executable] = _Server(socket.socket(fileno=control), None)
            os.setpgid(0, 0)
            os.close(lifeline)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            serve_requests(channel)
        for received in descriptors:
            os.close(received)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os.close(kept_open)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)

"""A clean process that has imported NumPy and the harness, and forks a worker in a few milliseconds.

It never loads a backend, so it has no threads and is safe to fork. Unlike `multiprocessing`'s, it doesn't
import the caller's `__main__`, and workers can ask it for workers of their own.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import NoReturn

_lock = threading.Lock()
_control: socket.socket | None = None
_process: "subprocess.Popen[bytes] | None" = None


def start() -> socket.socket:
    """Start the server if it isn't running. Call this early, and it imports while the caller does."""
    global _control, _process
    with _lock:
        if _control is None or (_process and _process.poll() is not None):
            _control, theirs = socket.socketpair()
            with theirs:
                _process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"import {__name__} as s; s.serve({theirs.fileno()})"],
                    # Dask sets this for its workers, and it makes every large temporary fault its pages in anew.
                    env={key: value for key, value in os.environ.items() if key != "MALLOC_TRIM_THRESHOLD_"},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C goes to the front alone, which stops its workers
                )
        return _control


def fork(channel: int, lifeline: int, output: int) -> None:
    """Ask for a worker that serves `channel` and prints to `output`.

    `lifeline` gets its process id, then its exit code, a line each. Closing the lifeline kills the worker.
    """
    control = start()
    socket.send_fds(control, [b"."], [channel, lifeline, output, control.fileno()])


def serve(descriptor: int) -> None:
    global _control
    import gc

    import opgauge.run.case_runner  # noqa: F401 - all that a worker needs, imported once
    from opgauge.isolation.worker import serve_requests

    gc.freeze()  # or each worker's first collection would copy every page
    requests = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        channel, lifeline, output, control = descriptors
        if not os.fork():
            requests.close()
            if worker := os.fork():
                _watch(worker, lifeline, [channel, output, control])
            _control = socket.socket(fileno=control)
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
    os._exit(0)


def _watch(worker: int, lifeline: int, unused: list[int]) -> NoReturn:
    """Report how the worker ends, and end it and its children when its owner lets go or dies."""

    def kill() -> None:
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)

    def kill_when_released() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        kill()

    try:
        for descriptor in unused:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            os.setpgid(worker, worker)
        threading.Thread(target=kill_when_released, daemon=True).start()
        os.write(lifeline, b"%d\n" % worker)
        code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        os.write(lifeline, b"%d\n" % code)
    finally:
        kill()
        os._exit(0)

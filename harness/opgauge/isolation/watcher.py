"""The parent of a worker. It reports how the worker ends, and leaves nothing of it behind."""

import contextlib
import ctypes
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import psutil

CLEANING_SECONDS = 3  # after which a process that can't be killed is left
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.002


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes our child, so neither `setsid` nor a double fork can hide it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def watch(worker: int, lifeline: int, server_alive: int, unused: Sequence[int]) -> NoReturn:
    """End the worker and its descendants when its owner lets go of `lifeline`, or when the server ends."""
    locks: list[Path] = []

    def kill_when_closed(descriptor: int) -> None:
        with contextlib.suppress(OSError):
            os.read(descriptor, 1)
        with contextlib.suppress(OSError, psutil.Error):
            process.suspend()  # It must neither take nor release a lock from now on.
            locks.extend(_build_locks(process))
        with contextlib.suppress(psutil.Error):
            process.kill()

    try:
        process = psutil.Process(worker)
        for descriptor in unused:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            os.setpgid(worker, worker)
        with contextlib.suppress(OSError):  # The owner may be gone already.
            os.write(lifeline, b"%d\n" % worker)
        for descriptor in (lifeline, server_alive):
            threading.Thread(target=kill_when_closed, args=[descriptor], daemon=True).start()
        while (ended := os.wait())[0] != worker:  # Adopted children end here too.
            pass
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)
        _kill_descendants()
        for lock in {*locks}:
            with contextlib.suppress(OSError):
                lock.unlink()
        os.write(lifeline, b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
    finally:
        os._exit(0)


def _kill_descendants() -> None:
    deadline = time.monotonic() + CLEANING_SECONDS
    with contextlib.suppress(ChildProcessError):  # This says that none is left.
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
                time.sleep(_POLL_SECONDS)


def _build_locks(process: psutil.Process) -> list[Path]:
    """The locks of the PyTorch extensions that it is building. Every later build would wait for them forever.

    PyTorch's `FileBaton` makes an empty, executable file called `lock`, and holds it open for reading.
    """
    held = [Path(file.path) for file in process.open_files() if Path(file.path).name == "lock" and file.mode == "r"]
    return [path for path in held if not path.stat().st_size and path.stat().st_mode & stat.S_IXUSR]

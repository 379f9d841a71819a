"""How long other programs kept this process from its CPUs, by the accounts of Linux's scheduler."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

_TASKS = Path("/proc/self/task")


@dataclass(frozen=True)
class _Queueing:
    seconds: float = 0.0  # that a thread was ready to run, but had no CPU
    turns: int = 0  # that it got on a CPU


class Contention:
    """Measures waiting from the moment that it is made. On a system without those accounts, it finds none."""

    def __init__(self) -> None:
        self._threads = _queueing()
        self._others = _others_seconds()

    def lost_seconds(self, calls: int) -> float:
        """Of the waiting so far, the part that can have moved the median time of so many calls."""
        if not self._threads:
            return 0.0
        others = _others_seconds() - self._others
        waited = 0.0
        for thread, now in _queueing().items():
            before = self._threads.get(thread, _Queueing())
            # A wait of the calling thread spoils only one call, but that of a thread in a pool can slow many.
            if thread != threading.get_native_id() or now.turns - before.turns > calls / 4:
                waited += now.seconds - before.seconds
        # A kernel with too many threads also waits on an idle machine, and that time is its own.
        return max(min(waited, others), 0)


def _queueing() -> dict[int, _Queueing]:
    threads = {}
    for path in _TASKS.glob("*/schedstat"):
        with contextlib.suppress(OSError, ValueError):  # The thread may just have ended.
            _, nanoseconds, turns = map(int, path.read_text().split())
            threads[int(path.parent.name)] = _Queueing(nanoseconds / 1e9, turns)
    return threads


def _others_seconds() -> float:
    """A clock of the time that our CPUs were neither idle nor ours."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    used = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus]
    idle = sum(times.idle + times.iowait for times in used)
    return float(len(cpus) * time.monotonic() - idle - time.process_time())

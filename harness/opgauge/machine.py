"""Facts about this machine."""

import os
import platform
import re
from pathlib import Path

from opgauge.errors import SetupError


def cpu_count() -> int:
    """The CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE)
    return found[1] if found else platform.machine()


def limit_threads(count: int) -> None:
    """Hold this process, and those that it starts, to `count` CPUs and as many threads."""
    if count > cpu_count():
        raise SetupError(f"{count} threads were asked for, but this process may use only {cpu_count()} CPUs")
    if count < cpu_count():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(count)))

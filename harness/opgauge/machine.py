"""Facts about this machine."""

import datetime
import os
import platform
import re
from pathlib import Path
from typing import Any

from opgauge.errors import SetupError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroup v2 and v1


def cpu_count() -> int:
    """The CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    """The bytes that could be used now without swapping, within the limit of a container."""
    import psutil  # slow, and `--help` imports this module

    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([int(psutil.virtual_memory().available), *(int(limit) for limit in limits if limit.isdigit())])


def _cpu_info(key: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{key}\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE)
    return found[1] if found else ""


def cpu_name() -> str:
    return _cpu_info("model name") or platform.machine()


def cpu_flags() -> list[str]:
    """Linux's names for the features of an x86 processor. Elsewhere there are none."""
    return _cpu_info("flags").split()


def limit_threads(count: int) -> None:
    """Hold this process, and those that it starts, to `count` CPUs and as many threads."""
    if count > cpu_count():
        raise SetupError(f"{count} threads were asked for, but this process may use only {cpu_count()} CPUs")
    if count < cpu_count():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(count)))


def describe_machine() -> dict[str, Any]:
    import importlib.metadata  # slow, and `--help` imports this module

    return {
        "opgauge": importlib.metadata.version("opgauge"),
        "numpy": importlib.metadata.version("numpy"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": cpu_name(),
        "cpus": cpu_count(),
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }

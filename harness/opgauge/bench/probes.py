"""Builds the loops of probes.c for this processor, and runs them on all of its CPUs at once."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_SOURCE = Path(__file__).with_suffix(".c")
_MACROS = ("avx512bw", "avx512_vnni", "avx_vnni", "avx512_bf16", "avx512_fp16")
_SECONDS = 0.002  # for one probe
_PAGE = 4096


class NoProbes(Exception):
    """Says why this machine can't be measured."""


def build(flags: Collection[str]) -> ctypes.CDLL:
    """The probes for a CPU with these flags, as Linux names them."""
    if "avx2" not in flags or "fma" not in flags:
        raise NoProbes("limits are measured only on x86-64 with AVX2, under Linux")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    macros = [f"-D{flag}" for flag in _MACROS if flag in flags]
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "probes.so"))
        command = [*compiler, "-O1", "-shared", "-fPIC", *macros, str(_SOURCE), "-o", library]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
            return ctypes.CDLL(library)
        except subprocess.CalledProcessError as error:
            raise NoProbes(f"{compiler[0]} could not build the probes: {error.stderr.strip()[-200:]}") from None
        except OSError as error:
            raise NoProbes(f"the probes need a C compiler and a folder to run from: {error}") from None


def best_rate(library: ctypes.CDLL, names: Sequence[str], size: int = 0) -> float:
    """The sum, over the CPUs, of the best rate of these probes. The CPUs share out `size` bytes of memory."""
    probes = [getattr(library, name) for name in names if hasattr(library, name)]
    for probe in probes:
        probe.argtypes = (ctypes.c_void_p, ctypes.c_long, ctypes.c_double)
        probe.restype = ctypes.c_double
    cpus = os.sched_getaffinity(0)
    share = max(size // len(cpus) // _PAGE, 1) * _PAGE
    together = threading.Barrier(len(cpus))

    def on_cpu(cpu: int) -> float:
        try:
            os.sched_setaffinity(0, {cpu})  # of this thread alone
            memory = np.ones(share + _PAGE, np.uint8)
        finally:
            together.wait()
        start = memory.ctypes.data + -memory.ctypes.data % _PAGE
        return float(max(probe(start, share, _SECONDS) for probe in probes))

    with ThreadPoolExecutor(len(cpus)) as pool:
        return sum(pool.map(on_cpu, cpus))

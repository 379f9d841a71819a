"""Compiles programs, behind a disk cache that concurrent and interrupted runs can share."""

import contextlib
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs

from opgauge import SetupError, write_atomically
from opgauge_iree.plan import Program
from opgauge_iree.target import Target

_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--mlir-disable-threading")
_DIGEST_BYTES = 32


@functools.cache
def fingerprint() -> str:
    """Changes with our source and with IREE's release. The MLIR itself can't be had without the compiler."""
    digest = hashlib.sha256(importlib.metadata.version("iree-base-runtime").encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def has_compiler() -> bool:
    return importlib.util.find_spec("iree.compiler") is not None


def seal(binary: bytes) -> bytes:
    return hashlib.sha256(binary).digest() + binary


def unseal(stored: bytes) -> bytes | None:
    """None if it is damaged: the runtime would crash on such a module, or worse, run it."""
    return stored[_DIGEST_BYTES:] if seal(stored[_DIGEST_BYTES:]) == stored else None


def compiled(target: Target, program: Program) -> bytes:
    # The builder has verified it, and it is already in dispatches. Each of these saves a tenth of the time or more.
    flags = [*target.flags, "--verify=false", "--compile-from=flow"]
    return cached(target, program.name, lambda: compile_module(target.module(program), flags))


def cached(target: Target, name: str, make: Callable[[], bytes]) -> bytes:
    root = os.environ.get("OPGAUGE_CACHE_DIR") or platformdirs.user_cache_dir("opgauge")
    path = Path(root) / "iree" / fingerprint() / target.name / f"{name}.vmfb"
    if binary := _read(path):
        return binary
    with _lock(path):
        if not (binary := _read(path)):
            binary = make()
            with contextlib.suppress(SetupError):  # without a cache it is slower, not wrong
                write_atomically(path, seal(binary))
    return binary


def compile_module(source: str, flags: Sequence[str], dialect: str = "none") -> bytes:
    """In a subprocess, since some inputs crash the compiler."""
    from iree.compiler.tools.binaries import find_tool

    command = [find_tool("iree-compile"), "-", f"--iree-input-type={dialect}", *_FLAGS, *flags]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"iree-compile failed: {done.stderr.decode(errors='replace')[:1500]}")
    return done.stdout


def _read(path: Path) -> bytes | None:
    try:
        return unseal(path.read_bytes())
    except OSError:
        return None


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Only so that two workers don't compile the same thing. The system releases it if its holder dies.

    A forked child would inherit an `flock`, and then wait for itself.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield

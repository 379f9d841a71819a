"""Writing files so that no reader, and no interrupted run, ever sees half of one."""

import os
import secrets
from pathlib import Path

from opgauge.errors import SetupError


def check_writable(path: Path) -> None:
    """Say now what would otherwise go wrong after a long run."""
    folder = path.resolve().parent
    if path.is_dir():
        raise SetupError(f"can't write {path}: it is a folder")
    if not folder.is_dir():
        raise SetupError(f"can't write {path}: there is no folder {path.parent}")
    if not _is_stream(path):
        try:
            (probe := _temporary(path)).touch()
            probe.unlink()
        except OSError as error:
            raise SetupError(f"can't write {path}: {error.strerror}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    temporary = _temporary(path)
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path.resolve())
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"can't write {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device such as /dev/stdout must be written to, not replaced."""
    return path.exists() and (
        not path.is_file() or path.absolute().is_relative_to("/dev/fd") or path.parent == Path("/dev")
    )


def _temporary(path: Path) -> Path:
    return path.resolve().with_name(f".{secrets.token_hex(6)}.partial")

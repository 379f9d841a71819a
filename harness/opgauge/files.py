"""Writing files so that no reader, and no interrupted run, ever sees half of one, and nothing else is lost."""

import contextlib
import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from opgauge.errors import SetupError

_MOST_LINKS = 40  # as in Linux


def check_writable(*paths: Path | None) -> None:
    """Say now what would otherwise go wrong after a long run. None stands for an option that wasn't given."""
    given = [*filter(None, paths)]
    for path in given:
        _check_one(path)
        if [*map(_target, given)].count(_target(path)) > 1:
            raise SetupError(f"{path} is named for two reports")


def _check_one(path: Path) -> None:
    with _writing(path):
        if (descriptor := _descriptor(path)) is not None:
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise SetupError(f"can't write {path}: it is open only for reading")
        elif path.is_dir():
            raise SetupError(f"can't write {path}: it is a folder")
        elif not _target(path).parent.is_dir():
            raise SetupError(f"can't write {path}: there is no folder {path.parent}")
        elif not is_stream(path):
            (probe := _temporary(path)).touch()
            probe.unlink()


def check_no_input(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Refuse to write over a file that the command reads, under any of its names.

    A Python file is never replaced either, since there is no telling what a kernel will import.
    """
    existing = [path for path in outputs if path and path.is_file()]
    for source in inputs if existing else ():
        for path in existing:
            with contextlib.suppress(OSError):
                if path.samefile(source):
                    raise SetupError(f"can't write {path}: this command reads {source}, which would be lost")
    for path in existing:
        if _target(path).suffix == ".py":
            raise SetupError(f"can't write {path}: it is code, which would be lost")


def write_atomically(path: Path, content: str | bytes) -> None:
    """A file that exists keeps its mode and, where that is allowed, its owner. A stream is added to."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with _writing(path):
        if (descriptor := _descriptor(path)) is not None:
            # To open it anew would empty a log behind it, or write where its next output will land.
            sys.stdout.flush()
            with os.fdopen(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            _replace(path, data)


def _replace(path: Path, data: bytes) -> None:
    temporary = _temporary(path)
    try:
        with temporary.open("xb") as file:
            if old := _status(path):
                for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
                    with contextlib.suppress(OSError):
                        os.fchown(file.fileno(), owner, group)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(_target(path))
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"can't write {path}: {error.strerror}") from None


def _descriptor(path: Path) -> int | None:
    """The open descriptor of ours that `path` stands for: by a name like /dev/stdout, or as the file behind it."""
    if (link := _descriptor_link(path)) and link.parent == _target(Path("/dev/fd")):
        return int(link.name)
    if status := _status(path):
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                if os.path.samestat(status, os.fstat(descriptor)):
                    return descriptor
    return None


def _descriptor_link(path: Path) -> Path | None:
    """The entry in a process's folder of descriptors that `path` leads through, if there is one."""
    for _ in range(_MOST_LINKS):
        path = _target(path.parent) / path.name
        if path.name.isdecimal() and (path.match("/proc/*/fd/*") or path.match("/dev/fd/*")):
            return path
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """A pipe, a device or another process's descriptor must be written to, not replaced."""
    status = _status(path)
    return status is not None and (not stat.S_ISREG(status.st_mode) or _descriptor_link(path) is not None)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, this leaves a loop of links for `stat` to report.


def _temporary(path: Path) -> Path:
    return _target(path).with_name(f".{secrets.token_hex(6)}.partial")

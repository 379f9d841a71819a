"""The user's files that workers need, and how paths to them change on the way.

A worker keeps each file under a folder of its own, at the path that it has here. So relative paths still hold.
"""

import io
import os
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opgauge.backend import Backend
from opgauge.errors import SetupError
from opgauge.plugins import NamedSource, Source
from opgauge.spec.document import Place
from opgauge.spec.model import Operation
from opgauge.user_files import code_files, files_in_options

MAX_BYTES = 256 << 20


def gather(sources: Iterable[Source], ops: Iterable[Operation], extra: Iterable[Path]) -> dict[Path, bytes]:
    """Only what the run names, and the modules beside it that it imports: a project's folder may hold secrets."""
    paths = dict.fromkeys(code_files(sources, ops))
    for path in extra:
        if not path.exists():
            raise SetupError(f"--send {path}: no such file or folder")
        paths |= dict.fromkeys(file.absolute() for file in (path, *path.rglob("*")) if file.is_file())
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise SetupError(f"the files for the workers take {size >> 20:,} MiB; the limit is {MAX_BYTES >> 20} MiB")
    try:
        return {path: path.read_bytes() for path in paths}
    except OSError as error:
        raise SetupError(f"can't send {error.filename}: {error.strerror}") from None


@dataclass(frozen=True)
class _WithFiles:
    """A backend whose options name files. It keeps its label when they move."""

    source: NamedSource
    files: tuple[tuple[str, Path], ...]

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def argument(self) -> str:
        return self.source.argument

    def load(self) -> Backend:
        options = dict(self.source.options) | {key: str(path) for key, path in self.files}
        return replace(self.source, options=tuple(options.items())).load()


def portable(source: Source) -> Source:
    if isinstance(source, NamedSource) and (files := files_in_options(source)):
        return _WithFiles(source, tuple(files.items()))
    return source


def pack(value: Any) -> bytes:
    """A pickle whose paths `unpack` can move under a worker's own folder."""

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | tuple[str, int] | None:
            if isinstance(item, Place) and item.file.startswith("/"):  # a spec names files from where it lies
                return os.path.normpath(item.file), item.line
            return os.path.normpath(item.absolute()) if isinstance(item, Path) else None

    Packer(packed := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return packed.getvalue()


def unpack(packed: bytes, root: Path) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, id: str | tuple[str, int]) -> Path | Place:
            return Path(f"{root}{id}") if isinstance(id, str) else Place(f"{root}{id[0]}", id[1])

    return Unpacker(io.BytesIO(packed)).load()


def write_out(files: Mapping[Path, bytes]) -> None:
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

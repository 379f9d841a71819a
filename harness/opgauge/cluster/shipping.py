"""The user's files that workers need, and how paths to them change on the way.

A worker keeps each file under a folder of its own, at the path that it has here. So relative paths still hold.
"""

import ast
import io
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opgauge.adapters.shared_library import MAPPING_SUFFIXES, library_of
from opgauge.backend import Backend
from opgauge.cases.expand import benchmarks_of, cases_of
from opgauge.errors import SetupError
from opgauge.plugins import NamedSource, Source
from opgauge.spec.document import Place
from opgauge.spec.functions import Function
from opgauge.spec.model import Operation

MAX_BYTES = 256 << 20


def gather(sources: Iterable[Source], ops: Iterable[Operation], extra: Iterable[Path]) -> dict[Path, bytes]:
    """Only what the run names, and the modules beside it that it imports: a project's folder may hold secrets."""
    named = [path for source in sources for path in _of_backend(source)] + [p for op in ops for p in _of_spec(op)]
    paths: dict[Path, None] = {}
    for path in named:
        _add(path, path.parent, paths)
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


def _of_backend(source: Source) -> Iterator[Path]:
    if isinstance(source, NamedSource):
        yield from _files_in_options(source).values()
        if path := source.path:
            yield from (path, path.with_suffix(".expected.yaml"))
            if path.suffix.lower() in MAPPING_SUFFIXES:
                yield library_of(path)


def _files_in_options(source: NamedSource) -> dict[str, Path]:
    """Such as a bundle. A bare word, like a device's number, is no path even if a file has that name."""
    return {key: Path(text).absolute() for key, text in source.options if {*"./"} & {*text} and Path(text).is_file()}


def _of_spec(op: Operation) -> Iterator[Path]:
    checks = [output.tolerance.check for output in op.outputs]
    cases = (*cases_of(op), *benchmarks_of(op))
    distributions = {draw.distribution for case in cases for draw in case.draws.values() if draw}
    for function in (op.reference, *checks, *distributions):
        if isinstance(function, Function) and isinstance(function.module, Path):
            yield function.module


def _add(path: Path, folder: Path, paths: dict[Path, None]) -> None:
    """A file, and what it imports from `folder`. What is missing here, the worker will report."""
    if path in paths or not path.is_file():
        return
    paths[path] = None
    for name in _imported(path) if path.suffix == ".py" else ():
        for pattern in (f"{name}.py", f"{name}.so", f"{name}.*.so", f"{name}/**/*.py", f"{name}/**/*.so"):
            for module in folder.glob(pattern):
                _add(module, folder, paths)


def _imported(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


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
    if isinstance(source, NamedSource) and (files := _files_in_options(source)):
        return _WithFiles(source, tuple(files.items()))
    return source


def pack(value: Any) -> bytes:
    """A pickle in which every path is left open."""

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

"""Imports a user's file so that its own imports find the modules beside it first, as a script's do.

One process may hold several folders, each with its own `helper.py`, so the order of `sys.path` can't do this.
Instead, the file and its siblings get an `__import__` of their own, which also serves imports inside functions.
The harness and the libraries keep the usual one, so that no sibling can replace a module of theirs.
"""

import builtins
import functools
import importlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

MATH_LIBRARIES = ("math", "cmath", "numpy", "scipy", "torch", "jax", "triton")
# Kernel files are often named after the library that they use, so these names never mean a sibling.
_NEVER_SIBLINGS = frozenset([*MATH_LIBRARIES, "opgauge", *sys.builtin_module_names])


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Import a Python file that needs no packaging."""
    name = f"{path.stem}_{_digest(path)}"  # A file called numpy.py must not replace NumPy.
    spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, str(path), folders_of(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if str(path.parent) not in sys.path:  # This is for what imports in other ways, such as pickle and C code.
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class Folder:
    """A place where a user's imports look before they look among the installed modules."""

    path: Path
    only: str | None = None  # the one package that it offers, if it is the folder above the user's package

    @property
    def is_package(self) -> bool:
        return (self.path / "__init__.py").is_file()

    def with_enclosing_package(self) -> Iterator["Folder"]:
        """A file inside a package may import that package by its name."""
        yield self
        top = self
        while top.is_package and top.path.name:
            package = top.path.name
            top = Folder(top.path.parent, package)
        if top is not self and not self.only:
            yield top

    def holds(self, name: str, members: Sequence[str], importer: str | None) -> bool:
        """Whether `from name import members`, written in the file `importer`, means a module of this folder."""
        first, *rest = name.split(".")
        if self.only not in (None, first) or first in _NEVER_SIBLINGS or FrozenImporter.find_spec(first):
            return False
        if self.is_package and first in sys.stdlib_module_names:  # A package may well have a `types.py`.
            return False
        spec = PathFinder.find_spec(first, [str(self.path)])
        if spec and spec.origin:  # A `faiss.py` that imports faiss doesn't mean itself.
            return bool(spec.submodule_search_locations) or not _is_same_file(spec.origin, importer)
        # A folder without an `__init__.py` may be only data, so it counts if it has the module that is asked for.
        return bool(spec) and any(_has_module(self.path / first, [*rest, member]) for member in members or [""])


def folders_of(file: Path) -> tuple[Folder, ...]:
    """Where a file's imports look first. A symbolic link has siblings at both of its ends."""
    beside = [Folder(file.parent.resolve()), Folder(file.resolve().parent)]
    return tuple(dict.fromkeys(folder for each in beside for folder in each.with_enclosing_package()))


def _has_module(folder: Path, parts: Sequence[str]) -> bool:
    for part in filter(None, parts):
        if any(folder.glob(f"{part}.py")) or any(folder.glob(f"{part}.*so")) or any(folder.glob(f"{part}/__init__.py")):
            return True
        folder /= part
    return False


def _is_same_file(one: str | None, other: str | None) -> bool:
    return bool(one and other and os.path.realpath(one) == os.path.realpath(other))


def _digest(path: Path) -> str:
    return f"{zlib.crc32(bytes(path)):08x}"


_owners: dict[str, Folder] = {}  # by a top-level name in `sys.modules`


@functools.cache
def _prefix(folder: Folder, name: str) -> str:
    """What stands before a sibling's name in `sys.modules`: nothing, unless another module has that name."""
    own = PathFinder.find_spec(name, [str(folder.path)])
    if own and own.origin and name not in _owners:
        if name in sys.modules:
            is_free = _is_same_file(own.origin, getattr(sys.modules[name], "__file__", None))
        else:
            other = importlib.util.find_spec(name)
            is_free = other is None or _is_same_file(own.origin, other.origin)
        if is_free:
            _owners[name] = folder
            return ""
    parent = ModuleSpec(f"_beside_{_digest(folder.path)}", None, is_package=True)
    parent.submodule_search_locations = [str(folder.path)]
    sys.modules.setdefault(parent.name, importlib.util.module_from_spec(parent))
    _owners.setdefault(parent.name, folder)
    return f"{parent.name}."


class _Imports:
    """The ways to import that one of the user's files gets."""

    def __init__(self, file: str, folders: Sequence[Folder]) -> None:
        # An import inside a kernel runs on every call, and must not search the disk each time.
        self.prefix_of = functools.cache(self._find_prefix)
        self.file = file
        self.folders = folders
        self.importlib = ModuleType("importlib")
        vars(self.importlib).update(import_module=self.import_module, __getattr__=importlib.__getattribute__)

    def _find_prefix(self, name: str, members: tuple[str, ...]) -> str:
        folder = next((folder for folder in self.folders if folder.holds(name, members, self.file)), None)
        return _prefix(folder, name.partition(".")[0]) if folder else ""

    def statement(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """This stands in for `__import__`."""
        prefix = "" if level else self.prefix_of(name, tuple(fromlist or ()))
        module = builtins.__import__(prefix + name, globals, locals, fromlist or (), level)
        if prefix and not fromlist:
            return sys.modules[prefix + name.partition(".")[0]]
        return self.importlib if module is importlib else module

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        return importlib.import_module(self.prefix_of(name, ()) + name)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folders: Sequence[Folder]) -> None:
        super().__init__(name, path)
        self.folders = tuple(folders)

    def get_code(self, fullname: str) -> CodeType:
        """Not through the bytecode cache, which misses an edit that keeps the size within one second."""
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        imports = _Imports(self.path, self.folders)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": imports.statement}
        super().exec_module(module)


class _Finder:
    """Gives the siblings, and the modules inside them, our loader."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (folder := _owners.get(name.partition(".")[0])):
            return None
        spec = PathFinder.find_spec(name, path or [str(folder.path)])
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, [*folder.with_enclosing_package()])
        return spec

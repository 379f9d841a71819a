"""Makes a Python process import the commit that asv measures, wherever it would import the working tree.

An editable install or `PYTHONPATH` leads to the working tree, so every commit would run the same code. Python runs
this file as it starts, since our asv environment puts its folder on `PYTHONPATH`. That covers the workers too, and it
is why this imports only the standard library.
"""

import csv
import importlib.util
import json
import os
import site
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

_LAYOUTS = ("src", "", "lib", "python")  # the folders in which projects keep their packages


class CommitFinder:
    """Asks Python's other finders, and moves what they find in the working `tree` to the `checkout`."""

    def __init__(self, tree: Path, checkout: Path, suite: Path) -> None:
        self.tree = tree
        self.checkout = checkout
        kept = [checkout, suite, *map(Path, [sys.prefix, sys.base_prefix, site.getusersitepackages()])]
        self.kept = [folder for path in kept if not tree.is_relative_to(folder := path.resolve())]
        self.copies = dict(self._installed_copies())

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "opgauge":  # Every commit has the same judge.
            return None
        folders = [str(self._in_commit(folder) or folder) for folder in (sys.path if path is None else path)]
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        for finder in others:
            if spec := finder.find_spec(name, folders if finder is PathFinder else path, target):
                return self._moved(spec)
        return None

    def _moved(self, spec: ModuleSpec) -> ModuleSpec:
        """Some editable installs have a finder of their own or a tree of links, and a plain install is a copy."""
        if not spec.origin or not spec.has_location:
            return spec
        twin = self._in_commit(spec.origin)
        if not (files := [twin] if twin else self.copies.get(spec.origin)):
            return spec
        for file in filter(Path.is_file, files):
            if moved := importlib.util.spec_from_file_location(spec.name, file):
                return moved
        message = f"the commit being measured has no {spec.name}; if a build makes it, set asv's install_command"
        raise ModuleNotFoundError(message, name=spec.name)

    def _in_commit(self, text: str) -> Path | None:
        """Where the checkout has this path of the working tree. None if the path is no part of the project."""
        path = Path(text).resolve()
        if not path.is_relative_to(self.tree) or any(map(path.is_relative_to, self.kept)):
            return None
        relative = path.relative_to(self.tree)
        if "site-packages" in relative.parts:
            return None
        for folder in (relative, *relative.parents):  # Another project's clone has no commits here.
            if (self.tree / folder / ".git").exists() and not (self.checkout / folder).exists():
                return None
        return self.checkout / relative

    def _installed_copies(self) -> Iterator[tuple[str, list[Path]]]:
        """Each file that pip copied from the working tree, with the places where the checkout may have it."""
        for note in (note for folder in sys.path for note in Path(folder).glob("*.dist-info/direct_url.json")):
            source = json.loads(note.read_bytes())
            if "dir_info" not in source or source["dir_info"].get("editable"):
                continue
            if project := self._in_commit(unquote(urlsplit(source["url"]).path)):
                for file, *_ in csv.reader(note.with_name("RECORD").read_text(encoding="utf-8").splitlines()):
                    yield str(note.parents[1] / file), [project / layout / file for layout in _LAYOUTS]


def _start() -> None:
    tree, checkout, suite = (Path(folder).resolve() for folder in json.loads(os.environ["OPGAUGE_ASV_FOLDERS"]))
    sys.meta_path.insert(0, CommitFinder(tree, checkout, suite))
    os.environ["ASV_PYTHONPATH"] = os.environ["PYTHONPATH"]  # Without this, asv takes those folders off the path.
    # Python runs only the first file of this name, so the installation's own is run from here.
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _start()

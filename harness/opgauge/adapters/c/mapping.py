"""A mapping: the YAML file that says where some C kernels are, how to build them, and how to call them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from opgauge.adapters.c.entries import Entry, check_handle, read_entry
from opgauge.adapters.c.functions import Names, read_helpers
from opgauge.spec.document import Node, parse, read_bytes
from opgauge.spec.model import Operation

FORMAT = 1
MAPPING_SUFFIXES = (".yaml", ".yml")
FOLDER_MARK = "{folder}"  # stands for what `copy` is to copy
_CODE_KEYS = ("source", "library", "system_library")
_OPTIONAL_KEYS = (*_CODE_KEYS, "compiler", "flags", "link_flags", "init", "runner", "copy", "copied_to")


class MappingFile:
    """Reading one builds nothing and loads nothing."""

    def __init__(self, path: Path) -> None:
        document = parse(read_bytes(path), str(path)).versioned(FORMAT)
        self.name = path.stem
        self.folder = path.absolute().parent
        self.fields = fields = document.fields(("format", "kernels"), _OPTIONAL_KEYS)
        if not fields.keys() & {*_CODE_KEYS} or fields.keys() >= {"library", "system_library"}:
            raise document.error(
                "expected either `library`, a file beside this one, or `system_library`, an installed one, "
                "or `source`, files to compile"
            )
        self.code: Node = next(fields[key] for key in _CODE_KEYS if key in fields)  # the line for errors in building
        self.sources = [self.folder / name for name in self.words("source")]
        self.library = self.folder / fields["library"].text() if "library" in fields else None
        self.system_library = fields["system_library"].text() if "system_library" in fields else None
        self.runner = self.words("runner")
        self.copy = self.words("copy")
        self.copied_to = fields["copied_to"].text() if "copied_to" in fields else ""
        self._check_copying(document)
        self.kernels = fields["kernels"].named()
        helpers = read_helpers(fields.get("init"), Names())
        check_handle(helpers, makers=())
        self.init = [Entry(function) for function in helpers]
        self._entries: dict[str, list[Entry]] = {}

    @property
    def code_name(self) -> str:
        """For messages."""
        files = [path.name for path in (*self.sources, self.library) if path]
        return ", ".join([*files, *filter(None, [self.system_library])])

    def words(self, key: str) -> list[str]:
        """A list of arguments or of files. No shell ever sees it."""
        items = self.fields[key].items() if key in self.fields else []
        if key in self.fields and not items and not key.endswith("flags"):
            raise self.fields[key].error("the list is empty")
        return [item.text() for item in items]

    def entries(self, op: Operation) -> Sequence[Entry]:
        if op.name not in self._entries:
            nodes = self.kernels[op.name].items() if op.name in self.kernels else []
            self._entries[op.name] = [read_entry(op, node) for node in nodes]
        return self._entries[op.name]

    def _check_copying(self, document: Node) -> None:
        if not self.copy and "copied_to" not in self.fields:
            return
        document.fields(("runner", "copy", "copied_to"), self.fields)
        if not any(FOLDER_MARK in word for word in self.copy):
            raise self.fields["copy"].error(f'write "{FOLDER_MARK}", in quotes, for the folder that is to be copied')
        # ssh and adb join their arguments into text for a shell, and other runners don't. So no quoting suits them all.
        if not re.fullmatch(r"[\w./][\w./+@-]*", self.copied_to, re.ASCII):
            raise self.fields["copied_to"].expected("a path of letters, digits and the signs _ . / + @ -")

    def files(self) -> Iterator[Path]:
        """Its library, its sources, and the headers that those include from their own folder or one named by -I."""
        yield from filter(None, [self.library])
        searched = [self.folder / flag[2:] for flag in self.words("flags") if flag.startswith("-I")]
        found = [_plain(path) for path in self.sources if path.is_file()]
        for path in found:
            for name in re.findall(r'#\s*include\s*["<](.+?)[">]', path.read_text(errors="replace")):
                headers = (_plain(folder / name) for folder in (path.parent, *searched))
                found += [header for header in headers if header.is_file() and header not in found][:1]
        yield from found


def _plain(path: Path) -> Path:
    """Without `..`. Links aren't resolved, since a cluster's worker needs each file under the name that includes it."""
    return Path(os.path.normpath(path))

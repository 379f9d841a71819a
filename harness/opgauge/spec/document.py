"""YAML as raw text with line numbers.

PyYAML's own typing reads `1e-5` as a string and `no` as a boolean, and lets a duplicate key win. So scalars
stay text here, and the reader of each field says what type it expects.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from opgauge.errors import SetupError, unknown

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 200_000  # with aliases written out

_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, message: str) -> SetupError:
        return SetupError(f"{self}: {message}")


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    place: Place
    key: str = ""  # the key that it stands under
    size: int = 1

    def error(self, message: str) -> SetupError:
        return self.place.error(f"{self.key}: {message}" if self.key else message)

    def expected(self, what: str) -> SetupError:
        kinds = {list: "a list", dict: "a mapping", type(None): "nothing"}
        return self.error(f"expected {what}, found {kinds.get(type(self.value)) or repr(self.value)[:80]}")

    def text(self, what: str = "text") -> str:
        if not isinstance(self.value, str):
            raise self.expected(what)
        return self.value.strip()

    def boolean(self) -> bool:
        return _BOOLEANS[self.choice("truth value", _BOOLEANS)]

    def choice(self, what: str, choices: Collection[str]) -> str:
        """One of `choices`, whatever its capitals."""
        text = self.text(f"a {what}")
        for choice in (text, *choices):
            if choice in choices and choice.lower() == text.lower():
                return choice
        raise self.error(unknown(what, text, choices))

    def items(self) -> list["Node"]:
        """The entries of a list. A lone value counts as a list of one."""
        return [replace(item, key=self.key) for item in self.value] if isinstance(self.value, list) else [self]

    def mapping(self) -> dict[str, "Node"]:
        if not isinstance(self.value, dict | None):
            raise self.expected("a mapping")
        return self.value or {}

    def plain(self) -> Any:
        """As lists, dictionaries and text."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def named(self) -> dict[str, "Node"]:
        """A mapping whose keys the author chooses."""
        for name, node in self.mapping().items():
            node.require_name(name)
        return self.mapping()

    def require_name(self, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
            raise self.place.error(f"expected a name of letters, digits and underscores, found {name[:80]!r}")
        return name

    def fields(self, required: Collection[str] = (), optional: Collection[str] = ()) -> dict[str, "Node"]:
        fields = self.mapping()
        for key, node in fields.items():
            if key not in required and key not in optional:
                raise node.place.error(unknown("key", key, [*required, *optional]))
        for key in required:
            if key not in fields:
                raise self.error(f"the key {key!r} is missing")
        return fields

    def versioned(self, format: int) -> Self:
        """Check `format` before any other key, since a newer file may have keys that we don't know."""
        found = self.mapping().get("format")
        if found is None:
            raise self.error(f"the key 'format' is missing; start the file with 'format: {format}'")
        if found.text() not in (str(format), f"{format}.0"):
            raise found.error(f"this opgauge reads format {format}, not {found.text()}")
        return self


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None


def parse(source: bytes, file: str) -> Node:
    if len(source) > MAX_BYTES:
        raise Place(file, 1).error(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return _Composer(source, file).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        message = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            message += f" ({error.context} from line {error.context_mark.line + 1})"
        if any(re.match(rb" *\t", text) for text in source.splitlines()[line : line + 1]):
            message = "a tab indents this line; YAML needs spaces"
        elif any("\N{NO-BREAK SPACE}".encode() in text for text in source.splitlines()[max(line - 1, 0) : line + 1]):
            message += "; there is a no-break space near it, which YAML doesn't count as a space"
        raise Place(file, line + 1).error(message) from None
    except yaml.reader.ReaderError as error:
        place = Place(file, source[: error.position].count(b"\n") + 1)
        raise place.error(f"not UTF-8 text: {error.reason}") from None


class _Composer:
    """Builds nodes from parser events, so that a limit applies before the work that it limits."""

    def __init__(self, source: bytes, file: str) -> None:
        self.events: Iterator[Any] = yaml.parse(source, Loader=yaml.CSafeLoader)
        self.file = file
        self.anchors: dict[str, Node | None] = {}  # None while the anchored node is still open

    def document(self) -> Node:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        documents = [self.node(next(self.events), 0) for _ in starts]
        documents = [node for node in documents if node.value is not None]
        if not documents:
            raise Place(self.file, 1).error("the file is empty")
        if len(documents) > 1:
            raise documents[1].error("a second YAML document starts here; a file holds one")
        return documents[0]

    def node(self, event: Any, depth: int) -> Node:
        place = Place(self.file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise place.error(f"the alias *{event.anchor} has no anchor before it")
            if (target := self.anchors[event.anchor]) is None:
                raise place.error(f"the alias *{event.anchor} is inside its own anchor: a cycle")
            return target
        if depth > MAX_DEPTH:
            raise place.error(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if event.tag and not re.fullmatch(r"!|tag:yaml.org,2002:(str|int|float|bool|seq|map)", event.tag):
            raise place.error(f"the YAML tag {event.tag!r} is not supported")
        if event.anchor:
            self.anchors[event.anchor] = None
        if isinstance(event, yaml.ScalarEvent):
            node = Node(None if event.value in _NULLS and not event.style else event.value, place)
        else:
            node = self.collection(event, place, depth)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def collection(self, start: Any, place: Place, depth: int) -> Node:
        children, size = [], 1
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            children.append(self.node(event, depth + 1))
            size += children[-1].size
            if size > MAX_NODES:
                raise place.error(f"more than the limit of {MAX_NODES:,} values, with aliases written out")
        if isinstance(start, yaml.SequenceStartEvent):
            return Node(children, place, size=size)
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            name = key.text("a key")
            if name == "<<":
                for base in reversed(value.items()):
                    merged |= base.mapping()
            elif name in own:
                raise key.place.error(f"duplicate key {name!r}, first seen on line {own[name].place.line}")
            else:
                own[name] = replace(value, place=key.place, key=name)
        return Node(merged | own, place, size=size)

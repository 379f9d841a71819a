"""The hooks that a plugin can implement. It registers its module under the entry-point group `opgauge`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from opgauge.backend import Backend
    from opgauge.formats import Format

hookspec = pluggy.HookspecMarker("opgauge")
hookimpl = pluggy.HookimplMarker("opgauge")


@hookspec
def opgauge_backends() -> "Iterable[Backend]":  # type: ignore[empty-body]
    """Return the plugin's backends, available or not."""


@hookspec
def opgauge_specs() -> Iterable[Path]:  # type: ignore[empty-body]
    """Return the plugin's folders of specs."""


@hookspec
def opgauge_formats() -> "Iterable[Format]":  # type: ignore[empty-body]
    """Return the plugin's element types and block formats, which any spec can then name."""


@hookspec
def opgauge_file_types() -> "Mapping[str, Callable[[Path, Mapping[str, str]], Backend]]":  # type: ignore[empty-body]
    """Map file suffixes, such as ".cu", to functions that make a backend from such a file and its options."""

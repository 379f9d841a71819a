"""How an adapter finds the guard bytes around an array, so that it can take them along to a device."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from opgauge.dtypes import Array

Protection = Literal["closed", "read-only", "open"]  # of the pages on each side of an arena
PROTECTIONS: tuple[Protection, ...] = get_args(Protection)


class Site(NamedTuple):
    """Where a window lies in its arena, so that another machine can lay it out alike."""

    arena_size: int
    offset: int
    protection: Protection


class GuardWindow(np.ndarray[Any, Any]):
    """Marks the bytes of an array together with its guards."""

    site: Site


def surroundings(array: Array) -> tuple[Array, int] | None:
    """If the array is one of ours: its memory, guards included, and where in that it starts."""
    window = _window_of(array)
    return None if window is None else (np.asarray(window), array.ctypes.data - window.ctypes.data)


def site_of(array: Array) -> Site | None:
    window = _window_of(array)
    return None if window is None else window.site


def _window_of(array: Array) -> GuardWindow | None:
    base = array.base
    while isinstance(base, np.ndarray) and not isinstance(base, GuardWindow):
        base = base.base
    return base if isinstance(base, GuardWindow) else None

"""How an adapter finds the guard bytes around an array, so that it can take them along to a device."""

from typing import Any

import numpy as np

from opgauge.dtypes import Array


class GuardWindow(np.ndarray[Any, Any]):
    """Marks the bytes of an array together with its guards."""


def surroundings(array: Array) -> tuple[Array, int] | None:
    """If the array is one of ours: its memory, guards included, and where in that it starts."""
    base = array.base
    while isinstance(base, np.ndarray) and not isinstance(base, GuardWindow):
        base = base.base
    return (np.asarray(base), array.ctypes.data - base.ctypes.data) if isinstance(base, GuardWindow) else None

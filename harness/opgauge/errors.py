"""The errors that opgauge raises on purpose."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """The call, a spec or the set-up is wrong, so no verdict can be given. Exit status 2."""


class ClusterLost(SetupError):
    """A run can't go on. The results so far still hold."""


class Mismatch(Exception):
    """Raised by a spec's `check` function to fail a kernel's output, with the reason."""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """Words for a name that isn't one of `known`, with the likeliest intention."""
    names = list(known)
    close = difflib.get_close_matches(name, names, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {name!r}{guess}; expected one of: {', '.join(names) or '(none)'}"

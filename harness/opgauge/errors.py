"""The errors that opgauge raises on purpose."""

import difflib
import re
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


def printable(text: str) -> str:
    """Control characters spelt out, so that a name or a message can't drive a terminal or break XML."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]",
        lambda m: ascii(m[0])[1:-1],
        text,
    )

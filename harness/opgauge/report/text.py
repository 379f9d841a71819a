"""Words and figures as every report writes them."""

import math
import re
from collections.abc import Mapping

from opgauge.run.results import STATUSES


def printable(text: str) -> str:
    """Control characters spelt out, so that a name or a message can't drive a terminal or break XML."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]",
        lambda m: ascii(m[0])[1:-1],
        text,
    )


def figure(value: float | None, format: str = ".3g", infinite: str = "inf") -> str:
    return "-" if value is None else infinite if value == math.inf else f"{value:{format}}"


def share_text(share: float | None) -> str:
    return figure(share, ".3f" if (share or 0) < 10 else ".3g")


def totals_text(counts: Mapping[str, int]) -> str:
    words = {"pass": "passed", "fail": "failed", "xfail": "failed as expected", "skip": "skipped"}
    return ", ".join(f"{counts[s]} {words[s]}" for s in STATUSES if counts[s] or s in ("pass", "fail"))

"""Words and figures as every report writes them."""

import math
from collections.abc import Mapping

from opgauge.run.results import STATUSES, Result


def figure(value: float | None, format: str = ".3g", infinite: str = "inf") -> str:
    return "-" if value is None or math.isnan(value) else infinite if value == math.inf else f"{value:{format}}"


def share_text(share: float | None) -> str:
    return figure(share, ".3f" if (share or 0) < 10 else ".3g")


def case_text(result: Result) -> str:
    moves = ", ".join(f"{name}={value}" for name, value in result.moved.items())
    return result.case + f", moved to {moves}" * bool(moves)


def level_text(level: str) -> str:
    return f'it would conform with precision="{level}" in its contract, or the option :precision={level}'


def totals_text(counts: Mapping[str, int]) -> str:
    words = {
        "pass": "passed",
        "fail": "failed",
        "xfail": "failed as expected",
        "inconclusive": "inconclusive",
        "skip": "skipped",
    }
    return ", ".join(f"{counts[s]} {words[s]}" for s in STATUSES if counts[s] or s in ("pass", "fail"))

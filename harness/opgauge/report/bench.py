"""Timings as a table, from the same plain data that `opgauge bench --json` writes."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from opgauge.report.terminal import Cell, say, show_contracts, table

_Timing = Mapping[str, Any]
_MARKS = {"xfail": " (known failure)", "inconclusive": " (inconclusive)"}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _row(timing: _Timing, is_first: bool) -> list[Cell]:
    marks = " (as called)" * timing["as_called"] + " (moved)" * bool(timing["moved"]) + _MARKS.get(timing["status"], "")
    names: list[Cell] = [timing["case"] if is_first else "", timing["backend"] + marks]
    if timing["median"] is None:
        return [*names, ("no time", "bold red" if timing["status"] == "fail" else "yellow"), *[""] * 6]
    ratio = timing["ratio"]
    return [
        *names,
        duration(timing["median"]),
        "-" if timing["spread"] is None else f"±{timing['spread']:.0%}",
        f"{timing['flops'] / 1e9:.3g} GFLOP/s" if timing["flops"] else f"{timing['bytes_per_second'] / 1e9:.3g} GB/s",
        "-" if timing["share_of_limit"] is None else f"{timing['share_of_limit']:.0%}",
        (f"{ratio:.2f}x", "green" if ratio >= 1 else "") if ratio else "-",
        duration(timing["first_call"]),
        duration(timing["transfers"]),
    ]


def show_timings(environment: Mapping[str, Any], notices: Sequence[str], timings: Sequence[_Timing]) -> None:
    shown = [timing for timing in timings if timing["status"] != "skip"]
    rows = [_row(timing, i == 0 or shown[i - 1]["case"] != timing["case"]) for i, timing in enumerate(shown)]
    table(
        ["workload", "backend", "median", "spread", "rate", "of limit", "ratio", "first call", "transfers"],
        rows,
        left=2,
    )
    say()
    for timing in shown:
        if timing["status"] == "fail":
            say(("FAIL", "bold red"), f"  {timing['case']}  {timing['backend']}: {timing['reason']}")
        if moves := ", ".join(f"{name}={value}" for name, value in timing["moved"].items()):
            say((f"{timing['case']} was moved to {moves} for the contract of {timing['backend']}", "yellow"))
    for backend, device in environment["backends"].items():
        skipped = sum(timing["status"] == "skip" and timing["backend"] == backend for timing in timings)
        say((f"{backend}: {device}" + f"; {skipped} workloads not supported" * bool(skipped), "dim"))
    show_contracts(environment)
    for notice in notices:
        say((notice, "yellow"))
    threads = environment["threads"]
    say(f"{environment['cpu']}; threads for each backend: {threads}. The ratio is to the fastest other backend.")
    ratios: dict[str, list[float]] = {}
    for timing in timings:
        if timing["ratio"]:
            ratios.setdefault(timing["backend"], []).append(timing["ratio"])
    for backend, values in ratios.items():
        say(f"{backend}: {statistics.geometric_mean(values):.2f}x, the geometric mean of {len(values)}")

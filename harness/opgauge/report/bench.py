"""Timings as a table, from the same plain data that `opgauge bench --json` writes."""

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
    no_ratio: Cell = ("unsteady", "yellow") if timing["no_ratio"] else "-"
    return [
        *names,
        (duration(timing["median"]) + "?", "yellow") if timing["doubt"] else duration(timing["median"]),
        "-" if timing["spread"] is None else f"±{timing['spread']:.0%}",
        f"{timing['flops'] / 1e9:.3g} GFLOP/s" if timing["flops"] else f"{timing['bytes_per_second'] / 1e9:.3g} GB/s",
        "-" if timing["share_of_limit"] is None else f"{timing['share_of_limit']:.0%} {timing['limit']}",
        (f"{ratio:.2f}x", "green" if ratio >= 1 else "") if ratio else no_ratio,
        duration(timing["first_call"]),
        duration(timing["transfers"]),
    ]


def show_timings(
    environment: Mapping[str, Any], notices: Sequence[str], timings: Sequence[_Timing], means: Mapping[str, Any]
) -> None:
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
    _show_doubts(shown)
    for backend, device in environment["backends"].items():
        skipped = sum(timing["status"] == "skip" and timing["backend"] == backend for timing in timings)
        say((f"{backend}: {device}" + f"; {skipped} workloads not supported" * bool(skipped), "dim"))
    show_contracts(environment, {timing["case"].partition("/")[0] for timing in shown})
    for notice in notices:
        say((notice, "yellow"))
    threads = environment["threads"]
    say(f"{environment['cpu']}; threads for each backend: {threads}. The ratio is to the fastest other backend.")
    for backend, mean in means.items():
        _show_mean(backend, mean)


def _show_doubts(timings: Sequence[_Timing]) -> None:
    no_limit: dict[str, dict[str, None]] = {}
    for timing in timings:
        if timing["doubt"]:
            attempt = f" (attempt {timing['attempts']})" * (timing["attempts"] > 1)
            say(("UNSTEADY", "yellow"), f"  {timing['case']}  {timing['backend']} {timing['doubt']}{attempt}")
        if timing["no_limit"]:
            no_limit.setdefault(timing["no_limit"], {})[timing["backend"]] = None
    if any(timing["no_ratio"] for timing in timings):
        say(("No ratio rests on an unsteady time. Stop other programs, and measure again.", "yellow"))
    for reason, backends in no_limit.items():
        say((f"no limit for {', '.join(backends)}: {reason}", "dim"))


def _show_mean(backend: str, mean: Mapping[str, Any]) -> None:
    count = len(mean["cases"])
    total = count + sum(map(len, mean["left_out"].values()))
    if not count:
        say(f"{backend}: no geometric mean, since no workload has a ratio")
    else:
        say(f"{backend}: {mean['ratio']:.2f}x, the geometric mean of {count}" + f" out of {total}" * (count < total))
    for cause, cases in mean["left_out"].items():
        names = f": {', '.join(cases)}" * (count > 0 and cause != "not supported")
        say((f"  left out, {len(cases)} {cause}{names}", "dim" if cause == "not supported" else "yellow"))

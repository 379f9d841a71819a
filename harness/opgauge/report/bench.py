"""Timings as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from opgauge.bench.comparison import Timing, geometric_means
from opgauge.machine import cpu_count, cpu_name
from opgauge.report.json_file import render_document
from opgauge.report.terminal import Cell, say, show_contracts, table
from opgauge.run.plan import RunPlan


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _row(timing: Timing, is_first: bool) -> list[Cell]:
    marks = " (as called)" * timing.as_called + " (known failure)" * (timing.status == "xfail")
    names: list[Cell] = [timing.case if is_first else "", timing.backend + marks]
    if timing.median is None:
        return [*names, ("no time", "bold red" if timing.status == "fail" else "yellow"), *[""] * 6]
    rate = f"{timing.flops / 1e9:.3g} GFLOP/s" if timing.flops else f"{(timing.bytes_per_second or 0) / 1e9:.3g} GB/s"
    return [
        *names,
        duration(timing.median),
        "-" if timing.spread is None else f"±{timing.spread:.0%}",
        rate,
        "-" if timing.share_of_limit is None else f"{timing.share_of_limit:.0%}",
        (f"{timing.ratio:.2f}x", "green" if timing.ratio >= 1 else "") if timing.ratio else "-",
        duration(timing.first_call),
        duration(timing.transfers),
    ]


def show_timings(plan: RunPlan, timings: Sequence[Timing]) -> None:
    shown = [timing for timing in timings if timing.status != "skip"]
    rows = [_row(timing, i == 0 or shown[i - 1].case != timing.case) for i, timing in enumerate(shown)]
    table(
        ["workload", "backend", "median", "spread", "rate", "of limit", "ratio", "first call", "transfers"],
        rows,
        left=2,
    )
    say()
    for timing in shown:
        if timing.status == "fail":
            say(("FAIL", "bold red"), f"  {timing.case}  {timing.backend}: {timing.reason}")
    for backend, found in plan.backends.items():
        skipped = sum(timing.status == "skip" and timing.backend == backend.label for timing in timings)
        if not found.unavailable:
            say((f"{backend.label}: {found.device}" + f"; {skipped} workloads not supported" * bool(skipped), "dim"))
    show_contracts(plan.environment())
    for notice in plan.notices([]):
        say((notice, "yellow"))
    say(f"{cpu_name()}; threads for each backend: {cpu_count()}. The ratio is to the fastest other backend.")
    for label, (mean, count) in geometric_means(timings).items():
        say(f"{label}: {mean:.2f}x, the geometric mean of {count}")


def render_timings_json(plan: RunPlan, timings: Sequence[Timing]) -> str:
    environment = plan.environment() | {"threads": cpu_count()}
    rows = [asdict(timing) | {"median": timing.median, "spread": timing.spread} for timing in timings]
    return render_document(environment=environment, notices=plan.notices([]), timings=rows)

"""Sweeps as a table and as JSON."""

import collections
from collections.abc import Collection
from typing import Any

from opgauge.dtypes import show
from opgauge.report.json_file import render_document
from opgauge.report.terminal import STYLES, Cell, printed_lines, say, show_contracts, show_ending, table
from opgauge.report.text import figure, share_text
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result, count_statuses, exit_status
from opgauge.sweep.inputs import value_at
from opgauge.sweep.runner import Sweep
from opgauge.sweep.spans import Example, joined

_SHOWN_SPANS = 6


class SweepReport:
    def __init__(self, plan: RunPlan, sweeps: Collection[Sweep], seconds: float) -> None:
        self.plan = plan
        self.seconds = seconds
        self.rows = [(sweep, plan.settle(sweep.result())) for sweep in sweeps]
        results = [result for _, result in self.rows]
        self.counts = count_statuses(results)
        self.notices = plan.notices(results)
        if unfinished := sum(not sweep.is_complete for sweep in sweeps):
            self.notices.append(f"interrupted: {unfinished} of {len(sweeps)} sweeps did not finish")
        self.interrupted = bool(unfinished)
        self.unjudged = [] if unfinished else plan.unjudged(results)
        self.exit_status = exit_status(self.counts, self.interrupted, self.unjudged)

    def show(self) -> None:
        header = ["sweep", "backend", "verdict", "inputs", "failed", "flushed", "largest ULP", "at", "bound used"]
        table([*header, "SNR bits"], [_row(*row) for row in self.rows], left=3)
        for sweep, result in self.rows:
            if result.status in ("fail", "xfail"):
                _show_failures(sweep, result)
        say()
        skips = collections.Counter((r.backend, r.reason) for sweep, r in self.rows if sweep.tally.skip)
        for (backend, reason), count in skips.items():
            say(f"{backend}  {count} × skipped: {reason}")
        for machine in sorted({machine for sweep, _ in self.rows for machine in sweep.machines}):
            say((f"parts ran on {machine}", "dim"))
        show_contracts(self.plan.environment())
        show_ending(self.plan.devices, self.notices, self.counts, self.exit_status, self.seconds)

    def render_json(self) -> str:
        environment = self.plan.environment() | {"interrupted": self.interrupted}
        return render_document(environment=environment, notices=self.notices, results=[_entry(*r) for r in self.rows])


def _input(sweep: Sweep, position: int) -> str:
    return show(value_at(position, sweep.dtype))


def _row(sweep: Sweep, result: Result) -> list[Cell]:
    tally = sweep.tally
    names = (result.case, result.backend)
    counts = [f"{count:,}" for count in (tally.judged, tally.failed, tally.flushed)]
    largest = [f"{tally.largest.ulps:.3g}", _input(sweep, tally.largest.position)] if tally.largest else ["-", "-"]
    scores = [share_text(tally.share), figure(tally.stats.snr_bits, ".1f", "exact")] if tally.judged else ["-", "-"]
    verdict = "cut short" if result.status == "skip" and not tally.skip else result.status
    return [*names, (verdict, STYLES[result.status]), *counts, *largest, *scores]


def _show_failures(sweep: Sweep, result: Result) -> None:
    say((f"\n{result.case}  {result.backend}  ", "bold"), (result.kind or "", STYLES[result.status]))
    lines = [f"expected failure: {result.expected}"] * (result.status == "xfail")
    lines += [result.reason, *printed_lines(result)] if sweep.tally.faults else []
    for span in joined(sweep.tally.spans, _SHOWN_SPANS):
        ends = " to ".join(_input(sweep, end) for end in dict.fromkeys((span.first, span.last)))
        share = f"{span.failed:,} of {span.last - span.first + 1:,} fail; worst: " * (span.last > span.first)
        lines.append(f"{ends}: {share}{sweep.describe(span.worst)}")
    for line in lines:
        say("  " + line)


def _entry(sweep: Sweep, result: Result) -> dict[str, Any]:
    def point(position: int) -> dict[str, Any]:
        value = value_at(position, sweep.dtype)
        bits = f"0x{int(value.view(f'u{value.itemsize}')[0]):0{2 * value.itemsize}x}"
        return {"value": float(value[0]), "text": show(value), "bits": bits}

    def example(one: Example) -> dict[str, Any]:
        return {"input": point(one.position), "got": one.got, "expected": one.expected, "ulp": one.ulps}

    tally = sweep.tally
    names = ("backend", "op", "case", "status", "reason", "kind", "expected", "printed")
    return {name: getattr(result, name) for name in names} | {
        "machines": sorted(sweep.machines),
        "inputs": len(sweep.positions),
        "judged": tally.judged,
        "failed": tally.failed,
        "flushed": tally.flushed,
        "bound_used": tally.share,
        "largest_error": tally.largest and example(tally.largest),
        "failing_ranges": [
            {"first": point(s.first), "last": point(s.last), "failed": s.failed, "worst": example(s.worst)}
            for s in tally.spans
        ],
        "statistics": tally.stats.summary(),
        "median_accuracy": tally.stats.median_accuracy,
    }

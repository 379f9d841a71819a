"""`opgauge run`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.cli.running import connect, follow, leave
from opgauge.errors import SetupError
from opgauge.files import check_no_input, check_writable, write_atomically
from opgauge.isolation import forkserver
from opgauge.run import DEFAULT_TIMEOUT


def run(
    backend: options.Backends = None,
    op: options.Ops = None,
    keyword: options.Keyword = "",
    dtype: options.DTypes = None,
    suite: options.Suite = "default",
    specs: options.Specs = None,
    seed: options.Seed = 0,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    send: options.Send = None,
    expected: options.Expected = None,
    write_expected: Annotated[
        Path | None, options.output("--write-expected", "List this run's failures as known.")
    ] = None,
    tolerances: options.Tolerances = None,
    shrink: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="Time to shrink each kind of failure.")] = 1,
    json: options.Json = None,
    junit: Annotated[Path | None, options.output("--junit", "Write the results as JUnit XML.")] = None,
    html: Annotated[Path | None, options.output("--html", "Write the results as one HTML page.")] = None,
) -> None:
    """Judge kernels against the specs."""
    started = time.monotonic()
    paths = [path for path in (json, junit, html, write_expected) if path]
    for path in paths:
        check_writable(path)
    for path in paths:
        if [other.resolve() for other in paths].count(path.resolve()) > 1:
            raise SetupError(f"{path} is named for two reports")
    forkserver.start()

    from opgauge.report import terminal
    from opgauge.report.replays import add_replays
    from opgauge.report.summary import Summary
    from opgauge.run.expected import load_expected, render_expected
    from opgauge.run.plan import Request, RunPlan
    from opgauge.run.results import Result
    from opgauge.user_files import plan_inputs

    known = list(expected or ())
    kept = load_expected(write_expected) if write_expected and write_expected.is_file() else []
    known += [write_expected] if write_expected and kept else []
    selection = (backend or (), op or (), keyword, dtype or (), suite, specs or ())
    results: list[Result] = []

    def take(result: Result) -> tuple[str, bool]:
        results.append(result)
        return result.op, result.status == "fail"

    with connect(scheduler, send) as cluster:
        plan = RunPlan(Request(*selection, seed, timeout, known, tolerances), cluster)
        check_no_input([json, junit, html], plan_inputs(plan, send))
        check_no_input([write_expected], plan_inputs(plan, expected=False))
        plan.require_work()
        lost = follow(plan.run(jobs), plan.size, take)
    summary = Summary(plan, results, time.monotonic() - started)
    with contextlib.suppress(KeyboardInterrupt):
        add_replays(summary, 0 if summary.not_run or cluster else shrink)  # shrinking runs the kernel here

    try:
        if json:
            from opgauge.report.json_file import render_json

            write_atomically(json, render_json(summary))
        if junit:
            from opgauge.report.junit import render_junit

            write_atomically(junit, render_junit(summary))
        if html:
            from opgauge.report.html import render_html

            write_atomically(html, render_html(summary))
        if write_expected:
            write_atomically(write_expected, render_expected(summary.results, kept))
    finally:
        terminal.show(summary)
    leave(summary.exit_status, lost)

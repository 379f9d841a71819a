"""`opgauge run`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.cli.report import write_reports
from opgauge.cli.running import connect, follow, leave
from opgauge.files import check_no_input, check_writable, is_stream, write_atomically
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
    sanitize: options.Sanitize = None,
    json: options.Json = None,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Judge kernels against the specs."""
    started = time.monotonic()
    check_writable(json, junit, html, write_expected)
    forkserver.start()

    from opgauge.run.expected import load_expected, render_expected
    from opgauge.run.findings import Investigation
    from opgauge.run.plan import Request, RunPlan
    from opgauge.run.results import Outcome, Result
    from opgauge.user_files import plan_inputs

    known = list(expected or ())
    kept = []  # what the file of --write-expected lists already
    if write_expected and write_expected.exists() and not is_stream(write_expected):
        kept = load_expected(write_expected)
        known += [write_expected] if kept else []
    request = Request(
        backends=options.sanitized(backend or (), sanitize),
        ops=op or (),
        keyword=keyword,
        dtypes=dtype or (),
        suite=suite,
        specs=specs or (),
        seed=seed,
        timeout=timeout,
        expected=known,
        tolerances=tolerances,
    )
    results: list[Result] = []

    def take(result: Result) -> tuple[str, bool]:
        results.append(result)
        return result.op, result.status == "fail"

    with connect(scheduler, send) as cluster:
        plan = RunPlan(request, cluster)
        check_no_input([json, junit, html], plan_inputs(plan, send))
        check_no_input([write_expected], plan_inputs(plan, expected=False))
        plan.require_work()
        lost = follow(plan.run(jobs), plan.size, take)
        seconds = time.monotonic() - started
        not_run = plan.size - len(results)
        results = plan.in_order(results)
        investigation = Investigation(plan, results)
        with contextlib.suppress(KeyboardInterrupt):
            investigation.run(shrink, runs_kernels=not not_run, jobs=jobs)

    interruption = [f"interrupted: {not_run} of {plan.size} cases did not run"] if not_run else []
    outcome = Outcome(
        environment=plan.environment() | {"interrupted": bool(not_run)},
        results=results,
        findings=investigation.findings,
        notices=[*plan.notices(results), *investigation.notices, *interruption],
        unjudged=[] if not_run else plan.unjudged(results),
        seconds=seconds,
    )
    try:
        if write_expected:
            write_atomically(write_expected, render_expected(results, kept))
    finally:
        write_reports(outcome, json, junit, html)
    leave(outcome.exit_status, outcome.unjudged, lost)

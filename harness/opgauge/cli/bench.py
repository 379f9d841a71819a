"""`opgauge bench`."""

import collections
import contextlib
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.cli.running import leave
from opgauge.errors import SetupError, unknown
from opgauge.files import check_no_input, check_writable, write_atomically
from opgauge.isolation import forkserver
from opgauge.machine import cpu_count, limit_threads


def bench(
    backend: options.Backends = None,
    op: options.Ops = None,
    keyword: options.Keyword = "",
    dtype: options.DTypes = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(metavar="YAML", help="Your own sizes for one --op, as in '{x: [33, 1000]}'. Repeatable."),
    ] = None,
    specs: options.Specs = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For every backend alike. [default: one a CPU]")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each backend gets.")] = 7,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="The length of a turn.")] = 0.05,
    retries: Annotated[int, typer.Option(min=0, help="How often to measure an unsteady workload again.")] = 2,
    as_called: Annotated[
        list[str] | None,
        typer.Option(metavar="BACKEND", help="Time it through opgauge.kernel: with allocation and transfers."),
    ] = None,
    seed: options.Seed = 0,
    timeout: options.Timeout = 300,
    expected: options.Expected = None,
    tolerances: options.Tolerances = None,
    json: options.Json = None,
) -> None:
    """Check backends on the benchmark workloads, then time them side by side."""
    check_writable(json)
    limit_threads(threads or cpu_count())  # before any library starts its pool
    forkserver.start()

    from opgauge.bench.comparison import Comparison
    from opgauge.bench.ratios import Timing, geometric_means
    from opgauge.report.bench import show_timings
    from opgauge.report.json_file import render_document
    from opgauge.report.terminal import progress
    from opgauge.run.plan import Request, RunPlan
    from opgauge.run.results import exit_status
    from opgauge.user_files import plan_inputs

    request = Request(
        backends=backend or (),
        ops=op or (),
        keyword=keyword,
        dtypes=dtype or (),
        suite="benchmark",
        specs=specs or (),
        seed=seed,
        timeout=timeout,
        expected=expected or (),
        tolerances=tolerances,
        workloads=workload or (),
    )
    plan = RunPlan(request)
    check_no_input([json], plan_inputs(plan))
    plan.require_work()
    labels = [source.label for source in plan.backends]
    for label in {*(as_called or ())} - {*labels}:
        raise SetupError(unknown("backend for --as-called", label, labels))
    comparison = Comparison(plan, rounds, seconds, as_called or (), retries)
    timings: list[Timing] = []
    with (
        contextlib.suppress(KeyboardInterrupt),
        progress(len(plan.tasks), animated=False) as advance,
        contextlib.closing(comparison.run()) as running,
    ):
        for finished in running:
            timings += finished
            advance(finished[0].case, any(timing.status == "fail" for timing in finished))
    is_interrupted = len(timings) < plan.size
    unjudged = [] if is_interrupted else comparison.unjudged()
    environment = plan.environment() | {"threads": cpu_count(), "interrupted": is_interrupted}
    notices = plan.notices([])
    rows = [timing.as_data() for timing in timings]
    means = geometric_means(timings)
    if json:
        document = render_document(
            environment=environment, notices=notices, unjudged=unjudged, timings=rows, means=means
        )
        write_atomically(json, document)
    show_timings(environment, notices, rows, means)
    leave(exit_status(collections.Counter(timing.status for timing in timings), is_interrupted, unjudged), unjudged)

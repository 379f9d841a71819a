"""`opgauge check`."""

import collections
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opgauge.cli import options
from opgauge.cli.report import write_reports
from opgauge.cli.running import leave
from opgauge.files import check_no_input, check_writable
from opgauge.isolation import forkserver
from opgauge.machine import cpu_count, limit_threads
from opgauge.run import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from opgauge.checking.files import Written

_ROUNDS = 7
_ROUND_SECONDS = 0.05
_BENCH_TIMEOUT = 300


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def check(
    file: Annotated[Path, typer.Argument(help="It defines reference, inputs and candidate, or a KernelBench problem.")],
    solutions: Annotated[list[Path] | None, typer.Argument(help="Files or folders with the candidates.")] = None,
    precision: Annotated[str | None, _text("LEVEL", "Such as tf32 or half+fast.")] = None,
    where: Annotated[str | None, _text("EXPR", "The calls that a candidate takes, as in 'x_1 % 64 == 0'.")] = None,
    pin: Annotated[list[str] | None, _text("NAME|all", "An input or an axis whose sizes stay. Repeatable.")] = None,
    hold: Annotated[list[str] | None, _text("NAME", "An input whose values stay. Repeatable.")] = None,
    gradients: Annotated[bool, typer.Option("--gradients", help="Judge the backward pass too.")] = False,
    effort: Annotated[float | None, _text("X", "Scales the number of cases; 0 is only the example.")] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where a KernelBench problem runs.")] = "auto",
    bench: Annotated[bool, typer.Option("--bench", help="Time what passes beside the reference.")] = False,
    seed: Annotated[int | None, _text("N", "Inputs depend on this and the case's id alone.")] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    json: options.Json = None,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Judge a function against its reference, with no spec."""
    check_writable(json, junit, html)
    if bench:
        limit_threads(cpu_count())  # for every backend alike, before any library starts its pool
    forkserver.start()

    from opgauge.checking.files import FileCheck, in_worker, solutions_in

    candidates = solutions_in(file, solutions or ())
    check_no_input([json, junit, html], [file, *candidates])
    given = {
        "precision": precision,
        "where": where,
        "pin": True if pin == ["all"] else pin or None,
        "hold": hold or None,
        "gradients": gradients or None,
        "effort": effort,
        "seed": seed,
        "timeout": timeout,
    }
    chosen = {key: value for key, value in given.items() if value is not None}
    task = FileCheck(file.absolute(), candidates, chosen, device)
    outcome, written = in_worker(task.run, f"running the reference of {file}", math.inf)
    write_reports(outcome, json, junit, html)
    statuses = collections.Counter(status for each in written if bench and each.backends for status in _time(each))
    leave(1 if statuses["fail"] else outcome.exit_status, outcome.unjudged)


def _time(written: "Written") -> Sequence[str]:
    """Show the timings, and give their statuses. The timed calls are judged too."""
    from opgauge.bench.comparison import Comparison
    from opgauge.bench.ratios import geometric_means
    from opgauge.report.bench import show_timings
    from opgauge.report.terminal import say
    from opgauge.run.plan import Request, RunPlan

    backends = [*map(str, written.backends)]
    request = Request(backends, ops=[written.op], suite="benchmark", specs=[written.spec], timeout=_BENCH_TIMEOUT)
    plan = RunPlan(request)
    timings = [timing for each in Comparison(plan, _ROUNDS, _ROUND_SECONDS, ()).run() for timing in each]
    say()
    rows = [timing.as_data() for timing in timings]
    show_timings(plan.environment() | {"threads": cpu_count()}, [], rows, geometric_means(timings))
    return [timing.status for timing in timings if timing.backend != written.backends[0].stem]

"""`opgauge sweep`."""

import functools
import time
from typing import TYPE_CHECKING, Annotated

import typer

from opgauge.cli import options
from opgauge.cli.running import connect, follow, leave
from opgauge.errors import SetupError, unknown
from opgauge.files import check_no_input, check_writable, write_atomically
from opgauge.isolation import forkserver
from opgauge.run import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from opgauge.spec.document import Node


def sweep(
    backend: options.Backends = None,
    op: options.Ops = None,
    keyword: options.Keyword = "",
    dtype: options.DTypes = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An attribute's value. Repeatable.")
    ] = None,
    between: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="Only the inputs from LOW to HIGH.")
    ] = None,
    specs: options.Specs = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    send: options.Send = None,
    expected: options.Expected = None,
    tolerances: options.Tolerances = None,
    sanitize: options.Sanitize = None,
    json: options.Json = None,
) -> None:
    """Judge elementwise kernels on every input. Each float32 sweep takes minutes."""
    started = time.monotonic()
    check_writable(json)
    if between and not between[0] <= between[1]:
        raise SetupError(f"--between needs LOW ≤ HIGH, not {between[0]} and {between[1]}")
    forkserver.start()

    from opgauge.report.sweep import SweepReport
    from opgauge.run.plan import Request, RunPlan
    from opgauge.sweep.inputs import MAX_BITS, sweep_cases
    from opgauge.sweep.runner import Sweeper
    from opgauge.user_files import plan_inputs

    attributes = dict(map(_setting, settings or ()))
    request = Request(
        backends=options.sanitized(backend or (), sanitize),
        ops=op or (),
        keyword=keyword,
        dtypes=dtype or (),
        suite="sweep",
        specs=specs or (),
        timeout=timeout,
        expected=expected or (),
        tolerances=tolerances,
    )
    cases = functools.cache(lambda each: sweep_cases(each, attributes, timeout))
    with connect(scheduler, send) as cluster:
        plan = RunPlan(request, cluster, cases)
        check_no_input([json], plan_inputs(plan, send))
        for each in plan.ops if op else ():
            if not cases(each):
                raise SetupError(
                    f"{each.name} can't be swept: that needs one input of at most {MAX_BITS} bits, and one output "
                    "whose elements each depend only on their own input"
                )
        known = dict.fromkeys(name for task in plan.tasks for name in task.case.attributes)
        for name in attributes.keys() - known:
            raise SetupError(unknown("attribute for --set", name, known))
        plan.require_kernels()
        sweeper = Sweeper(plan, between)
        if not sweeper.sweeps:
            raise SetupError(f"nothing to sweep: no elementwise kernel on {MAX_BITS} bits or fewer is in the selection")
        lost = follow(sweeper.run(jobs), sweeper.size, lambda advanced: (advanced.case.id, False))

    report = SweepReport(plan, sweeper.sweeps.values(), time.monotonic() - started)
    try:
        if json:
            write_atomically(json, report.render_json())
    finally:
        report.show()
    leave(report.exit_status, report.unjudged, lost)


def _setting(text: str) -> "tuple[str, Node]":
    from opgauge.spec.document import Node, Place

    name, _, value = (part.strip() for part in text.partition("="))
    if not value:
        raise SetupError(f"--set {text!r}: expected NAME=VALUE")
    place = Place("--set", 1)
    return name, Node([Node(value, place, name)], place, name)  # as a list, which puts it in the id

"""`opgauge replay`."""

from pathlib import Path
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.errors import SetupError
from opgauge.isolation import forkserver
from opgauge.run import DEFAULT_TIMEOUT


def replay(
    file: Annotated[Path, typer.Argument(help="A file that `opgauge run` saved.")],
    backend: Annotated[
        str | None, typer.Option("--backend", "-b", metavar="NAME|FILE", help="Run this one instead.")
    ] = None,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Call the kernel in this process, for a debugger.")
    ] = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run a saved failure again."""
    forkserver.start()

    from opgauge.isolation.backend import IsolatedBackend
    from opgauge.isolation.caller import KernelCaller
    from opgauge.report.terminal import say
    from opgauge.run.catalog import Catalog
    from opgauge.run.replay import load
    from opgauge.run.shrink import sizes_of

    saved = load(file)
    op, trial = saved.examiner.op, saved.examiner.trial
    if backend == "all":
        raise SetupError("a replay runs on one backend")
    [(source, found)] = Catalog.load().backends([backend or saved.backend], [op]).items()
    if not found.ops:
        raise SetupError(f"the backend {source.label} has no {op.name}")
    call = ", ".join(f"{name}={value!r}" for name, value in {**sizes_of(op, trial), **trial.attributes}.items())
    say((f"{op.name}  {source.label}", "bold"), f"  {call}\nfrom {saved.case}")
    for override in saved.overrides:
        say((str(override), "yellow"))
    if in_process:
        executor = KernelCaller(source, reraise=not saved.examiner.refusals)
        executor.learn(op)
        seen = executor.exercise(op.name, trial)
    else:
        seen = (sandbox := IsolatedBackend(source, timeout)).exercise(op, trial)
        sandbox.close()
        if sandbox.printed:
            say(sandbox.printed.rstrip())
    if fault := saved.examiner.verdict(seen).fault:
        say(("FAIL", "bold red"), f"  {fault.kind}: {fault.reason}")
        raise typer.Exit(1)
    say(("PASS", "green"), f"  when it was saved: {saved.reason}")

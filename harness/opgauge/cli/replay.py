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
    gdb: Annotated[bool, typer.Option("--gdb", help="Then stop a C kernel in gdb, at the line at fault.")] = False,
    sanitize: options.Sanitize = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run a saved failure again."""
    forkserver.start()

    from opgauge.backend import contract_for
    from opgauge.isolation.backend import IsolatedBackend
    from opgauge.isolation.caller import KernelCaller
    from opgauge.isolation.debugger import Debugger
    from opgauge.report.terminal import say
    from opgauge.run.catalog import Catalog
    from opgauge.run.replay import load
    from opgauge.run.shrink import sizes_of

    if backend is not None and backend.strip() in ("", "all"):
        raise SetupError("a replay runs on one backend")
    catalog = Catalog.load()  # A plugin may define the file's dtypes.
    saved = load(file)
    judge, op, data = saved.judge, saved.judge.op, saved.judge.data
    if not (backend or saved.backend):
        raise SetupError(f"{file} comes from a function in memory; name a kernel file with --backend")
    named = options.sanitized([backend or saved.backend], sanitize)
    [(source, found)] = catalog.backends(named, [op], timeout=timeout).items()
    debugger = Debugger(source) if gdb else None
    if not found.ops:
        raise SetupError(f"the backend {source.label} has no {op.name}")
    try:
        contract = contract_for(op, found.contracts[op.name], data.inputs, data.attributes)
    except NotImplementedError as error:
        raise SetupError(f"{source.label} can't replay this call: {error}") from None
    if judge.refusals and not contract.validates:
        raise SetupError(f"{source.label} can't replay an invalid call: its contract says that it doesn't validate")
    call = ", ".join(f"{name}={value!r}" for name, value in {**sizes_of(op, data), **data.attributes}.items())
    say((f"{op.name}  {source.label}", "bold"), f"  {call}\nfrom {saved.case}", (f"\ncontract: {contract}", "dim"))
    for override in saved.overrides:
        say((str(override), "yellow"))
    if in_process:
        caller = KernelCaller(source, is_in_process=True, reraise=not judge.refusals)
        caller.learn(op)
        seen = list(caller.perform(judge.record(contract)))
    else:
        seen = (isolated := IsolatedBackend(source, timeout)).perform(op, judge.record(contract))
        isolated.close()
        if isolated.printed:
            say(isolated.printed.rstrip())
    verdict = judge.verdict(seen, contract)
    for fault in verdict.faults:
        say(("FAIL", "bold red"), f"  {fault.kind}: {fault.reason}")
    if debugger:
        debugger.run(op, judge.record(contract), verdict.faults)
    if verdict.faults:
        raise typer.Exit(1)
    if verdict.is_inconclusive:
        raise SetupError(f"inconclusive: {verdict.note}")
    say(("PASS", "green"), f"  when it was saved: {saved.reason}")

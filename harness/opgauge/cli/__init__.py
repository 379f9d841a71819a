"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import io
import math
import signal
import sys
import time
import traceback

import typer

from opgauge.cli import audit, bench, check, compare, compile, export, history, listing, new, replay, report, run, sweep
from opgauge.errors import SetupError

_GRACE_SECONDS = 3

app = typer.Typer(
    help="Tells you whether a numerical kernel is right, why not, and how fast it is.\n\n"
    "Exit status: 0 all that ran conformed; 1 something didn't; 2 the call, a spec or the set-up is wrong, "
    "or nothing ran.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("check")(check.check)
app.command("run")(run.run)
app.command("sweep")(sweep.sweep)
app.command("list")(listing.list_)
app.command("compare")(compare.compare)
app.command("replay")(replay.replay)
app.command("report")(report.report)
app.command("audit")(audit.audit)
app.command("bench")(bench.bench)
app.add_typer(history.app, name="history")
app.command("compile")(compile.compile)
app.command("export")(export.export)
app.command("judge")(export.judge)
app.command("new")(new.new)


def _interrupt_on(*signals: signal.Signals) -> None:
    """Signals often come twice, to the process and to its group. The second must not cut the reports short."""
    latest = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal latest
        if time.monotonic() - latest > _GRACE_SECONDS:
            latest = time.monotonic()
            raise KeyboardInterrupt

    for number in signals:
        signal.signal(number, interrupt)


def main() -> None:
    _interrupt_on(signal.SIGINT, signal.SIGTERM)  # a cancelled CI job keeps its results too
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="opgauge")
    except SetupError as error:
        from opgauge.report.terminal import say

        say(("error: ", "bold red"), str(error), error=True)
        sys.exit(2)
    except Exception:
        if "--in-process" in sys.argv:  # a debugger is waiting for it
            raise
        traceback.print_exc()
        sys.exit(2)  # Python's own 1 would read as a verdict

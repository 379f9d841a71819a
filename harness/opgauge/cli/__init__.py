"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import io
import signal
import sys
import traceback

import typer

from opgauge.cli import audit, compare, listing, replay, run
from opgauge.errors import SetupError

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
app.command("run")(run.run)
app.command("list")(listing.list_)
app.command("compare")(compare.compare)
app.command("replay")(replay.replay)
app.command("audit")(audit.audit)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job keeps its results too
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

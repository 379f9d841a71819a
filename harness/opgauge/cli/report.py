"""`opgauge report`, and the writing of a run's reports."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opgauge.cli import options
from opgauge.files import check_no_input, check_writable, write_atomically

if TYPE_CHECKING:
    from opgauge.run.results import Outcome


def report(
    results: Annotated[Path, typer.Argument(help="A file that `opgauge run --json` wrote.")],
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Show a saved run again, and exit as it did."""
    from opgauge.report.json_file import load_json

    check_writable(junit, html)
    check_no_input([junit, html], [results])
    outcome = load_json(results)
    write_reports(outcome, junit=junit, html=html)
    raise typer.Exit(outcome.exit_status)


def write_reports(
    outcome: "Outcome", json: Path | None = None, junit: Path | None = None, html: Path | None = None
) -> None:
    """The files that were asked for, then the terminal's, which is shown even if a file can't be written."""
    from opgauge.report import terminal
    from opgauge.report.summary import Summary

    summary = Summary(outcome)
    try:
        if json:
            from opgauge.report.json_file import render_json

            write_atomically(json, render_json(outcome))
        if junit:
            from opgauge.report.junit import render_junit

            write_atomically(junit, render_junit(summary))
        if html:
            from opgauge.report.html import render_html

            write_atomically(html, render_html(summary))
    finally:
        terminal.show(summary)

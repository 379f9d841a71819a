"""The report on a terminal. Nothing that a user wrote is ever read as markup."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from opgauge.errors import printable
from opgauge.report.summary import Section, Summary
from opgauge.report.text import case_text, figure, level_text, share_text, totals_text
from opgauge.run.results import STATUSES, Finding, Result

STYLES = {"pass": "green", "fail": "bold red", "xfail": "yellow", "inconclusive": "yellow", "skip": "yellow"}
_PRINTED_LINES = 3

Cell = str | tuple[str, str]  # with a style


def say(*parts: Cell, error: bool = False) -> None:
    pieces = [(part, "") if isinstance(part, str) else part for part in parts]
    Console(stderr=error, soft_wrap=True).print(Text.assemble(*((printable(text), style) for text, style in pieces)))


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], left: int = 1) -> None:
    """The first `left` columns are aligned left. No cell is ever cut or wrapped."""
    styled = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    lines = [[(title, "bold") for title in header], *styled]
    lines = [[(printable(text).replace("\n", " "), style) for text, style in line] for line in lines]
    widths = [max(cell_len(line[column][0]) for line in lines) for column in range(len(header))]
    parts: list[Cell] = []
    for line in lines:
        for column, (text, style) in enumerate(line):
            padding = " " * (widths[column] - cell_len(text))
            is_last = column == len(header) - 1
            parts += [(text, style), padding * (not is_last)] if column < left else [padding, (text, style)]
            parts.append("\n" if is_last else "  ")
    say(*parts[:-1])


@contextlib.contextmanager
def progress(total: int, animated: bool = True) -> Iterator[Callable[[str, bool], None]]:
    """A bar, if someone is watching. Gives a function to call with each finished item and whether it failed."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda name, failed: None
        return
    from rich import progress as bars

    columns = (bars.BarColumn(24), bars.MofNCompleteColumn(), bars.TextColumn("{task.description}", markup=False))
    with bars.Progress(bars.SpinnerColumn(), *columns, console=console, transient=True, auto_refresh=animated) as bar:
        task = bar.add_task("", total=total)
        failures = 0

        def advance(name: str, failed: bool) -> None:
            nonlocal failures
            failures += failed
            bar.update(
                task,
                advance=1,
                description=printable(name) + f"  {failures} failed" * bool(failures),
                refresh=not animated,
            )

        yield advance


def show(summary: Summary) -> None:
    used = [status for status in STATUSES if summary.counts[status] or status in ("pass", "fail")]
    rows: list[list[Cell]] = [
        [
            section.op,
            section.backend,
            *((str(section.counts[s]), STYLES[s] if section.counts[s] else "dim") for s in used),
            share_text(section.share),
            figure(section.relative_l2, ".2g"),
            figure(section.snr_bits, ".1f", "exact"),
            figure(section.weighted_l1, ".2g"),
        ]
        for section in summary.sections
    ]
    table(["operation", "backend", *used, "bound used", "relative L2", "SNR bits", "weighted L1"], rows, left=2)
    for section in summary.sections:
        if section.findings:
            _show_failures(section)
    say()
    for section in summary.sections:
        for note, count in section.notes.items():
            say(f"{section.op}  {section.backend}  {count} × {note}")
    for machine, count in sorted(collections.Counter(r.machine for r in summary.outcome.results if r.machine).items()):
        say((f"{count} ran on {machine}", "dim"))
    show_contracts(summary.environment)
    show_ending(summary.devices, summary.outcome.notices, summary.counts, summary.exit_status, summary.outcome.seconds)


def show_contracts(environment: Mapping[str, Any], only: Collection[str] | None = None) -> None:
    """Operations with the same contract share a line. `only` names the operations to show."""
    for backend, by_op in environment.get("contracts", {}).items():
        ops = collections.defaultdict(list)
        for op, contracts in by_op.items():
            if only is None or op in only:
                ops[" | ".join(contracts)].append(op)
        for contract, names in ops.items():
            which = f" for {', '.join(names)}" * (len(ops) > 1)
            say((f"contract of {backend}{which}: {contract}", "dim"))


def show_ending(
    devices: Mapping[str, str], notices: Sequence[str], counts: Mapping[str, int], status: int, seconds: float
) -> None:
    for backend, device in devices.items():
        if device != "host":
            say((f"{backend}: {device}", "dim"))
    for notice in notices:
        say((notice, "yellow"))
    say((totals_text(counts), STYLES["fail" if status else "pass"]), f" in {seconds:.1f} s")


def _show_failures(section: Section) -> None:
    judged = len(section.results) - section.counts["skip"]
    title = f"\n{section.op}  {section.backend}  "
    say((title, "bold"), ("FAIL", STYLES["fail"]), f"  {section.counts['pass']} of {judged} passed")
    for finding in section.findings:
        first, *rest = finding_lines(section, finding)
        say((f"  {finding.kind:<8}", "red"), f"{len(finding.cases):>4}  {first}")
        for line in rest:
            say(" " * 16 + line)
    if level := next((finding.level for finding in section.findings if finding.level), None):
        say(f"  {level_text(level)}")


def finding_lines(section: Section, finding: Finding) -> list[str]:
    worst = section.result(finding.worst)
    failed = {*finding.cases}
    lines = [finding.pattern, f"worst: {case_text(worst)}", f"  {worst.reason}", *printed_lines(worst)]
    machines = sorted({result.machine for result in section.results if result.case in failed} - {""})
    lines += [f"on: {'; '.join(machines)}"] * bool(machines)
    lines += [f"these fail most: {finding.hint}"] * bool(finding.hint)
    lines += [f"smallest: {finding.smallest}"] * bool(finding.smallest)
    return [line for line in (*lines, finding.replay) if line]


def printed_lines(result: Result) -> list[str]:
    return [f"  printed: {line[:200]}" for line in result.printed.strip().splitlines()[-_PRINTED_LINES:]]

"""`opgauge list`."""

import enum
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.isolation import forkserver


class What(enum.StrEnum):
    operations = "operations"
    ops = "ops"
    cases = "cases"
    backends = "backends"
    datasheets = "datasheets"


def list_(
    what: Annotated[What | None, typer.Argument(help="[default: operations and backends]", show_default=False)] = None,
    op: options.Ops = None,
    keyword: options.Keyword = "",
    dtype: options.DTypes = None,
    suite: options.Suite = "default",
    specs: options.Specs = None,
    backend: options.Backends = None,
) -> None:
    """Show operations, cases or backends, or each spec as a Markdown data sheet."""
    forkserver.start()

    from opgauge.cases.selection import choose_cases, choose_operations, keyword_filter, narrowed
    from opgauge.report.datasheet import render_datasheets
    from opgauge.report.terminal import Cell, say, table
    from opgauge.run.catalog import Catalog

    catalog = Catalog.load(specs or ())
    ops, matches = choose_operations(catalog.operations, op or ()), keyword_filter(keyword)
    if what is What.datasheets:
        say(render_datasheets(ops).rstrip())
    elif what is not What.backends:
        matching = [case for case in choose_cases(ops, suite, dtype or ()) if matches(case.id)]
        cases = narrowed(keyword, matching, lambda case: [case.id])
        if what is What.cases:
            print(*(case.id for case in cases), sep="\n")
        else:
            counts = [str(sum(case.op == o.name for case in cases)) for o in ops]
            rows = [[o.name, ", ".join(o.case_dtypes), count] for o, count in zip(ops, counts, strict=True)]
            table(["operation", "dtypes", "cases"], rows, left=2)
    if what is None:
        say()
    if what in (None, What.backends):
        lines: list[list[Cell]] = []
        for source, found in catalog.backends(backend or ["all"], ops, required=False).items():
            has = "every operation" if len(found.ops) == len(ops) else ", ".join(found.ops) or "no operation"
            state = ("unavailable", "yellow") if found.unavailable else ("available", "green")
            lines.append([source.label, state, found.unavailable or f"{has}; on {found.device}"])
        lines += [[f"plugin {p.entry.name}", ("broken", "red"), p.error] for p in catalog.plugins if p.error]
        table(["backend", "state", "details"], lines, left=3)

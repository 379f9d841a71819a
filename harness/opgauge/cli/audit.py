"""`opgauge audit`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from opgauge.cli import options
from opgauge.errors import SetupError
from opgauge.files import check_no_input, check_writable, write_atomically
from opgauge.isolation import forkserver
from opgauge.machine import cpu_count
from opgauge.run import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from opgauge.audit.auditor import Subject


def audit(
    op: options.Ops = None,
    specs: options.Specs = None,
    wrong: Annotated[
        list[str] | None, options.output("--wrong", "Your own kernels that must fail. Repeatable.")
    ] = None,
    right: Annotated[
        list[str] | None, options.output("--right", "Your own kernels that must pass. Repeatable.")
    ] = None,
    mutants: Annotated[bool, typer.Option(help="Also derive kernels from the reference.")] = True,
    sample: Annotated[
        int | None, typer.Option(min=1, help="Give right kernels only so many cases of each group.")
    ] = None,
    suite: options.Suite = "default",
    seed: options.Seed = 0,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Repeat it on so many seeds, from --seed up.")] = 1,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    jobs: options.Jobs = None,
    json: options.Json = None,
) -> None:
    """Check that specs fail wrong kernels and pass right ones.

    With --specs and no --op, only your own specs are audited.
    """
    if json:
        check_writable(json)
    forkserver.start()

    from opgauge.audit import auditor
    from opgauge.cases.selection import choose_operations
    from opgauge.report.audit import render_audit_json, show_audit
    from opgauge.report.terminal import progress
    from opgauge.run.catalog import Catalog
    from opgauge.user_files import inputs

    catalog = Catalog.load(specs or ())
    ops = choose_operations(catalog.operations, op or catalog.own)
    subjects: list[Subject] = [subject for each in ops if mutants for subject in auditor.generic_subjects(each)]
    subjects += auditor.own_subjects(catalog, wrong or (), ops, is_right=False)
    subjects += auditor.own_subjects(catalog, right or (), ops, is_right=True)
    check_no_input([json], inputs(catalog, {subject.source for subject in subjects}))
    if not subjects:
        raise SetupError("nothing to audit: --no-mutants needs --wrong or --right")
    for name in {*(op or ())} - {subject.op for subject in subjects}:
        raise SetupError(f"nothing to audit for {name}: none of the files has a kernel for it")
    if len({(subject.op, subject.source.label) for subject in subjects}) < len(subjects):
        raise SetupError("two of the kernels have the same name")
    subjects = [replace(subject, seed=seed + i) for i in range(seeds) for subject in subjects]
    with progress(len(subjects)) as advance:
        for each in ops:
            if chosen := [subject for subject in subjects if subject.op == each.name]:
                for subject in auditor.audit(each, chosen, suite, timeout, jobs or min(cpu_count(), 8), sample):
                    advance(each.name, subject.misjudged)
    waived = {each.name: auditor.waived(each) for each in ops if mutants}
    if json:
        write_atomically(json, render_audit_json(subjects, waived, seed))
    show_audit(subjects, waived)
    raise typer.Exit(int(any(subject.misjudged for subject in subjects)))

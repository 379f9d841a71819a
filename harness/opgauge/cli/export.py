"""`opgauge export` and `opgauge judge`."""

import math
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.cli.report import write_reports
from opgauge.cli.running import leave
from opgauge.errors import SetupError
from opgauge.files import check_no_input, check_writable, write_atomically


def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    backend: Annotated[
        Path | None, typer.Option("--backend", "-b", metavar="FILE", help="A C mapping. Without one, no C is written.")
    ] = None,
    op: options.Ops = None,
    keyword: options.Keyword = "",
    dtype: options.DTypes = None,
    suite: options.Suite = "default",
    budget: Annotated[str, typer.Option(metavar="BYTES", help="For the cases' constant data, as in 64k.")] = "256k",
    ram: Annotated[str | None, typer.Option(metavar="BYTES", help="For the arrays of one case.")] = None,
    precision: Annotated[str | None, typer.Option(metavar="LEVEL", help="As the option of a backend.")] = None,
    specs: options.Specs = None,
    seed: options.Seed = 0,
    tolerances: options.Tolerances = None,
) -> None:
    """Write cases as C for a machine with no operating system, and as NumPy arrays."""
    most_constant = _bytes("--budget", budget)
    most_ram = _bytes("--ram", ram) if ram else math.inf

    from opgauge.adapters.c.mapping import MappingFile
    from opgauge.cases.selection import choose_cases, choose_operations, keyword_filter
    from opgauge.export.c_source import c_files
    from opgauge.export.choice import Chooser, contracts_for
    from opgauge.export.folder import data_files
    from opgauge.report.terminal import say
    from opgauge.run.catalog import Catalog
    from opgauge.spec.overrides import load_overrides
    from opgauge.user_files import inputs

    if not backend and not op:
        raise SetupError("name a C mapping with --backend, or some operations with --op")
    if suite in ("large", "benchmark"):
        raise SetupError(f"the suite {suite} is too large to export")
    mapping = MappingFile(backend) if backend else None
    catalog = Catalog.load(specs or ())
    operations = load_overrides(tolerances, catalog.operations)[0] if tolerances else catalog.operations
    ops = choose_operations(operations, op or (mapping.kernels if mapping else ()))
    contracts = contracts_for(ops, mapping, precision)
    matches = keyword_filter(keyword)
    chooser = Chooser(contracts, mapping, seed)
    cases = [case for case in choose_cases(contracts, suite, dtype or ()) if matches(case.id)]
    chosen = chooser.choose(cases, most_constant, most_ram)
    for each in contracts:
        if not any(case.op is each and case.fitted.case.is_substantial for case in chosen):
            raise SetupError(
                f"nothing to export for {each.name}: no case of the selection suits it and fits the budget"
            )

    export_id, files = data_files(chosen, contracts, backend, tolerances, seed)
    files |= c_files(chosen, mapping, export_id) if mapping else {}
    read = [backend, tolerances, *(mapping.files() if mapping else ()), *inputs(catalog, [])]
    check_no_input([output / name for name in files], filter(None, read))
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"can't make the folder {output}: {error.strerror}") from None
    for name, content in files.items():
        write_atomically(output / name, content)

    constant = sum(case.constant_bytes for case in chosen)
    sizes = f"at most {constant:,} bytes of constants, and {max(case.memory.size for case in chosen):,} bytes of RAM"
    say(f"{output}: {len(chosen)} of {sum(map(len, chooser.groups.values()))} cases, in {sizes}")
    if left_out := chooser.groups_without(chosen):
        say((f"no case of these groups fits: {', '.join(left_out)}", "yellow"))
    if unchecked := sum(len(case.intervals) < len(case.outputs) for case in chosen):
        say((f"{unchecked} cases have an output with no intervals, which only `opgauge judge` can judge", "yellow"))


def judge(
    folder: Annotated[Path, typer.Argument(help="A folder that `opgauge export` wrote.")],
    outputs: Annotated[
        list[Path],
        typer.Argument(help="What the checker printed, or a .npz or .safetensors file with arrays named as in 0.y."),
    ],
    specs: options.Specs = None,
    expected: options.Expected = None,
    tolerances: options.Tolerances = None,
    json: options.Json = None,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Judge the outputs that came back from exported cases."""
    started = time.monotonic()
    check_writable(json, junit, html)

    from opgauge.export.folder import ARRAYS, INDEX, load
    from opgauge.export.judging import SavedPlan, judge_returned
    from opgauge.export.returned import read_returned
    from opgauge.run.catalog import Catalog
    from opgauge.run.plan import Request
    from opgauge.user_files import plan_inputs

    Catalog.load()  # A plugin may define the export's dtypes.
    exported = load(folder)
    request = Request(specs=specs or (), expected=expected or (), tolerances=tolerances or exported.tolerances)
    plan = SavedPlan(exported, request, outputs)
    check_no_input([json, junit, html], [*outputs, folder / INDEX, folder / ARRAYS, *plan_inputs(plan)])
    outcome = judge_returned(plan, exported, read_returned(exported, outputs))
    write_reports(replace(outcome, seconds=time.monotonic() - started), json, junit, html)
    leave(outcome.exit_status, outcome.unjudged)


def _bytes(option: str, text: str) -> int:
    if not (size := re.fullmatch(r"(\d+)([km]?)", text.lower())):
        raise SetupError(f"{option} {text}: expected a number of bytes, with k for KiB or M for MiB")
    return int(size[1]) << {"": 0, "k": 10, "m": 20}[size[2]]

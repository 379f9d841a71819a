"""`opgauge compile`."""

from pathlib import Path
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.errors import SetupError
from opgauge.files import check_no_input, check_writable


def compile(
    backend: Annotated[str, typer.Option("--backend", "-b", metavar="NAME", help="With its target, as NAME:target=T.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")],
    op: options.Ops = None,
    dtype: options.DTypes = None,
    specs: options.Specs = None,
) -> None:
    """Compile a backend's kernels for another machine.

    There, name the bundle with --backend NAME:bundle=FILE. The target needn't be able to run here.
    """
    check_writable(output)

    from opgauge.cases.selection import choose_cases, choose_operations
    from opgauge.plugins import find_backend
    from opgauge.report.terminal import say
    from opgauge.run.catalog import Catalog
    from opgauge.user_files import inputs

    catalog = Catalog.load(specs or ())
    source = find_backend(backend, catalog.plugins)
    check_no_input([output], inputs(catalog, [source]))
    loaded = source.load()
    ops = {each.name: each for each in choose_operations(catalog.operations, op or ()) if loaded.supports(each)}
    cases = [case for suite in ("all", "benchmark") for case in choose_cases(ops.values(), suite, dtype or ())]
    if not cases:
        raise SetupError("nothing to compile: no case matches the selection")
    calls = ((ops[case.op], *case.blank_arrays(ops[case.op]), case.attributes) for case in cases if not case.refused)
    say(f"{output}: {loaded.compile(calls, output)}")

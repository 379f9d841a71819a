"""Options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from opgauge.errors import SetupError


def _option(*names: str, help: str, metavar: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Backends = Annotated[
    list[str] | None,
    _option("--backend", "-b", metavar="NAME|FILE|all", help="A backend, with options as NAME:key=value. Repeatable."),
]
Ops = Annotated[list[str] | None, _option("--op", metavar="NAME", help="Only this operation. Repeatable.")]
Keyword = Annotated[str, _option("-k", metavar="EXPR", help="Only cases whose id matches, as in pytest.")]
DTypes = Annotated[list[str] | None, _option("--dtype", metavar="T", help="Only this dtype. Repeatable.")]
Suite = Annotated[
    str, _option("--suite", metavar="NAME", help="default, extreme, all, large, benchmark, or a spec's own.")
]
Specs = Annotated[list[Path] | None, _option("--specs", metavar="DIR", help="Add your own specs. Repeatable.")]
Seed = Annotated[int, _option("--seed", metavar="N", help="Inputs depend on this and the case's id alone.")]
Timeout = Annotated[float, typer.Option("--timeout", metavar="SECONDS", help="A call that takes longer is a hang.")]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", metavar="N", min=1, max=1024, help="Cases at once. [default: one a CPU]")
]
Scheduler = Annotated[str | None, _option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster's workers.")]
Send = Annotated[
    list[Path] | None, _option("--send", metavar="PATH", help="A file or folder that the workers need too. Repeatable.")
]
Expected = Annotated[list[Path] | None, _option("--expected", metavar="FILE", help="Known failures. Repeatable.")]
Tolerances = Annotated[Path | None, _option("--tolerances", metavar="FILE", help="Override the specs' tolerances.")]
Sanitize = Annotated[
    str | None,
    _option("--sanitize", metavar="address", help="Find a C kernel's bad access with AddressSanitizer."),
]
Json = Annotated[Path | None, _option("--json", metavar="FILE", help="Write the results as JSON.")]
Junit = Annotated[Path | None, _option("--junit", metavar="FILE", help="Write the results as JUnit XML.")]
Html = Annotated[Path | None, _option("--html", metavar="FILE", help="Write the results as one HTML page.")]


def sanitized(backends: Sequence[str], sanitizer: str | None) -> Sequence[str]:
    """`--sanitize` is short for an option of each backend. So results name it, and a replay keeps it."""
    if sanitizer is None:
        return backends
    from opgauge.adapters.c.mapping import MAPPING_SUFFIXES
    from opgauge.plugins import split_options

    named = [split_options(backend) for backend in backends]
    if not named or not all(name.lower().endswith(MAPPING_SUFFIXES) for name, _ in named):
        raise SetupError("--sanitize needs a C mapping as every --backend")
    kept = [(name, [o for o in rest.split(",") if o and not o.startswith("sanitize=")]) for name, rest in named]
    return [f"{name}:{','.join([*others, f'sanitize={sanitizer}'])}" for name, others in kept]


def output(name: str, help: str) -> Any:
    return _option(name, metavar="FILE", help=help)

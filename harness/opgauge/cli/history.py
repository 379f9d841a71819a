"""`opgauge history`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from opgauge.cli import options
from opgauge.errors import SetupError
from opgauge.files import write_atomically

app = typer.Typer(help="Keep a history of speed and accuracy with asv.", no_args_is_help=True, rich_markup_mode=None)

_CONFIG, _SUITE = Path("asv.conf.json"), Path("benchmarks/opgauge_suite.py")
_SUITE_TEXT = '''"""Time, peak memory and accuracy on the specs' benchmark workloads."""

import opgauge

globals().update(opgauge.asv_suite(backends={backends!r}, ops={ops!r}, specs={specs!r}))
'''


@app.command()
def init(backend: options.Backends, op: options.Ops = None, specs: options.Specs = None) -> None:
    """Set up asv for your kernels, in the root of their git repository."""
    from opgauge.bench.regressions import git
    from opgauge.report.terminal import say
    from opgauge.run.plan import Request, RunPlan

    if Path(git("rev-parse", "--show-toplevel")).resolve() != Path.cwd().resolve():
        raise SetupError("run this in the root of the repository")
    for path in (_CONFIG, _SUITE):
        if path.exists():
            raise SetupError(f"{path} exists already; to join an existing suite, call opgauge.asv_suite from it")
    plan = RunPlan(Request(backend or (), op or (), suite="benchmark", specs=specs or ()))
    plan.require_work()
    names = [s.argument.removeprefix(f"{Path.cwd()}{os.sep}") for s, found in plan.backends.items() if found.ops]
    if outside := [name for name in names if Path(name).is_absolute() or name.startswith("..")]:
        raise SetupError(f"{outside[0]} is outside the repository, so its commits can't be measured")
    config = {
        "version": 1,
        "project": Path.cwd().name,
        "repo": ".",
        "branches": [git("branch", "--show-current") or "HEAD"],
        "plugins": [".opgauge.bench.asv_environment"],  # the dot is how asv is told to import a module
        "environment_type": "opgauge",
        **{f"{step}_command": [] for step in ("build", "install", "uninstall")},
        **{f"{kind}_dir": f".asv/{kind}" for kind in ("env", "results", "html")},
    }
    try:
        _SUITE.parent.mkdir(exist_ok=True)
        (_SUITE.parent / "__init__.py").touch()
    except OSError as error:
        raise SetupError(f"can't make the package {_SUITE.parent}: {error.strerror}") from None
    folders = [os.path.relpath(folder) for folder in specs or ()]
    write_atomically(_SUITE, _SUITE_TEXT.format(backends=names, ops=[each.name for each in plan.ops], specs=folders))
    write_atomically(_CONFIG, json.dumps(config, indent=2) + "\n")
    say(f"wrote {_CONFIG} and {_SUITE}\nNext:\n  asv machine --yes\n  asv run\n  asv publish")


@app.command()
def gate(
    base: Annotated[str, typer.Argument(help="The commit to compare with.")],
    head: Annotated[str, typer.Argument(help="The commit to judge.")] = "HEAD",
    each: Annotated[
        bool, typer.Option("--each", help="Measure the commits between too, to name the one at fault.")
    ] = False,
    slower: Annotated[float, typer.Option(min=1, metavar="FACTOR", help="What counts as slower.")] = 1.3,
    less_accurate: Annotated[float, typer.Option(min=1, metavar="FACTOR", help="What counts as more error.")] = 1.5,
    bench: Annotated[list[str] | None, typer.Option(metavar="REGEX", help="Only these asv benchmarks.")] = None,
) -> None:
    """Exit 1 if a kernel got slower beyond the noise, got less accurate, began to fail, or stopped being covered."""
    from opgauge.bench.regressions import RegressionCheck, git
    from opgauge.report.terminal import say

    first, last = (git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}") for name in (base, head))
    between = git("rev-list", "--first-parent", "--reverse", f"{first}..{last}").split() if each else []
    regressions, measured = RegressionCheck(slower, less_accurate, bench or ()).check([first, *(between or [last])])
    for found in regressions:
        commit = git("log", "-1", "--format=%h %s", found.commit)
        say(("REGRESSION", "bold red"), f"  {commit}\n  {found.benchmark} on {found.backend} {found.what}")
    say(f"{len(regressions)} regressions in {measured} measurements")
    raise typer.Exit(int(bool(regressions)))

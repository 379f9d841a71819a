"""Fills in the generated parts of the docs. With --check, exits 1 if any is out of date.

A part lies between `<!-- from: SOURCE -->` and `<!-- end -->`. SOURCE is a file to quote, or a name below.
With --run, a part that starts with `<!-- output: COMMAND -->` gets the diagnosis that the command prints. Its last
digits depend on the machine, so --check leaves those parts alone.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path

from opgauge.cases.automatic.classes import CLASSES
from opgauge.cases.automatic.suites import GROUPS
from opgauge.cases.distributions import DISTRIBUTIONS
from opgauge.cases.families import FAMILIES
from opgauge.report.datasheet import render_datasheets
from opgauge.run.catalog import Catalog

ROOT = Path(__file__).parents[1]


def table(title, functions):
    rows = [f"| {title} | what it is |", "| --- | --- |"]
    for name, function in functions.items():
        keywords = [p for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]
        listed = ", ".join(p.name if p.default is p.empty else f"{p.name}: {p.default}" for p in keywords)
        rows.append(f"| `{name}`{f' `{{{listed}}}`' if listed else ''} | {' '.join(function.__doc__.split())} |")
    return "\n".join(rows) + "\n"


def classes():
    rows = [f"| `{each.name}` | {each.meaning} | {', '.join(map(str, sorted(each.members)))} |" for each in CLASSES]
    return "\n".join(["| class | sizes | members in use |", "| --- | --- | --- |", *rows]) + "\n"


def operations():
    shipped = Catalog.load().operations.values()
    return render_datasheets(op for op in shipped if "opgauge_specs" in op.document.place.file)


def part(source):
    if source in GENERATED:
        return GENERATED[source]()
    path = ROOT / source
    language = Path(path.name.removesuffix(".template")).suffix[1:]
    text = path.read_text(encoding="utf-8").replace("{{name}}", "energy")
    return f"```{language.replace('py', 'python')}\n{text}```\n"


def diagnosis(command):
    """From the line that says that a kernel failed, to its replay command."""
    done = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True, check=False)
    [text] = re.findall(
        r"^(?:AssertionError: |\S+ +\S+ +FAIL ).*?opgauge replay [^\n]*", done.stdout + done.stderr, re.M | re.S
    )
    return f"```console\n{text}\n```\n"


def filled(text, mark, make):
    return re.sub(rf"(<!-- {mark}: ([^\n]+) -->\n).*?(?=<!-- end -->)", lambda m: m[1] + make(m[2]), text, flags=re.S)


GENERATED = {
    "operations": operations,
    "families": lambda: table("family", FAMILIES),
    "automatic": lambda: table("group", GROUPS),
    "classes": classes,
    "distributions": lambda: table("distribution", DISTRIBUTIONS),
}

if __name__ == "__main__":
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        old = page.read_text(encoding="utf-8")
        new = filled(old, "from", part)
        if "--run" in sys.argv:
            new = filled(new, "output", diagnosis)
        if new != old and "--check" in sys.argv:
            sys.exit(f"{page} is out of date; run scripts/update_docs.py")
        if new != old:
            page.write_text(new, encoding="utf-8")

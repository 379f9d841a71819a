"""`opgauge new`."""

import enum
import keyword
import re
from pathlib import Path

from opgauge.errors import SetupError

_TEMPLATES = Path(__file__).parents[1] / "templates"
_NEXT_STEPS = {
    "backend": "pip install --editable ./{name}\n  opgauge run --backend {name}",
    "op": "opgauge run --specs {name} --backend {name}/{name}_kernels.py\n  opgauge audit --specs {name}",
}


class Kind(enum.StrEnum):
    backend = "backend"
    op = "op"


def new(kind: Kind, name: str) -> None:
    """Write a working backend plugin or operation into a new folder NAME."""
    from opgauge.report.terminal import say
    from opgauge.run.catalog import Catalog

    identifier = name.replace("-", "_") if kind is Kind.backend else name
    if (
        not re.fullmatch(r"[a-z][a-z0-9_]{0,40}(?<!_)", identifier)
        or "__" in identifier
        or keyword.iskeyword(identifier)
    ):
        raise SetupError(
            f"{name!r} can't be the name: use small letters, digits and underscores, and start with a letter"
        )
    catalog = Catalog.load()
    backends = ["all", *(backend for plugin in catalog.plugins for backend in plugin.backends)]
    if name in (catalog.operations if kind is Kind.op else backends):
        raise SetupError(f"the {kind} {name} exists already")
    try:
        Path(name).mkdir()
    except OSError as error:
        raise SetupError(f"can't make the folder {name}: {error.strerror}") from None
    for template in sorted((_TEMPLATES / kind).glob("*.template")):
        path = Path(name, template.stem.replace("NAME", identifier))
        text = template.read_text(encoding="utf-8").replace("{{name}}", name).replace("{{identifier}}", identifier)
        path.write_text(text, encoding="utf-8")
        say(f"wrote {path}")
    say("Next:\n  " + _NEXT_STEPS[kind].format(name=name))

"""Prints opgauge's dependencies without IREE's compiler, for a machine that only runs bundles."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
print(*(name for name in project["dependencies"] if not name.startswith("iree-base-compiler")), sep="\n")

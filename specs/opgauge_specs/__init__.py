"""The built-in specs, one YAML file an operation."""

from pathlib import Path

import opgauge


@opgauge.hookimpl
def opgauge_specs() -> list[Path]:
    return [Path(__file__).parent]

"""The built-in specs, one YAML file an operation."""

from pathlib import Path

import opgauge


def is_built_in(op: opgauge.Operation) -> bool:
    """Not a user's operation that has taken one of these names."""
    return str(op.reference.module).startswith("opgauge_numpy.")


@opgauge.hookimpl
def opgauge_specs() -> list[Path]:
    return [Path(__file__).parent]

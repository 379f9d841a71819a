"""`opgauge compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opgauge.cli import options
from opgauge.errors import SetupError
from opgauge.files import check_no_input, check_writable, write_atomically


def compare(
    original: Annotated[Path, typer.Argument(help="A .npy file with the right values.")],
    distorted: Annotated[Path, typer.Argument(help="A .npy file of the same shape.")],
    json: options.Json = None,
) -> None:
    """Print the distortion statistics of two saved arrays."""
    from opgauge.judge.distortion import DistortionStats
    from opgauge.report.json_file import render_document
    from opgauge.report.terminal import say, table

    if json:
        check_writable(json)
        check_no_input([json], [original, distorted])
    stats = DistortionStats()
    try:
        stats.update(_load(original), _load(distorted))
    except ValueError as error:
        raise SetupError(f"can't compare {original} with {distorted}: {error}") from None
    summary = stats.summary()
    if json:
        write_atomically(json, render_document(statistics=summary))
    l1, values = summary.pop("l1"), summary.pop("original")
    table(["statistic", "value"], [[name, _number(value)] for name, value in summary.items()])
    say()
    table(["", "l1", "original"], [[name, _number(l1[name]), _number(values[name])] for name in l1])


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _load(path: Path) -> Any:
    import numpy as np

    from opgauge.dtypes import DTYPES

    try:
        array = np.lib.format.open_memmap(path, mode="r")  # so that it needn't fit in memory
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except Exception as error:  # NumPy parses the header as Python, so damage can raise nearly anything.
        raise SetupError(f"{path} is not a .npy file of numbers: {error}") from None
    # numpy.save writes bfloat16 as two raw bytes.
    return array.view(DTYPES["bfloat16"]) if array.dtype == np.dtype("V2") else array

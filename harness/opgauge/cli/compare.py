"""`opgauge compare`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opgauge.cli import options
from opgauge.errors import SetupError, unknown
from opgauge.files import check_no_input, check_writable, write_atomically

if TYPE_CHECKING:
    from opgauge.saved_tensors import Saved

_NAMES_SHOWN = 5


def compare(
    original: Annotated[Path, typer.Argument(help="A .npy, .npz, .safetensors or .gguf file with the right values.")],
    distorted: Annotated[Path, typer.Argument(help="A file with tensors of the same names and shapes.")],
    bytes_as: Annotated[
        str | None, typer.Option(metavar="DTYPE", help="The narrow float of arrays that numpy.save wrote as raw bytes.")
    ] = None,
    json: options.Json = None,
) -> None:
    """Print the distortion of saved tensors, the worst first."""
    from opgauge.formats import DTYPES, FLOATS
    from opgauge.report.json_file import render_document
    from opgauge.saved_tensors import tensors_in

    if bytes_as and bytes_as not in (narrow := sorted(name for name in FLOATS if DTYPES[name].itemsize == 1)):
        raise SetupError(unknown("narrow float", bytes_as, narrow))
    if json:
        check_writable(json)
        check_no_input([json], [original, distorted])
    before = tensors_in(original)
    after = tensors_in(distorted)
    if len(before) == len(after) == 1 and "" in (*before, *after):
        [only_before], [only_after] = before.values(), after.values()
        summary = _distortion("", only_before, only_after, bytes_as)["statistics"]
        if json:
            write_atomically(json, render_document(statistics=summary))
        _show_one(summary)
        return
    if not (shared := [name for name in before if name in after]):
        raise SetupError(f"no tensor is in both files: {original} has {_some(before)}; {distorted} has {_some(after)}")
    rows = [_distortion(name, before[name], after[name], bytes_as) for name in shared]
    rows.sort(key=lambda row: (-row["statistics"]["num_nonfinite_mismatch"], -row["relative_l2"]))
    unmatched = {
        str(original): [name for name in before if name not in after],
        str(distorted): [name for name in after if name not in before],
    }
    if json:
        write_atomically(json, render_document(tensors=rows, unmatched=unmatched))
    _show_many(rows, unmatched)


def _distortion(name: str, original: "Saved", distorted: "Saved", raw_bytes: str | None) -> dict[str, Any]:
    from opgauge.judge.distortion import DistortionStats

    before, format_before = original.load(raw_bytes)
    after, format_after = distorted.load(raw_bytes)
    stats = DistortionStats()
    try:
        stats.update(before, after)
    except ValueError as error:
        which = f"{name} of " * bool(name)
        raise SetupError(f"can't compare {which}{original.path} with {distorted.path}: {error}") from None
    summary = stats.summary()
    error_size, size = (
        math.hypot(summary[key]["mean"], summary[key]["standard_deviation"]) for key in ("l1", "original")
    )
    return {
        "name": name,
        "shape": list(before.shape),
        "formats": [format_before, format_after],
        "relative_l2": error_size / size if size > 0 else math.inf if error_size > 0 else 0.0,
        "statistics": summary,
    }


def _show_one(summary: dict[str, Any]) -> None:
    from opgauge.report.terminal import say, table

    l1, values = summary.pop("l1"), summary.pop("original")
    table(["statistic", "value"], [[name, _number(value)] for name, value in summary.items()])
    say()
    table(["", "l1", "original"], [[name, _number(l1[name]), _number(values[name])] for name in l1])


def _show_many(rows: list[dict[str, Any]], unmatched: Mapping[str, list[str]]) -> None:
    from opgauge.report.terminal import say, table
    from opgauge.report.text import figure

    def cells(row: Mapping[str, Any]) -> list[str]:
        statistics = row["statistics"]
        return [
            row["name"],
            "x".join(map(str, row["shape"])),
            " → ".join(dict.fromkeys(row["formats"])),
            figure(row["relative_l2"]),
            figure(statistics["snr_bits"], ".1f", "exact"),
            figure(statistics["l1"]["max"]),
            *(str(statistics[count]) for count in ("num_rounded_to_zero", "num_sign_flip", "num_nonfinite_mismatch")),
        ]

    header = [
        "tensor",
        "shape",
        "format",
        "relative L2",
        "SNR bits",
        "largest error",
        "to zero",
        "flipped",
        "non-finite",
    ]
    table(header, [*map(cells, rows)], left=3)
    for path, names in unmatched.items():
        if names:
            say((f"only in {path}: {_some(names)}", "yellow"))


def _some(names: Any) -> str:
    listed = [name or "one unnamed array" for name in names]
    more = f" and {len(listed) - _NAMES_SHOWN} more" * (len(listed) > _NAMES_SHOWN)
    return ", ".join(listed[:_NAMES_SHOWN]) + more or "none"


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"

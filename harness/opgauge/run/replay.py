"""One failure as one file: its spec, inputs and reference values, in NumPy's zip format with no pickles."""

import io
import json
import os
import zipfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.cases.data import CaseData
from opgauge.cases.expand import MAX_CASE_BYTES
from opgauge.dtypes import DTYPES, Array, name_of
from opgauge.errors import SetupError
from opgauge.files import write_atomically
from opgauge.judge.reference import Reference, as_references
from opgauge.run.case_judge import CaseJudge
from opgauge.spec.document import parse
from opgauge.spec.overrides import Override, apply_overrides
from opgauge.spec.reader import read_spec

FORMAT = 1
MAX_BYTES = 16 * MAX_CASE_BYTES  # unpacked: references are float64, and come with their slack


@dataclass(frozen=True)
class Replay:
    examiner: CaseJudge
    backend: str  # as `--backend` takes it
    case: str  # the one that it was shrunk from
    reason: str
    overrides: tuple[Override, ...] = ()


def save(replay: Replay, path: Path) -> None:
    op, trial = replay.examiner.op, replay.examiner.trial
    arrays: dict[str, Any] = {}

    def store(name: str, array: Any) -> dict[str, str] | None:
        if array is None:
            return None
        array = np.asarray(array)
        # NumPy's format has no bfloat16, so those go as their bits.
        arrays[name] = array.view(np.uint16) if array.dtype == DTYPES["bfloat16"] else array
        return {"array": name, "dtype": name_of(array.dtype)}

    references = [] if replay.examiner.invalid else replay.examiner.expectation.references
    parts = [part.name for part in fields(Reference) if part.name != "context"]
    header = {
        "format": FORMAT,
        "case": replay.case,
        "reason": replay.reason,
        # Also as seen from here, so that the file works in another checkout of the same project.
        "backend": [replay.backend.removeprefix(f"{Path.cwd()}{os.sep}"), replay.backend],
        "spec_file": str(Path(op.document.place.file).absolute()),
        "overrides": op.overrides and op.overrides.plain(),
        "trial": {name: getattr(trial, name) for name in _PLAIN_FIELDS},
        "inputs": [store(t.name, a) for t, a in zip(op.inputs, trial.inputs, strict=True)],
        "decoys": [store(f"{t.name}.decoy", a) for t, a in zip(op.inputs, trial.decoy_inputs, strict=True)],
        "references": [
            {part: store(f"{output.name}.{part}", getattr(reference, part)) for part in parts}
            | {"context": {k: store(f"{output.name}.context.{k}", v) for k, v in reference.context.items()}}
            for output, reference in zip(op.outputs, references, strict=False)
        ],
    }
    arrays |= {"opgauge.header": np.array(json.dumps(header)), "opgauge.spec": np.frombuffer(op.source, np.uint8)}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    write_atomically(path, content.getvalue())


_PLAIN_FIELDS = ("attributes", "decoy_attributes", "gaps", "gates", "sample", "skew")


def load(path: Path) -> Replay:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise SetupError(f"{path}: it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            return _read(arrays, path)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, EOFError, MemoryError) as error:
        raise SetupError(f"{path} is not a replay file, or it is damaged: {error}") from None


def _read(arrays: Any, path: Path) -> Replay:
    header = json.loads(str(arrays["opgauge.header"]))
    if header["format"] != FORMAT:
        raise SetupError(f"{path}: this opgauge reads replay format {FORMAT}, not {header['format']}")

    def fetch(entry: dict[str, str] | None) -> Any:
        array: Array | None = arrays[entry["array"]].view(DTYPES.get(entry["dtype"], entry["dtype"])) if entry else None
        return array

    op = read_spec(arrays["opgauge.spec"].tobytes(), header["spec_file"])
    overrides: list[Override] = []
    if header["overrides"]:
        op, overrides = apply_overrides(
            op, parse(json.dumps(header["overrides"], ensure_ascii=False).encode(), str(path))
        )
    inputs, decoys = ([*map(fetch, header[key])] for key in ("inputs", "decoys"))
    trial = CaseData(inputs=inputs, decoy_inputs=decoys, **{name: header["trial"][name] for name in _PLAIN_FIELDS})
    references = [
        Reference(
            **{part: fetch(entry) for part, entry in stored.items() if part != "context"},
            context={key: fetch(entry) for key, entry in stored["context"].items()},
        )
        for stored in header["references"]
    ]
    examiner = CaseJudge(op, trial, references or None)
    if references:
        as_references(op.reference, tuple(references), op, examiner.expectation.layouts)
    here, original = header["backend"]
    backend = here if Path(here.partition(":")[0]).exists() else original
    return Replay(examiner, backend, header["case"], header["reason"], tuple(overrides))

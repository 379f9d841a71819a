"""One failure as one file: its spec, inputs and reference values, in NumPy's zip format with no pickles."""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.cases.data import CaseData
from opgauge.cases.expand import MAX_CASE_BYTES
from opgauge.cases.views import View
from opgauge.dtypes import DTYPES, as_bits, name_of
from opgauge.errors import SetupError
from opgauge.files import write_atomically
from opgauge.judge.reference import Reference, ReferenceCall, as_references
from opgauge.judge.truth import Truth
from opgauge.judge.verdict import OutputJudge
from opgauge.rounding.levels import Precision
from opgauge.rounding.noise import STAGES, Noise, Reach
from opgauge.run.case_judge import OTHER_ATTRIBUTES, OTHER_DATA, OWN, CaseJudge, Step
from opgauge.spec.document import parse
from opgauge.spec.model import Inputs, Operation
from opgauge.spec.overrides import Override, apply_overrides
from opgauge.spec.reader import read_spec

FORMAT = 2
MAX_BYTES = 16 * MAX_CASE_BYTES  # unpacked: references are float64, and come with their slack


@dataclass(frozen=True)
class Replay:
    judge: CaseJudge
    backend: str  # as `--backend` takes it
    case: str  # the one that it was shrunk from
    reason: str
    overrides: tuple[Override, ...] = ()


def save(replay: Replay, precision: Precision, path: Path) -> None:
    judge, op, data = replay.judge, replay.judge.op, replay.judge.data
    store = _Writer(op, precision)
    with np.errstate(all="ignore"):
        truths = {
            name: store.truth(judge.output_judge(name).truth.at(precision), "" if name == OWN else f"{name}.")
            for name in (() if judge.invalid else judge.arguments)
        }
    header = {
        "format": FORMAT,
        "case": replay.case,
        "reason": replay.reason,
        # Also as seen from here, so that the file works in another checkout of the same project.
        "backend": [replay.backend.removeprefix(f"{Path.cwd()}{os.sep}"), replay.backend],
        "spec_file": str(Path(op.document.place.file).absolute()),
        "overrides": op.overrides and op.overrides.plain(),
        "attributes": data.attributes,
        "other_attributes": data.other_attributes,
        "views": {name: asdict(view) for name, view in data.views.items()},
        "gates": data.gates,
        "sample": data.sample,
        "skew": data.skew,
        "inputs": store.inputs(data.inputs, ""),
        "other_inputs": data.other_inputs and store.inputs(data.other_inputs, f"{OTHER_DATA}."),
        "truths": truths,
    }
    texts = {"opgauge.header": np.array(json.dumps(header)), "opgauge.spec": np.frombuffer(op.source, np.uint8)}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in (store.arrays | texts).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    write_atomically(path, content.getvalue())


class _Writer:
    """Collects arrays, and gives the entries of the header that name them."""

    def __init__(self, op: Operation, precision: Precision) -> None:
        self.op = op
        self.precision = precision
        self.arrays: dict[str, Any] = {}

    def array(self, name: str, given: Any) -> dict[str, str] | None:
        if given is None:
            return None
        array = np.asarray(given)
        # NumPy's format has only NumPy's own types, so the others go as their bits.
        self.arrays[name] = as_bits(array)
        return {"array": name, "dtype": name_of(array.dtype)}

    def inputs(self, inputs: Inputs, prefix: str) -> list[Any]:
        return [self.array(prefix + tensor.name, a) for tensor, a in zip(self.op.inputs, inputs, strict=True)]

    def truth(self, truth: Truth, prefix: str) -> dict[str, Any]:
        parts = [part.name for part in fields(Reference) if part.name != "context"]
        references = [
            {part: self.array(f"{prefix}{output.name}.{part}", getattr(reference, part)) for part in parts}
            | {
                "context": {
                    k: self.array(f"{prefix}{output.name}.context.{k}", v) for k, v in reference.context.items()
                }
            }
            for output, reference in zip(self.op.outputs, truth.references, strict=True)
        ]
        return {
            "references": references,
            "noise": self._noise(truth.noise, f"{prefix}noise"),
            "added": {str(self.precision): self._noise(truth.added_by(self.precision), f"{prefix}added")},
            "flushed": truth.flushed and self.truth(truth.flushed, f"{prefix}flushed."),
        }

    def _noise(self, noise: Noise | None, name: str) -> list[Any] | None:
        if not noise:
            return None
        return [[self.array(f"{name}.{i}", r.elements), r.gain] for i, r in enumerate(noise.at(len(STAGES) - 1))]


class _StoredTruth(Truth):
    """What the file holds. The spec's code is needed only for another precision level, and may be gone."""

    def __init__(self, call: ReferenceCall, stored: Mapping[str, Any], reader: "_Reader") -> None:
        super().__init__(call)
        references = [
            Reference(
                **{part: reader.array(entry) for part, entry in parts.items() if part != "context"},
                context={key: reader.array(entry) for key, entry in parts["context"].items()},
            )
            for parts in stored["references"]
        ]
        self.references = self._evaluated = as_references(call.op.reference, tuple(references), call.op, call.layouts)
        self.noise = reader.noise(stored.get("noise"))
        self._added = {Precision.of(level): reader.noise(entry) for level, entry in stored.get("added", {}).items()}
        with_code = self.flushed
        if with_code and stored.get("flushed"):
            self.flushed = _StoredTruth(with_code.call, stored["flushed"], reader)
        elif not _has_code(call.op):
            self.flushed = None

    def at(self, precision: Precision) -> Truth:
        return self

    def added_by(self, precision: Precision) -> Noise | None:
        return super().added_by(precision) if precision in self._added or _has_code(self.call.op) else None


def _has_code(op: Operation) -> bool:
    with contextlib.suppress(SetupError):
        return bool(op.reference.load())
    return False


def load(path: Path) -> Replay:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise SetupError(f"{path}: it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            return _Reader(arrays, path).replay()
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # Damage can make the readers of zip, .npy and JSON raise nearly anything.
        raise SetupError(f"{path} is not a replay file, or it is damaged: {error}") from None


class _Reader:
    def __init__(self, arrays: Any, path: Path) -> None:
        self.arrays = arrays
        self.path = path

    def array(self, entry: Mapping[str, str] | None) -> Any:
        return self.arrays[entry["array"]].view(DTYPES.get(entry["dtype"], entry["dtype"])) if entry else None

    def noise(self, entries: Sequence[Any] | None) -> Noise | None:
        return Noise.settled([Reach(self.array(elements), gain) for elements, gain in entries]) if entries else None

    def replay(self) -> Replay:
        header = json.loads(str(self.arrays["opgauge.header"]))
        if header["format"] not in (1, FORMAT):
            raise SetupError(f"{self.path}: this opgauge reads replay formats up to {FORMAT}, not {header['format']}")
        header = _upgraded(header) if header["format"] == 1 else header
        op = read_spec(self.arrays["opgauge.spec"].tobytes(), header["spec_file"])
        overrides: list[Override] = []
        if header["overrides"]:
            text = json.dumps(header["overrides"], ensure_ascii=False)
            op, overrides = apply_overrides(op, parse(text.encode(), str(self.path)))
        data = CaseData(
            inputs=[*map(self.array, header["inputs"])],
            attributes=op.complete(header["attributes"]),
            other_inputs=header["other_inputs"] and [*map(self.array, header["other_inputs"])],
            other_attributes=header["other_attributes"] and op.complete(header["other_attributes"]),
            views={name: View(**view) for name, view in header["views"].items()},
            **{name: header[name] for name in ("gates", "sample", "skew")},
        )
        judge = CaseJudge(op, data, header.get("steps"))
        for name, stored in header["truths"].items():
            inputs, attributes = judge.arguments[name]
            truth = _StoredTruth(ReferenceCall(op, inputs, attributes), stored, self)
            judge.judges[name] = OutputJudge(op, inputs, attributes, data.gates if name == OWN else {}, truth)
        here, original = header["backend"]
        backend = here if here and Path(here.partition(":")[0]).exists() else original
        return Replay(judge, backend, header["case"], header["reason"], tuple(overrides))


def _upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no references for the other data. Those calls came first, to spoil the judged ones."""
    trial: dict[str, Any] = header["trial"]
    leading = [OTHER_ATTRIBUTES] * (trial["decoy_attributes"] is not None) + [OTHER_DATA]
    # Where only a sample was judged, the references are those of the sample, and must be computed anew.
    is_whole = header["references"] and not trial["sample"]
    return (
        header
        | trial
        | {
            "other_inputs": header["decoys"],
            "other_attributes": trial["decoy_attributes"],
            "views": {name: asdict(View("sliced", gap)) for name, gap in trial["gaps"].items()},
            "truths": {OWN: {"references": header["references"]}} if is_whole else {},
            "steps": [
                *(Step(name, "inside", is_judged=False) for name in leading),
                *(Step(OWN, placement) for placement in ("inside", "end", "start")),
            ],
        }
    )

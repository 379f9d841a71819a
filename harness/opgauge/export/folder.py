"""The data in an export's folder: cases.json says what the cases are, and cases.npz holds their arrays."""

import hashlib
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opgauge.contract import KEYS, Contract
from opgauge.dtypes import DTYPES, Array, as_bits, name_of
from opgauge.errors import SetupError
from opgauge.export.choice import ExportedCase
from opgauge.saved_tensors import tensors_in
from opgauge.spec.model import Operation

FORMAT = 1
INDEX, ARRAYS = "cases.json", "cases.npz"


def data_files(
    cases: Sequence[ExportedCase],
    contracts: Mapping[Operation, Sequence[Contract]],
    mapping: Path | None,
    tolerances: Path | None,
    seed: int,
) -> tuple[str, dict[str, str | bytes]]:
    """The export's id, which follows from its cases and their inputs, and its files by name."""
    arrays: dict[str, Any] = {}
    for number, case in enumerate(cases):
        arrays |= {f"{number}.{name}": as_bits(array) for name, array in case.inputs.items()}
        for name, intervals in case.intervals.items():
            for part, array in vars(intervals).items():
                shape = case.outputs[name].shape if part in ("low", "high") else -1
                arrays[f"{number}.{name}.{part}"] = as_bits(array).reshape(shape)
    listed = [_listed(case) for case in cases]
    export_id = _identity([case.fitted.case.id for case in cases], [case.inputs for case in cases])
    index = {
        "format": FORMAT,
        "id": export_id,
        "seed": seed,
        "mapping": mapping and str(mapping.absolute()),
        "tolerances": tolerances and str(tolerances.absolute()),
        "contracts": {
            op.name: [{key: getattr(contract, key) for key in (*KEYS, "mixed_dtypes")} for contract in each]
            for op, each in contracts.items()
        },
        "cases": listed,
    }
    np.savez(content := io.BytesIO(), **arrays)
    return export_id, {ARRAYS: content.getvalue(), INDEX: json.dumps(index, indent=1) + "\n"}


def _listed(case: ExportedCase) -> dict[str, Any]:
    def layouts(arrays: Mapping[str, Array]) -> dict[str, Any]:
        return {name: {"dtype": name_of(array.dtype), "shape": array.shape} for name, array in arrays.items()}

    def plain(value: Any) -> Any:
        """JSON has no infinities."""
        if isinstance(value, tuple):
            return [*map(plain, value)]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return {
        "id": case.fitted.case.id,
        "op": case.op.name,
        "attributes": {name: plain(value) for name, value in case.data.attributes.items()},
        "inputs": layouts(case.inputs),
        "outputs": layouts(case.outputs),
    }


def _identity(ids: Sequence[str], inputs: Sequence[Mapping[str, Array]]) -> str:
    digest = hashlib.sha256(repr(ids).encode())
    for arrays in inputs:
        for array in arrays.values():
            digest.update(array.tobytes())
    return digest.hexdigest()[:12]


@dataclass(frozen=True)
class StoredCase:
    id: str
    op: str
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]  # blank


@dataclass(frozen=True)
class Export:
    id: str
    seed: int
    mapping: Path | None
    tolerances: Path | None
    contracts: Mapping[str, Sequence[Contract]]
    cases: Sequence[StoredCase]


def load(folder: Path) -> Export:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["format"] != FORMAT:
            raise SetupError(f"{folder / INDEX}: this opgauge reads format {FORMAT}, not {index['format']}")
        arrays = tensors_in(folder / ARRAYS)
        cases = [
            StoredCase(
                case["id"],
                case["op"],
                {name: arrays[f"{i}.{name}"].load()[0].view(DTYPES[a["dtype"]]) for name, a in case["inputs"].items()},
                {name: np.empty(a["shape"], DTYPES[a["dtype"]]) for name, a in case["outputs"].items()},
            )
            for i, case in enumerate(index["cases"])
        ]
        if index["id"] != _identity([case.id for case in cases], [case.inputs for case in cases]):
            raise ValueError(f"{INDEX} and {ARRAYS} don't belong together")
        contracts = {op: [Contract(**keys) for keys in listed] for op, listed in index["contracts"].items()}
        mapping, tolerances = (index[key] and Path(index[key]) for key in ("mapping", "tolerances"))
        return Export(index["id"], int(index["seed"]), mapping, tolerances, contracts, cases)
    except OSError as error:
        raise SetupError(f"{folder / INDEX}: {error.strerror}; name a folder that `opgauge export` wrote") from None
    except (ValueError, LookupError, TypeError, AttributeError, MemoryError) as error:
        raise SetupError(f"{folder} is not an export, or it is damaged: {error}") from None

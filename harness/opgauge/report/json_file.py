"""The results as strict JSON, and back again. A figure that is infinite or NaN is null."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from opgauge.errors import SetupError
from opgauge.judge.comparison import Score
from opgauge.run.results import STATUSES, Finding, Outcome, Result

FORMAT = 1
_RESULT_KEYS = ("backend", "op", "case", "status", "reason", "kind", "expected", "printed", "seconds", "moved")
_FOR_REPORTS = ("left_out", "is_plain")
_SCORE_KEYS = ("relative_l2", "flushed", "gated", "histogram", "map")


def render_document(**sections: Any) -> str:
    return json.dumps(_strict({"format": FORMAT, **sections}), allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list | tuple) else value


def render_json(outcome: Outcome) -> str:
    return render_document(
        environment=outcome.environment,
        seconds=outcome.seconds,
        notices=outcome.notices,
        unjudged=outcome.unjudged,
        findings=[asdict(finding) for finding in outcome.findings],
        results=[_result(result) for result in outcome.results],
    )


def _result(result: Result) -> dict[str, Any]:
    outputs = {
        name: {"bound_used": score.share, **{key: getattr(score, key) for key in _SCORE_KEYS}, **score.stats}
        for name, score in result.outputs.items()
    }
    plain = {name: getattr(result, name) for name in (*_RESULT_KEYS, *_FOR_REPORTS)}
    return plain | {"machine": result.machine or None, "outputs": outputs}


def load_json(path: Path) -> Outcome:
    """What `opgauge run --json` wrote, in this release or an earlier one."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise SetupError(f"{path}: this opgauge reads format {FORMAT}, not {document['format']}")
        names = [field.name for field in fields(Finding)]
        return Outcome(
            environment=document["environment"],
            results=[_read_result(entry) for entry in document["results"]],
            findings=[Finding(**_some(entry, *names)) for entry in document["findings"]],
            **_some(document, "notices", "unjudged", "seconds"),
        )
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(f"{path} is not the JSON of `opgauge run`, or it is damaged: {error!r}") from None


def _some(entry: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: entry[key] for key in keys if key in entry}


def _read_result(entry: Mapping[str, Any]) -> Result:
    if entry["status"] not in STATUSES:
        raise ValueError(f"unknown status {entry['status']!r}")
    outputs = {name: _read_score(_with_infinities(score)) for name, score in entry["outputs"].items()}
    return Result(**_some(entry, *_RESULT_KEYS, *_FOR_REPORTS), machine=entry["machine"] or "", outputs=outputs)


def _read_score(entry: Mapping[str, Any]) -> Score:
    stats = {key: value for key, value in entry.items() if key not in ("bound_used", *_SCORE_KEYS)}
    figures = _some({"relative_l2": math.nan, **entry}, *_SCORE_KEYS)
    return Score(share=entry["bound_used"], stats=stats, **figures)


def _with_infinities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_infinities(item) for key, item in value.items()}
    return math.inf if value is None else value

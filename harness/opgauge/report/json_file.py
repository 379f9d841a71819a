"""The results as strict JSON. A figure that is infinite or NaN is null."""

import json
import math
from typing import Any

from opgauge.report.summary import Summary
from opgauge.run.results import Result

FORMAT = 1


def render_document(**sections: Any) -> str:
    return json.dumps(_strict({"format": FORMAT, **sections}), allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list | tuple) else value


def render_json(summary: Summary) -> str:
    findings = [
        {
            "backend": section.backend,
            "op": section.op,
            "kind": finding.kind,
            "pattern": finding.pattern,
            "cases": [result.case for result in finding.failures],
            "worst": finding.worst.case,
            "replay": finding.replay or None,
        }
        for section in summary.sections
        for finding in section.findings
    ]
    results = [_result(result) for result in summary.results]
    return render_document(
        environment=summary.environment(), notices=summary.notices, findings=findings, results=results
    )


def _result(result: Result) -> dict[str, Any]:
    outputs = {
        name: {"bound_used": score.share, "flushed": score.flushed, **score.stats}
        for name, score in result.outputs.items()
    }
    names = ("backend", "op", "case", "status", "reason", "kind", "expected", "printed", "seconds")
    return {name: getattr(result, name) for name in names} | {"machine": result.machine or None, "outputs": outputs}

"""What every report shows, worked out once."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opgauge.cases.case import Case
from opgauge.judge.verdict import Score
from opgauge.report import diagnosis
from opgauge.report.text import totals_text
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result, count_statuses, exit_status


@dataclass
class Finding:
    """The failures of one kind in one operation on one backend."""

    kind: str
    failures: Sequence[Result]
    pattern: str
    worst: Result
    smallest: Case
    hint: str  # why the spec has the cases that fail most
    shrunk: str = ""  # the sizes and the reason of the replay
    replay: str = ""  # the command


@dataclass
class Section:
    """One operation on one backend."""

    op: str
    backend: str
    results: Sequence[Result]
    counts: Mapping[str, int]
    share: float | None  # of the bound, at worst
    snr_bits: float | None
    weighted_l1: float | None
    findings: Sequence[Finding]
    notes: Mapping[str, int] = field(default_factory=dict)  # skips, expected failures and remarks, counted

    @property
    def verdict(self) -> str:
        return next(status for status in ("fail", "pass", "xfail", "skip") if self.counts[status])


class Summary:
    def __init__(self, plan: RunPlan, results: Sequence[Result], seconds: float) -> None:
        self.plan, self.seconds = plan, seconds
        self.cases = {task.case.id: task.case for task in plan.tasks}
        order = {id: position for position, id in enumerate(self.cases)}
        labels = [backend.label for backend in plan.backends]
        self.results = sorted(results, key=lambda result: (order[result.case], labels.index(result.backend)))
        self.counts = count_statuses(results)
        self.not_run = plan.size - len(results)
        self.notices = plan.notices(self.results)
        if self.not_run:
            self.notices.append(f"interrupted: {self.not_run} of {plan.size} cases did not run")
        grouped = collections.defaultdict(list)
        for result in self.results:
            grouped[result.op, result.backend].append(result)
        self.sections = [self._section(*key, members) for key, members in grouped.items()]
        self.devices = plan.devices

    @property
    def exit_status(self) -> int:
        return exit_status(self.counts, interrupted=bool(self.not_run))

    @property
    def totals(self) -> str:
        return totals_text(self.counts)

    def environment(self) -> dict[str, Any]:
        return self.plan.environment() | {"interrupted": bool(self.not_run)}

    def _section(self, op: str, backend: str, results: list[Result]) -> Section:
        scored = [result for result in results if result.outputs and result.status != "xfail"]
        # SNR and L1 mean most on plain random data, which the gated cases have, and only within one dtype.
        ran = {self.cases[result.case].dtype for result in scored}
        dtype = next((d for known in self.plan.ops if known.name == op for d in known.case_dtypes if d in ran), None)
        scores = [(self.cases[r.case], s) for r in scored for s in r.outputs.values()]
        scores = [(case, score) for case, score in scores if case.dtype == dtype]
        typical: list[Score] = [score for _, score in scores if score.gated]
        typical = typical or [score for case, score in scores if case.is_plain] or [score for _, score in scores]
        kinds = collections.Counter(result.kind or "" for result in results if result.status == "fail")
        return Section(
            op,
            backend,
            results,
            count_statuses(results),
            max(map(worst_share, scored), default=None),
            min((score.stats["snr_bits"] for score in typical), default=None),
            max((score.stats["weighted_average_l1"] for score in typical), default=None),
            [self._finding(kind, results) for kind, _ in kinds.most_common()],
            _notes(results),
        )

    def _finding(self, kind: str, results: list[Result]) -> Finding:
        failures = [result for result in results if result.status == "fail" and result.kind == kind]
        failed = [self.cases[result.case] for result in failures]
        passed = [self.cases[result.case] for result in results if result.status == "pass"]
        passed = [case for case in passed if not case.refused]
        if all(case.refused for case in failed):
            pattern = "only in " + ", ".join(dict.fromkeys(case.group for case in failed))
        elif found := diagnosis.conditions([c.parameters for c in failed], [c.parameters for c in passed]):
            pattern = "only where " + " and ".join(found)
        else:
            pattern = "in nearly every case" if len(failed) > 4 * len(passed) else ""
        sizes = collections.Counter(self.cases[result.case].group for result in results)
        hits = collections.Counter(self.cases[result.case].group for result in results if result.status == "fail")
        telling = max(failed, key=lambda case: (hits[case.group] / sizes[case.group], -case.elements))
        is_telling = hits[telling.group] / sizes[telling.group] >= max(1 / 3, 2 * hits.total() / len(results))
        return Finding(
            kind,
            failures,
            "; ".join(filter(None, [pattern, *diagnosis.shared_traits(failures)])),
            max(failures, key=lambda result: (_finite_share(result), -self.cases[result.case].elements)),
            min(failed, key=lambda case: (not case.elements, case.elements)),
            f"{telling.group}: {' '.join(telling.why.split())}"
            if is_telling and telling.why and not telling.refused
            else "",
        )


def worst_share(result: Result) -> float:
    return max((score.share for score in result.outputs.values()), default=0.0)


def _finite_share(result: Result) -> float:
    """An example with a measured error tells more than a NaN does."""
    return share if (share := worst_share(result)) < math.inf else 0.0


def _notes(results: Sequence[Result]) -> dict[str, int]:
    notes = collections.Counter(result.reason for result in results if result.status == "pass" and result.reason)
    notes.update(f"expected failure: {result.expected}" for result in results if result.status == "xfail")
    if skips := [result.reason.partition(" is not supported: ") for result in results if result.status == "skip"]:
        left_out = ", ".join(dict.fromkeys(what for what, _, _ in skips))
        notes[f"skipped: {left_out}; the first gave {skips[0][2]}"] = len(skips)
    return notes

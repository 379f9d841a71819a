"""What every report of a run shows, worked out once from its plain results."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opgauge.report.text import totals_text
from opgauge.run.results import Finding, Outcome, Result, count_statuses


@dataclass
class Section:
    """One operation on one backend."""

    op: str
    backend: str
    results: Sequence[Result]
    counts: Mapping[str, int]
    share: float | None  # of the bound, at worst
    snr_bits: float | None
    relative_l2: float | None
    weighted_l1: float | None
    findings: Sequence[Finding]
    contracts: Sequence[str]
    notes: Mapping[str, int]  # skips, moves, expected failures and remarks, counted

    @property
    def verdict(self) -> str:
        return next(status for status in ("fail", "pass", "xfail", "inconclusive", "skip") if self.counts[status])

    def result(self, case: str) -> Result:
        return next(result for result in self.results if result.case == case)


class Summary:
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.environment = outcome.environment
        self.counts = count_statuses(outcome.results)
        self.totals = totals_text(self.counts)
        self.devices: Mapping[str, str] = outcome.environment["backends"]
        self.notices = [*outcome.notices, *outcome.unjudged]
        self.exit_status = outcome.exit_status
        grouped = collections.defaultdict(list)
        for result in outcome.results:
            grouped[result.op, result.backend].append(result)
        self.sections = [self._section(*key, members) for key, members in grouped.items()]

    def _section(self, op: str, backend: str, results: list[Result]) -> Section:
        scored = [result for result in results if result.outputs and result.status in ("pass", "fail")]
        # The statistics mean most on plain random data, which the gated cases have, and only within one dtype.
        ran = dict.fromkeys(result.dtype for result in scored)
        dtype = next((name for name in (*self.environment.get("dtypes", {}).get(op, ()), *ran) if name in ran), None)
        scores = [(r, score) for r in scored if r.dtype == dtype for score in r.outputs.values()]
        typical = [score for _, score in scores if score.gated] or [score for r, score in scores if r.is_plain]
        typical = typical or [score for _, score in scores]
        return Section(
            op=op,
            backend=backend,
            results=results,
            counts=count_statuses(results),
            share=max((result.share for result in scored), default=None),
            snr_bits=min((score.stats["snr_bits"] for score in typical), default=None),
            relative_l2=max((score.relative_l2 for score in typical), default=None),
            weighted_l1=max((score.stats["weighted_average_l1"] for score in typical), default=None),
            findings=[f for f in self.outcome.findings if (f.op, f.backend) == (op, backend)],
            contracts=self.environment.get("contracts", {}).get(backend, {}).get(op, ()),
            notes=collections.Counter(_notes(results)),
        )


def _notes(results: Sequence[Result]) -> Iterator[str]:
    first_skips: dict[str, str] = {}
    for result in results:
        if result.status == "pass" and result.reason:
            yield result.reason
        elif result.status == "inconclusive":
            yield f"inconclusive: {result.reason}"
        elif result.status == "xfail":
            yield f"expected failure: {result.expected}"
        elif result.status == "skip":
            yield f"skipped: {first_skips.setdefault(result.left_out or result.reason, result.reason)}"
        if result.moved:
            yield f"moved to fit its contract: another {' and '.join(result.moved)}"

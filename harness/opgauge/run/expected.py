"""A backend's known failures, each with its reason."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from opgauge.judge.verdict import KINDS
from opgauge.run.results import Result
from opgauge.spec.document import Place, parse, read_bytes

FORMAT = 1


@dataclass(frozen=True)
class ExpectedFailure:
    patterns: tuple[str, ...]  # case ids, with * for any text
    backend: str  # a pattern too
    kinds: tuple[str, ...]  # of fault; any, if empty
    reason: str
    sometimes: bool  # it depends on the seed or the machine, so a pass is no news
    place: Place

    @functools.cached_property
    def _matcher(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.patterns)))

    def covers(self, case: str, backend: str) -> bool:
        return bool(self._matcher.match(case)) and fnmatch.fnmatchcase(backend, self.backend)


def load_expected(path: Path) -> list[ExpectedFailure]:
    return read_expected(str(path), read_bytes(path))


def read_expected(name: str, content: bytes) -> list[ExpectedFailure]:
    fields = parse(content, name).versioned(FORMAT).fields(("format", "failures"))
    entries = []
    for node in fields["failures"].items() if fields["failures"].value else ():
        entry = node.fields(("cases", "reason"), ("backend", "kinds", "sometimes"))
        if not entry["cases"].items():
            raise entry["cases"].expected("at least one case")
        entries.append(
            ExpectedFailure(
                tuple(item.text("a case id") for item in entry["cases"].items()),
                entry["backend"].text() if "backend" in entry else "*",
                tuple(item.choice("kind of fault", KINDS) for item in entry["kinds"].items())
                if "kinds" in entry
                else (),
                entry["reason"].text(),
                "sometimes" in entry and entry["sometimes"].boolean(),
                node.place,
            )
        )
    return entries


def settle(result: Result, entries: Sequence[ExpectedFailure]) -> Result:
    """Turn a known failure into `xfail`, and mark a pass that was expected to fail."""
    covering = [entry for entry in entries if entry.covers(result.case, result.backend)]
    for entry in covering:
        if result.status == "fail" and (not entry.kinds or result.kind in entry.kinds):
            return replace(result, status="xfail", expected=entry.reason)
        if result.status == "pass" and not entry.sometimes:
            return replace(result, expected=entry.reason)
    return result


def now_passing(results: Sequence[Result], entries: Iterable[ExpectedFailure]) -> Iterator[str]:
    unexpected = [result for result in results if result.status == "pass" and result.expected]
    for entry in entries:
        if passed := [r for r in unexpected if not entry.sometimes and entry.covers(r.case, r.backend)]:
            more = f" and {len(passed) - 1} more" if len(passed) > 1 else ""
            yield f"{entry.place}: expected to fail, but now passes on {passed[0].backend}: {passed[0].case}{more}"


def unmatched(entries: Iterable[ExpectedFailure], cases: Sequence[str], ops_left_out: Sequence[str]) -> Iterator[str]:
    """Patterns that name none of `cases`, and can't be meant for a sweep or for an operation that is left out."""
    for entry in entries:
        for pattern in entry.patterns:
            if "/sweep/" in pattern:
                continue
            if not fnmatch.filter(ops_left_out, pattern.partition("/")[0]) and not fnmatch.filter(cases, pattern):
                yield f"{entry.place}: the expected failure {pattern!r} matches no case"


def render_expected(results: Sequence[Result], kept: Sequence[ExpectedFailure]) -> str:
    """A file that expects every failure in `results`. `kept` is the file so far: its reasons survive, and
    only those of its case ids that now pass are dropped.
    """
    passed = {(r.backend, r.case) for r in results if r.status == "pass"}
    still = {r.case for r in results if r.status in ("fail", "xfail")}
    entries = []
    for entry in kept:
        gone = {case for backend, case in passed if entry.covers(case, backend) and not entry.sometimes} - still
        if cases := [pattern for pattern in entry.patterns if pattern not in gone]:
            optional = {
                "backend": entry.backend != "*" and entry.backend,
                "kinds": [*entry.kinds],
                "sometimes": entry.sometimes,
            }
            entries.append({"reason": entry.reason, **{k: v for k, v in optional.items() if v}, "cases": cases})
    groups: dict[tuple[str, str, str | None], list[Result]] = {}
    for result in results:
        if result.status == "fail":
            groups.setdefault((result.backend, result.op, result.kind), []).append(result)
    for (backend, _, kind), group in groups.items():
        cases = [result.case for result in group]
        entries.append(
            {
                "reason": group[0].reason,
                "backend": re.sub(r"[*?[]", r"[\g<0>]", backend),
                "kinds": [kind or ""],
                "cases": cases,
            }
        )
    return yaml.safe_dump({"format": FORMAT, "failures": entries}, sort_keys=False, allow_unicode=True, width=110)

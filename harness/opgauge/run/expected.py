"""A backend's known failures, each with its reason."""

import fnmatch
import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from opgauge.errors import printable
from opgauge.faults import ERROR_SIZES, HARMFUL_KINDS, KINDS, Fault
from opgauge.run.results import Result
from opgauge.spec.document import Node, Place, parse, read_bytes
from opgauge.spec.grammar import number

FORMAT = 1


@dataclass(frozen=True)
class ExpectedFailure:
    patterns: tuple[str, ...]  # case ids, with * for any text
    backend: str  # a pattern too
    kinds: tuple[str, ...]  # of fault; if empty, any that can't harm the kernel's caller
    reason: str
    sometimes: bool  # it depends on the seed or the machine, so a pass is no news
    place: Place
    ceiling: tuple[tuple[str, float], ...] = ()  # on sizes of the error

    @functools.cached_property
    def _matcher(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.patterns)))

    def covers(self, case: str, backend: str) -> bool:
        return bool(self._matcher.match(case)) and fnmatch.fnmatchcase(backend, self.backend)

    def excuses(self, fault: Fault) -> bool:
        is_named = fault.kind in self.kinds if self.kinds else fault.kind not in HARMFUL_KINDS
        return is_named and not fault.is_stray_write and not self.exceeded_by(fault)

    def exceeded_by(self, fault: Fault) -> list[str]:
        """A fault that has no such size, as a failed check hasn't, is not known to be below the ceiling."""
        sizes = {name: (fault.sizes.get(name, math.inf), limit) for name, limit in self.ceiling}
        return [f"{name} is {size:.3g}, over {limit:g}" for name, (size, limit) in sizes.items() if not size <= limit]


def load_expected(path: Path) -> list[ExpectedFailure]:
    return read_expected(str(path), read_bytes(path))


def read_expected(name: str, content: bytes) -> list[ExpectedFailure]:
    fields = parse(content, name).versioned(FORMAT).fields(("format", "failures"))
    entries = []
    for node in fields["failures"].items() if fields["failures"].value else ():
        entry = node.fields(("cases", "reason"), ("backend", "kinds", "sometimes", "ceiling"))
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
                _ceiling(entry["ceiling"]) if "ceiling" in entry else (),
            )
        )
    return entries


def _ceiling(node: Node) -> tuple[tuple[str, float], ...]:
    limits = node.fields((), ERROR_SIZES)
    for limit in limits.values():
        if not number(limit) > 0:
            raise limit.expected("a number above 0")
    return tuple((name, float(number(limit))) for name, limit in limits.items())


def settle(result: Result, entries: Sequence[ExpectedFailure]) -> Result:
    """Turn a failure into `xfail` if every one of its faults is known, and mark a pass that was expected to fail."""
    covering = [entry for entry in entries if entry.covers(result.case, result.backend)]
    if result.status == "pass" and (sure := [entry for entry in covering if not entry.sometimes]):
        return replace(result, expected=sure[0].reason)
    if result.status != "fail" or not covering:
        return result
    if not (new := [fault for fault in result.faults if not any(entry.excuses(fault) for entry in covering)]):
        return replace(result, status="xfail", expected=next(e.reason for e in covering if e.excuses(result.faults[0])))
    alike = [entry for entry in covering if replace(entry, ceiling=()).excuses(new[0])]
    beyond = "".join(f"; beyond its expected failure, as {words}" for e in alike[:1] for words in e.exceeded_by(new[0]))
    return replace(result, reason=new[0].reason + beyond, kind=new[0].kind, faults=new)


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
    """A file that expects every failure in `results`. `kept` is the file so far, whose reasons survive.

    An id that now passes is dropped only from an entry that names this very backend. Another may still need the others.
    """
    passed = {(r.backend, r.case) for r in results if r.status == "pass"}
    entries = []
    for entry in kept:
        gone = {case for backend, case in passed if entry.backend == _as_pattern(backend) and not entry.sometimes}
        if cases := [pattern for pattern in entry.patterns if pattern not in gone]:
            optional = {
                "backend": entry.backend != "*" and entry.backend,
                "kinds": [*entry.kinds],
                "ceiling": dict(entry.ceiling),
                "sometimes": entry.sometimes,
            }
            entries.append({"reason": entry.reason, **{k: v for k, v in optional.items() if v}, "cases": cases})
    groups: dict[tuple[str, str, str], tuple[str, dict[str, None]]] = {}
    for result in results:
        for fault in result.faults if result.status == "fail" else ():
            if not fault.is_stray_write:
                groups.setdefault((result.backend, result.op, fault.kind), (fault.reason, {}))[1][result.case] = None
    for (backend, _, kind), (reason, ids) in groups.items():
        entries.append({"reason": printable(reason), "backend": _as_pattern(backend), "kinds": [kind], "cases": [*ids]})
    return yaml.safe_dump({"format": FORMAT, "failures": entries}, sort_keys=False, allow_unicode=True, width=110)


def _as_pattern(backend: str) -> str:
    """One that matches this name alone. A file's name may hold bytes that YAML can't, and those match any character."""
    return re.sub(r"[\ud800-\udfff]", "?", re.sub(r"[*?[]", r"[\g<0>]", backend))

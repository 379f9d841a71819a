"""Says what a group of failures have in common.

A condition that fits the failures may fit by accident. So it is stated only after an experiment: some failing cases are
run again with only that condition changed, and the fault must be gone.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opgauge.cases.case import Case
from opgauge.cases.expand import changed
from opgauge.cases.families import label
from opgauge.judge.evidence import VECTOR_WIDTHS
from opgauge.run.results import Result
from opgauge.spec.model import Operation

Facts = Mapping[str, Any]

_MAX_CONDITIONS = 3
_MAX_EXPERIMENTS = 12
_CASES_IN_AN_EXPERIMENT = 5
_MAX_ELEMENTS = 1 << 19  # of a case that is run again, where there is a smaller one
_CHANCE = 0.2  # a condition that so few failures could all meet by accident isn't worth testing
_NEARLY_ALL = 0.9
_MIN_ELEMENTS = 6  # nor is a pattern in fewer wrong elements


@dataclass(frozen=True)
class _Condition:
    words: str
    name: str  # what an experiment changes
    holds: Callable[[Facts], bool]
    breakers: Callable[[Facts], Sequence[int]] | None = None  # for a size: values that break it, the best first


def conditions(
    op: Operation, failed: Sequence[Case], passed: Sequence[Case], fails: Callable[[Case], bool | None]
) -> list[str]:
    """A few conditions that every failure meets, chosen to rule out as many passes as they can.

    `failed` has the surest failures first. `fails` runs a case, and gives None if that shows nothing.
    """
    left = [(case, _facts(case)) for case in passed]
    failures = [*map(_facts, failed)]
    candidates = list(_candidates(failures, [facts for _, facts in left]))
    small = [case for case in failed if case.elements <= _MAX_ELEMENTS] or [min(failed, key=lambda c: c.elements)]
    surer = small[: max(len(small) // 2, _CASES_IN_AN_EXPERIMENT)]
    subjects = surer[:: max(len(surer) // _CASES_IN_AN_EXPERIMENT, 1)][:_CASES_IN_AN_EXPERIMENT]
    # A change of size draws new data, so a case can show something only if it fails on new data too.
    subjects = [case for case in subjects if fails(replace(case, id=f"{case.id}/again"))]
    chosen: list[_Condition] = []
    tried: list[_Condition] = []
    for _ in range(_MAX_EXPERIMENTS):
        if not (subjects and left and candidates and len(chosen) < _MAX_CONDITIONS):
            break
        best = min(candidates, key=lambda condition: sum(condition.holds(facts) for _, facts in left))
        candidates.remove(best)
        tried.append(best)
        remaining = [pair for pair in left if best.holds(pair[1])]
        chance = ((len(remaining) + len(failed)) / (len(left) + len(failed))) ** len(failed)
        if chance > _CHANCE or len(remaining) > 0.75 * len(left):
            break
        donors = [case for case, facts in left if not best.holds(facts)]
        if _is_confirmed([_broken(op, case, best, chosen, donors) for case in subjects], fails):
            chosen.append(best)
            left = remaining
            # A size's limit is placed by the passes, and those with other data may have put it too far out.
            known = {condition.words for condition in (*candidates, *tried)}
            limits = _candidates(failures, [facts for _, facts in left])
            candidates += [c for c in limits if c.words not in known and re.search(r" [<>] \d", c.words)]
            if "%" in best.words:  # a second remainder is nearly always an echo of the first
                candidates = [c for c in candidates if "%" not in c.words or c.name != best.name]
    return [condition.words for condition in chosen]


def _is_confirmed(trials: Sequence[Case | None], fails: Callable[[Case], bool | None]) -> bool:
    """At least one trial has a verdict, and none fails."""
    has_passed = False
    for trial in filter(None, trials):
        if outcome := fails(trial):
            return False
        has_passed |= outcome is not None
    return has_passed


def _broken(
    op: Operation, case: Case, condition: _Condition, kept: Sequence[_Condition], donors: Sequence[Case]
) -> Case | None:
    """The case with only this condition changed. It still meets those that are `kept`."""
    name, facts = condition.name, _facts(case)
    if condition.breakers:
        changes = [_resized(case, name, size) for size in condition.breakers(facts)]
    else:  # A distribution goes with its parameters, and a layout with its gaps.
        key = (
            next(iter(op.dtypes), "")
            if name == "dtype"
            else name.removeprefix("rank(").rstrip(")").removesuffix(" layout")
        )
        changes = [_settings_for(key, name, case, donor) for donor in donors[:: max(len(donors) // 8, 1)]]
    trials = []
    for change in changes:
        try:
            trial = changed(op, case, change)
        except ValueError:
            continue
        if (
            trial.is_substantial
            and trial.elements <= 4 * max(case.elements, _MAX_ELEMENTS)
            and not condition.holds(_facts(trial))
        ):
            trials.append(trial)
    return next((trial for trial in trials if all(other.holds(_facts(trial)) for other in kept)), None)


def _resized(case: Case, name: str, size: int) -> dict[str, Any]:
    """The size of a `...` is the product of its dimensions."""
    shape = case.parameters[name]
    return {name: (*[1] * (len(shape) - 1), size) if isinstance(shape, tuple) else size}


def _settings_for(key: str, name: str, case: Case, donor: Case) -> dict[str, Any]:
    """The donor's settings for one key, with None for those of the case that it doesn't have."""

    def is_about(setting: str) -> bool:
        if name.endswith(" layout"):
            return setting.endswith(f".{key}") and setting.partition(".")[0] in ("gaps", "views")
        return setting.partition(".")[0] == key

    return dict.fromkeys(filter(is_about, case.settings)) | {k: v for k, v in donor.settings.items() if is_about(k)}


def shared_traits(failures: Sequence[Result]) -> list[str]:
    """For each topic, the strongest trait that all the failures show; or else one that nearly all do."""
    telling = [result.faults[0] for result in failures if result.faults[0].traits]
    holding = collections.Counter((trait.topic, trait.words) for fault in telling for trait in fault.traits)
    showing, elements = collections.Counter[tuple[str, str]](), collections.Counter[tuple[str, str]]()
    for fault in telling:
        shown = [(trait.topic, trait.words) for trait in fault.traits if not trait.is_vacuous]
        showing.update(shown)
        elements.update(dict.fromkeys(shown, fault.wrong))
    by_topic: dict[str, str] = {}
    # A fault lists its traits strongest first, and the longest list has the most of them in that order.
    for key in dict.fromkeys(t[:2] for fault in sorted(telling, key=lambda f: -len(f.traits)) for t in fault.traits):
        topic, words = key
        is_clear = topic == "calls" or "NaN" in words or elements[key] >= _MIN_ELEMENTS
        if holding[key] >= _NEARLY_ALL * len(telling) and 3 * showing[key] >= len(telling) and is_clear:
            by_topic.setdefault(topic, words + " (in nearly all)" * (holding[key] < len(telling)))
    return list(by_topic.values())


def _facts(case: Case) -> Facts:
    facts: dict[str, Any] = {}
    for name, value in case.parameters.items():
        if isinstance(value, tuple) and name not in case.attributes:
            facts[f"rank({name})"] = len(value)
            spelling = case.settings.get(name)
            if not isinstance(spelling, tuple) or all(isinstance(size, int) for size in spelling):
                facts[name] = math.prod(value)  # Where it is spelt with sizes of its own, those say more.
        elif isinstance(value, str):  # normal(mean=100) and normal(mean=1000) are one kind of data
            facts[name] = re.sub(r"=[-+\w.]+", "=…", value)
        else:
            facts[name] = value
    return facts


def _candidates(failed: Sequence[Facts], passed: Sequence[Facts]) -> Iterator[_Condition]:
    """Every condition that holds for all the failures. Where two rule out as much, the earlier one is tried first."""
    names = [name for name in failed[0] if all(name in case for case in failed)]
    sizes = [name for name in names if all(type(case[name]) is int for case in failed) and not name.startswith("rank(")]
    for name in names:
        seen = {case[name] for case in failed}
        others = {case[name] for case in passed if name in case} - seen
        if name in sizes:
            yield from _size_conditions(name, seen, others)
        is_short_list = len(seen) <= min(4, len(others)) and name not in sizes and not _has_usual(name, seen, passed)
        if len(seen) == 1 or is_short_list:
            beside = (lambda facts, name=name: [facts[name] + 1, facts[name] - 1]) if name in sizes else None
            yield _on(name, f"{name} is {_listed(seen)}", seen.__contains__, beside)
        elif 0 < len(others) <= 2 and name not in sizes:
            yield _on(name, f"{name} is not {_listed(others)}", seen.__contains__)
    for a, b in itertools.permutations(sizes, 2):
        if all(case[a] > case[b] for case in failed):
            yield _between(f"{a} > {b}", a, b, int.__gt__, lambda facts, a=a: [facts[a], facts[a] + 1])
        elif a < b and all(case[a] == case[b] for case in failed) and len({case[a] for case in failed}) > 1:
            yield _between(f"{a} == {b}", a, b, int.__eq__, lambda facts, a=a: [2 * facts[a], facts[a] + 1])


def _has_usual(name: str, values: set[Any], passed: Sequence[Facts]) -> bool:
    """A list that includes the value of most passing cases explains little."""
    return len(values) > 2 and 2 * sum(case.get(name) in values for case in passed) > len(passed)


def _size_conditions(name: str, seen: set[int], others: set[int]) -> Iterator[_Condition]:
    for width in VECTOR_WIDTHS if len(seen) > 1 else ():
        yield from _remainder_conditions(name, seen, width)
    if below := [size for size in others if size < min(seen)]:
        limit = max(below)
        yield _on(
            name, f"{name} > {limit}", limit.__lt__, lambda facts: _keeping_remainder(facts[name], range(limit, 0, -1))
        )
    if above := [size for size in others if size > max(seen)]:
        end = min(above)
        yield _on(
            name, f"{name} < {end}", end.__gt__, lambda facts: _keeping_remainder(facts[name], range(end, end + 128))
        )


def _remainder_conditions(name: str, seen: set[int], width: int) -> Iterator[_Condition]:
    """An odd multiple of the width, or of half of it, is the least change, and so the hardest test."""
    if all(size % width for size in seen):
        yield _on(
            name, f"{name} % {width} != 0", lambda size: size % width != 0, lambda f: [(f[name] // width | 1) * width]
        )
    elif not any(size % width for size in seen):
        yield _on(name, f"{name} % {width} == 0", lambda size: size % width == 0, lambda f: [f[name] + width // 2])


def _keeping_remainder(size: int, options: range) -> list[int]:
    """The first few options, and the first that have the size's own remainders."""
    alike = [next((option for option in options if (option - size) % width == 0), None) for width in (64, 16, 4)]
    return [option for option in (*alike, *options[:3]) if option is not None]


def _on(
    name: str, words: str, holds: Callable[..., bool], breakers: Callable[..., Sequence[int]] | None = None
) -> _Condition:
    return _Condition(words, name, lambda facts: name in facts and holds(facts[name]), breakers)


def _between(
    words: str, a: str, b: str, holds: Callable[[int, int], bool], breakers: Callable[..., Sequence[int]]
) -> _Condition:
    return _Condition(words, b, lambda facts: holds(facts.get(a, 0), facts.get(b, 0)), breakers)


def _listed(values: set[Any]) -> str:
    return " or ".join(sorted(value if isinstance(value, str) else label(value) for value in values))

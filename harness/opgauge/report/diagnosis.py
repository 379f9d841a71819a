"""Says what a group of failures have in common, from the evidence alone."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opgauge.cases.families import label
from opgauge.judge.evidence import VACUOUS, VECTOR_WIDTHS
from opgauge.run.results import Result

Parameters = Mapping[str, Any]
_Condition = tuple[str, Callable[[Parameters], bool]]

_MAX_CONDITIONS = 3
_CHANCE = 0.02  # a condition that so few failures could all meet by accident isn't worth saying
_NEARLY_ALL = 0.9
_MIN_ELEMENTS = 6  # nor is a pattern in fewer wrong elements


def conditions(failed: Sequence[Parameters], passed: Sequence[Parameters]) -> list[str]:
    """A few conditions that every failure meets, chosen to rule out as many passes as they can."""
    failed, passed = [_facts(case) for case in failed], [_facts(case) for case in passed]
    candidates = list(_candidates(failed, passed))
    chosen: list[str] = []
    while passed and candidates and len(chosen) < _MAX_CONDITIONS:
        words, left = min(
            ((words, list(filter(holds, passed))) for words, holds in candidates), key=lambda c: len(c[1])
        )
        chance = ((len(left) + len(failed)) / (len(passed) + len(failed))) ** len(failed)
        if chance > _CHANCE or len(left) > 0.75 * len(passed):
            break
        chosen.append(words)
        passed = left
        if "%" in words:  # a second remainder is nearly always an echo of the first
            candidates = [candidate for candidate in candidates if "%" not in candidate[0]]
    return chosen


def shared_traits(failures: Sequence[Result]) -> list[str]:
    """For each topic, the strongest trait that all the failures show; or else one that nearly all do."""
    telling = [result for result in failures if result.traits]
    holding = collections.Counter(trait.removeprefix(VACUOUS) for result in telling for trait in result.traits)
    showing, elements = collections.Counter[str](), collections.Counter[str]()
    for result in telling:
        showing.update(result.traits)
        elements.update(dict.fromkeys(result.traits, result.wrong))
    by_topic: dict[str, str] = {}
    # A result lists its traits strongest first, and the longest list has the most of them in that order.
    ordered = dict.fromkeys(t for result in sorted(telling, key=lambda r: -len(r.traits)) for t in result.traits)
    for trait in (trait.removeprefix(VACUOUS) for trait in ordered):
        topic, _, words = trait.partition(": ")
        is_clear = topic == "calls" or "NaN" in words or elements[trait] >= _MIN_ELEMENTS
        if holding[trait] >= _NEARLY_ALL * len(telling) and 3 * showing[trait] >= len(telling) and is_clear:
            by_topic.setdefault(topic, words + " (in nearly all)" * (holding[trait] < len(telling)))
    return list(by_topic.values())


def _facts(parameters: Parameters) -> Parameters:
    facts: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, tuple):
            facts |= {name: math.prod(value), f"rank({name})": len(value)}
        elif isinstance(value, str):  # normal(mean=100) and normal(mean=1000) are one kind of data
            facts[name] = re.sub(r"=[-+\w.]+", "=…", value)
        else:
            facts[name] = value
    return facts


def _candidates(failed: Sequence[Parameters], passed: Sequence[Parameters]) -> Iterator[_Condition]:
    """Every condition that holds for all the failures. Where two rule out as much, the earlier one is said."""
    names = [name for name in failed[0] if all(name in case for case in failed)]
    sizes = [name for name in names if all(type(case[name]) is int for case in failed)]
    for name in names:
        seen = {case[name] for case in failed}
        others = {case[name] for case in passed if name in case} - seen
        if name in sizes:
            yield from _size_conditions(name, seen, others)
        is_short_list = len(seen) <= min(4, len(others)) and name not in sizes and not _has_usual(name, seen, passed)
        if len(seen) == 1 or is_short_list:
            yield _on(name, f"{name} is {_listed(seen)}", seen.__contains__)
        elif 0 < len(others) <= 2 and name not in sizes:
            yield _on(name, f"{name} is not {_listed(others)}", seen.__contains__)
    for a, b in itertools.permutations(sizes, 2):
        if all(case[a] > case[b] for case in failed):
            yield f"{a} > {b}", lambda case, a=a, b=b: case.get(a, 0) > case.get(b, 0)  # type: ignore[misc]


def _has_usual(name: str, values: set[Any], passed: Sequence[Parameters]) -> bool:
    """A list that includes the value of most passing cases explains little."""
    return len(values) > 2 and 2 * sum(case.get(name) in values for case in passed) > len(passed)


def _size_conditions(name: str, seen: set[int], others: set[int]) -> Iterator[_Condition]:
    if len(seen) > 1:
        for width in VECTOR_WIDTHS:
            if all(size % width for size in seen):
                yield _on(name, f"{name} % {width} != 0", lambda size, width=width: size % width != 0)
            elif not any(size % width for size in seen):
                yield _on(name, f"{name} % {width} == 0", lambda size, width=width: size % width == 0)
    if below := [size for size in others if size < min(seen)]:
        yield _on(name, f"{name} > {max(below)}", max(below).__lt__)
    if above := [size for size in others if size > max(seen)]:
        yield _on(name, f"{name} < {min(above)}", min(above).__gt__)


def _on(name: str, words: str, holds: Callable[..., bool]) -> _Condition:
    return words, lambda case: name in case and holds(case[name])


def _listed(values: set[Any]) -> str:
    return " or ".join(sorted(value if isinstance(value, str) else label(value) for value in values))

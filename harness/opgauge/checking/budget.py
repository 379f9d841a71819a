"""Chooses among a spec's cases by their cost. It counts work and never seconds, so the choice is always the same."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

from opgauge.cases.automatic import arrays, shapes
from opgauge.cases.automatic.classes import CLASSES, SizeClass
from opgauge.cases.automatic.crossing import case_in
from opgauge.cases.case import Case
from opgauge.cases.expand import changed, own_cases_of, study_of
from opgauge.checking.spec_text import EXAMPLE, ORDINARY
from opgauge.checking.study import Point, ReferenceStudy
from opgauge.spec.model import Operation

Row = tuple[SizeClass, ...]  # a class for each free size

_WORK = 6_000_000  # for the cases of one kind at an effort of 1, counting one run of the reference for each
_MOST_CASES = 60  # of one kind
_FEW_CASES = 14  # A costly function gets more time, until it has had so many.
_MORE_FOR_FEW = 5
_ROWS = 400  # combinations of classes to choose from
_LAYOUTS = 10
_PAST_CHUNKS = (259, 131, 67)  # A chunked kernel has to carry its state past 256, 128 or 64 positions.


def choose_cases(op: Operation, study: ReferenceStudy, effort: float) -> tuple[list[Case], list[str]]:
    """Hard data, sizes and layouts take turns, so that the first failures are of all kinds.

    It also gives notices of what a costly reference left no time for.
    """
    own = own_cases_of(op, frozenset())
    example = [case for case in own if case.group == EXAMPLE]
    if not effort:
        return example, []
    budget = _Budget(op, study, effort)
    kinds = [
        budget.spend(case for case in own if case.group != EXAMPLE),
        budget.spend(budget.sizes()),
        budget.spend(itertools.islice(budget.layouts(), math.ceil(_LAYOUTS * effort))),
    ]
    cases = [*(case for turn in itertools.zip_longest(*kinds) for case in turn if case), *example]
    cases += budget.past_chunks(next(case for case in own if case.group == ORDINARY), _longest(study, cases))
    longest = _longest(study, cases)
    gaps = [f"{name} was tried only up to {longest[name]}" for name in sorted(budget.too_costly)]
    if 2 * len(kinds[0]) < len(own):
        gaps.append(f"only {len(kinds[0])} of {len(own) - 1} kinds of data were tried")
    return cases, [f"{gap}; a higher effort tries more" for gap in gaps]


def _longest(study: ReferenceStudy, cases: Sequence[Case]) -> Point:
    return {size.name: max(case.parameters[size.name] for case in cases) for size in study.shapes.free}


class _Budget:
    def __init__(self, op: Operation, study: ReferenceStudy, effort: float) -> None:
        self.study = study
        self.cases = study_of(op)
        self.effort = effort
        self.limit = max(_WORK * effort / 6, 4 * study.tally.work)  # for one case
        self.too_costly: set[str] = set()  # sizes that can't go past the longest chunk
        self._works: dict[tuple[int, ...], float | None] = {}

    def spend(self, cases: Iterable[Case]) -> list[Case]:
        chosen: list[Case] = []
        spent = 0.0
        for case in cases:
            if (work := self._work(self._point(case))) is not None:
                chosen.append(case)
                spent += work
            has_few = len(chosen) < _FEW_CASES * self.effort
            is_spent = len(chosen) > 1 and spent > _WORK * self.effort * (_MORE_FOR_FEW if has_few else 1)
            if is_spent or len(chosen) >= _MOST_CASES * self.effort:
                break
        return chosen

    def sizes(self) -> Iterator[Case]:
        """Every class of each size first, and then as many pairs of classes as there is time for."""
        if not self.cases.forms or not (axes := self.cases.forms[0].free):
            return
        [[template, *_]] = self.cases.forms[0].templates.values()
        least = {(a, c): (c.members_within(a.widest) or (0,))[0] for a in axes for c in CLASSES}

        def point(row: Row) -> Point:
            return {**self.study.example, **{a.label: least[a, c] for a, c in zip(axes, row, strict=True)}}

        rows = [row for row in _rows(len(axes)) if all(least[pair] for pair in zip(axes, row, strict=True))]
        costs = {row: self.study.elements(point(row)) for row in rows}
        waiting = {row: _features(row) for row in sorted(rows, key=costs.__getitem__) if 4 * costs[row] <= self.limit}
        entered: set[object] = set()
        yield from itertools.islice(shapes.square(self.cases), 1, 3)
        for _ in range(math.ceil(2 * _MOST_CASES * self.effort)):
            if not waiting:
                return
            row = max(waiting, key=lambda r: sum(w for f, w in waiting[r] if f not in entered) / (costs[r] + 30_000))
            features = waiting.pop(row)
            for vary in (True, False):
                case = case_in(self.cases, template, axes, dict(zip(axes, row, strict=True)), vary)
                if case and self._work(self._point(case)) is not None:
                    entered |= {feature for feature, _ in features}
                    labels = {axis.label: axis.read(case.parameters) for axis in axes}
                    yield self.cases.named(case, "classes", shapes.classes.__doc__ or "", labels)
                    break

    def layouts(self) -> Iterator[Case]:
        """Of the arguments, since a module lays its parameters out itself. The inputs and the views take turns."""
        parameters = {slot.name for slot in self.study.call.slots if slot.role == "parameter"}
        cases = [case for case in arrays.layouts(self.cases) if not case.views.keys() & parameters]
        seen: dict[object, int] = {}

        def turn(case: Case) -> int:
            keys = [tuple(case.views), next(iter(case.views.values())).kind]
            seen.update({key: seen.get(key, 0) + 1 for key in keys})
            return min(seen[key] for key in keys) + 2 * ("tiles" in case.id)

        yield from sorted(cases, key=turn)

    def past_chunks(self, ordinary: Case, longest: Point) -> Iterator[Case]:
        """One case for each size that is still short, as the time axis of a loop is. It may cost as much as a kind."""
        why = "A kernel that works in chunks must carry its state from each to the next."
        sizes = self.study.shapes.free
        few = {size.name: min(size.near(2), self.study.ragged[size.name]) for size in sizes}
        for size in sizes:
            for length in (n for n in _PAST_CHUNKS if n > longest[size.name]):
                label = {size.name: size.near(length + size.step // 2)}
                work = self.study.work({**self.study.example, **few, **label}, _WORK * _MORE_FOR_FEW * self.effort)
                if work == math.inf:
                    self.too_costly.add(size.name)
                elif work is not None:
                    yield self.cases.named(changed(self.cases.op, ordinary, few | label), "past_chunks", why, label)
                    break

    def _point(self, case: Case) -> Point:
        return {name: case.parameters[name] for name in self.study.example}

    def _work(self, point: Point) -> float | None:
        """None for a case that the reference refuses, or that costs too much."""
        if (key := tuple(point.values())) not in self._works:
            costly = (other for other, work in self._works.items() if work == math.inf)
            is_larger = any(all(a >= b for a, b in zip(key, other, strict=True)) for other in costly)
            self._works[key] = math.inf if is_larger else self.study.work(point, self.limit)
        return None if self._works[key] == math.inf else self._works[key]


def _rows(count: int) -> Sequence[Row]:
    """All combinations, or where those are too many a fixed sample in which small classes are more frequent."""
    if len(CLASSES) ** count <= _ROWS:
        return list(itertools.product(CLASSES, repeat=count))
    chance = random.Random(0)
    weights = [1 / math.log(each.members[0] + 4) ** 2 for each in CLASSES]
    return list(dict.fromkeys(tuple(chance.choices(CLASSES, weights, k=count)) for _ in range(_ROWS)))


def _features(row: Row) -> list[tuple[object, float]]:
    """What a row covers, each with a weight: its single classes count most, then its pairs."""
    singles = list(enumerate(row))
    return [*((s, 30) for s in singles), *((pair, 1) for pair in itertools.combinations(singles, 2)), (row, 0.01)]

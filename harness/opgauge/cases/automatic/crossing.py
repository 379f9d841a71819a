"""Combinations of size classes, and cases that enter them all."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from opgauge.cases.automatic.classes import CLASSES, ONE, SizeClass
from opgauge.cases.automatic.study import Axis, Study, pick
from opgauge.cases.case import Case
from opgauge.errors import SetupError
from opgauge.spec.grammar import Scope

Combination = tuple[tuple[Axis, SizeClass], ...]  # in the order of the axes

STRENGTH = 3  # With more sizes than this, every triple of them is crossed.
_CHEAP_AREA = 1 << 14  # Larger members of a class are used where no two sizes multiply to more than this.
_CHEAP_VOLUME = 1 << 19  # and where all sizes multiply to no more than this


def combinations(axes: Sequence[Axis]) -> Iterator[Combination]:
    """Of the classes that each size has a member in, whatever the other sizes are."""
    options = [[(axis, each) for each in _possible_classes(axis)] for axis in axes]
    for some in itertools.combinations(options, min(len(axes), STRENGTH)) if axes else ():
        yield from itertools.product(*some)


@functools.lru_cache(maxsize=256)
def _possible_classes(axis: Axis) -> list[SizeClass]:
    return [each for each in CLASSES if each.members_within(axis.widest)]


def describe(combination: Combination) -> str:
    return "_".join(f"{axis.label}_{size_class.name}" for axis, size_class in combination)


def is_entered(combination: Combination, scope: Scope) -> bool:
    return all(size_class in classes_of(axis, scope) for axis, size_class in combination)


def classes_of(axis: Axis, scope: Scope) -> list[SizeClass]:
    size = axis.read(scope)
    return [each for each in CLASSES if each.contains(size, axis.limits(scope))] if size else []


def case_in(
    study: Study, template: Case, axes: Sequence[Axis], classes: Mapping[Axis, SizeClass], vary: bool = False
) -> Case | None:
    """The smallest case in these classes, or with `vary` another that is still cheap. Other axes are at their least."""
    varying = [*classes] if vary else []
    while True:
        if not varying:
            return _cheapest(study, template, axes, classes)
        sizes = _members(template, axes, classes, varying)
        largest = sorted(sizes.values())
        is_cheap = math.prod(largest[-2:]) <= _CHEAP_AREA and math.prod(largest) <= _CHEAP_VOLUME
        if sizes and is_cheap and (case := study.resized(template, sizes)):
            return case
        varying.remove(max(varying, key=lambda axis: sizes.get(axis, 0)))


def _cheapest(study: Study, template: Case, axes: Sequence[Axis], classes: Mapping[Axis, SizeClass]) -> Case | None:
    """With the usual member of each class, or with the least if the default suite can't afford that."""
    usual = _members(template, axes, classes)
    case = study.resized(template, usual) if usual else None
    if case and not study.admits(case) and (least := _members(template, axes, classes, are_least=True)) != usual:
        return (study.resized(template, least) if least else None) or case
    return case


def _members(
    template: Case,
    axes: Sequence[Axis],
    classes: Mapping[Axis, SizeClass],
    varying: Sequence[Axis] = (),
    are_least: bool = False,
) -> dict[Axis, int]:
    """Empty if the limits of some size leave its class no member."""
    key = describe(tuple(classes.items())) if varying else ""
    scope = {**template.parameters, **template.attributes}
    sizes = {}
    for axis in axes:
        try:
            members = classes.get(axis, ONE).members_within(axis.limits(scope))
        except SetupError:  # Its rule has no value beside the sizes chosen so far.
            return {}
        if not members:
            return {}
        usual = min(members) if are_least else members[0]
        sizes[axis] = pick(members, axis.label, key, template.dtype) if axis in varying else usual
        if axis.index is None or axis.is_spelt:
            scope[axis.label] = sizes[axis]
    return sizes


def crossed(study: Study, axes: Sequence[Axis], templates: Sequence[Case]) -> Iterator[Case]:
    """Cases that enter every combination which the spec allows. Enumerated values take turns."""
    waiting = dict.fromkeys(combinations(axes))
    for combination in list(waiting):
        if combination not in waiting:
            continue
        first = pick(templates, describe(combination), templates[0].dtype)
        tries = [(first, _filled(axes, combination, waiting))] if len(axes) > STRENGTH else []
        tries += [(template, dict(combination)) for template in dict.fromkeys([first, *templates])]
        costly = None
        for template, classes in tries:
            if (case := case_in(study, template, axes, classes, vary=True)) and study.admits(case):
                for each in itertools.combinations([(a, classes.get(a, ONE)) for a in axes], len(combination)):
                    waiting.pop(each, None)
                yield case
                break
            costly = costly or case
        else:  # It is left to the suite `large`, and so counts for no other combination.
            yield from filter(None, [costly])
        waiting.pop(combination, None)


def _filled(
    axes: Sequence[Axis], combination: Combination, waiting: Mapping[Combination, None]
) -> dict[Axis, SizeClass]:
    """Classes for the other axes too, which enter the most further combinations while the case stays cheap."""
    classes = dict(combination)

    def gain(axis: Axis, size_class: SizeClass) -> int:
        row = [(a, classes.get(a, size_class)) for a in axes if a in classes or a is axis]
        return sum(map(waiting.__contains__, itertools.combinations(row, STRENGTH)))

    for axis in axes:
        if axis not in classes:
            room = _CHEAP_VOLUME / math.prod(each.members[0] for each in classes.values())
            options = [each for each in _possible_classes(axis) if each.members[0] <= room]
            classes[axis] = max(options, key=lambda option: gain(axis, option), default=ONE)
    return classes

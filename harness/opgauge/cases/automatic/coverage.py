"""How many combinations of size classes some cases enter, and which they miss."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opgauge.cases.automatic.classes import WIDE
from opgauge.cases.automatic.crossing import STRENGTH, Combination, case_in, classes_of, combinations
from opgauge.cases.automatic.study import Axis, Study
from opgauge.cases.case import Case


@dataclass(frozen=True)
class Hole:
    combination: Combination
    case: Case  # the smallest that would fill it


@dataclass(frozen=True)
class Coverage:
    entered: Sequence[tuple[str, Combination]]  # each with the dtypes that it is entered in
    holes: Sequence[Hole]

    @property
    def possible(self) -> int:
        return len(self.entered) + len(self.holes)


def coverage(study: Study, axes: Sequence[Axis], cases: Iterable[Case]) -> Coverage:
    """Counts each combination that the spec allows once for each dtype.

    Two model widths in one call take 9 million elements. Those are left to the suite `large`, and not counted.
    """
    seen = set()
    for case in cases:
        if case.is_substantial:
            scope = case.scope(study.op)
            options = [[(axis, each) for each in classes_of(axis, scope)] for axis in axes]
            for some in itertools.combinations(options, min(len(axes), STRENGTH)):
                seen |= {(study.dtypes_of(case), combination) for combination in itertools.product(*some)}
    entered = []
    holes = []
    for combination in combinations(axes):
        if sum(size_class is WIDE for _, size_class in combination) > 1:
            continue
        for dtypes, templates in study.forms[0].templates.items():
            if (dtypes, combination) in seen:
                entered.append((dtypes, combination))
            elif fitting := [*filter(None, (case_in(study, t, axes, dict(combination)) for t in templates))]:
                holes.append(Hole(combination, min(fitting, key=lambda case: case.elements)))
    return Coverage(entered, holes)

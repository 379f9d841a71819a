"""All automatic groups, divided between the default suite and the large one by what their cases cost."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opgauge.cases.automatic import arrays, shapes
from opgauge.cases.automatic.study import Study
from opgauge.cases.case import Case
from opgauge.spec.grammar import integer
from opgauge.spec.model import Operation

LARGE = "large"
GROUPS: dict[str, Callable[[Study], Iterator[Case]]] = {
    group.__name__: group
    for group in (
        shapes.classes,
        shapes.widths,
        shapes.square,
        shapes.long_rows,
        shapes.wide_batch,
        arrays.layouts,
        arrays.mixed_dtypes,
        shapes.huge,
        arrays.far_rows,
    )
}
_ONLY_LARGE = ("huge", "far_rows")

# Both limits admit one size of 3072 beside others of 192 and 16.
_MOST_ELEMENTS = 1_300_000
_MOST_WORK = 12_000_000
# For a whole group. A case of any size costs as much time as `_OVERHEAD` elements.
_MOST_IN_ALL = 170_000_000
_OVERHEAD = 1 << 15
_LARGE_FACTOR = 64
_BYTES_AN_ELEMENT = 112  # in the judge and a worker together: the arrays, their copies, and float64 bounds
_BYTES_AT_LEAST = 256 << 20


class Settings:
    """What the spec says under `automatic`."""

    def __init__(self, op: Operation) -> None:
        node = op.document.mapping().get("automatic")
        self.groups = [*GROUPS]
        self.most_work = _MOST_WORK
        if node and not isinstance(node.value, dict):
            self.groups = self.groups if node.boolean() else []
        elif node:
            fields = node.fields((), [*GROUPS, "max_work"])
            self.groups = [name for name in GROUPS if name not in fields or fields[name].boolean()]
            self.most_work = integer(fields["max_work"], 1) if "max_work" in fields else _MOST_WORK

    def admits(self, study: Study, case: Case, factor: int = 1) -> bool:
        return case.elements <= factor * _MOST_ELEMENTS and study.work(case) <= factor * self.most_work


def automatic_cases(study: Study, large: bool = False) -> list[Case]:
    """Those of the default suite, or with `large` those that are too costly for it."""
    settings = Settings(study.op)
    chosen: list[Case] = []
    for name in settings.groups if study.forms else ():
        if name in _ONLY_LARGE and not large:
            continue
        cases = list({case.id: case for case in GROUPS[name](study)}.values())
        if name in _ONLY_LARGE:
            default = set()
        elif name == "wide_batch":  # It is far above the usual limit, so only the last dtype has it by default.
            default = {case for case in cases[-1:] if study.work(case) <= settings.most_work}
            default = {case for case in default if settings.admits(study, case, factor=6)}
        else:
            default = _within_budget(case for case in cases if settings.admits(study, case))
        if large:
            rest = [case for case in cases if case not in default and settings.admits(study, case, _LARGE_FACTOR)]
            chosen += [replace(case, suite=LARGE, memory=_memory(case)) for case in rest]
        else:
            chosen += [case for case in cases if case in default]
    return chosen


def _within_budget(cases: Iterable[Case]) -> set[Case]:
    """The smallest cases, up to the limit for a group. Only a spec with many free sizes reaches it."""
    kept = set()
    total = 0
    for case in sorted(cases, key=lambda case: case.elements):
        total += case.elements + _OVERHEAD
        if total <= _MOST_IN_ALL:
            kept.add(case)
    return kept


def _memory(case: Case) -> int:
    return _BYTES_AT_LEAST + _BYTES_AN_ELEMENT * case.elements

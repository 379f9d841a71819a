"""All automatic groups, divided between the default suite and the large one by what their cases cost."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opgauge.cases.automatic import arrays, shapes
from opgauge.cases.automatic.study import Study
from opgauge.cases.case import Case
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

# For a whole group. A case of any size costs as much time as `_OVERHEAD` elements.
_MOST_IN_ALL = 170_000_000
_OVERHEAD = 1 << 15
_LARGE_FACTOR = 64
_BYTES_AN_ELEMENT = 112  # in the judge and a worker together: the arrays, their copies, and float64 bounds
_BYTES_AT_LEAST = 256 << 20
_MOST_BYTES = 8 << 30


def _groups_of(op: Operation) -> list[str]:
    """Those that the spec doesn't turn off under `automatic`."""
    node = op.document.mapping().get("automatic")
    if node and not isinstance(node.value, dict):
        return [*GROUPS] if node.boolean() else []
    fields = node.fields((), [*GROUPS, "max_work"]) if node else {}
    return [name for name in GROUPS if name not in fields or fields[name].boolean()]


def automatic_cases(study: Study, large: bool = False) -> list[Case]:
    """Those of the default suite, or with `large` those that are too costly for it."""
    groups = _groups_of(study.op)
    chosen: list[Case] = []
    for name in groups if study.forms else ():
        if name in _ONLY_LARGE and not large:
            continue
        cases = list({case.id: case for case in GROUPS[name](study)}.values())
        if name in _ONLY_LARGE:
            default = set()
        elif name == "wide_batch":  # It is far above the usual limit, so only the last dtype has it by default.
            default = {case for case in cases[-1:] if study.work(case) <= 2 * study.most_work}
            default = {case for case in default if study.admits(case, factor=6)}
        else:
            factor = 2 if name == "long_rows" else 1  # It has only one case for each dtype.
            default = _within_budget(case for case in cases if study.admits(case, factor))
        if large:
            rest = [case for case in cases if case not in default and study.admits(case, _LARGE_FACTOR)]
            chosen += [replace(case, suite=LARGE, memory=_memory(case)) for case in rest if _memory(case) < _MOST_BYTES]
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

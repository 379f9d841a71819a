"""Fits a case to a kernel's contract, so that a restricted kernel still meets all the hard data."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opgauge.cases.case import Case
from opgauge.cases.expand import changed
from opgauge.contract import Contract, fewest_unmet
from opgauge.errors import SetupError
from opgauge.spec.grammar import Expression
from opgauge.spec.model import Operation

_NEARBY = 64  # sizes on each side that are all tried
_PAIRED = 12  # values of each name that are tried together with another's
_SMALL_CASE = 1 << 20  # elements: a case may grow to this without giving up any other size
_MOST_RANK = 5


@dataclass(frozen=True)
class Fit:
    """A case as a kernel gets it."""

    case: Case
    contract: Contract
    moved: Mapping[str, Any]  # the names that changed, and their new values


def fit(op: Operation, case: Case, contracts: Sequence[Contract]) -> Fit | str:
    """The first contract that takes the case, or else the nearest case that one takes; or why it is left out."""
    if (contract := _taker(op, case, contracts)) is None:
        moves = (_moved(op, case, each) for each in contracts)
        if not (nearest := min(filter(None, moves), key=lambda found: _distance(case, found), default=None)):
            unmet = fewest_unmet(op, contracts, case.scope(op))
            needs = dict.fromkeys(str(min(found, key=lambda c: bool(_movable(op, case, c)))) for found in unmet)
            return f"its contract needs {' or '.join(needs)}"
        contract = _taker(op, nearest, contracts)
        assert contract
    else:
        nearest = case
    if case.refused and not contract.validates:
        return "its contract says that it doesn't validate"
    if not contract.mixed_dtypes and op.has_mixed_dtypes(nearest.scope(op)):
        return "it is not told the dtype of each array"
    moved = {}
    if nearest is not case:
        before = case.scope(op)
        moved = {name: value for name, value in nearest.scope(op).items() if before.get(name) != value}
    views = {name: view for name, view in nearest.views.items() if contract.takes_view(name, view.kind)}
    if len(views) < len(nearest.views):
        moved["layout"] = "contiguous"
        nearest = replace(nearest, views=views, may_decline=nearest.may_decline and bool(views))
    return Fit(nearest, contract, moved)


def _taker(op: Operation, case: Case, contracts: Sequence[Contract]) -> Contract | None:
    return next((each for each in contracts if not each.conditions or not each.unmet(op, case.scope(op))), None)


def _moved(op: Operation, case: Case, contract: Contract) -> Case | None:
    """Change one name at a time, or two, each time to the nearest values that leave fewer conditions unmet."""
    limit = math.inf if case.suite == "benchmark" else max(2 * case.elements, _SMALL_CASE)
    while unmet := contract.unmet(op, case.scope(op)):
        if not all(_movable(op, case, condition) for condition in unmet):
            return None
        scope = case.scope(op)
        better = (
            c for c in _changes(op, case, contract, unmet) if len(contract.unmet(op, _with(op, scope, c))) < len(unmet)
        )
        made = (_made(op, case, change, contract, limit) for change in better)
        nearer = (m for m in made if m and len(contract.unmet(op, m.scope(op))) < len(unmet))
        if not (nearest := next(nearer, None)):
            return None
        # Where sizes must grow together, a farther case may be far smaller.
        case = next((m for m in itertools.chain([nearest], nearer) if m.elements <= limit), nearest)
    return case


def _movable(op: Operation, case: Case, condition: Expression) -> list[str]:
    """Sizes, and attributes that are numbers. A dtype, an enumerated value or an infinity is what a case is about."""
    scope = case.scope(op)
    fixed = {
        *op.dtypes,
        *case.draws,
        *(name for name, a in op.attributes.items() if a.values or a.is_list or a.type == "str"),
        *(name for name, value in scope.items() if isinstance(value, float) and not math.isfinite(value)),
    }
    names = list(condition.names)
    for name in names:  # A derived size moves with those that it follows from.
        if name in op.sizes and (formula := op.sizes[name].value):
            names += formula.names
            fixed.add(name)
    return [name for name in dict.fromkeys(names) if name not in fixed and name in scope]


def _with(op: Operation, scope: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    changed = {**scope, **change}
    for name, size in op.sizes.items():
        if size.value:
            with contextlib.suppress(SetupError):
                changed[name] = size.value(changed)
    return changed


def _changes(op: Operation, case: Case, contract: Contract, unmet: Sequence[Expression]) -> Iterator[dict[str, Any]]:
    scope = case.scope(op)
    text = " ".join(map(str, contract.conditions))
    numbers = {float(number) for number in re.findall(r"(?<![\w.])\d+\.?\d*(?:e[-+]?\d+)?", text)}
    landmarks = {int(number) for number in numbers if number >= 1} | {
        v for v in scope.values() if type(v) is int and v > 0
    }
    options = {}
    at_fault = {name for condition in unmet for name in condition.names}
    tied = [condition for condition in contract.conditions if at_fault & {*condition.names}]
    for name in dict.fromkeys(name for condition in tied for name in _movable(op, case, condition)):
        if attribute := op.attributes.get(name):
            own = [*attribute.vary, attribute.default, *numbers, *(-number for number in numbers)]
            if attribute.type == "int":
                own = [int(value) for value in (*own, *_sizes_near(abs(scope[name]), landmarks)) if value is not None]
            values = [attribute.convert(value) for value in own if value is not None]
        else:
            values = (
                [*_shapes_near(scope[name], landmarks)]
                if isinstance(scope[name], tuple)
                else _sizes_near(scope[name], landmarks)
            )
        options[name] = sorted({*values} - {scope[name]}, key=lambda value: (_gap(scope[name], value), repr(value)))

    def nearest_first(changes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return sorted(changes, key=lambda change: sum(_gap(scope[name], value) for name, value in change.items()))

    yield from nearest_first([{name: value} for name, values in options.items() for value in values])
    for first, second in itertools.combinations(options, 2):
        pairs = [*itertools.product(options[first][:_PAIRED], options[second][:_PAIRED])]
        pairs += [(value, value) for value in {*options[first]} & {*options[second]}]
        yield from nearest_first([{first: a, second: b} for a, b in pairs])


def _sizes_near(size: int, landmarks: set[int]) -> list[int]:
    """Never 0, which would leave nothing to compute."""
    steps = landmarks | {1 << power for power in range(21)}
    multiples = [(size // step + more) * step for step in steps for more in (0, 1)]
    beside = [step + offset for step in landmarks for offset in (-1, 0, 1)]
    return [near for near in {*range(size - _NEARBY, size + _NEARBY + 1), *multiples, *steps, *beside} if near > 0]


def _shapes_near(shape: tuple[int, ...], landmarks: set[int]) -> Iterator[tuple[int, ...]]:
    """One size changed; or another rank, with the leading sizes folded into one, dropped or padded."""
    for axis, size in enumerate(shape):
        for near in _sizes_near(size, landmarks):
            yield (*shape[:axis], near, *shape[axis + 1 :])
    yield ()
    yield from ((near,) for near in _sizes_near(math.prod(shape), landmarks))
    for rank in range(1, _MOST_RANK + 1):
        padded = (1,) * (rank - len(shape)) + shape
        folded = len(padded) - rank + 1
        yield (math.prod(padded[:folded]), *padded[folded:])


def _gap(old: Any, new: Any) -> float:
    if isinstance(old, tuple):
        return _gap(math.prod(old), math.prod(new)) + abs(len(old) - len(new))
    return abs(math.log((abs(new) + 0.5) / (abs(old) + 0.5))) + bool((new < 0) != (old < 0))


def _distance(case: Case, other: Case) -> float:
    return _gap(case.elements, other.elements)


def _made(op: Operation, case: Case, change: dict[str, Any], contract: Contract, limit: float) -> Case | None:
    """The changed case, if the spec has such a call. Where one size grows, the largest of the others makes room."""
    scope = case.scope(op)
    unmet = len(contract.unmet(op, scope | change))
    while True:
        try:
            made = changed(op, case, change)
        except (ValueError, SetupError):
            made = None
        halves = [c for c in _halved(op, scope | change) if len(contract.unmet(op, scope | change | c)) <= unmet]
        is_too_large = made.elements > limit if made else _volume(op, scope | change) > limit
        if not is_too_large or not halves:
            return made
        change = change | halves[0]


def _sizes(op: Operation, scope: Mapping[str, Any]) -> Iterator[tuple[int, str, int | None]]:
    for name, value in scope.items():
        is_derived = name in op.sizes and op.sizes[name].value
        if name not in op.attributes and not is_derived and isinstance(value, int | tuple):
            yield from (
                ((size, name, axis) for axis, size in enumerate(value))
                if isinstance(value, tuple)
                else [(value, name, None)]
            )


def _volume(op: Operation, scope: Mapping[str, Any]) -> int:
    return math.prod(size for size, _, _ in _sizes(op, scope))


def _halved(op: Operation, scope: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for size, name, axis in sorted(_sizes(op, scope), key=lambda found: -found[0]):
        if size > 1:
            yield {name: size // 2 if axis is None else (*scope[name][:axis], size // 2, *scope[name][axis + 1 :])}

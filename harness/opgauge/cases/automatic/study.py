"""What a spec's own cases show: which of them are ordinary, and what each size can be.

A spec that declares nothing about a size may still rely on what its cases give it, so automatic cases stay within that.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opgauge.cases.automatic.classes import TILE, Limits
from opgauge.cases.case import Case
from opgauge.cases.families import label
from opgauge.cases.groups import GroupReader
from opgauge.cases.stored import Stored
from opgauge.spec.grammar import Expression, Scope, integer
from opgauge.spec.model import Operation
from opgauge.spec.sizes import Size

Change = Callable[[Case, Mapping[str, Any]], Case]  # raises ValueError if the spec has no such call

# Both limits admit one size of 3072 beside others of 192 and 8.
_MOST_ELEMENTS = 1_300_000
_MOST_WORK = 5_000_000


def pick[T](options: Sequence[T], *key: object) -> T:
    """By a hash, not a count, so that one more case changes no other."""
    return options[zlib.crc32(repr(key).encode()) % len(options)]


def name_dtypes(op: Operation, scope: Scope) -> str:
    """The end of an id, which names the value of every dtype variable."""
    return "/".join([*(f"{name}:{scope[name]}" for name in list(op.dtypes)[1:]), op.case_dtype(scope)])


@dataclass(frozen=True, eq=False)
class Axis:
    """One size that automatic cases can change. It may be one of the dimensions of a `...`."""

    label: str  # in ids
    key: str  # the size or the `...`, as a call has it
    index: int | None = None  # its place in the `...`
    rank: int = 0  # of the `...`
    is_spelt: bool = False  # whether the spec has its own name for that dimension, which is the label
    shown: Limits = Limits()  # noqa: RUF009 - what the spec's own cases show; it is frozen
    declared: Size | None = None

    @property
    def is_held(self) -> bool:
        return not self.declared and self.shown.low == self.shown.high

    @functools.cached_property
    def widest(self) -> Limits:
        """Its limits, without the rules that depend on other sizes."""
        if not (size := self.declared):
            return self.shown
        step, low, high = (
            rule({}) if rule and not rule.names else None for rule in (size.multiple_of, size.min, size.max)
        )
        return Limits(step or 1, low or 1, high or math.inf)

    def read(self, scope: Scope) -> int | None:
        """Its value in a call, unless that call lacks it or has another rank."""
        value: Any = scope.get(self.key)
        if self.index is not None:
            value = value[self.index] if value is not None and len(value) == self.rank else None
        return None if value is None else int(value)

    def limits(self, scope: Scope) -> Limits:
        if not (size := self.declared):
            return self.shown
        return Limits(size.step(scope), size.min(scope) if size.min else 1, size.max(scope) if size.max else math.inf)


@dataclass(frozen=True)
class Form:
    """One way in which the spec spells its shapes, with the most ordinary cases that have it."""

    axes: Sequence[Axis]  # A size with rules comes after those that it may depend on.
    templates: Mapping[str, Sequence[Case]]  # for each choice of dtypes, a case for each choice of enumerated values

    @property
    def free(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.is_held]


class Study:
    def __init__(self, op: Operation, own: Sequence[Case], groups: GroupReader, change: Change) -> None:
        self.op = op
        self.change = change
        self._defaults = groups.base.settings
        self._sizes = groups.settings.sizes
        self._lengths = {str(entry) for tensor in op.inputs for entry in tensor.shape} & {*self._sizes}
        self._enumerated = [name for name, attribute in op.attributes.items() if attribute.values]
        self._own = [case for case in own if case.is_substantial]
        self._taken = {case.group for case in own}
        usable = [case for case in self._own if case.suite == "default" and _is_drawn(case) and not case.views]
        self._oddities = {case: self._oddity(case) for case in usable}
        self.ordinary = sorted(usable, key=self._oddities.__getitem__)
        self.forms = list(self._forms())

    def dtypes_of(self, case: Case) -> str:
        return name_dtypes(self.op, case.settings)

    def oddity(self, case: Case) -> int:
        """In how many ways one of the `ordinary` cases departs from the defaults, other than by its sizes."""
        return self._oddities[case]

    def resized(self, template: Case, sizes: Mapping[Axis, int]) -> Case | None:
        changes: dict[str, Any] = {}
        for axis, size in sizes.items():
            if axis.index is None or axis.is_spelt:
                changes[axis.label] = size
            else:
                dims = changes.get(axis.key, template.parameters[axis.key])
                changes[axis.key] = (*dims[: axis.index], size, *dims[axis.index + 1 :])
        try:
            return self.change(template, changes)
        except ValueError:
            return None

    def named(self, case: Case, group: str, why: str, labels: Mapping[str, Any], **fields: Any) -> Case:
        """The case as a member of an automatic group. A group that the spec has itself keeps its name."""
        group = f"automatic_{group}" if group in self._taken else group
        varied = [name for name in self._enumerated if len(self.op.attributes[name].values) > 1]
        labels = {**labels, **{name: case.attributes[name] for name in varied if name in case.attributes}}
        parts = [self.op.name, group, *(f"{key}:{label(value)}" for key, value in labels.items()), self.dtypes_of(case)]
        fields |= {"gates": {}, "sample": {}, "varied": (), "is_first": False, "is_automatic": True}
        return replace(case, id="/".join(parts), group=group, why=why, **fields)

    def work(self, case: Case) -> float:
        """Its multiply-adds. Where the spec gives no `flops`, each size may be a loop inside all the others."""
        if self.op.flops:
            return float(self.op.flops(case.scope(self.op))) / 2
        lengths = [case.parameters.get(name, 1) for name in self._lengths]
        return math.prod(lengths) * math.prod(math.prod(case.parameters.get(name, ())) for name in self.op.dims)

    def admits(self, case: Case, factor: int = 1) -> bool:
        """Whether it is cheap enough for the default suite, or for one that may cost `factor` times as much."""
        return case.elements <= factor * _MOST_ELEMENTS and self.work(case) <= factor * self.most_work

    @functools.cached_property
    def most_work(self) -> int:
        node = self.op.document.mapping().get("automatic")
        given = node.mapping().get("max_work") if node and isinstance(node.value, dict) else None
        return integer(given, 1) if given else _MOST_WORK

    def _oddity(self, case: Case) -> int:
        expected = {*self._sizes, *self.op.dims, *self.op.dtypes, *self._enumerated}
        odd = [
            value for key, value in case.settings.items() if key not in expected and value != self._defaults.get(key)
        ]
        return len(odd) + sum(isinstance(value, Expression) for value in odd)

    def _spelling(self, settings: Mapping[str, Any]) -> tuple[tuple[str, ...], ...]:
        """For each `...`, the names of its dimensions. One that is a plain number has an empty name."""
        shapes = [settings[name] if isinstance(settings[name], tuple) else (0,) for name in self.op.dims]
        return tuple(tuple(str(size) if str(size) in self._sizes else "" for size in shape) for shape in shapes)

    def _forms(self) -> Iterator[Form]:
        """That of the defaults, and each other one that names a further size."""
        by_spelling: dict[tuple[tuple[str, ...], ...], list[Case]] = {self._spelling(self._defaults): []}
        for case in self.ordinary:
            by_spelling.setdefault(self._spelling(case.settings), []).append(case)
        known: set[str] = set()
        for spelling, cases in by_spelling.items():
            names = {"", *(name for shape in spelling for name in shape)}
            if cases and names - known:
                known |= names
                yield Form(self._axes(cases[0], spelling), self._templates(cases))

    def _templates(self, cases: Sequence[Case]) -> dict[str, list[Case]]:
        found: dict[str, dict[str, Case]] = {}
        for case in cases:
            values = repr([case.attributes.get(name) for name in self._enumerated])
            found.setdefault(self.dtypes_of(case), {}).setdefault(values, case)
        return {dtypes: [by_values[key] for key in sorted(by_values)] for dtypes, by_values in found.items()}

    def _axes(self, template: Case, spelling: Sequence[Sequence[str]]) -> list[Axis]:
        op = self.op
        axes = []
        for key, names in zip(op.dims, spelling, strict=True):
            for index, name in enumerate(names):
                unspelt = key if len(names) == 1 else f"{key}_{index}"
                declared = op.sizes.get(name or key)
                axes.append(Axis(name or unspelt, key, index, len(names), is_spelt=bool(name), declared=declared))
        spelt = {axis.label for axis in axes}
        for name in (*self._sizes, *(name for name in op.sizes if name in op.attributes)):
            size = op.sizes.get(name)
            follows_others = size.one_of if size else isinstance(template.settings[name], Expression)
            if name in template.parameters and name not in spelt and not follows_others:
                axes.append(Axis(name, name, declared=size))
        axes.sort(key=lambda axis: _depth(op, axis.label))
        return [replace(axis, shown=self._shown(axis)) for axis in axes]

    def _shown(self, axis: Axis) -> Limits:
        """An odd length past two tiles, such as `tails` gives, shows that the author means any length."""
        values = {value for case in self._own if (value := axis.read(case.parameters))} or {1}
        is_any = len(values) > 1 and any(value > 2 * TILE and value % 2 for value in values)
        return Limits(math.gcd(*values), min(values), math.inf if is_any else max(values))


def _depth(op: Operation, name: str, seen: frozenset[str] = frozenset()) -> int:
    """The longest chain of other sizes on which the rules of this one rest."""
    if not (size := op.sizes.get(name)) or name in seen:
        return 0
    names = {other for rule in (size.value, size.multiple_of, size.min, size.max) if rule for other in rule.names}
    return max((1 + _depth(op, other, seen | {name}) for other in names), default=0)


def _is_drawn(case: Case) -> bool:
    return not any(isinstance(draw.distribution, Stored) for draw in case.draws.values() if draw)

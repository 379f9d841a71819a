"""From a spec's groups to its cases."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from opgauge.cases.automatic.study import Study
from opgauge.cases.automatic.suites import automatic_cases
from opgauge.cases.case import Case, Draw, Gates, Relation
from opgauge.cases.families import Choice, label
from opgauge.cases.groups import CaseGroup, GroupReader
from opgauge.cases.scope import About, resolve
from opgauge.cases.settings import MAX_CASES
from opgauge.cases.stored import Stored
from opgauge.cases.views import View
from opgauge.dtypes import DTYPES, is_float
from opgauge.errors import SetupError, unknown
from opgauge.formats import BLOCK_FORMATS
from opgauge.spec.document import Node
from opgauge.spec.model import Input, Layout, Operation

MAX_CASE_BYTES = 1 << 30  # the inputs and outputs of one case together
MAX_RANK = 32
MIN_GATED_OUTPUTS = 256  # with fewer, correct kernels score low by chance


@functools.lru_cache(maxsize=256)
def cases_of(op: Operation, crossed: frozenset[str] = frozenset()) -> list[Case]:
    """The conformance cases of every suite but `large`, refusals included. The lists in `crossed` don't take turns."""
    return [*own_cases_of(op, crossed), *_automatic_cases_of(op)]


@functools.lru_cache(maxsize=256)
def large_cases_of(op: Operation) -> list[Case]:
    """The automatic cases that take too much time or memory for any other suite."""
    return automatic_cases(study_of(op), large=True)


@functools.lru_cache(maxsize=256)
def _automatic_cases_of(op: Operation) -> list[Case]:
    return automatic_cases(study_of(op))


@functools.lru_cache(maxsize=256)
def study_of(op: Operation) -> Study:
    return Study(op, own_cases_of(op, frozenset()), _expander(op).groups, functools.partial(changed, op))


@functools.lru_cache(maxsize=256)
def own_cases_of(op: Operation, crossed: frozenset[str]) -> list[Case]:
    """Those that the spec itself writes."""
    expander = _expander(op)
    groups = [expander.groups.read(node) for node in op.document.mapping()["cases"].named().values()]
    for rule in op.refusals:
        if rule.examples:
            axes = {"try": expander.reader.alternatives(rule.examples)}
            groups.append(CaseGroup(f"refuse_{rule.name}", rule.examples, axes, rule.why, refusal=rule.name))
    cases = expander.cases(groups, crossed)
    # An attribute that no group varies still gets one changed call, in the first case that can show it.
    unvaried = tuple(name for name in op.attributes if not any(name in case.varied for case in cases))
    for i, case in enumerate(cases):
        if case.is_substantial:
            cases[i] = replace(case, varied=case.varied + unvaried, is_first=True)
            break
    return cases


@functools.lru_cache(maxsize=256)
def benchmarks_of(op: Operation) -> list[Case]:
    """The benchmark workloads. They are cases too, so that a timed output can be judged."""
    expander = _expander(op)
    section = op.document.mapping().get("benchmarks")
    return expander.cases(
        expander.groups.read(node, "benchmark") for node in (section.named() if section else {}).values()
    )


def read_group(op: Operation, name: str) -> CaseGroup:
    return _expander(op).groups.read(op.document.mapping()["cases"].named()[name])


def sweeps_of(op: Operation, settings: Mapping[str, Node]) -> list[Case]:
    """A case for each dtype and enumerated value, if the operation maps one array to another of its shape.

    Other attributes come from `settings` or the defaults. A sweep has sizes and data of its own.
    """
    (x, *others), (y, *more) = op.inputs, op.outputs
    if others or more or not x.shape or x.shape_text != y.shape_text:
        return []
    node = Node({name: value for name, value in settings.items() if name in op.attributes}, op.document.place, "sweep")
    expander = _expander(op)
    return expander.cases([expander.groups.read(node, "sweep")])


def changed(op: Operation, case: Case, changes: Mapping[str, Any]) -> Case:
    """The same case with other sizes or attributes. ValueError if the spec has no such call.

    The changes hold exactly. Other declared sizes move as far as they must to stay valid. None takes a setting away.
    """
    for name in changes:
        if name in op.sizes and op.sizes[name].value:
            raise ValueError(f"{name} follows from other sizes")
    kept = {
        name: About(value) if name in op.sizes and isinstance(value, int) and not case.refused else value
        for name, value in case.settings.items()
    }
    try:
        settings = {name: value for name, value in {**kept, **changes}.items() if value is not None}
        return _expander(op).complete(case, settings)
    except SetupError as error:  # such as an output of negative size
        raise ValueError(str(error)) from None


@functools.lru_cache(maxsize=256)
def _expander(op: Operation) -> "_Expander":
    return _Expander(op)


class _Expander:
    def __init__(self, op: Operation) -> None:
        self.op = op
        self.groups = GroupReader(op)
        self.reader = self.groups.settings

    def cases(self, groups: Iterable[CaseGroup], crossed: Collection[str] = ()) -> list[Case]:
        choices: list[tuple[CaseGroup, Choice]] = []
        for group in groups:
            choices += [(group, choice) for choice in self.groups.choices(group, crossed)]
            if len(choices) > MAX_CASES:
                raise group.node.error(f"with this group the spec passes the limit of {MAX_CASES:,} cases")
        cases: dict[str, Case] = {}
        for group, choice in choices:
            try:
                case = self._case(group, choice)
            except ValueError as error:
                raise group.node.error(str(error)) from None
            if case:
                cases.setdefault(case.id, case)
        filled = {case.group for case in cases.values()}
        for group, _ in choices:
            if group.name not in filled:
                raise group.node.error("'where' leaves this group no case")
        return list(cases.values())

    def _case(self, group: CaseGroup, choice: Choice) -> Case | None:
        op = self.op
        scope = resolve(op, choice.settings)
        if group.where and not group.where(scope):
            return None
        attributes = op.complete({name: scope[name] for name in op.attributes})
        dtype = op.case_dtype(scope)
        unused = {*op.attributes} - {*attributes} | {*list(op.dtypes)[:1]}
        labels = {key: text for key, text in choice.labels if key not in unused}
        labels |= {key: label(scope[key]) for key in labels if isinstance(choice.settings.get(key), About)}
        named = Case(
            id="/".join([op.name, group.name, *(f"{key}:{text}" for key, text in labels.items()), dtype]),
            op=op.name,
            group=group.name,
            suite=group.suite,
            why=group.why,
            dtype=dtype,
            place=group.node.place,
            refusal=group.refusal,
            gates=_gates_for(group, [dtype, *attributes.values()]),
            sample=group.sample,
            varied=tuple(name for name in labels if name in attributes and not group.refusal),
        )
        case = self.complete(named, choice.settings, scope)
        for output in named.gates.keys() - case.gates.keys():
            raise ValueError(f"a gate needs {MIN_GATED_OUTPUTS} values, and {output} has fewer in {case.id}")
        return case

    def complete(self, case: Case, settings: Mapping[str, Any], scope: Mapping[str, Any] | None = None) -> Case:
        """The case with all that follows from `settings`."""
        op = self.op
        scope = scope or resolve(op, settings)
        attributes = op.complete({name: scope[name] for name in op.attributes})
        draws = {tensor.name: _draw(tensor, scope) for tensor in op.inputs}
        inputs = [draw.layout if draw else None for draw in draws.values()]
        call = op.bind(inputs, attributes)
        broken = op.refusals_of(call)
        refusals = [rule.name for rule in broken]
        if case.refusal and case.refusal not in refusals:
            raise ValueError(f"{case.id} doesn't meet the condition of its refusal")
        if not case.refusal:
            if refusals:
                advice = f"move it under that rule's 'try'. {broken[0].why}"
                raise ValueError(f"{case.id} is refused by the rule {refusals[0]!r}; {advice}")
            op.check_enumerations(call)
        outputs = dict(zip((output.name for output in op.outputs), op.output_layouts(call), strict=True))
        gaps = _under("gaps", scope)
        layouts = [layout for layout in (*inputs, *outputs.values()) if layout]
        return replace(
            case,
            dtype=op.case_dtype(scope),
            settings=settings,
            attributes=attributes,
            draws=draws,
            relation=self._relation(scope, draws, is_invalid=any(rule.verdict == "invalid" for rule in broken)),
            views={name: View("sliced", gap, is_promised=True) for name, gap in gaps.items()} | _under("views", scope),
            gates={name: g for name, g in case.gates.items() if math.prod(outputs[name].shape) >= MIN_GATED_OUTPUTS},
            elements=_check_size(case.id, layouts, max(gaps.values(), default=0)),
            parameters=self._parameters(settings, scope, call)
            | {"dtype": op.case_dtype(scope)}
            | {t.name: _describe(draws[t.name], t, scope) for t in op.inputs}
            | {f"{name} layout": view.kind for name, view in _under("views", scope).items()}
            | _under("generator", scope),
        )

    def _relation(
        self, scope: Mapping[str, Any], draws: Mapping[str, Draw | None], is_invalid: bool
    ) -> Relation | None:
        generator = self.op.generator
        if not generator or is_invalid:  # A generator need not know what to do with sizes that make no sense.
            return None
        present = {name: draw for name in generator.makes if (draw := draws[name])}
        if stored := [name for name, draw in present.items() if isinstance(draw.distribution, Stored)]:
            if len(stored) < len(present):
                raise ValueError(f"a file must hold all of {', '.join(present)} or none, since they are related")
            return None
        values = {name: value for name, value in scope.items() if "." not in name and name not in draws}
        return Relation(generator, values, _under("generator", scope))

    def _parameters(
        self, chosen: Mapping[str, Any], scope: Mapping[str, Any], call: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What a diagnosis can blame: the sizes in use, and the attributes as the spec wrote them."""
        op, reader = self.op, self.reader
        spelt = [chosen[name] for name in reader.dims if isinstance(chosen[name], tuple)]
        used = {*call, *(name for sizes in spelt for size in sizes for name in getattr(size, "names", ()))}
        sizes = {name: call.get(name, scope[name]) for name in (*reader.sizes, *reader.dims) if name in used}
        settings = {name: scope[name] for name in (*op.attributes, *list(op.dtypes)[1:]) if name in call}
        strided = [tensor.name for tensor in (*op.inputs, *op.outputs) if tensor.strided]
        return (
            sizes
            | settings
            | {f"{name} layout": "strided" if scope.get(f"gaps.{name}") else "dense" for name in strided}
        )


def _under(name: str, scope: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the form `name.key`, by their keys."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in scope.items() if key.startswith(prefix)}


def _draw(tensor: Input, scope: Mapping[str, Any]) -> Draw | None:
    if scope.get(tensor.name) == "absent":
        return None
    parameters = _under(tensor.name, scope)
    shape, dtype = tensor.layout(scope)
    dtype = DTYPES[parameters.pop("dtype")] if "dtype" in parameters else dtype
    usual = "indices" if tensor.index else "blocks" if tensor.blocks else "normal" if is_float(dtype) else "codes"
    distribution = scope.get(tensor.name) or usual
    if tensor.index:
        if (end := tensor.index(scope)) < 1 and math.prod(shape):
            raise ValueError(f"{tensor.name} must lie below {tensor.index}, which is {end}")
        if distribution == "indices":
            parameters["below"] = min(parameters.get("below", end), end)
    if tensor.blocks and distribution == "blocks":
        if (format := tensor.blocks(scope)) not in BLOCK_FORMATS:
            raise tensor.blocks.place.error(unknown("block format", str(format), BLOCK_FORMATS))
        parameters["format"] = format
    if isinstance(distribution, Stored) and distribution.shape != shape:
        raise ValueError(f"{tensor.name} is {list(distribution.shape)} in {distribution.path.name}, not {list(shape)}")
    nonnegative = bool(tensor.nonnegative and tensor.nonnegative(scope))
    return Draw(Layout(shape, dtype), distribution, parameters, nonnegative)


def _gates_for(group: CaseGroup, keys: Collection[Any]) -> Gates:
    """A limit is listed under a dtype, or under an attribute's value, which then comes first."""
    limits = {
        output: {gate: values[key] for key in keys for gate, values in gates.items() if key in values}
        for output, gates in group.gates.items()
    }
    return {output: gates for output, gates in limits.items() if gates}


def _check_size(id: str, layouts: list[Layout], gap: int) -> int:
    if max(len(shape) for shape, _ in layouts) > MAX_RANK:
        raise ValueError(f"{id} has an array of more than the limit of {MAX_RANK} dimensions")
    # An empty array counts as if it weren't, since a reference may still loop over its other sizes.
    size = sum(
        (math.prod(n or 1 for n in shape) + gap * math.prod(shape[:-1])) * dtype.itemsize for shape, dtype in layouts
    )
    if size > MAX_CASE_BYTES:
        raise ValueError(f"{id} needs {size >> 20:,} MiB of arrays; the limit is {MAX_CASE_BYTES >> 20:,} MiB")
    return sum(math.prod(shape) for shape, _ in layouts)


def _describe(draw: Draw | None, tensor: Input, scope: Mapping[str, Any]) -> str:
    if draw is None:
        return "absent"
    given = _under(tensor.name, scope) if tensor.also else draw.parameters  # with its dtype, where that may differ
    parameters = ", ".join(
        f"{key}={label(value)}" for key, value in given.items() if key not in ("of", "peak", "below", "format")
    )
    return label(draw.distribution) + (f"({parameters})" if parameters else "")

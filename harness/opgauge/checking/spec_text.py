"""The spec of a check, as YAML."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import yaml

from opgauge.checking.definition import LARGE_CALL
from opgauge.checking.sizes import Size
from opgauge.checking.study import Point, ReferenceStudy
from opgauge.dtypes import is_float, name_of

EXAMPLE, ORDINARY = "example", "ordinary"  # case groups
NOT_FINITE = ("_masked", "_nan")  # the ends of the names of the groups that have an infinity or a NaN
Group = tuple[str, dict[str, Any]]

_LONG = 4099
_FEW_PARAMETERS = 4  # Of a module with more, they change only all together.
_ON_TILES_TOO = ("huge", "small", "above", "below")
_RANKING_STEPS = {"sort", "topk", "argmax", "argmin", "argsort", "argpartition", "median", "kthvalue"}


def spec_text(study: ReferenceStudy, name: str, module: str, without: Collection[str] = ()) -> str:
    """`module` is where the spec finds the functions of a `Definition`. The case groups `without` are left out."""
    call, shapes = study.call, study.shapes
    writer = _Groups(study, module)
    is_large = study.elements(study.largest) + call.kept_elements > LARGE_CALL
    outputs = {}
    for y, shape in zip(call.outputs, shapes.outputs, strict=True):
        tolerance: dict[str, Any] = {"ulp": 0.5, "slack": 1} if is_float(y.example.dtype) else {}
        has_choices = is_large or not tolerance or np.isneginf(y.example).any()
        tolerance |= {"check": f"{module}:choices"} if has_choices else {}
        outputs[y.name] = {"dtype": name_of(y.example.dtype), "shape": [*shape], "tolerance": tolerance}
    document = {
        "format": 1,
        "op": name,
        "summary": "Inferred from a function and one example call.",
        "reference": f"{module}:reference",
        "sizes": {size.name: _rules(size) for size in shapes.sizes},
        "inputs": {
            x.name: {"dtype": name_of(x.example.dtype), "shape": [*shape]}
            for x, shape in zip(call.slots, shapes.inputs, strict=True)
        },
        "attributes": {
            attribute: {"type": "float", "default": value, "vary": [value * (100 if abs(value) < 1e-3 else 0.75)]}
            for attribute, value in call.attributes.items()
        },
        "outputs": outputs,
        "generator": writer.generator(),
        "defaults": writer.defaults(),
        "cases": {group: settings for group, settings in writer.groups() if group not in without},
        "benchmarks": {"largest": writer.sizes(study.largest)},
    }
    written = {key: value for key, value in document.items() if value}
    return yaml.dump(written, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _rules(size: Size) -> dict[str, Any]:
    if not size.is_free:
        return {"one_of": [size.example]}
    return {key: value for key, value in {"multiple_of": size.step, "min": size.least}.items() if value > 1}


class _Groups:
    def __init__(self, study: ReferenceStudy, module: str) -> None:
        self.study = study
        self.module = module
        self.examples = {s.name: {f"{module}:example": {"position": i}} for i, s in enumerate(study.call.slots)}

    def sizes(self, point: Point) -> dict[str, Any]:
        return {size.name: point[size.name] for size in self.study.shapes.free}

    def generator(self) -> dict[str, Any]:
        ends = {size.name for _, size in self.study.rules.values() if size}
        can_cut = [size.name for size in self.study.shapes.free if size.name not in ends]
        fields = {"function": f"{self.module}:related", "makes": [*self.study.rules], "can_cut": can_cut}
        return fields if self.study.rules else {}

    def defaults(self) -> dict[str, Any]:
        rules: dict[str, Any] = {}
        for name, (kind, size) in self.study.rules.items():
            rules[f"{name}_rule"] = f"{kind} of {size.name}" if size else kind
            rules |= {f"{name}_was": size.example} if size and kind == "count" else {}
        generator = {"generator": {"discrete": "drawn", **rules}} if rules else {}
        return self.sizes(self.study.ragged) | self.examples | self.study.usual | generator

    def groups(self) -> Iterator[Group]:
        """The most telling first."""
        study = self.study
        kept = {"generator": {"discrete": "kept"}} if study.rules and study.largest == study.example else {}
        yield EXAMPLE, {"why": "The call as it was given.", **self.sizes(study.largest), **self.examples, **kept}
        yield ORDINARY, {"why": "Other data like the example's, at odd sizes."}
        yield "whole_tiles", {"why": "Other data at sizes like the example's.", **self.sizes(study.aligned)}
        for name, value in study.call.attributes.items():
            small = self._all("argument", 2**-10) if abs(value) < 1e-3 else {}
            other = value * (100 if abs(value) < 1e-3 else 0.75)
            yield f"other_{name}", {"why": "A kernel may have the example's value built in.", name: other, **small}
        hard = sorted(self._hard(), key=lambda ranked: ranked[0])
        yield from (group for _, group in hard)

    def _all(self, role: str, factor: float) -> dict[str, Any]:
        names = [slot.name for slot in self.study.call.slots if slot.role == role and slot.name in self.study.usual]
        return {name: self.study.spreads[name].usual(factor) for name in names}

    def _hard(self) -> Iterator[tuple[float, Group]]:
        """Each with a rank, by which the inputs take turns. The first input gets its cases sooner."""
        study = self.study
        parameters = self._all("parameter", 1)
        names = [name for name in study.spreads if name not in parameters or len(parameters) <= _FEW_PARAMETERS]
        narrow = {slot.name for slot in study.call.slots if slot.example.itemsize < 4}
        for place, name in enumerate(names):
            for rank, hard in enumerate(study.spreads[name].hard()):
                if (hard.has_kinks and study.call.has_gradients) or (hard.needs_32_bits and name in narrow):
                    continue
                settings = {"why": hard.why, name: hard.distribution}
                turn = rank * (2 if place else 1) + 4 * (name in parameters)
                yield turn, (f"{name}_{hard.name}", settings)
                if not place and hard.name in _ON_TILES_TOO and study.aligned != study.ragged:
                    yield turn + 6, (f"{name}_{hard.name}_in_tiles", settings | self.sizes(study.aligned))
        for role in ("argument", "parameter"):
            for word, factor in {"large": 8, "small": 2**-10}.items() if len(self._all(role, 1)) > 1 else ():
                yield 3, (f"all_{role}s_{word}", {"why": f"Products of {word} values.", **self._all(role, factor)})
        if names:
            yield from ((5, group) for group in (*self._long_rows(names[0]), *self._special(names[0])))

    def _long_rows(self, first: str) -> Iterator[Group]:
        study = self.study
        shape = next(s for slot, s in zip(study.call.slots, study.shapes.inputs, strict=True) if slot.name == first)
        few = {size.name: min(size.near(3), study.ragged[size.name]) for size in study.shapes.free}
        shifted = {name: study.spreads[name].shifted(2) for name in self._all("argument", 1)}
        for size in study.shapes.free:
            if any(size.name in entry.split() for entry in shape):
                long = few | {size.name: size.near(_LONG)}
                why = "A long sum of terms with one sign shows a narrow accumulator, or a limit on the length."
                yield f"long_{size.name}", {"why": why, **long, **shifted}

    def _special(self, first: str) -> Iterator[Group]:
        study = self.study
        spread = study.spreads[first]
        floats = [slot.name for slot in study.call.slots if is_float(slot.example.dtype)]
        if first != floats[0] or study.call.has_gradients or study.is_finite:
            return
        masked: Mapping[str, Any] = {f"{self.module}:masked": {"share": 0.6 if spread.is_masked else 0}}
        yield f"{first}_masked", {"why": "A mask puts -inf at the start of a row.", first: masked}
        if not study.tally.steps & _RANKING_STEPS and not spread.is_masked:
            why = "One NaN must reach the outputs that depend on it."
            yield f"{first}_nan", {"why": why, first: spread.usual(nan="inside")}

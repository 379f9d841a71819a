"""A case made concrete: all that a kernel will be called with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from opgauge.cases.case import Case, Gates
from opgauge.cases.views import View
from opgauge.errors import SetupError
from opgauge.spec.model import Attributes, Inputs, Operation, layouts_of

_MOST_ELEMENTS_TWICE = 1 << 17  # a larger case is there for its size, and the small ones show stale state
_AUTOMATIC_TWICE = 8  # Automatic cases are many and alike, so one in so many is enough to show it.


@dataclass(frozen=True)
class CaseData:
    inputs: Inputs
    attributes: Attributes
    # Further calls on the same memory, which a kernel gets wrong if it remembers too much from the first.
    other_inputs: Inputs | None = None
    other_attributes: Attributes | None = None
    views: Mapping[str, View] = field(default_factory=dict)
    gates: Gates = field(default_factory=dict)
    sample: Mapping[str, int] = field(default_factory=dict)
    skew: int = 0  # elements between each array's start and a 64-byte boundary
    is_ordinary: bool = False  # The case is there for its sizes or attributes, and not for hard data or for a gate.


def make_data(op: Operation, case: Case, seed: int) -> CaseData:
    rng = case.generator(seed)
    inputs = case.draw(rng)
    is_twice = case.is_substantial and (case.elements <= _MOST_ELEMENTS_TWICE or case.varied or case.is_first)
    others = case.draw(rng) if is_twice and not (case.is_automatic and rng.integers(_AUTOMATIC_TWICE)) else None
    return CaseData(
        inputs=inputs,
        attributes=case.attributes,
        other_inputs=others,
        skew=max(int(rng.integers(-4, 8)), 0),  # aligned now and then, since kernels have a path for that too
        other_attributes=_other_attributes(op, case, inputs, rng) if others else None,
        views=case.views,
        gates=case.gates,
        sample=case.sample,
        is_ordinary=case.is_automatic or (not case.gates and all(d.is_ordinary for d in case.draws.values() if d)),
    )


def _other_attributes(op: Operation, case: Case, inputs: Inputs, rng: np.random.Generator) -> Attributes | None:
    """The same call with one attribute changed, if the spec offers a change that is valid for these arrays."""
    changes = [
        {**case.attributes, name: value}
        for name in case.varied
        for value in map(op.attributes[name].convert, op.attributes[name].vary)
        if value != case.attributes.get(name, value)
    ]
    for index in rng.permutation(len(changes)):
        try:
            changed = op.complete(changes[index])
            scope = op.bind(layouts_of(inputs), changed)
            op.output_layouts(scope)
        except (ValueError, SetupError):  # the arrays' sizes depend on it
            continue
        if not op.refusals_of(scope):
            return changed
    return None

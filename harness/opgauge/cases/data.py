"""A case made concrete: all that a kernel will be called with."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opgauge.cases.case import Case, Gates
from opgauge.spec.model import Attributes, Inputs, Operation, layouts_of


@dataclass(frozen=True)
class CaseData:
    """The judged call, and the decoys that go before it to show up stale state."""

    inputs: Inputs
    attributes: Attributes
    decoy_inputs: Inputs
    decoy_attributes: Attributes | None
    gaps: Mapping[str, int]
    gates: Gates
    sample: Mapping[str, int]
    skew: int  # elements between each array's start and a 64-byte boundary
    once: bool = False  # only the judged call, as in a sweep


def make_data(op: Operation, case: Case, seed: int) -> CaseData:
    rng = case.generator(seed)
    inputs, decoys = case.draw(rng), case.draw(rng)
    skew = max(int(rng.integers(-4, 8)), 0)  # aligned now and then, since kernels have a path for that too
    others = None if case.refused else _other_attributes(op, inputs, case.attributes, rng)
    return CaseData(inputs, case.attributes, decoys, others, case.gaps, case.gates, case.sample, skew)


def _other_attributes(
    op: Operation, inputs: Inputs, attributes: Attributes, rng: np.random.Generator
) -> Attributes | None:
    """The same call with one attribute changed, if the spec offers a valid change."""
    changes = [
        {**attributes, name: value}
        for name, current in attributes.items()
        for value in map(op.attributes[name].convert, op.attributes[name].vary)
        if value != current
    ]
    for index in rng.permutation(len(changes)):
        changed = op.complete(changes[index])
        if not op.refusals_of(op.bind(layouts_of(inputs), changed)):
            return changed
    return None

"""All that the spec's own code says about one call. Each part is computed once, when it is first needed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opgauge.dtypes import is_subnormal, name_of
from opgauge.judge.call_noise import CallNoise
from opgauge.judge.reference import Reference, ReferenceCall
from opgauge.judge.sensitivity import measure_slack
from opgauge.rounding.levels import Precision
from opgauge.rounding.noise import Noise
from opgauge.spec.functions import parameters_of
from opgauge.spec.model import Inputs


class Truth:
    def __init__(
        self,
        call: ReferenceCall,
        sample: Mapping[str, int] | None = None,
        is_elementwise: bool = False,
        is_ordinary: bool = False,
    ) -> None:
        """Noise that only tightens a bound is measured on the `sample`, and not at all if the call `is_elementwise`."""
        self.call = call
        self.sample = sample or {}
        self.is_elementwise = is_elementwise
        self.is_ordinary = is_ordinary  # whether neighbouring elements have about the same noise
        self.caveat = ""  # about the bound, once the references are known
        self._added: dict[Precision, Noise | None] = {}
        self._others: dict[Precision, Truth] = {}

    def at(self, precision: Precision) -> "Truth":
        """Itself, unless the reference derives a bound for each level."""
        call = self.call
        if precision == call.precision or "precision" not in parameters_of(call.op.reference.load()):
            return self
        if precision not in self._others:
            self._others[precision] = self._like(call.given, precision)
        return self._others[precision]

    @functools.cached_property
    def references(self) -> Sequence[Reference]:
        """An output that needs a slack has none only if the noise can stand in for it."""
        if not any(self._lacks_slack) or self.noise:
            return self._evaluated
        if obstacle := self._call_noise.obstacle:
            self.caveat = f"the bound is only an estimate, since the reference can't be traced: {obstacle}"
        slacks = measure_slack(self.call, [reference.value for reference in self._evaluated], self.is_elementwise)
        return [
            replace(reference, slack=slack) if lacks else reference
            for reference, slack, lacks in zip(self._evaluated, slacks, self._lacks_slack, strict=True)
        ]

    @functools.cached_property
    def noise(self) -> Noise | None:
        """Of the working type, if it can be measured and says anything."""
        if any(self._lacks_slack):
            return self._call_noise.own()
        return None if self.is_elementwise else self._call_noise.of_long_sums()

    @property
    def is_known_without_sums(self) -> bool:
        return self.is_elementwise or self._call_noise.is_known_without_sums

    @property
    def has_long_sums(self) -> bool:
        return self._call_noise.has_long_sums

    def added_by(self, precision: Precision) -> Noise | None:
        if precision not in self._added:
            self._added[precision] = self._call_noise.added_by(precision)
        return self._added[precision]

    @functools.cached_property
    def flushed(self) -> "Truth | None":
        """That of the inputs as a kernel sees them if it flushes float32 subnormals; None if that changes nothing."""
        inputs = flush_subnormals(self.call.given)
        return self._like(inputs, self.call.precision) if inputs else None

    def _like(self, inputs: Inputs, precision: Precision) -> "Truth":
        call = ReferenceCall(self.call.op, inputs, self.call.attributes, precision)
        return Truth(call, self.sample, self.is_elementwise, self.is_ordinary)

    @functools.cached_property
    def _evaluated(self) -> list[Reference]:
        return self.call.evaluate(self.call.inputs)

    @functools.cached_property
    def _lacks_slack(self) -> list[bool]:
        pairs = zip(self.call.op.outputs, self._evaluated, strict=True)
        return ["slack" in o.tolerance_in(self.call.scope).constants and r.slack is None for o, r in pairs]

    @functools.cached_property
    def _call_noise(self) -> CallNoise:
        return CallNoise(self.call, [reference.value for reference in self._evaluated], self.sample)


def flush_subnormals(inputs: Inputs) -> Inputs | None:
    flushed = list(inputs)
    for i, array in enumerate(inputs):
        if (
            array is not None
            and name_of(array.dtype) in ("float32", "bfloat16")
            and (small := is_subnormal(array)).any()
        ):
            flushed[i] = np.where(small, array * np.zeros_like(array), array)  # with their signs
    return flushed if any(new is not old for new, old in zip(flushed, inputs, strict=True)) else None

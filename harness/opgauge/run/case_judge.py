"""From what a kernel did with one trial to its verdict."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opgauge.cases.data import CaseData
from opgauge.dtypes import Array
from opgauge.isolation.caller import Observation
from opgauge.judge.reference import Reference
from opgauge.judge.verdict import Fault, OutputJudge, Verdict
from opgauge.spec.model import Operation, layouts_of


class CaseJudge:
    """Judges what any kernel did with one trial. The reference is computed at most once."""

    def __init__(self, op: Operation, trial: CaseData, references: Sequence[Reference] | None = None) -> None:
        self.op, self.trial, self._references = op, trial, references
        scope = op.bind(layouts_of(trial.inputs), trial.attributes)
        self._sampled = {  # evenly spread, with both ends
            size: np.linspace(0, scope[size] - 1, count).astype(int).tolist()
            for size, count in trial.sample.items()
            if count < scope[size]
        }
        self._latest: tuple[list[bytes], Verdict] | None = None
        self.refusals = op.refusals_of(scope)
        self.invalid = [rule for rule in self.refusals if rule.verdict == "invalid"]

    @functools.cached_property
    def expectation(self) -> OutputJudge:
        inputs = self.trial.inputs
        for size, positions in self._sampled.items():
            inputs = self.op.take(inputs, size, positions)
        return OutputJudge(self.op, inputs, self.trial.attributes, self.trial.gates, self._references)

    def judge(self, outputs: Sequence[Array]) -> Verdict:
        for size, positions in self._sampled.items():
            outputs = [o.take(array, size, positions) for o, array in zip(self.op.outputs, outputs, strict=True)]
        content = [array.tobytes() for array in outputs]
        if not self._latest or self._latest[0] != content:  # right kernels often agree to the bit
            self._latest = content, self.expectation.judge(outputs)
        return self._latest[1]

    def verdict(self, seen: Observation) -> Verdict:
        if seen.refusal:
            return self._refused(seen)
        if self.invalid and (not seen.fault or seen.fault.kind in ("error", "type")):
            did = seen.fault.reason if seen.fault and seen.fault.kind == "error" else "accepted the call"
            return Verdict(Fault("refusal", f"{did}, but must raise ValueError: {self.invalid[0].why}"))
        if seen.fault:
            return Verdict(seen.fault)
        first, *repeats = map(self.judge, seen.outputs)
        return _of_two_calls(first, *repeats) if repeats else first

    def _refused(self, seen: Observation) -> Verdict:
        if seen.refusal in {rule.verdict for rule in self.refusals}:
            return Verdict()
        if self.refusals:
            rule = self.refusals[0]
            wanted = "ValueError" if self.invalid else "NotImplementedError, or the right answer"
            reason = f"raised {seen.message}, but the call is {rule.verdict} and needs {wanted}: {rule.why}"
            return Verdict(Fault("refusal", reason))
        if seen.refusal == "invalid":
            return Verdict(Fault("error", f"raised {seen.message} on a valid call"))
        return Verdict(
            Fault("refusal", f"raised {seen.message}; only a whole dtype or enumerated value can be left out")
        )


def _of_two_calls(first: Verdict, second: Verdict) -> Verdict:
    """Two calls may differ, as with atomic additions, so long as both conform."""
    failed = first if first.fault else second
    if not (fault := failed.fault):
        return replace(first, note=first.note or "differs between calls, within its bound")
    if first.fault and second.fault:
        return replace(first, fault=replace(fault, traits=[*fault.traits, "calls: differs between calls"]))
    return replace(failed, fault=replace(fault, kind="state", reason=f"differs between calls: {fault.reason}"))

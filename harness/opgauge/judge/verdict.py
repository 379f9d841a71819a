"""Judges the outputs of one call. Runs, sweeps, benchmarks and replays all get their verdicts here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opgauge.dtypes import Array, is_float, round_to
from opgauge.errors import Mismatch
from opgauge.faults import Fault
from opgauge.judge import evidence
from opgauge.judge.bounds import Bound
from opgauge.judge.comparison import HIDDEN_SIGNAL, Comparison, Score
from opgauge.judge.gates import broken_gate, loosened
from opgauge.judge.reference import Reference, ReferenceCall, as_references
from opgauge.judge.truth import Truth
from opgauge.rounding.levels import ACCURATE, STANDARD, Precision
from opgauge.rounding.noise import STAGES, Noise, pooled
from opgauge.spec.model import Attributes, Inputs, Operation

Outputs = Sequence[Array | None]  # None for one that the kernel doesn't give

_STEADY_STAGE = 2  # from here on, the reach of a long sum's noise changes little


@dataclass(frozen=True)
class Verdict:
    faults: Sequence[Fault] = ()  # one at most for each output, the gravest first
    scores: Mapping[str, Score] = field(default_factory=dict)
    note: str = ""
    is_inconclusive: bool = False  # it conforms, but only because the bound is wider than the signal

    @property
    def fault(self) -> Fault | None:
        return self.faults[0] if self.faults else None


class OutputJudge:
    """The references and the bounds of one call, computed once for any number of kernels."""

    def __init__(
        self,
        op: Operation,
        inputs: Inputs,
        attributes: Attributes,
        gates: Mapping[str, Mapping[str, float]],
        truth: Truth | None = None,
    ) -> None:
        self.op = op
        self.gates = gates
        self.truth = truth or Truth(ReferenceCall(op, inputs, attributes))
        self._bounds: dict[Truth, list[Bound]] = {}

    def judge(self, outputs: Outputs, precision: Precision = ACCURATE, scored: bool = True) -> Verdict:
        """Without `scored`, an output that conforms gets no statistics and meets no gate."""
        with np.errstate(all="ignore"):
            try:
                comparisons = self.compare(outputs, precision)
            except Mismatch as mismatch:
                return Verdict([Fault("wrong", str(mismatch))])
            scores: dict[str, Score] = {}
            faults: list[Fault] = []
            for comparison in comparisons:
                if scored or not comparison.conforms:
                    scores[comparison.output.name], fault = self._score(comparison, precision)
                    faults += [fault] if fault else []
            if faults:
                if caveat := self.truth.at(precision).caveat:
                    faults = [replace(fault, reason=f"{fault.reason}; {caveat}") for fault in faults]
                return Verdict(sorted(faults, key=lambda fault: fault.kind != "wrong"), scores)
            doubtful = [
                c
                for c in comparisons
                if scored and (scores[c.output.name].relative_l2 >= HIDDEN_SIGNAL or c.bound.added is not None)
            ]
            if hidden := [comparison.output.name for comparison in doubtful if comparison.hides_signal()]:
                return Verdict((), scores, f"rounding could hide a large error in {hidden[0]}", is_inconclusive=True)
        if caveat := self.truth.at(precision).caveat:
            return Verdict((), scores, caveat)
        if any(comparison.read_as_zero is not None for comparison in comparisons):
            return Verdict((), scores, "reads subnormal inputs as zero")
        return Verdict((), scores, "flushes subnormal results to zero" * any(s.flushed for s in scores.values()))

    def compare(self, outputs: Outputs, precision: Precision) -> list[Comparison]:
        """Each output that was given, beside its bound. Mismatch if a spec's check fails."""
        truth = self.truth.at(precision)
        try:
            comparisons = self._compare(truth, outputs, precision)
        except Mismatch:
            if not truth.flushed:
                raise
            found = self._compare(truth.flushed, outputs, precision)
            return [replace(each, read_as_zero=np.zeros(each.got.shape, bool)) for each in found]
        if all(comparison.conforms for comparison in comparisons) or not truth.flushed:
            return comparisons
        try:
            as_zeros = self._compare(truth.flushed, outputs, precision)
        except Mismatch:
            return comparisons
        return [a if a.conforms else a.or_else(b) for a, b in zip(comparisons, as_zeros, strict=True)]

    def widest_bounds(self, precision: Precision) -> dict[str, list[Bound]]:
        """For each output, its bound after all the runs of its noise, and its bound if subnormal inputs are read as 0.

        A spec's check can tie one output to another, so with one there are no bounds to give ahead of the outputs.
        """
        own = self.truth.at(precision)
        if any(output.tolerance_in(own.call.scope).check for output in self.op.outputs):
            return {}
        found: dict[str, list[Bound]] = {output.name: [] for output in self.op.outputs}
        for truth in filter(None, [own, own.flushed]):
            for i, bound in enumerate(self._worst_cases(truth, truth.references)):
                is_tightened = not (bound.has_worst_case and truth.is_known_without_sums)
                if bound.constants.get("slack") and is_tightened and truth.noise:
                    bound = bound.with_noise(_widest_reach(truth.noise, i, truth))
                if added := _added_noise(bound, truth, precision):
                    bound = bound.widened(_widest_reach(added, i, truth))
                found[self.op.outputs[i].name].append(bound)
        return found

    def _compare(self, truth: Truth, outputs: Outputs, precision: Precision) -> list[Comparison]:
        comparisons = []
        references = self._checked(truth, outputs, precision)
        for i, (bound, got) in enumerate(zip(self._worst_cases(truth, references), outputs, strict=True)):
            if got is not None:
                decoded = references[i].decoded
                flat = got.reshape(-1) if decoded is None else np.asarray(decoded, np.float64).reshape(-1)
                if bound.ignored is not None:
                    flat = np.where(bound.ignored, bound.rounded, flat)
                comparison = Comparison.make(self.op.outputs[i], bound, flat)
                # The noise is that of the reference, and says nothing of other values that a check puts in its place.
                has_noise = bool(bound.constants) and (references[i] is truth.references[i] or not bound.has_worst_case)
                comparisons.append(_against_noise(comparison, i, truth, precision) if has_noise else comparison)
        return comparisons

    def _checked(self, truth: Truth, outputs: Outputs, precision: Precision) -> Sequence[Reference]:
        """The references after each check, which may swap in others that fit the kernel's free choices."""
        call, references = truth.call, truth.references
        tolerances = [output.tolerance_in(call.scope) for output in self.op.outputs]
        for check in dict.fromkeys(tolerance.check for tolerance in tolerances if tolerance.check):
            whole = tuple(
                round_to(reference.value, layout.dtype) if got is None else got
                for got, reference, layout in zip(outputs, references, call.layouts, strict=True)
            )
            result = check(whole, tuple(references), *call.inputs, **call.keywords_for(check.load(), precision))
            if result is not None:
                references = as_references(check, result, self.op, call.layouts)
                continue
            references = [
                Reference(got) if tolerance.check == check and not tolerance.constants else reference
                for tolerance, got, reference in zip(tolerances, whole, references, strict=True)
            ]
        return references

    def _worst_cases(self, truth: Truth, references: Sequence[Reference]) -> list[Bound]:
        if references is not truth.references or truth not in self._bounds:
            scope = truth.call.scope
            self._bounds[truth] = [
                Bound(reference, output.tolerance_in(scope), layout.dtype, self.op.case_dtype(scope))
                for reference, output, layout in zip(references, self.op.outputs, truth.call.layouts, strict=True)
            ]
        return self._bounds[truth]

    def _score(self, comparison: Comparison, precision: Precision) -> tuple[Score, Fault | None]:
        bound, name = comparison.bound, comparison.output.name
        gates = self.gates.get(name, {}) if bound.tolerance.gated else {}
        score = comparison.score(gated=bool(gates))
        if comparison.conforms and broken_gate(gates, score, bound, comparison.got):
            if added := _added_noise(bound, self.truth.at(precision), precision):
                reach = added.at(len(STAGES) - 1)[self.op.outputs.index(comparison.output)]
                gates = loosened(gates, bound, reach.elements)
            comparison = replace(comparison, objection=broken_gate(gates, score, bound, comparison.got) or "")
        if comparison.conforms:
            return score, None
        return replace(score, map=evidence.error_map(comparison.shares, bound.shape)), comparison.fault()


def _against_noise(worst_case: Comparison, output: int, truth: Truth, precision: Precision) -> Comparison:
    """Hold an output to the reach of the rounding noise too, and give it what its precision level adds.

    A pass is reported against the worst case where there is one, since that doesn't depend on how many runs it took.
    """
    bound = worst_case.bound
    has_slack = bool(bound.constants.get("slack"))
    is_settled = bound.has_worst_case or not has_slack
    if is_settled and worst_case.conforms and (not has_slack or _needs_no_noise(worst_case, truth)):
        return worst_case
    if is_settled and not worst_case.conforms and not _added_noise(bound, truth, precision):
        return worst_case
    if truth.is_ordinary and (early := _after_few_runs(worst_case, output, truth, precision)):
        return worst_case if is_settled and worst_case.conforms else early
    noise = truth.noise if has_slack else None
    found = worst_case
    for stage in range(_STEADY_STAGE if not is_settled and truth.has_long_sums else 0, len(STAGES)):
        found = worst_case.against(bound.with_noise(noise.at(stage)[output].elements)) if noise else worst_case
        if found.conforms:
            return worst_case if is_settled else found
        if added := _added_noise(bound, truth, precision):
            reach = added.at(stage)[output]
            found = found.against(found.bound.widened(reach.elements))
            found = found.with_gain_limit(reach.gain) if found.conforms else found
            if found.conforms:
                return worst_case if is_settled and worst_case.conforms else found
        if stage >= _STEADY_STAGE and _is_hopeless(found):
            break
    return found


def _after_few_runs(worst_case: Comparison, output: int, truth: Truth, precision: Precision) -> Comparison | None:
    """A pass against the noise that neighbours share. A failure always takes all the runs."""
    bound = worst_case.bound
    needs_level = bound.has_worst_case and not worst_case.conforms
    noise = truth.noise if bound.constants.get("slack") and not needs_level else None
    for stage in range(_STEADY_STAGE):
        tight = bound.with_noise(pooled(noise.at(stage)[output].elements) if noise else 0)
        if noise and (found := worst_case.against(tight)).conforms:
            return found
        if added := _added_noise(bound, truth, precision):
            reach = added.at(stage)[output]
            found = worst_case.against(tight.widened(pooled(reach.elements)))
            if found.conforms and found.with_gain_limit(reach.gain).conforms:
                return found
    return None


def _widest_reach(noise: Noise, output: int, truth: Truth) -> Array:
    """The most that either of the two functions above would allow each element."""
    early = [
        pooled(noise.at(stage)[output].elements).reshape(-1) for stage in range(_STEADY_STAGE) if truth.is_ordinary
    ]
    return np.asarray(np.max([noise.at(len(STAGES) - 1)[output].elements.reshape(-1), *early], axis=0))


def _needs_no_noise(worst_case: Comparison, truth: Truth) -> bool:
    """The result is so close that it would pass with no noise at all, or there is none to be had."""
    return truth.is_known_without_sums or worst_case.against(worst_case.bound.with_noise(0)).conforms or not truth.noise


def _added_noise(bound: Bound, truth: Truth, precision: Precision) -> Noise | None:
    """A tolerance with no slack says all that it allows, unless the kernel asks for more than the default level."""
    applies = is_float(bound.dtype) and bound.constants and (bound.constants.get("slack") or precision != STANDARD)
    return truth.added_by(precision) if applies else None


def _is_hopeless(comparison: Comparison) -> bool:
    """More runs can't make up for so many elements that are so far out.

    Two equal errors may cancel in every run so far, so a small error is never hopeless.
    """
    bound = comparison.bound
    is_far = (comparison.shares > 32) & ~(np.abs(bound.error(comparison.got)) <= np.abs(bound.value) / 64)
    return bool(np.count_nonzero(is_far) > max(is_far.size / 8, 16))

"""Judges the outputs of one call against its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opgauge.dtypes import Array, DType, is_float, is_subnormal, name_of, show
from opgauge.errors import Mismatch
from opgauge.judge import evidence
from opgauge.judge.bounds import Bound
from opgauge.judge.distortion import DistortionStats
from opgauge.judge.gates import broken_gate
from opgauge.judge.reference import Reference, as_references, evaluate_with_slack, widen
from opgauge.spec.model import Attributes, Inputs, Operation, Output, layouts_of

KINDS = ("wrong", "inexact", "state", "type", "refusal", "error", "mutation", "overrun", "crash", "hang", "memory")


@dataclass(frozen=True)
class Fault:
    """Why a case fails. Failures are grouped by `kind`, which is one of `KINDS`."""

    kind: str
    reason: str
    traits: Sequence[str] = ()
    wrong: int = 0  # how many elements


@dataclass(frozen=True)
class Score:
    """The figures of one output, on a pass too."""

    share: float  # the largest error, as a share of its bound
    stats: Mapping[str, Any]
    histogram: Sequence[int]
    gated: bool
    flushed: int = 0
    map: Sequence[str] = ()


@dataclass(frozen=True)
class Verdict:
    fault: Fault | None = None
    scores: Mapping[str, Score] = field(default_factory=dict)
    note: str = ""


class OutputJudge:
    """The reference and the bounds of one call, computed once for any number of kernels."""

    def __init__(
        self,
        op: Operation,
        inputs: Inputs,
        attributes: Attributes,
        gates: Mapping[str, Mapping[str, float]],
        references: Sequence[Reference] | None = None,
    ) -> None:
        self.op, self.inputs, self.attributes, self.gates = op, inputs, attributes, gates
        self.scope = op.bind(layouts_of(inputs), attributes)
        self.layouts = op.output_layouts(self.scope)
        self.references = references or evaluate_with_slack(op, inputs, attributes)
        self._checks = list(dict.fromkeys(o.tolerance.check for o in op.outputs if o.tolerance.check))
        self._bounds: list[Bound] | None = None

    def judge(self, outputs: Sequence[Array]) -> Verdict:
        with np.errstate(all="ignore"):
            verdict = self._judge(outputs)
            if verdict.fault and (flushed := flush_subnormals(self.inputs)):
                other = OutputJudge(self.op, flushed, self.attributes, self.gates)._judge(outputs)
                if not other.fault:
                    return replace(other, note="reads subnormal inputs as zero")
        return verdict

    def _judge(self, outputs: Sequence[Array]) -> Verdict:
        try:
            bounds = self.bounds(outputs)
        except Mismatch as mismatch:
            return Verdict(Fault("wrong", str(mismatch)))
        scores, faults = {}, []
        for output, bound, got in zip(self.op.outputs, bounds, outputs, strict=True):
            scores[output.name], fault = self._score(output, bound, got.reshape(-1))
            faults += [fault] if fault else []
        note = "flushes subnormal results to zero" if any(score.flushed for score in scores.values()) else ""
        return Verdict(min(faults, key=lambda fault: fault.kind != "wrong", default=None), scores, note)

    def bounds(self, outputs: Sequence[Array]) -> list[Bound]:
        if self._bounds and not self._checks:
            return self._bounds
        references = list(self.references)
        for check in self._checks:
            # It may swap in references that fit the choices which the kernel was free to make.
            result = check(tuple(outputs), tuple(references), *widen(self.inputs), **self.attributes)
            if result is not None:
                references = as_references(check, result, self.op, self.layouts)
            else:
                checked = zip(self.op.outputs, outputs, references, strict=True)
                references = [
                    Reference(got) if o.tolerance.check == check and not o.tolerance.constants else r
                    for o, got, r in checked
                ]
        case_dtype = self.op.case_dtype(self.scope)
        self._bounds = [
            Bound(reference, output.tolerance, layout.dtype, case_dtype)
            for reference, output, layout in zip(references, self.op.outputs, self.layouts, strict=True)
        ]
        return self._bounds

    def _score(self, output: Output, bound: Bound, got: Array) -> tuple[Score, Fault | None]:
        shares, flushed = bound.shares(got)
        stats = DistortionStats()
        stats.update(bound.value, got, rounded=None if bound.exact else bound.rounded)
        gates = self.gates.get(output.name, {}) if output.tolerance.gated else {}
        score = Score(float(shares.max(initial=0)), stats.summary(), evidence.histogram(shares), bool(gates), flushed)
        if score.share > 1:
            fault = self._out_of_bounds(output, bound, got, shares)
        elif broken := broken_gate(gates, score.stats, bound, got):
            fault = Fault("inexact", f"{output.name} is within its bound, but {broken}")
        else:
            return score, None
        return replace(score, map=evidence.error_map(shares, bound.shape)), fault

    def _out_of_bounds(self, output: Output, bound: Bound, got: Array, shares: Array) -> Fault:
        wrong = np.flatnonzero(shares > 1)
        errors = bound.error(got)
        sizes = np.nan_to_num(np.abs(errors[wrong]), nan=np.inf)
        worst = wrong[np.lexsort((-sizes, -shares[wrong]))[0]]
        index = ", ".join(map(str, np.unravel_index(worst, bound.shape)))
        element = f"{output.name}[{index}]" if bound.shape else output.name
        expected = (bound.value if is_float(bound.dtype) else bound.rounded)[worst]
        reason = f"{element} is {show(got[worst])}, expected {show(expected, got.dtype)}"
        if np.isfinite(errors[worst]) and not bound.exact:
            reason += f": error {abs(errors[worst]):.2g}, allowed {bound.allowed(errors)[worst]:.2g}"
        reason += f"; {len(wrong)} of {got.size} out of bounds"
        finite = np.abs(bound.value[np.isfinite(bound.value)])
        scale = np.maximum(np.abs(bound.value[wrong]), np.median(finite) if finite.size else 0)
        traits = evidence.traits(output.name, _axis_names(output), bound, got, wrong)
        return Fault("inexact" if is_slight(sizes, scale, bound.dtype) else "wrong", reason, traits, len(wrong))


def _axis_names(output: Output) -> tuple[str, str]:
    """What to call the output's numbers of rows and of columns: the spec's names, where it has them."""
    names = [str(entry) if str(entry).isidentifier() and not output.reversed else "" for entry in output.shape]
    return names[0] if len(names) == 2 and names[0] else "rows", names[-1] if names and names[-1] else "width"


def is_slight(errors: Array, scales: Array, dtype: DType) -> bool:
    """Inexact is the right formula with too few bits: every error is small beside the values."""
    return bool((errors <= (scales / 64 if is_float(dtype) else 1)).all() and np.isfinite(errors).all())


def flush_subnormals(inputs: Inputs) -> Inputs | None:
    """The inputs as a kernel sees them if it flushes float32 subnormals; None if that changes nothing."""
    flushed, changed = list(inputs), False
    for i, array in enumerate(inputs):
        if array is None or name_of(array.dtype) not in ("float32", "bfloat16"):
            continue
        if (small := is_subnormal(array)).any():
            flushed[i], changed = np.where(small, array * np.zeros_like(array), array), True  # with their signs
    return flushed if changed else None

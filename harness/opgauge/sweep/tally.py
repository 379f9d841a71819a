"""What the judge says of blocks of consecutive inputs, as a summary whose size doesn't grow with them."""

from dataclasses import dataclass, field

import numpy as np

from opgauge.dtypes import Array, is_float, ulp
from opgauge.errors import Mismatch
from opgauge.faults import Fault
from opgauge.judge.comparison import Comparison
from opgauge.judge.distortion import DistortionStats
from opgauge.judge.reference import ReferenceCall
from opgauge.judge.truth import Truth
from opgauge.judge.verdict import OutputJudge
from opgauge.rounding.levels import Precision
from opgauge.spec.model import Attributes, Operation
from opgauge.sweep.spans import Example, Span, groups, joined


@dataclass
class Tally:
    judged: int = 0
    flushed: int = 0  # passes with a subnormal input or result taken as 0; they have no error in ULP
    share: float = 0.0
    largest: Example | None = None  # of the finite errors, in ULP
    spans: list[Span] = field(default_factory=list)
    is_wrong: bool = False  # and not only inexact
    stats: DistortionStats = field(default_factory=DistortionStats)
    # Either of these ends a sweep.
    faults: list[Fault] = field(default_factory=list)
    skip: str = ""

    @property
    def failed(self) -> int:
        return sum(span.failed for span in self.spans)

    @property
    def has_ended(self) -> bool:
        return bool(self.faults or self.skip)

    def merge(self, later: "Tally") -> None:
        if self.has_ended:
            return
        self.judged += later.judged
        self.flushed += later.flushed
        self.share = max(self.share, later.share)
        self.is_wrong |= later.is_wrong
        if later.largest and (not self.largest or later.largest.ulps > self.largest.ulps):
            self.largest = later.largest
        if later.spans:
            self.spans = joined(self.spans + later.spans)
        self.stats.merge(later.stats)
        self.faults = later.faults
        self.skip = later.skip


class Block:
    """Inputs from one position on, few enough to stay in the cache. Their reference serves every backend."""

    def __init__(self, op: Operation, x: Array, attributes: Attributes, start: int) -> None:
        self.start = start
        truth = Truth(ReferenceCall(op, [x], attributes), is_elementwise=True)
        self._judge = OutputJudge(op, [x], attributes, {}, truth)
        self._tallies: dict[tuple[bytes, Precision], Tally] = {}

    def tally(self, y: Array, precision: Precision, is_shared: bool) -> Tally:
        """Backends that give the same outputs share a verdict. That is common wherever a function is flat."""
        if (key := (y.tobytes() if is_shared else b"", precision)) not in self._tallies:
            with np.errstate(all="ignore"):
                try:
                    self._tallies[key] = self._summary(*self._judge.compare([y], precision))
                except Mismatch as mismatch:
                    self._tallies[key] = Tally(faults=[Fault("wrong", str(mismatch))])
        return self._tallies[key]

    def _summary(self, comparison: Comparison) -> Tally:
        got, bound = comparison.got, comparison.bound
        flushed = bound.flushed(got) & (comparison.shares <= 1)
        if comparison.read_as_zero is not None:
            flushed |= comparison.read_as_zero
        shares = np.where(flushed, 0, comparison.shares) if flushed.any() else comparison.shares
        errors = np.abs(got - bound.value)
        ulps = errors / ulp(bound.value, bound.dtype) if is_float(bound.dtype) else errors

        def example(at: int) -> Example:
            figures = (float(array[at]) for array in (got, bound.value, ulps, shares))
            return Example(self.start + int(at), *figures)

        tally = Tally(got.size, int(np.count_nonzero(flushed)), float(shares.max()), stats=comparison.statistics())
        measured = np.where((ulps < np.inf) & ~flushed, ulps, -1)
        if measured[at := int(measured.argmax())] >= 0:
            tally.largest = example(at)
        if tally.share > 1:
            wrong = np.flatnonzero(shares > 1)
            tally.is_wrong = comparison.kind() == "wrong"
            for part in (wrong[group] for group in groups(wrong, wrong)):
                first, last = (self.start + int(end) for end in (part[0], part[-1]))
                tally.spans.append(Span(first, last, len(part), example(part[shares[part].argmax()])))
        return tally

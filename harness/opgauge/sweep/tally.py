"""Judges blocks of consecutive inputs, into a summary whose size doesn't grow with them."""

import functools
from dataclasses import dataclass, field

import numpy as np

from opgauge.dtypes import Array, is_float, is_subnormal, ulp
from opgauge.errors import Mismatch
from opgauge.judge.bounds import Bound
from opgauge.judge.distortion import DistortionStats
from opgauge.judge.reference import evaluate_with_slack
from opgauge.judge.verdict import Fault, OutputJudge, flush_subnormals, is_slight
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
    fault: Fault | None = None
    skip: str = ""

    @property
    def failed(self) -> int:
        return sum(span.failed for span in self.spans)

    @property
    def has_ended(self) -> bool:
        return bool(self.fault or self.skip)

    def merge(self, later: "Tally") -> None:
        if self.has_ended:
            return
        self.judged += later.judged
        self.flushed += later.flushed
        self.share, self.is_wrong = max(self.share, later.share), self.is_wrong or later.is_wrong
        if later.largest and (not self.largest or later.largest.ulps > self.largest.ulps):
            self.largest = later.largest
        if later.spans:
            self.spans = joined(self.spans + later.spans)
        self.stats.merge(later.stats)
        self.fault, self.skip = later.fault, later.skip


class Block:
    """Inputs from one position on, few enough to stay in the cache. Their reference serves every backend."""

    def __init__(self, op: Operation, x: Array, attributes: Attributes, start: int) -> None:
        self.op, self.x, self.attributes, self.start = op, x, attributes, start
        self._judged: list[tuple[bytes, Tally]] = []

    def tally(self, y: Array) -> Tally:
        """Kernels agree on whole blocks wherever a function is flat, and then one verdict does for all."""
        content = y.tobytes()
        for earlier, tally in self._judged:
            if earlier == content:
                return tally
        with np.errstate(all="ignore"):
            try:
                tally = self._judge(y)
            except Mismatch as mismatch:
                tally = Tally(fault=Fault("wrong", str(mismatch)))
        self._judged.append((content, tally))
        return tally

    def _expect(self, x: Array) -> OutputJudge:
        references = evaluate_with_slack(self.op, [x], self.attributes, elementwise=True)
        return OutputJudge(self.op, [x], self.attributes, {}, references)

    @functools.cached_property
    def _expectation(self) -> OutputJudge:
        return self._expect(self.x)

    def _judge(self, y: Array) -> Tally:
        got, [bound] = y.reshape(-1), self._expectation.bounds([y])
        shares, _ = bound.shares(got)
        flushed = self._flushed(y, bound, shares)
        shares[flushed] = 0
        errors = np.abs(got - bound.value)
        ulps = errors / ulp(bound.value, bound.dtype) if is_float(bound.dtype) else errors

        def example(at: int) -> Example:
            figures = (float(array[at]) for array in (got, bound.value, ulps, shares))
            return Example(self.start + int(at), *figures)

        tally = Tally(got.size, int(np.count_nonzero(flushed)), float(shares.max()))
        measured = np.where((ulps < np.inf) & ~flushed, ulps, -1)
        if measured[at := int(measured.argmax())] >= 0:
            tally.largest = example(at)
        if tally.share > 1:
            wrong = np.flatnonzero(shares > 1)
            tally.is_wrong = not is_slight(errors[wrong], np.abs(bound.value[wrong]), bound.dtype)
            for part in (wrong[group] for group in groups(wrong, wrong)):
                first, last = (self.start + int(end) for end in (part[0], part[-1]))
                tally.spans.append(Span(first, last, len(part), example(part[shares[part].argmax()])))
        tally.stats.update(bound.value, got, rounded=None if bound.exact else bound.rounded)
        return tally

    def _flushed(self, y: Array, bound: Bound, shares: Array) -> Array:
        got = y.reshape(-1)
        flushed: Array = np.zeros(got.shape, bool)
        if is_float(bound.dtype) and (zeros := got == 0).any():
            flushed = zeros & (shares <= 1) & (bound.rounded != 0) & is_subnormal(bound.value)
        if shares.max() > 1 and (inputs := flush_subnormals([self.x])):
            [as_zeros] = self._expect(np.asarray(inputs[0])).bounds([y])
            flushed |= (shares > 1) & (as_zeros.shares(got)[0] <= 1)
        return flushed

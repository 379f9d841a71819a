"""One output beside the bound that it is held to: its figures, and the words for what is wrong with it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opgauge.dtypes import Array, is_float, show, ulp
from opgauge.faults import Fault
from opgauge.judge import evidence
from opgauge.judge.bounds import Bound
from opgauge.judge.distortion import DistortionStats
from opgauge.rounding.noise import gain_of
from opgauge.spec.model import Output

HIDDEN_SIGNAL = 0.1  # a relative error that a bound must not be able to excuse


@dataclass(frozen=True)
class Score:
    """The figures of one output, on a pass too."""

    share: float  # the largest error, as a share of its bound
    relative_l2: float
    stats: Mapping[str, Any]
    histogram: Sequence[int] = ()
    gated: bool = False
    flushed: int = 0
    map: Sequence[str] = ()


@dataclass(frozen=True)
class Comparison:
    output: Output
    bound: Bound
    got: Array  # flat
    shares: Array
    largest_share: float
    objection: str = ""  # to the output as a whole, though each element is within its bound
    read_as_zero: Array | None = None  # the elements that are right only if subnormal inputs are 0

    @classmethod
    def make(cls, output: Output, bound: Bound, got: Array) -> "Comparison":
        shares = bound.shares(got)
        return cls(output, bound, got, shares, float(shares.max(initial=0)))

    @property
    def conforms(self) -> bool:
        return self.largest_share <= 1 and not self.objection

    def against(self, bound: Bound) -> "Comparison":
        return Comparison.make(self.output, bound, self.got)

    def or_else(self, as_zeros: "Comparison") -> "Comparison":
        """Each element may also agree with the reference of inputs whose subnormals are 0."""
        excused = (self.shares > 1) & (as_zeros.shares <= 1)
        shares = np.where(excused, 0, self.shares)
        return replace(self, shares=shares, largest_share=float(shares.max(initial=0)), read_as_zero=excused)

    def with_gain_limit(self, reach: float) -> "Comparison":
        """A level's roundings cancel on average, so their bound has room for a common factor that they can't explain.

        Nor can the last rounding, which leans only where values lie alike between their neighbours in the type.
        """
        bound = self.bound
        usable = np.isfinite(bound.value) & np.isfinite(bound.unrounded) & np.isfinite(self.got)
        values = bound.value[usable]
        if not usable.all() or not (size := np.abs(values).max(initial=0)):
            return self
        spacings = ulp(np.abs(values), bound.dtype)
        groups = np.unique(np.rint(values / spacings % 1 * 2**24), return_inverse=True)[1]
        leanings = np.bincount(groups, np.abs(values / size) * (spacings / size))
        rounding = 4 * bound.constants.get("ulp", 0) * np.linalg.norm(leanings) / np.square(values / size).sum()
        others = np.subtract(bound.unrounded, bound.added if bound.added is not None else 0)
        allowed = reach + rounding + gain_of(others * np.sign(values), values)
        if abs(gain := gain_of(bound.error(self.got), values)) <= allowed:
            return self
        words = (
            f"too {'small' if gain < 0 else 'large'} by {abs(gain):.2g} on average, and rounding explains {allowed:.2g}"
        )
        return replace(self, objection=f"its values are {words}")

    def statistics(self, into: DistortionStats | None = None) -> DistortionStats:
        stats = into or DistortionStats()
        stats.update(self.bound.value, self.got, rounded=None if self.bound.exact else self.bound.rounded)
        return stats

    def score(self, gated: bool) -> Score:
        return Score(
            share=self.largest_share,
            relative_l2=self.relative_l2(),
            stats=self.statistics().summary(),
            histogram=evidence.histogram(self.shares),
            gated=gated,
            flushed=int(np.count_nonzero(self.bound.flushed(self.got))),
        )

    def relative_l2(self) -> float:
        """‖error‖ / ‖reference‖ over the finite pairs. Unlike SNR, it shows a single outlier."""
        return _relative_norm(self.bound.error(self.got), self.bound.value)

    def hides_signal(self) -> bool:
        """Whether the output conforms only because rounding could do anything to it."""
        bound = self.bound
        if not bound.constants.get("slack") and bound.added is None:
            return False
        last_rounding = ulp(np.abs(bound.value), bound.dtype) if is_float(bound.dtype) else 1
        excess = np.maximum(np.abs(bound.error(self.got)) - last_rounding - 2.0**-125, 0)
        if self.read_as_zero is not None:
            excess[self.read_as_zero] = 0
        has_overflowed = bound.added is not None and bool((np.isinf(bound.added) & ~np.isfinite(self.got)).any())
        return has_overflowed or HIDDEN_SIGNAL <= _relative_norm(excess, bound.value) < math.inf

    def kind(self) -> str:
        """Inexact is the right formula with too few bits: every error is small beside the values."""
        wrong = self.shares > 1
        errors = np.abs(self.bound.error(self.got)[wrong])
        finite = np.abs(self.bound.value[np.isfinite(self.bound.value)])
        scales = np.maximum(np.abs(self.bound.value[wrong]), np.median(finite) if finite.size else 0)
        is_slight = (errors <= (scales / 64 if is_float(self.bound.dtype) else 1)).all() and np.isfinite(errors).all()
        return "inexact" if is_slight else "wrong"

    def fault(self) -> Fault:
        wrong = np.flatnonzero(self.shares > 1)
        sizes = {
            "bound_used": self.largest_share,
            "relative_l2": self.relative_l2(),
            "wrong_share": len(wrong) / self.got.size,
        }
        if not len(wrong):
            return Fault("inexact", f"{self.output.name} is within its bound, but {self.objection}", sizes=sizes)
        reason = f"{self._worst_element(wrong)}; {len(wrong)} of {self.got.size} out of bounds"
        traits = evidence.traits(self.output.name, _axis_names(self.output), self.bound, self.got, wrong)
        return Fault(self.kind(), reason, traits, len(wrong), sizes)

    def _worst_element(self, wrong: Array) -> str:
        bound, got = self.bound, self.got
        errors = bound.error(got)
        sizes = np.nan_to_num(np.abs(errors[wrong]), nan=np.inf)
        worst = wrong[np.lexsort((-sizes, -self.shares[wrong]))[0]]
        index = ", ".join(map(str, np.unravel_index(worst, bound.shape)))
        element = f"{self.output.name}[{index}]" if bound.shape else self.output.name
        expected = (bound.value if is_float(bound.dtype) else bound.rounded)[worst]
        words = f"{element} is {show(got[worst])}, expected {show(expected, got.dtype)}"
        if np.isfinite(errors[worst]) and not bound.exact:
            words += f": error {abs(errors[worst]):.2g}, allowed {bound.allowed(errors)[worst]:.2g}"
        return words


def _relative_norm(errors: Array, values: Array) -> float:
    squares = float(np.vdot(errors, errors)), float(np.vdot(values, values))
    if not (squares[0] < math.inf and 1e-280 < squares[1] < math.inf):  # some pairs aren't finite, or are far from 1
        usable = np.isfinite(errors) & np.isfinite(values)
        size = np.abs(values[usable]).max(initial=0) or 1
        squares = float(np.square(errors[usable] / size).sum()), float(np.square(values[usable] / size).sum())
    return math.sqrt(squares[0] / squares[1]) if squares[1] else math.inf if squares[0] else 0.0


def _axis_names(output: Output) -> tuple[str, str]:
    """What to call the output's numbers of rows and of columns: the spec's names, where it has them."""
    names = [str(entry) if str(entry).isidentifier() and not output.reversed else "" for entry in output.shape]
    return names[0] if len(names) == 2 and names[0] else "rows", names[-1] if names and names[-1] else "width"

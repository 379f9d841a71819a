"""Layer 1: how far each element may lie from the reference."""

import copy

import numpy as np

from opgauge.dtypes import (
    DTYPES,
    FLOAT32,
    Array,
    DType,
    float_format,
    is_float,
    is_subnormal,
    round_to,
    ulp,
    working_format,
)
from opgauge.judge.reference import Reference
from opgauge.spec.model import Tolerance

_LAST_ROUNDINGS = 4  # that a kernel may take where the formula has none, as in scaling by a constant and back


class Bound:
    """Every rule as one interval for each element. Arrays are flat.

    |got − reference| ≤ ulp·ulp(reference) + slack·(arithmetic + smallest normal) + atol + rtol·|reference| + added

    `arithmetic` starts as the worst case that the reference derived, and `added` is what a precision level adds. The
    reference's `leeway` comes on top.
    """

    def __init__(self, reference: Reference, tolerance: Tolerance, dtype: DType, case_dtype: str) -> None:
        def flat(part: Array | float | None) -> Array:
            array = np.asarray(part, np.float64)
            return (array if array.shape == self.shape else np.broadcast_to(array, self.shape)).reshape(-1)

        if reference.decoded is not None:
            dtype = DTYPES["float64"]
            tolerance = Tolerance(interval=True, gated=tolerance.gated)
        self.dtype = dtype
        self.shape = reference.value.shape
        self.tolerance = tolerance
        self.rounded = round_to(reference.value, dtype).reshape(-1)
        self.exact = not tolerance.constants and not tolerance.interval
        self.value = self.rounded.astype(np.float64) if self.exact else flat(reference.value)
        self.residual = None if reference.residual is None or self.exact else flat(reference.residual)
        self.alternative = None if reference.alternative is None else flat(reference.alternative)
        self.ignored = None if reference.ignored is None else flat(reference.ignored) != 0
        self.centre = self.value if tolerance.constants else self.rounded.astype(np.float64, copy=False)
        self.constants = {name: values[case_dtype] for name, values in tolerance.constants.items()}
        self.unit_roundoff = working_format(dtype).unit_roundoff
        self.has_worst_case = reference.slack is not None
        self.arithmetic: Array | float = self.unit_roundoff * flat(reference.slack) if self.has_worst_case else 0.0
        self.leeway = None if reference.leeway is None else flat(reference.leeway)
        self.added: Array | None = None
        self._set_limits()
        if tolerance.interval:  # which always holds the reference itself
            self.below = np.maximum(self.centre - flat(reference.low), 0)
            self.above = np.maximum(flat(reference.high) - self.centre, 0)

    def with_noise(self, reach: Array | float) -> "Bound":
        """The arithmetic held to the reach of its rounding noise, where that is less than the worst case."""
        changed = copy.copy(self)
        changed.arithmetic = np.reshape(reach, -1) + _LAST_ROUNDINGS * self.unit_roundoff * np.abs(self.value)
        if self.has_worst_case:
            changed.arithmetic = np.minimum(changed.arithmetic, self.arithmetic)
        changed._set_limits()
        return changed

    def widened(self, added: Array) -> "Bound":
        changed = copy.copy(self)
        changed.added = added.reshape(-1)
        changed._set_limits()
        return changed

    def _set_limits(self) -> None:
        constants = self.constants
        # What the arithmetic may be off by before its result is rounded to the output's type.
        unrounded: Array | float = constants.get("atol", 0.0)
        if slack := constants.get("slack"):
            unrounded = slack * self.arithmetic + (unrounded + slack * working_format(self.dtype).smallest_normal)
        if rtol := constants.get("rtol"):
            unrounded = unrounded + rtol * np.abs(self.value)
        if self.leeway is not None:
            unrounded = unrounded + self.leeway
        if self.added is not None:
            unrounded = unrounded + self.added
        self.unrounded = unrounded if np.ndim(unrounded) else np.full(self.value.shape, unrounded)
        self.below = self.above = np.asarray(self.unrounded)
        if ulps := constants.get("ulp"):
            # The kernel rounds its own value, which may lie in the binade above the reference's.
            spacing = ulp(np.abs(self.value) + unrounded, self.dtype) if is_float(self.dtype) else 1
            self.below = self.above = self.above + ulps * spacing

    def allowed(self, error: Array) -> Array:
        return self.above if self.above is self.below else np.where(error > 0, self.above, self.below)

    def error(self, got: Array) -> Array:
        error: Array = got.astype(np.float64) - self.centre
        return error if self.residual is None else error - self.residual

    def shares(self, got: Array) -> Array:
        """Each element's error as a share of what is allowed.

        A share above 1 is a failure. A wrong NaN or infinity, or any error where none is allowed, is infinite.
        """
        if self.exact and not is_float(self.dtype):  # float64 can't tell all int64 values apart
            return np.where(got == self.rounded, 0.0, np.inf)
        error = self.error(got)
        shares: Array = np.abs(error) / self.allowed(error)
        if not shares.max(initial=0) <= 1:
            # Most of these would be excused below too, but a sweep has billions of them.
            shares[(error == 0) | (~np.isfinite(got) & _same(got, self.rounded))] = 0
            doubtful = np.flatnonzero(~(shares <= 1))
            failing = np.where(np.isnan(shares[doubtful]), np.inf, shares[doubtful])
            shares[doubtful] = np.where(self._is_excused(got[doubtful].astype(np.float64), doubtful), 0, failing)
        if self.tolerance.signed_zeros:
            shares[(got == 0) & (self.rounded == 0) & (np.signbit(got) != np.signbit(self.rounded))] = np.inf
        return shares

    def flushed(self, got: Array) -> Array:
        """The elements that are 0 in the place of a float32 subnormal."""
        if not is_float(self.dtype) or self.dtype == np.float64 or got.all():
            return np.zeros(got.shape, bool)
        return np.asarray((got == 0) & (self.rounded != 0) & is_subnormal(self.centre))

    def _is_excused(self, got: Array, places: Array) -> Array:
        centre = self.centre[places]
        fine = _same(got, centre)
        if self.alternative is not None:
            fine |= _same(got, self.alternative[places])
        if self.added is not None:  # the level's own arithmetic overflows there
            fine |= np.isinf(self.added[places])
        if is_float(self.dtype):
            # An infinity is right where a value within the bound would overflow.
            farthest = centre + np.sign(got) * np.nan_to_num(np.asarray(self.unrounded)[places])
            fine |= np.isinf(got) & (round_to(farthest, self.dtype) == got)
        if is_float(self.dtype) and self.dtype != np.float64:
            fine |= (got == 0) & (np.abs(centre) < float_format(FLOAT32).smallest_normal)
        return fine


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))

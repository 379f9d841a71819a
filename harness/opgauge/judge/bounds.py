"""Layer 1: how far each element may lie from the reference."""

import numpy as np

from opgauge.dtypes import FLOAT32, Array, DType, float_format, is_float, round_to, ulp, working_format
from opgauge.judge.reference import Reference
from opgauge.spec.model import Tolerance


class Bound:
    """Every rule as one interval for each element. Arrays are flat.

    |got − reference| ≤ ulp·ulp(reference) + slack·(u·reference's slack + smallest normal)
                        + atol + rtol·|reference|
    """

    def __init__(self, reference: Reference, tolerance: Tolerance, dtype: DType, case_dtype: str) -> None:
        def flat(part: Array | float | None) -> Array:
            return np.broadcast_to(np.asarray(part, np.float64), reference.value.shape).reshape(-1)

        self.dtype, self.shape, self.signed_zeros = dtype, reference.value.shape, tolerance.signed_zeros
        self.rounded = round_to(reference.value, dtype).reshape(-1)
        self.exact = not tolerance.constants and not tolerance.interval
        self.value = self.rounded.astype(np.float64) if self.exact else flat(reference.value)
        self.residual = None if reference.residual is None or self.exact else flat(reference.residual)
        self.alternative = None if reference.alternative is None else flat(reference.alternative)
        self.centre = self.value if tolerance.constants else self.rounded.astype(np.float64, copy=False)
        if tolerance.interval:
            self.below, self.above = self.centre - flat(reference.low), flat(reference.high) - self.centre
            self.unrounded = np.zeros_like(self.centre)
            return
        constants = {name: values[case_dtype] for name, values in tolerance.constants.items()}
        # What the arithmetic may be off by before its result is rounded to the output's type.
        self.unrounded = np.full(self.value.shape, constants.get("atol", 0.0))
        if rtol := constants.get("rtol"):
            self.unrounded += rtol * np.abs(self.value)
        if slack := constants.get("slack"):
            working = working_format(dtype)
            self.unrounded += slack * (working.unit_roundoff * flat(reference.slack) + working.smallest_normal)
        self.below = self.above = self.unrounded
        if ulps := constants.get("ulp"):
            # The kernel rounds its own value, which may lie in the binade above the reference's.
            spacing = ulp(np.abs(self.value) + self.unrounded, dtype) if is_float(dtype) else 1
            self.below = self.above = self.unrounded + ulps * spacing

    def allowed(self, error: Array) -> Array:
        return self.above if self.above is self.below else np.where(error > 0, self.above, self.below)

    def error(self, got: Array) -> Array:
        error: Array = got.astype(np.float64) - self.centre
        return error if self.residual is None else error - self.residual

    def shares(self, got: Array) -> tuple[Array, int]:
        """Each element's error as a share of what is allowed, and how many were flushed to zero.

        A share above 1 is a failure. A wrong NaN or infinity, or any error where none is allowed, is infinite.
        """
        if self.exact and not is_float(self.dtype):  # float64 can't tell all int64 values apart
            return np.where(got == self.rounded, 0.0, np.inf), 0
        error = self.error(got)
        shares = np.abs(error) / self.allowed(error)
        shares[error == 0] = 0
        flushed = 0
        if not shares.max(initial=0) <= 1:
            # These would pass below too, but a sweep has billions of them.
            shares[~np.isfinite(got) & _same(got, self.rounded)] = 0
            doubtful = np.flatnonzero(~(shares <= 1))
            value, centre = got[doubtful].astype(np.float64), self.centre[doubtful]
            fine = _same(value, centre)
            if self.alternative is not None:
                fine |= _same(value, self.alternative[doubtful])
            if is_float(self.dtype):
                # An infinity is right where a value within the bound would overflow.
                farthest = centre + np.sign(value) * np.nan_to_num(self.unrounded[doubtful])
                fine |= np.isinf(value) & (round_to(farthest, self.dtype) == value)
            if is_float(self.dtype) and self.dtype != np.float64:
                is_flushed = ~fine & (value == 0) & (np.abs(centre) < float_format(FLOAT32).smallest_normal)
                flushed = int(np.count_nonzero(is_flushed))
                fine |= is_flushed
            shares[doubtful] = np.where(fine, 0, np.where(np.isnan(shares[doubtful]), np.inf, shares[doubtful]))
        if self.signed_zeros:
            shares[(got == 0) & (self.rounded == 0) & (np.signbit(got) != np.signbit(self.rounded))] = np.inf
        return shares, flushed


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))

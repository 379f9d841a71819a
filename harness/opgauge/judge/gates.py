"""Layer 2: limits on the statistics of a whole output, which see what a worst-case bound hides."""

from collections.abc import Mapping

import numpy as np

from opgauge.dtypes import Array
from opgauge.judge.bounds import Bound
from opgauge.judge.comparison import Score
from opgauge.judge.distortion import DistortionStats
from opgauge.rounding.noise import MARGIN


def broken_gate(gates: Mapping[str, float], score: Score, bound: Bound, got: Array) -> str | None:
    """Words for the first gate that the output doesn't pass."""
    stats = score.stats
    for gate, limit in gates.items():
        if gate == "min_snr_bits":
            if stats["snr_bits"] < limit:
                return f"SNR is {stats['snr_bits']:.1f} bits; the gate asks for {limit:.3g}"
        elif gate == "max_relative_l2":
            if score.relative_l2 > limit:
                return f"its relative L2 error is {score.relative_l2:.3g}; the gate allows {limit:.3g}"
        elif gate == "max_weighted_l1":
            if stats["weighted_average_l1"] > limit:
                return f"weighted L1 is {stats['weighted_average_l1']:.2g}; the gate allows {limit:g}"
        else:
            # Within its own error bound of zero, a value may vanish or change sign.
            clear = np.abs(bound.value) > np.maximum(bound.above, bound.below)
            signs = np.sign(got.astype(np.float64)) * np.sign(bound.value)
            what, hit = (
                ("sign flips", signs < 0) if gate == "max_sign_flips" else ("values rounded to zero", signs == 0)
            )
            if (count := np.count_nonzero(hit & clear)) > limit:
                return f"{count} {what}; the gate allows {limit:g}"
    return None


def loosened(gates: Mapping[str, float], bound: Bound, reach: Array) -> Mapping[str, float]:
    """The gates, with room for an output whose every element has the largest deviation that a level has shown."""
    if not np.isfinite(reach).all():
        return {}
    stats = DistortionStats()
    stats.update(bound.value, bound.value + reach.reshape(-1) / MARGIN)
    changed = dict(gates)
    if "min_snr_bits" in gates:
        changed["min_snr_bits"] = -float(np.logaddexp2(-gates["min_snr_bits"], -stats.snr_bits))
    if "max_relative_l2" in gates:
        changed["max_relative_l2"] += float(np.linalg.norm(reach) / MARGIN / np.linalg.norm(bound.value))
    if "max_weighted_l1" in gates:
        changed["max_weighted_l1"] += stats.weighted_average_l1
    return changed

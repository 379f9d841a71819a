"""Layer 2: limits on the statistics of a whole output, which see what a worst-case bound hides."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opgauge.dtypes import Array
from opgauge.judge.bounds import Bound


def broken_gate(gates: Mapping[str, float], stats: Mapping[str, Any], bound: Bound, got: Array) -> str | None:
    """Words for the first gate that the output doesn't pass."""
    for gate, limit in gates.items():
        if gate == "min_snr_bits":
            if stats["snr_bits"] < limit:
                return f"SNR is {stats['snr_bits']:.1f} bits; the gate asks for {limit:g}"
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

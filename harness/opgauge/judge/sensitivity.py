"""The default slack of a reference whose steps can't be traced: how much it responds to its inputs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from opgauge.dtypes import Array, working_format
from opgauge.judge.reference import ReferenceCall

_STEP = 2.0**-30  # small enough to stay linear, and far above the reference's own rounding


def measure_slack(call: ReferenceCall, values: Sequence[Array], is_elementwise: bool) -> list[Array]:
    """(fan-in + 8)·(|value| + sensitivity).

    A backward-stable kernel gives the exact result for inputs that are each off by at most one rounding for
    every term that meets in an output (the fan-in), plus a few. The sensitivity is the largest response to
    relative changes of the inputs, in several patterns of signs. This is an estimate, not a proof.
    """
    rng = np.random.default_rng(0)
    arrays = {i: a for i, a in enumerate(call.inputs) if a is not None and a.dtype == np.float64 and a.size}
    values = [value.astype(np.float64) for value in values]

    def changes(changed: Mapping[int, Array]) -> list[Array]:
        results = call.evaluate([changed.get(i, array) for i, array in enumerate(call.inputs)])
        gaps = [np.abs(result.value - value) for result, value in zip(results, values, strict=True)]
        return [np.where(np.isfinite(gap), gap, 0) for gap in gaps]

    def slopes(directions: Mapping[int, Array]) -> list[Array]:
        near = changes({i: arrays[i] + _STEP * direction for i, direction in directions.items()})
        far = changes({i: arrays[i] + 16 * _STEP * direction for i, direction in directions.items()})
        # A slope gives 16 times the response to 16 times the step. A jump gives the same, and is no reason for slack.
        return [np.where(b > 4 * a, a / _STEP, 0) for a, b in zip(near, far, strict=True)]

    patterns = [{i: np.abs(a) for i, a in arrays.items()}]  # Σ|x| for a sum
    if is_elementwise:  # each element meets only two changes: up and down
        patterns.append({i: -np.abs(a) for i, a in arrays.items()})
    else:
        patterns += [{i: a * rng.choice([-1.0, 1.0], a.shape) for i, a in arrays.items()} for _ in range(6)]
    sensitivities = [np.max(found, axis=0) for found in zip(*map(slopes, patterns), strict=True)]

    fan_ins = [1.0] * len(values)
    for i, array in () if is_elementwise else arrays.items():
        # One element reaches some outputs; counted the other way round, that is each output's fan-in.
        nudged = array.copy()
        nudged.flat[np.argmax(np.where(np.isfinite(array), array, -np.inf))] *= 1 + 2.0**-8
        for j, gap in enumerate(changes({i: nudged})):
            fan_ins[j] = max(fan_ins[j], math.ceil(np.count_nonzero(gap) * array.size / max(gap.size, 1)))

    slacks = []
    for value, sensitivity, fan_in, layout in zip(values, sensitivities, fan_ins, call.layouts, strict=True):
        format = working_format(layout.dtype)
        slacks.append((fan_in + 8) * (np.abs(value) + sensitivity + format.smallest_normal / format.unit_roundoff))
    return slacks

"""Runs a plain NumPy function in the model's arithmetic, and names the formulas behind a reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opgauge.dtypes import Array, is_float
from opgauge.rounding import products, sums  # noqa: F401 - they fill the table of rules
from opgauge.rounding.arithmetic import Arithmetic
from opgauge.rounding.levels import Precision
from opgauge.rounding.namespace import Namespace
from opgauge.rounding.traced import Traced

Formula = Callable[..., Any]

_FORMULAS, _SAMPLE = "opgauge_formulas", "opgauge_sample"  # attributes of a reference


def formulas[F: Formula](
    *, also: Formula | None = None, sample: Mapping[str, int] | None = None, **by_level: Formula | None
) -> Callable[[F], F]:
    """Say how kernels compute what this reference defines, as plain functions with its parameters.

    `accurate` takes the reference's own place when rounding noise is measured; with None, no noise is. `also` is a
    second way that is accurate too, and one under any other precision level is a way which that level admits. Where a
    formula is costly, `sample` names sizes whose positions are independent, as a case group's does.
    """
    Precision.of(["accurate", *by_level])  # which refuses a misspelt level

    def attach(reference: F) -> F:
        setattr(reference, _FORMULAS, by_level | {"also": also})
        setattr(reference, _SAMPLE, sample or {})
        return reference

    return attach


def formulas_of(reference: Formula) -> dict[str, Formula]:
    by_level = {"accurate": reference, **getattr(reference, _FORMULAS, {})}
    return {level: formula for level, formula in by_level.items() if formula}


def sample_of(reference: Formula) -> dict[str, int]:
    return dict(getattr(reference, _SAMPLE, {}))


def run_traced(
    formula: Formula, inputs: Sequence[Array | None], keywords: Mapping[str, Any], arithmetic: Arithmetic
) -> Any:
    """What the formula returns, still traced."""

    def traced(x: Array) -> Traced:
        is_packed = x.dtype.kind in "iu" and (x.itemsize == 1 or x.dtype == np.uint32)
        return Traced(x, arithmetic, is_decoded=is_packed, is_data=is_packed or is_float(x.dtype))

    return Namespace(arithmetic).stand_in(formula)(*(x if x is None else traced(x) for x in inputs), **keywords)

"""What a spec's reference function gives, and how it is called."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opgauge.dtypes import DTYPES, Array, is_float, working_format
from opgauge.spec.functions import Function, parameters_of
from opgauge.spec.model import Attributes, Inputs, Layout, Operation, layouts_of


@dataclass(frozen=True)
class Reference:
    """One output of a reference function, with what its tolerance needs. A plain array stands for `value`."""

    value: Array
    slack: Array | float | None = None  # the worst error of a correct kernel, in units of the roundoff u
    residual: Array | None = None  # what float64 couldn't hold of the exact value
    low: Array | None = None  # for the `interval` rule: the ends of what is allowed
    high: Array | None = None
    alternative: Array | None = None  # another value that is right, where a definition leaves the choice
    context: Mapping[str, Array] = field(default_factory=dict)  # for the `check` function


def widen(inputs: Inputs) -> list[Array | None]:
    """Floats as float64, so that no reference is narrow by accident; all read-only, since kernels get them next."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        widened = [a if a is None else a.astype(np.float64) if is_float(a.dtype) else a.view() for a in inputs]
    for array in widened:
        if array is not None:
            array.flags.writeable = False
    return widened


def evaluate_reference(op: Operation, inputs: Inputs, attributes: Attributes) -> list[Reference]:
    """Run the operation's reference on a valid call."""
    call = _Call(op, inputs, attributes)
    return call(call.inputs)


def evaluate_in_float32(op: Operation, inputs: Inputs, attributes: Attributes) -> list[Reference]:
    """The reference's own formula in a kernel's precision."""
    call = _Call(op, inputs, attributes)
    return call([a.astype(np.float32) if a is not None and is_float(a.dtype) and a.itemsize < 8 else a for a in inputs])


def evaluate_with_slack(
    op: Operation, inputs: Inputs, attributes: Attributes, elementwise: bool = False
) -> list[Reference]:
    """The same, with a measured slack wherever the tolerance needs one that the reference didn't give.

    That takes far fewer evaluations for an operation that is known to be `elementwise`.
    """
    call = _Call(op, inputs, attributes)
    references = call(call.inputs)
    lacking = [
        "slack" in output.tolerance.constants and reference.slack is None
        for output, reference in zip(op.outputs, references, strict=True)
    ]
    if not any(lacking):
        return references
    slacks = _measure_slack(call, [reference.value for reference in references], elementwise)
    return [replace(r, slack=s) if lacks else r for r, s, lacks in zip(references, slacks, lacking, strict=True)]


def as_references(function: Function, result: Any, op: Operation, layouts: Sequence[Layout]) -> list[Reference]:
    """Check what a spec's function returned against the spec's outputs."""
    items = result if isinstance(result, tuple) or (isinstance(result, list) and len(layouts) > 1) else [result]
    if len(items) != len(layouts):
        raise function.place.error(f"{function} returned {len(items)} values for {len(layouts)} outputs")
    references = []
    for item, output, layout in zip(items, op.outputs, layouts, strict=True):
        reference = item if isinstance(item, Reference) else Reference(item)
        value = np.asarray(reference.value)
        if value.dtype.kind not in "biuf" and not is_float(value.dtype):
            raise function.place.error(f"{function} returned {type(item).__name__} for {output.name}, not numbers")
        if value.shape != layout.shape:
            raise function.place.error(
                f"{function} gave {output.name} the shape {list(value.shape)}; the spec says {list(layout.shape)}"
            )
        if output.tolerance.interval and (reference.low is None or reference.high is None):
            raise function.place.error(f"{function} must give {output.name} a low and a high for its interval")
        for name in ("slack", "residual", "low", "high", "alternative"):
            shape = np.shape(getattr(reference, name))
            if len(shape) > value.ndim or any(
                a not in (1, b) for a, b in zip(shape[::-1], value.shape[::-1], strict=False)
            ):
                raise function.place.error(f"{function} gave {output.name} a {name} of shape {list(shape)}")
        references.append(reference if value is reference.value else replace(reference, value=value))
    return references


class _Call:
    def __init__(self, op: Operation, inputs: Inputs, attributes: Attributes) -> None:
        scope = op.bind(layouts_of(inputs), attributes)
        self.op, self.inputs, self.layouts = op, widen(inputs), op.output_layouts(scope)
        self.keywords = dict(attributes)
        function = op.reference.load()
        if "dtype" in parameters_of(function) and not isinstance(function, np.ufunc):  # whose own means precision
            self.keywords.setdefault("dtype", DTYPES[op.case_dtype(scope)])

    def __call__(self, inputs: Inputs) -> list[Reference]:
        with np.errstate(all="ignore"):
            result = self.op.reference(*inputs, **self.keywords)
        return as_references(self.op.reference, result, self.op, self.layouts)


def _measure_slack(call: _Call, values: Sequence[Array], elementwise: bool) -> list[Array]:
    """(fan-in + 8)·(|value| + sensitivity): a default for an operation with no derived bound.

    A backward-stable kernel gives the exact result for inputs that are each off by at most one rounding for
    every term that meets in an output (the fan-in), plus a few. The sensitivity is the largest response to
    relative changes of the inputs, in several patterns of signs. This is an estimate, not a proof.
    """
    step = 2.0**-30  # small enough to stay linear, and far above the reference's own rounding
    rng = np.random.default_rng(0)
    floats = [i for i, a in enumerate(call.inputs) if a is not None and a.dtype == np.float64 and a.size]
    values = [value.astype(np.float64) for value in values]

    def changes(changed: Mapping[int, Array]) -> list[Array]:
        results = call([changed.get(i, array) for i, array in enumerate(call.inputs)])
        gaps = [np.abs(result.value - value) for result, value in zip(results, values, strict=True)]
        return [np.where(np.isfinite(gap), gap, 0) for gap in gaps]

    sensitivities, fan_ins = [np.zeros(value.shape) for value in values], [1.0] * len(values)
    arrays: dict[int, Array] = {i: np.asarray(call.inputs[i]) for i in floats}
    with np.errstate(all="ignore"):
        if elementwise:  # each element meets only two changes: towards 0, and away
            patterns = [{i: a - step * np.abs(a)} for i, a in arrays.items()]
        else:
            patterns = [
                {i: a * (1 + step * rng.choice([-1.0, 1.0], a.shape)) for i, a in arrays.items()} for _ in range(6)
            ]
        patterns += [{i: a + step * np.abs(a)} for i, a in arrays.items()]  # Σ|x| for a sum
        for pattern in patterns:
            sensitivities = [np.maximum(s, gap / step) for s, gap in zip(sensitivities, changes(pattern), strict=True)]
        for i, array in () if elementwise else arrays.items():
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

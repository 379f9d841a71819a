"""What a spec's reference function gives, and how it is called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opgauge.dtypes import DTYPES, Array, is_float
from opgauge.rounding.levels import ACCURATE, Precision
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
    ignored: Array | None = None  # true at the positions that may hold anything
    context: Mapping[str, Array] = field(default_factory=dict)  # for the `check` function
    leeway: Array | None = None  # an error that the definition itself allows, so that no noise takes its place
    # From a check: what the kernel's codes stand for. These values are judged in their place, from `low` to `high`.
    decoded: Array | None = None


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
    call = ReferenceCall(op, inputs, attributes)
    return call.evaluate(call.inputs)


def evaluate_in_float32(op: Operation, inputs: Inputs, attributes: Attributes) -> list[Reference]:
    """The reference's own formula in a kernel's precision."""
    narrow = [a.astype(np.float32) if a is not None and is_float(a.dtype) and a.itemsize < 8 else a for a in inputs]
    return ReferenceCall(op, inputs, attributes).evaluate(narrow)


def as_outputs(result: Any, count: int) -> Sequence[Any]:
    """What a function returned, as one item for each output."""
    return result if isinstance(result, tuple) or (isinstance(result, list) and count > 1) else [result]


def as_references(function: Function, result: Any, op: Operation, layouts: Sequence[Layout]) -> list[Reference]:
    """Check what a spec's function returned against the spec's outputs."""
    items = as_outputs(result, len(layouts))
    if len(items) != len(layouts):
        raise function.place.error(f"{function} returned {len(items)} values for {len(layouts)} outputs")
    references = []
    for item, output, layout in zip(items, op.outputs, layouts, strict=True):
        reference = item if isinstance(item, Reference) else Reference(item)
        value = np.asarray(reference.value)
        if value.dtype.kind not in "biuf" and not is_float(value.dtype):
            raise function.place.error(f"{function} returned {type(item).__name__} for {output.name}, not numbers")
        is_decoded = reference.decoded is not None
        wanted = layout.shape if reference.decoded is None else np.shape(reference.decoded)
        if value.shape != wanted:
            source = "its decoded values have" if is_decoded else "the spec says"
            raise function.place.error(
                f"{function} gave {output.name} the shape {list(value.shape)}; {source} {list(wanted)}"
            )
        if (output.tolerance.interval or is_decoded) and (reference.low is None or reference.high is None):
            raise function.place.error(f"{function} must give {output.name} a low and a high for its interval")
        for name in ("slack", "residual", "low", "high", "alternative", "ignored", "leeway"):
            shape = np.shape(getattr(reference, name))
            if len(shape) > value.ndim or any(
                a not in (1, b) for a, b in zip(shape[::-1], value.shape[::-1], strict=False)
            ):
                raise function.place.error(f"{function} gave {output.name} a {name} of shape {list(shape)}")
        # Either would turn the bound inside out, and then anything would lie within it.
        for name in ("slack", "leeway"):
            if (part := getattr(reference, name)) is not None and np.any(np.less(part, 0)):
                raise function.place.error(f"{function} gave {output.name} a negative {name}; is an abs() missing?")
        if reference.low is not None and reference.high is not None and np.any(reference.low > reference.high):
            raise function.place.error(f"{function} gave {output.name} a low that is above its high")
        references.append(reference if value is reference.value else replace(reference, value=value))
    return references


class ReferenceCall:
    """The arguments of one call, as a spec's functions get them."""

    def __init__(self, op: Operation, inputs: Inputs, attributes: Attributes, precision: Precision = ACCURATE) -> None:
        self.op = op
        self.given = inputs
        self.inputs = widen(inputs)
        self.attributes = attributes
        self.precision = precision
        self.scope = op.bind(layouts_of(inputs), attributes)
        self.layouts = op.output_layouts(self.scope)

    def keywords_for(self, function: Callable[..., Any], precision: Precision | None = None) -> dict[str, Any]:
        """The attributes, and the case's dtype and the kernel's precision for a function that asks for them."""
        offered = {"dtype": DTYPES[self.op.case_dtype(self.scope)], "precision": precision or self.precision}
        wanted = () if isinstance(function, np.ufunc) else parameters_of(function)  # a ufunc's dtype is another thing
        return {name: value for name, value in offered.items() if name in wanted} | dict(self.attributes)

    def evaluate(self, inputs: Inputs) -> list[Reference]:
        reference = self.op.reference
        with np.errstate(all="ignore"):
            return as_references(
                reference, reference(*inputs, **self.keywords_for(reference.load())), self.op, self.layouts
            )

"""Kernels made from any spec's reference: wrong ones with one fault each, and a few right ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from opgauge.cases.expand import cases_of
from opgauge.dtypes import FLOATS, Array, is_float, round_to
from opgauge.judge.reference import evaluate_in_float32, evaluate_reference
from opgauge.spec.model import Attributes, Dims, Inputs, Operation, Tensor, layouts_of


@dataclass(frozen=True)
class Call:
    op: Operation
    inputs: Inputs
    attributes: Attributes
    out: Sequence[Array]
    memory: dict[Any, Any] = field(default_factory=dict)  # lasts as long as the worker

    def values(self) -> list[Array]:
        self.op.validate(self.inputs, self.attributes)
        return [reference.value for reference in evaluate_reference(self.op, self.inputs, self.attributes)]

    def right(self) -> list[Array]:
        return self.rounded(self.values())

    def rounded(self, values: Sequence[Array]) -> list[Array]:
        return [np.array(round_to(value, array.dtype)) for value, array in zip(values, self.out, strict=True)]

    def on(self, change: Callable[[Tensor, Array], Array]) -> "Call":
        """The same call on changed copies of the inputs."""
        named = zip(self.op.inputs, self.inputs, strict=True)
        return replace(self, inputs=[a if a is None else np.asarray(change(t, a.copy())) for t, a in named])

    def size(self, name: str) -> int:
        size = self.op.bind(layouts_of(self.inputs), self.attributes).get(name, 0)
        return int(math.prod(size) if isinstance(size, tuple) else size)


@dataclass(frozen=True)
class Mutant:
    name: str
    behave: Callable[[Call], Sequence[Array]]
    advice: str  # what the spec lacks, if it misjudges this one
    is_right: bool = False


def mutants_of(op: Operation) -> Iterator[Mutant]:
    """Only those whose fault can occur in this operation."""
    yield Mutant("rounded_once", _into_out, "the tolerance is tighter than one rounding", is_right=True)
    yield from _of_outputs(op)
    yield from _of_sizes(op)
    yield from _of_parameters(op)
    yield from _of_behaviour(op)
    if floats := {dtype for tensor in op.inputs for dtype in op.dtypes_of(tensor) if dtype in FLOATS}:
        yield Mutant("float32_arithmetic", _in_float32, "the tolerance is too tight for float32", is_right=True)
        yield Mutant("nan_lost", _nan_lost, "add the family one_nan")
        yield Mutant("zero_is_nan", _zero_is_nan, "add the family hard_data")
        yield Mutant("tiny_is_zero", _tiny_is_zero, "add the family hard_data, and avoid atol")
    if floats & {"float32", "float64"}:
        yield Mutant("narrow_arithmetic", partial(_narrow, 0), "tighten the tolerance")
        yield Mutant("narrow_when_large", partial(_narrow, 4096), "add a long case, with a gate on SNR")


def _of_outputs(op: Operation) -> Iterator[Mutant]:
    for i, output in enumerate(op.outputs):
        changes: dict[str, Callable[[Array, Array], Array]] = {"zeros": lambda value, got: np.zeros_like(got)}
        if output.shape:
            changes["shifted"] = lambda value, got: np.roll(got, 1)
        if not output.tolerance.constants:
            changes["off_by_one"] = lambda value, got: _flip_bits(got, 1)
        elif {"float16", "bfloat16"} & {*op.dtypes_of(output)}:
            changes["truncated"] = _truncated
        elif {*op.dtypes_of(output)} <= {*FLOATS}:
            changes["truncated"] = lambda value, got: _keep_bits(got, 12, nearest=False)
        for name, change in changes.items():
            yield Mutant(f"{output.name}_{name}", partial(_change_output, i, change), "tighten the tolerance")


def _of_sizes(op: Operation) -> Iterator[Mutant]:
    entries = [entry for tensor in op.inputs for entry in tensor.shape]
    for name in dict.fromkeys(entry.name if isinstance(entry, Dims) else entry.text for entry in entries):
        if name.isidentifier() and name not in op.attributes:
            tails, thresholds = (f"add the family {family} along {name}" for family in ("tails", "thresholds"))
            yield Mutant(f"{name}_tail_dropped", partial(_tail_dropped, name), tails)
            yield Mutant(f"{name}_index_shifted", partial(_index_shifted, name), tails)
            yield Mutant(f"{name}_multiple_of_64", partial(_wrong_when, name, lambda n: n and n % 64 == 0), tails)
            for limit in (1024, 65536):
                yield Mutant(f"{name}_past_{limit}", partial(_wrong_when, name, limit.__lt__), thresholds)


def _of_parameters(op: Operation) -> Iterator[Mutant]:
    advice = "give it `vary` values that change the result, and add the family each_parameter"
    for name, attribute in op.attributes.items():
        usual = next((case.attributes[name] for case in cases_of(op) if name in case.attributes), attribute.default)
        if usual is not None and (len(attribute.values) != 1 or any(name in r.when.names for r in op.refusals)):
            yield Mutant(f"{name}_ignored", partial(_attribute_ignored, name, usual), advice)
    if any(attribute.vary or len(attribute.values) > 1 for attribute in op.attributes.values()):
        yield Mutant("attributes_cached", _attributes_cached, advice)
    for i, tensor in enumerate(op.inputs):
        if tensor.optional:
            yield Mutant(f"{tensor.name}_ignored", partial(_input_ignored, i), "add a case where it matters")
            yield Mutant(f"{tensor.name}_required", partial(_input_required, i), "add the family each_parameter")
    for rule in op.refusals:
        if rule.examples and rule.verdict == "invalid":
            yield Mutant(f"{rule.name}_accepted", partial(_accepts, rule.name), "add a `try` that breaks only it")


def _of_behaviour(op: Operation) -> Iterator[Mutant]:
    advice = "add a case with random data"
    yield Mutant("result_cached", _result_cached, advice)
    yield Mutant("last_unwritten", _last_unwritten, advice)
    yield Mutant("overrun", _overrun, advice)
    yield Mutant("input_changed", _input_changed, advice)
    if any(isinstance(entry, Dims) or entry.text.isidentifier() for tensor in op.inputs for entry in tensor.shape):
        yield Mutant("empty_fails", _empty_fails, "add the family empty")
    if any(tensor.strided for tensor in op.inputs):
        yield Mutant("strides_ignored", _strides_ignored, "add the family strides")


def _into_out(call: Call) -> Sequence[Array]:
    for array, value in zip(call.out, call.right(), strict=True):
        array[...] = value
    return call.out


def _in_float32(call: Call) -> Sequence[Array]:
    call.op.validate(call.inputs, call.attributes)
    return call.rounded([reference.value for reference in evaluate_in_float32(call.op, call.inputs, call.attributes)])


def _flip_bits(array: Array, bits: int) -> Array:
    return np.asarray(array.view(f"u{array.itemsize}") ^ bits).view(array.dtype)


def _spoil(outputs: list[Array]) -> list[Array]:
    """One element, the last, is far off."""
    last = outputs[0].reshape(-1)[-1:]
    last[...] = (
        2 * last + np.copysign(1, last) if is_float(last.dtype) else _flip_bits(last, 1 if last.dtype == bool else 4)
    )
    return outputs


def _keep_bits(array: Array, significant: int, nearest: bool) -> Array:
    fraction, exponent = np.frexp(array.astype(np.float64))
    scaled = np.ldexp(fraction, significant)
    return round_to(np.ldexp(np.rint(scaled) if nearest else np.trunc(scaled), exponent - significant), array.dtype)


def _truncated(value: Array, got: Array) -> Array:
    bits = got.view(f"u{got.itemsize}")
    return np.asarray(bits - (np.abs(got.astype(np.float64)) > np.abs(value))).view(got.dtype)


def _change_output(index: int, change: Callable[[Array, Array], Array], call: Call) -> Sequence[Array]:
    outputs = call.rounded(values := call.values())
    outputs[index] = np.asarray(change(values[index], outputs[index]))
    return outputs


def _nan_lost(call: Call) -> Sequence[Array]:
    return call.on(lambda tensor, a: np.where(a != a, np.zeros_like(a), a)).right()


def _zero_is_nan(call: Call) -> Sequence[Array]:
    has_zeros = any(a is not None and is_float(a.dtype) and 4 * np.count_nonzero(a == 0) > a.size for a in call.inputs)
    return _spoil(call.right()) if has_zeros else call.right()


def _tiny_is_zero(call: Call) -> Sequence[Array]:
    def flush(tensor: Tensor, a: Array) -> Array:
        return np.where(np.abs(a) < 1e-9, np.zeros_like(a), a) if is_float(a.dtype) else a

    return call.on(flush).right()


def _narrow(least: int, call: Call) -> Sequence[Array]:
    """float32 as TF32, and float64 as float32."""

    def narrow(tensor: Tensor, a: Array) -> Array:
        return _keep_bits(a, 11 if a.itemsize == 4 else 24, nearest=True) if is_float(a.dtype) else a

    is_large = any(a is not None and max(a.shape, default=0) >= least for a in call.inputs)
    return (call.on(narrow) if is_large else call).right()


def _along(name: str, positions: Callable[[int], Array], tensor: Tensor, array: Array) -> Array:
    axes = [axis for axis, own in enumerate(tensor.axis_names(array.ndim)) if own.partition("[")[0] == name]
    return array.take(positions(array.shape[axes[-1]]), axes[-1]) if axes else array


def _tail_dropped(name: str, call: Call) -> Sequence[Array]:
    """What follows the last whole 16 is never loaded, and the register still holds what came before."""
    return call.on(partial(_along, name, lambda n: np.arange(n) - 16 * (np.arange(n) >= (n - n % 16 or n)))).right()


def _index_shifted(name: str, call: Call) -> Sequence[Array]:
    return call.on(partial(_along, name, lambda n: np.minimum(np.arange(n) + 1, n - 1))).right()


def _wrong_when(name: str, applies: Callable[[int], Any], call: Call) -> Sequence[Array]:
    return _spoil(call.right()) if applies(call.size(name)) else call.right()


def _attribute_ignored(name: str, usual: Any, call: Call) -> Sequence[Array]:
    return replace(call, attributes=call.op.complete({**call.attributes, name: usual})).right()


def _attributes_cached(call: Call) -> Sequence[Array]:
    call.op.validate(call.inputs, call.attributes)
    return replace(call, attributes=call.memory.setdefault(tuple(layouts_of(call.inputs)), call.attributes)).right()


def _input_ignored(index: int, call: Call) -> Sequence[Array]:
    return replace(call, inputs=[None if i == index else array for i, array in enumerate(call.inputs)]).right()


def _input_required(index: int, call: Call) -> Sequence[Array]:
    return _spoil(call.right()) if call.inputs[index] is None else call.right()


def _accepts(rule: str, call: Call) -> Sequence[Array]:
    broken = call.op.refusals_of(call.op.bind(layouts_of(call.inputs), call.attributes))
    return call.out if [refusal.name for refusal in broken] == [rule] else call.right()


def _result_cached(call: Call) -> Sequence[Array]:
    key = (tuple(layouts_of(call.inputs)), repr(call.attributes))
    return [array.copy() for array in call.memory.setdefault(key, call.right())]


def _last_unwritten(call: Call) -> Sequence[Array]:
    before = call.out[0].flat[-1:] if call.out[0].size else None
    _into_out(call)
    if before is not None:
        call.out[0].flat[-1:] = before
    return call.out


def _overrun(call: Call) -> Sequence[Array]:
    if (first := _into_out(call)[0]).size and first.flags.c_contiguous:
        np.lib.stride_tricks.as_strided(first.reshape(-1).view(np.uint8), (first.nbytes + 1,))[-1] = 0
    return call.out


def _input_changed(call: Call) -> Sequence[Array]:
    outputs = call.right()
    for array in call.inputs:
        if array is not None:
            array[...] = 0
    return outputs


def _empty_fails(call: Call) -> Sequence[Array]:
    outputs = call.right()
    if any(array is not None and not array.size for array in call.inputs):
        raise IndexError("no first element")
    return outputs


def _strides_ignored(call: Call) -> Sequence[Array]:
    def as_dense(array: Array) -> Array:
        return np.lib.stride_tricks.as_strided(array, strides=np.empty(array.shape, array.dtype).strides)

    return replace(call, inputs=[a if a is None else as_dense(a) for a in call.inputs]).right()

"""Kernels made from any spec's reference: wrong ones with one fault each, and a few right ones."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from opgauge.cases.automatic.classes import TILE, Limits
from opgauge.cases.automatic.coverage import coverage
from opgauge.cases.automatic.crossing import Combination, combinations, describe, is_entered
from opgauge.cases.automatic.study import Axis, name_dtypes, pick
from opgauge.cases.case import Case
from opgauge.cases.expand import cases_of, own_cases_of, study_of
from opgauge.dtypes import FLOATS, Array, is_float, round_to
from opgauge.judge.reference import evaluate_in_float32, evaluate_reference
from opgauge.spec.grammar import Scope
from opgauge.spec.model import Attributes, Dims, Inputs, Operation, Tensor, layouts_of

_COMBINATIONS = 3  # mutants for combinations of classes that cases enter, and as many for holes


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
        return [np.array(round_to(v, array.dtype), order="C") for v, array in zip(values, self.out, strict=True)]

    def on(self, change: Callable[[Tensor, Array], Array]) -> "Call":
        """The same call on changed copies of the inputs."""
        named = zip(self.op.inputs, self.inputs, strict=True)
        return replace(self, inputs=[a if a is None else np.asarray(change(t, a.copy())) for t, a in named])


@dataclass(frozen=True)
class Mutant:
    name: str
    behave: Callable[[Call], Sequence[Array]]
    advice: str  # what the spec lacks, if it misjudges this one
    is_right: bool = False
    shows_in: Callable[[Case], bool] | None = None  # the only cases in which it is wrong, where that is known


@functools.lru_cache(maxsize=256)
def mutants_of(op: Operation) -> list[Mutant]:
    """Only those whose fault can occur in this operation."""
    return [*_general(op), *_of_classes(op)]


def mutant_named(op: Operation, name: str) -> Mutant:
    """Quicker than a search of `mutants_of`, which looks through all cases for holes."""

    def on_any_combination() -> Iterator[Mutant]:
        for dtypes, combination in itertools.product(study_of(op).forms[0].templates, combinations(_axes(op))):
            yield _on_combination(op, dtypes, combination)

    return next(mutant for mutant in itertools.chain(_general(op), on_any_combination()) if mutant.name == name)


def _general(op: Operation) -> Iterator[Mutant]:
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
        size = op.sizes.get(name)
        if not name.isidentifier() or (name in op.attributes and not size) or (size and (size.value or size.one_of)):
            continue
        limits = Axis(name, name, declared=size).widest
        is_bounded = bool(size and size.max and size.max.names)  # by another size, so that no number is known
        tails, thresholds = (f"add the family {family} along {name}" for family in ("tails", "thresholds"))
        if name not in op.attributes:
            if limits.high > 16 + limits.step and limits.step % 16 and not (size and size.tied_to):
                yield Mutant(f"{name}_tail_dropped", partial(_tail_dropped, name), tails)
            if limits.high > 1:
                yield Mutant(f"{name}_index_shifted", partial(_index_shifted, name), tails)
        if limits.high >= math.lcm(TILE, limits.step) and not is_bounded and not (size and size.tied_to):
            yield _on_size(op, f"{name}_multiple_of_64", name, lambda n: n > 0 and n % 64 == 0, tails)
        for limit in (1024, 65536):
            if limits.high >= limits.at_least(limit + 1) and not is_bounded:
                advice = f"{thresholds}, or declare its `max`"
                yield _on_size(op, f"{name}_past_{limit}", name, limit.__lt__, advice)


def _on_size(op: Operation, title: str, name: str, applies: Callable[[int], bool], advice: str) -> Mutant:
    def is_wrong(scope: Scope) -> bool:
        size = scope.get(name, 0)
        return applies(int(math.prod(size) if isinstance(size, tuple) else size))

    return _wrong_only_when(op, title, is_wrong, advice)


def _of_classes(op: Operation) -> Iterator[Mutant]:
    """A few that are each wrong on one combination of classes in one dtype. If any combination is a hole, some are."""
    if not (study := study_of(op)).forms:
        return
    found = coverage(study, _axes(op), [case for case in cases_of(op) if case.suite == "default"])
    holes = [(study.dtypes_of(hole.case), hole.combination) for hole in found.holes if study.admits(hole.case)]
    for options in filter(None, (found.entered, holes)):
        for dtypes, combination in dict.fromkeys(pick(options, op.name, i) for i in range(_COMBINATIONS)):
            yield _on_combination(op, dtypes, combination)


def _axes(op: Operation) -> list[Axis]:
    """Every size may be anything, whatever the cases give it, unless the spec declares its limits or waives that."""
    section = op.document.mapping().get("unaudited")
    waived = section.mapping() if section else {}
    axes = study_of(op).forms[0].axes
    axes = [axis if f"{axis.key}_past_1024" in waived else replace(axis, shown=Limits()) for axis in axes]
    return [axis for axis in axes if not axis.is_held]


def _on_combination(op: Operation, dtypes: str, combination: Combination) -> Mutant:
    def is_wrong(scope: Scope) -> bool:
        return name_dtypes(op, scope) == dtypes and is_entered(combination, scope)

    sizes = " and ".join(axis.label for axis, _ in combination)
    title = re.sub(r"\W", "_", f"{describe(combination)}_{dtypes}")
    advice = f"no case has these classes together; add the family tails along {sizes}, or declare their limits"
    return _wrong_only_when(op, title, is_wrong, advice)


def _wrong_only_when(op: Operation, title: str, is_wrong: Callable[[Scope], bool], advice: str) -> Mutant:
    def behave(call: Call) -> Sequence[Array]:
        return _spoil(call) if is_wrong(op.bind(layouts_of(call.inputs), call.attributes)) else call.right()

    return Mutant(title, behave, advice, shows_in=lambda case: not case.refused and is_wrong(case.scope(op)))


def _of_parameters(op: Operation) -> Iterator[Mutant]:
    advice = "give it `vary` values that change the result, and add the family each_parameter"
    cases = own_cases_of(op, frozenset())
    # The arrays that a kernel gets already say what these attributes say.
    implied = {output.dtype for output in op.outputs} | {str(tensor.blocks) for tensor in op.inputs}
    attributes = {name: attribute for name, attribute in op.attributes.items() if name not in implied}
    for name, attribute in attributes.items():
        usual = next((case.attributes[name] for case in cases if name in case.attributes), attribute.default)
        if usual is not None and (len(attribute.values) != 1 or any(name in r.when.names for r in op.refusals)):
            yield Mutant(f"{name}_ignored", partial(_attribute_ignored, name, usual), advice)
    if any(attribute.vary or len(attribute.values) > 1 for attribute in attributes.values()):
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


def _spoil(call: Call) -> list[Array]:
    """One element, the last, is far off. Where a check leaves the choice of codes to the kernel, a whole row is."""
    outputs = call.right()
    if call.op.outputs[0].tolerance.check and outputs[0].dtype == np.uint8:
        np.atleast_2d(outputs[0])[..., -1:, :] ^= 0x55
        return outputs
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
    return _spoil(call) if has_zeros else call.right()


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


def _attribute_ignored(name: str, usual: Any, call: Call) -> Sequence[Array]:
    return replace(call, attributes=call.op.complete({**call.attributes, name: usual})).right()


def _attributes_cached(call: Call) -> Sequence[Array]:
    call.op.validate(call.inputs, call.attributes)
    return replace(call, attributes=call.memory.setdefault(tuple(layouts_of(call.inputs)), call.attributes)).right()


def _input_ignored(index: int, call: Call) -> Sequence[Array]:
    return replace(call, inputs=[None if i == index else array for i, array in enumerate(call.inputs)]).right()


def _input_required(index: int, call: Call) -> Sequence[Array]:
    return _spoil(call) if call.inputs[index] is None else call.right()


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

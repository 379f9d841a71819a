"""The functions that a check's spec names: its reference, its distributions, its generator and its check."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opgauge.checking.call import ExampleCall
from opgauge.checking.data import is_discrete, redrawn, resized
from opgauge.dtypes import Array, DType, Shape, is_float, ulp, working_format
from opgauge.judge.reference import Reference
from opgauge.rounding.arithmetic import Arithmetic, U
from opgauge.rounding.formula import formulas
from opgauge.rounding.levels import Precision
from opgauge.rounding.noise import STAGES, gain_of
from opgauge.rounding.traced import Traced

FUNCTIONS = ("reference", "example", "masked", "related", "choices")
LARGE_CALL = 3 << 18  # elements in a call for which one noisy run may stand for all
_FEW_RUNS_MARGIN = 4
_FLOAT64_NOISE = 2.0**-47  # 64 roundings, as a share of the largest output


class Definition:
    def __init__(self, call: ExampleCall) -> None:
        self.call = call
        self.reference = formulas(accurate=self._formula)(functools.partial(self._truth))

    def example(self, rng: np.random.Generator, shape: Shape, dtype: DType, *, position: float) -> Array:
        """The example's own values."""
        return resized(self.call.slots[int(position)].example, shape)

    def masked(self, rng: np.random.Generator, shape: Shape, dtype: DType, *, share: float) -> Array:
        """Gaussian rows that start with −inf, for a `share` of their length."""
        values = np.asarray(rng.standard_normal(shape))
        if shape:
            values[..., : min(int(share * shape[-1]) + 1, shape[-1] - 1)] = -np.inf
        return values

    def related(self, rng: np.random.Generator, **scope: Any) -> dict[str, Array]:
        """New indices, counts and masks, for each input that has a rule."""
        made = {}
        for slot in self.call.slots:
            if (rule := scope.get(f"{slot.name}_rule")) is None:
                continue
            made[slot.name] = drawn = scope[slot.name]
            if scope["discrete"] == "drawn" and is_discrete(slot.example):
                kind, _, size = str(rule).removeprefix("any").partition(" of ")
                was = int(scope.get(f"{slot.name}_was", 0))
                made[slot.name] = redrawn(rng, slot.example, drawn.shape, kind, scope.get(size, 0), was)
        return made

    def choices(
        self,
        got: Sequence[Array],
        expected: Sequence[Reference],
        /,
        *inputs: Array,
        precision: Precision,
        **given: float,
    ) -> tuple[Reference, ...]:
        """References that fit what rounding left the kernel free to choose."""
        runs = _Runs(self._noisy_runs(inputs, given, precision))
        is_large = sum(array.size for array in (*inputs, *got)) + self.call.kept_elements > LARGE_CALL
        fitted = []
        for i, (output, reference) in enumerate(zip(got, expected, strict=True)):
            if not is_float(output.dtype):
                reference = _with_near_ties(output, reference, (outputs[i] for outputs in runs))
            elif output.ndim and (np.isneginf(output) != np.isneginf(reference.value)).any():
                reference = _with_open_mask(output, reference, (outputs[i] for outputs in runs))
            elif is_large and output.size and output.dtype != np.float64:
                reference = _with_rough_bound(output, reference, next(iter(runs))[i])
            fitted.append(reference)
        return tuple(fitted)

    def _narrow(self, inputs: Sequence[Array]) -> list[Array]:
        """PyTorch takes each input in its own dtype. That loses nothing, since it was widened from that."""
        if not self.call.library.device:
            return list(inputs)
        return [x.astype(slot.example.dtype, copy=False) for x, slot in zip(inputs, self.call.slots, strict=True)]

    def _truth(self, /, *inputs: Array, **attributes: float) -> tuple[Reference, ...]:
        values = self.call.in_float64(self._narrow(inputs), attributes)
        first = next((i for i, x in enumerate(inputs) if x.dtype == np.float64), None)
        if first is None or np.isfinite(inputs[first]).all() or not np.isfinite(self.call.examples[first]).all():
            return tuple(map(Reference, values))
        if not np.isnan(inputs[first]).any():  # Right kernels make a NaN of an infinite sum, by compensating it.
            return tuple(Reference(value, ignored=np.isinf(value)) for value in values)
        open_places = self._open_to_nan(inputs, first, attributes, values)
        pairs = zip(values, open_places, strict=True)
        return tuple(Reference(value, ignored=ignored, alternative=np.array(np.nan)) for value, ignored in pairs)

    def _open_to_nan(
        self, inputs: Sequence[Array], holder: int, attributes: Mapping[str, float], values: Sequence[Array]
    ) -> Iterator[Array]:
        """A NaN must reach the outputs that depend on it whatever its value. Those that never do are right or NaN.

        The rest is open, since a maximum may drop a NaN, and a kernel may leave out or add a product with 0.
        """
        x = inputs[holder]
        far = 2 * np.abs(x).max(initial=0.5, where=np.isfinite(x))
        tries = []
        for stand_in in (far, 2 * far, -far, -2 * far, far / 512, far / 256):
            changed = [*inputs[:holder], np.where(np.isnan(x), stand_in, x), *inputs[holder + 1 :]]
            tries.append(self.call.in_float64(self._narrow(changed), attributes))
        for value, seen in zip(values, map(np.stack, zip(*tries, strict=True)), strict=True):
            # In a Fourier transform every input changes the last bits of every output, which is no dependence.
            rounding = (
                _FLOAT64_NOISE * np.abs(seen).max(initial=0, where=np.isfinite(seen)) if is_float(seen.dtype) else 0
            )
            is_same = np.isclose(seen[0::2], seen[1::2], rtol=0, atol=rounding)
            always = ~is_same.any(0)
            yield np.where(np.isnan(value), ~always, (seen != value).any(0))

    def _formula(self, /, *inputs: Traced, **attributes: float) -> tuple[Traced, ...]:
        arithmetic = inputs[0].arithmetic
        return tuple(Traced(y, arithmetic) for y in self._noisy([x.value for x in inputs], attributes, arithmetic))

    def _noisy(self, inputs: Sequence[Array], attributes: Mapping[str, float], arithmetic: Arithmetic) -> list[Array]:
        arithmetic.is_unspecified = True
        return self.call.in_float64(self._narrow(inputs), attributes, arithmetic)

    def _noisy_runs(
        self, inputs: Sequence[Array], attributes: Mapping[str, float], precision: Precision
    ) -> Iterator[Sequence[Array]]:
        dtypes = [x.dtype for x in self.call.examples if is_float(x.dtype)]
        narrow = next((dtype for dtype in dtypes if dtype.itemsize == 2), None)
        roundoff = 2.0**-50 if all(dtype == np.float64 for dtype in dtypes) else U
        memo: dict[Any, Any] = {}
        for run in range(STAGES[-1]):
            yield self._noisy(inputs, attributes, Arithmetic(precision, roundoff, narrow, run, memo))


class _Runs:
    """Each run is made when some output first needs it."""

    def __init__(self, runs: Iterator[Sequence[Array]]) -> None:
        self._runs = runs

    def __iter__(self) -> Iterator[Sequence[Array]]:
        self._runs, copy = itertools.tee(self._runs)
        return copy


def _with_near_ties(got: Array, reference: Reference, runs: Iterator[Array]) -> Reference:
    """Allow any integer that some noisy run gives. If the runs give three or more, allow others that they missed."""
    value = reference.value
    is_seen = (got == value) | (reference.ignored if reference.ignored is not None else False)
    seen = [value]
    while not is_seen.all() and (run := next(runs, None)) is not None:
        seen.append(run)
        is_seen |= got == run
    if len(seen) == 1:
        return reference
    ordered = np.sort(seen, axis=0)
    is_open = (ordered[1:] != ordered[:-1]).sum(0) >= 2
    # Positions that tie can be anywhere, while rounded numbers lie side by side.
    is_dense = np.ptp(ordered.astype(np.float64), axis=0) < (ordered[1:] != ordered[:-1]).sum(0) + 1
    margin = np.where(is_dense, 1, np.inf)
    is_allowed = is_seen | (is_open & (got >= np.minimum(ordered[0], 0)) & (got >= ordered[0] - margin))
    is_allowed &= is_seen | (got <= ordered[-1] + margin)
    if got.ndim > 1 and not any(_repeats(run).any() for run in seen) and got.dtype.itemsize >= 4:
        is_allowed &= ~_repeats(got) | (got == value)  # A ranking names no position twice.
    return replace(reference, value=np.where(is_allowed, got, value))


def _with_open_mask(got: Array, reference: Reference, runs: Iterator[Array]) -> Reference:
    """A filter of logits leaves −inf for those that it drops. A kernel may differ where ties or rounding decide that.

    The runs miss some of many equal logits, so a logit is open if it lies among those that a run changed in its row.
    """
    value = reference.value
    logits = np.where(np.isneginf(value), got, value)
    is_other = np.isneginf(got) != np.isneginf(value)
    margin = ulp(np.abs(logits), got.dtype)
    is_open = np.zeros(got.shape, bool)
    for run in runs:
        changed = np.where(np.isneginf(run) != np.isneginf(value), np.fmax(run, value), np.nan)
        lowest, highest = (end.reduce(changed, -1, keepdims=True) for end in (np.fmin, np.fmax))
        is_open |= is_other & (logits >= lowest - margin) & (logits <= highest + margin)
    return replace(reference, ignored=is_open if reference.ignored is None else is_open | reference.ignored)


def _repeats(array: Array) -> Array:
    """The elements whose value comes twice in their row."""
    order = array.argsort(-1)
    is_same = np.diff(np.take_along_axis(array, order, -1).astype(np.int64)) == 0
    edge = np.zeros((*array.shape[:-1], 1), bool)
    return np.take_along_axis(
        np.concatenate([edge, is_same], -1) | np.concatenate([is_same, edge], -1), order.argsort(-1), -1
    )


def _with_rough_bound(got: Array, reference: Reference, run: Array) -> Reference:
    """A bound from one noisy run, to save time on a large output: an element's neighbours stand in for more runs.

    It is used only if the output lies within it, and its errors have no common sign. Any other gets all the runs.
    """
    value = np.atleast_1d(reference.value)
    deviation = np.nan_to_num(np.abs(run - value), nan=0, posinf=0)
    sample = slice(None, None, value.size >> 16 | 1)
    share = np.nan_to_num(np.nanmedian(deviation.flat[sample] / np.abs(value.flat[sample])), posinf=0)
    in_row = np.sqrt(np.square(deviation).mean(-1, keepdims=True))
    bound = _FEW_RUNS_MARGIN * (np.maximum(deviation, in_row) + share * np.abs(value))
    error = got.astype(np.float64) - value
    if not (np.abs(error) <= bound + ulp(np.abs(value) + bound, got.dtype) / 2).all():
        return reference
    by_chance = np.linalg.norm(error) / (np.linalg.norm(value) * np.sqrt(value.size) or 1)
    if abs(gain_of(error, value)) > _FEW_RUNS_MARGIN * (abs(gain_of(run - value, value)) + 4 * by_chance):
        return reference
    return replace(reference, slack=bound.reshape(got.shape) / working_format(got.dtype).unit_roundoff)

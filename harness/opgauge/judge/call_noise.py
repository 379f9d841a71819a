"""The rounding noise of one call: that of the working type, and what each precision level adds to it."""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgauge.dtypes import DTYPES, Array, is_float, round_to
from opgauge.judge.reference import Reference, ReferenceCall, as_outputs
from opgauge.rounding.arithmetic import Arithmetic, U
from opgauge.rounding.formula import Formula, formulas_of, run_traced, sample_of
from opgauge.rounding.levels import ACCURATE, Precision
from opgauge.rounding.noise import Noise
from opgauge.rounding.traced import plain
from opgauge.spec.model import Operation

_LONG_SUM = 32  # terms: in a shorter one, the worst case is hardly wider than the noise
# Noise of 2^−53 would be lost in float64, so it is simulated larger and scaled down. The reference has such errors too,
# which doubles them.
_SIMULATED_FLOAT64 = 2.0**-40
_FLOAT64_SCALE = 2 * 2.0**-53 / _SIMULATED_FLOAT64
_without_sums = weakref.WeakKeyDictionary[Operation, set[str]]()  # the attributes under which a formula adds nothing up


class CallNoise:
    """Each measurement is made once, when it is first needed. None means that there is no such noise to be had."""

    def __init__(self, call: ReferenceCall, values: Sequence[Array], sample: Mapping[str, int]) -> None:
        self.call = call
        self.values = values
        self.sample = sample
        self.is_float64 = all(layout.dtype == np.float64 for layout in call.layouts if is_float(layout.dtype))
        self.has_long_sums = False

    @property
    def is_known_without_sums(self) -> bool:
        return repr(self.call.attributes) in _without_sums.get(self.call.op, ())

    def own(self) -> Noise | None:
        """Of the formula in the working type."""
        if not (formula := self._formulas().get("accurate")):
            return None
        runs = self._runs(formula, ACCURATE, _SIMULATED_FLOAT64 if self.is_float64 else U)
        if not (first := next(runs, None)):
            return None
        self.has_long_sums = first[0].longest_sum >= _LONG_SUM
        if not first[0].longest_sum and all(array is None or array.size >= _LONG_SUM for array in self.call.inputs):
            _without_sums.setdefault(self.call.op, set()).add(repr(self.call.attributes))
        scale = _FLOAT64_SCALE if self.is_float64 else 1
        every = itertools.chain([first], runs)
        return Noise([deviation * scale for deviation in deviations] for _, deviations in every)

    def of_long_sums(self) -> Noise | None:
        """The same, where it can tighten a worst-case bound. Outside a sample, its reach is infinite."""
        op, call = self.call.op, self.call
        if self.is_known_without_sums:
            return None
        sample = sample_of(op.reference.load()) | dict(self.sample)
        size, count = next((pair for pair in sample.items() if pair[1] < call.scope.get(pair[0], 0)), ("", 0))
        if not size:
            noise = self.own()
            return noise if self.has_long_sums else None
        positions = np.linspace(0, call.scope[size] - 1, count).astype(int).tolist()
        values = [output.take(value, size, positions) for output, value in zip(op.outputs, self.values, strict=True)]
        part = CallNoise(ReferenceCall(op, op.take(call.given, size, positions), call.attributes), values, self.sample)
        if not (noise := part.of_long_sums()):
            return None
        places = [
            output.take(np.arange(value.size).reshape(value.shape), size, positions)
            for output, value in zip(op.outputs, self.values, strict=True)
        ]
        return noise.spread_out(places, [value.shape for value in self.values])

    def added_by(self, precision: Precision) -> Noise | None:
        """What a level adds: its own roundings in the usual formula, and all of them in the others that it admits."""
        if precision == ACCURATE or self.is_float64:
            return None
        sources: list[Iterator[list[Array]]] = []
        for level, formula in self._formulas().items():
            if level not in precision:
                continue
            runs = self._runs(formula, precision, 0 if level == "accurate" else U)
            if (first := next(runs, None)) and first[0].has_added_noise:
                sources.append(deviations for _, deviations in itertools.chain([first], runs))
            if first and level == "accurate" and "fast" in precision and not first[0].longest_sum:
                sources += map(itertools.repeat, self._by_table())
        if not sources:
            return None
        return Noise((_largest(deviations) for deviations in zip(*sources, strict=False)), self.values)

    def _formulas(self) -> dict[str, Formula]:
        return formulas_of(self.call.op.reference.load())

    def _runs(
        self, formula: Formula, precision: Precision, roundoff: float
    ) -> Iterator[tuple[Arithmetic, list[Array]]]:
        dtypes = (array.dtype for array in self.call.given if array is not None)
        narrow = next((dtype for dtype in dtypes if is_float(dtype) and dtype.itemsize == 2), None)
        memo: dict[Any, Any] = {}
        for run in itertools.count():
            arithmetic = Arithmetic(precision, roundoff, narrow, run, memo)
            try:
                result = run_traced(formula, self.call.inputs, self.call.keywords_for(formula), arithmetic)
                items = as_outputs(result, len(self.values))
                results = [plain(item.value if isinstance(item, Reference) else item) for item in items]
                deviations = self._deviations(results, overflows=arithmetic.half is not None)
            except Exception:  # the reference itself has run, so it is only the tracing that it can't take
                return
            if arithmetic.lost_track:
                return
            yield arithmetic, deviations

    def _deviations(self, results: Sequence[Any], overflows: bool = False) -> list[Array]:
        """Where 16-bit intermediates overflow, the result may be anything. Elsewhere a NaN excuses nothing."""
        deviations = []
        for result, value in zip(results, self.values, strict=True):
            deviation = np.asarray(np.asarray(result, np.float64).reshape(value.shape) - value)
            if not (finite := np.isfinite(deviation)).all():
                deviation = np.where(finite, deviation, np.where(np.isfinite(value) & overflows, np.inf, 0))
            deviations.append(deviation)
        return deviations

    def _by_table(self) -> Iterator[list[Array]]:
        """A function of one number may be looked up in a table of all float16 inputs, as ggml's activations are."""

        def in_float16(array: Array) -> Array:
            return round_to(array, DTYPES["float16"]).astype(np.float64)

        (x, *others), (y, *more) = self.call.inputs, self.values
        if x is not None and x.dtype == np.float64 and x.shape == y.shape and not others and not more:
            held = in_float16(x)
            [entry] = self.call.evaluate([np.where(np.isfinite(held), held, x)])
            # The table's maker had errors of its own, so an entry that is near a tie may be either neighbour.
            error = U * np.nan_to_num(np.abs(entry.value) + (0 if entry.slack is None else entry.slack), posinf=0)
            yield from (self._deviations([in_float16(entry.value + sign * error)]) for sign in (-1, 1))


def _largest(by_formula: Sequence[Sequence[Array]]) -> list[Array]:
    """For each element of each output, the deviation that is farthest from 0."""
    largest = list(by_formula[0])
    for deviations in by_formula[1:]:
        largest = [np.where(np.abs(new) > np.abs(old), new, old) for old, new in zip(largest, deviations, strict=True)]
    return largest

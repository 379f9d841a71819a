"""The rounding noise of one call: that of the working type, and what each precision level adds to it."""

import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgauge.dtypes import DTYPES, Array, is_float, round_to, ulp
from opgauge.judge.reference import Reference, ReferenceCall, as_outputs
from opgauge.rounding.arithmetic import Arithmetic, U
from opgauge.rounding.formula import Formula, formulas_of, run_traced, sample_of
from opgauge.rounding.levels import ACCURATE, Precision
from opgauge.rounding.noise import MARGIN, STAGES, Noise
from opgauge.rounding.traced import plain
from opgauge.spec.functions import describe_exception
from opgauge.spec.model import Operation

_LONG_SUM = 32  # terms: in a shorter one, the worst case is hardly wider than the noise
# Noise of 2^−53 would be lost in float64, so it is simulated larger and scaled down. The reference has such errors too,
# which doubles them.
_SIMULATED_FLOAT64 = 2.0**-40
_FLOAT64_ERROR = 2 * 2.0**-53
# The margin assumes that a result follows its errors in proportion. One that jumps, or follows their square, shows that
# only if the errors themselves are larger. So the last runs have them larger, and are scaled back.
_BOOST = 2
_FLOAT16 = DTYPES["float16"]
_without_sums = weakref.WeakKeyDictionary[Operation, set[str]]()  # the attributes under which a formula adds nothing up


class _Run(NamedTuple):
    arithmetic: Arithmetic
    deviations: list[Array]  # of each output from the reference


class CallNoise:
    """Each measurement is made once, when it is first needed. None means that there is no such noise to be had."""

    def __init__(self, call: ReferenceCall, values: Sequence[Array], sample: Mapping[str, int]) -> None:
        self.call = call
        self.values = values
        self.sample = sample
        self.is_float64 = all(layout.dtype == np.float64 for layout in call.layouts if is_float(layout.dtype))
        self.has_long_sums = False
        self.obstacle = ""  # why a formula could not be traced

    @property
    def is_known_without_sums(self) -> bool:
        return repr(self.call.attributes) in _without_sums.get(self.call.op, ())

    def own(self) -> Noise | None:
        """Of the formula in the working type."""
        if not (formula := self._formulas().get("accurate")):
            return None
        roundoff = _SIMULATED_FLOAT64 if self.is_float64 else U
        runs = self._runs(formula, ACCURATE, roundoff)
        if not (first := next(runs, None)):
            return None
        self.has_long_sums = first.arithmetic.longest_sum >= _LONG_SUM
        is_large = all(array is None or array.size >= _LONG_SUM for array in self.call.inputs)
        if is_large and not first.arithmetic.longest_sum:
            _without_sums.setdefault(self.call.op, set()).add(repr(self.call.attributes))
        scales = [_FLOAT64_ERROR / roundoff if layout.dtype == np.float64 else 1 for layout in self.call.layouts]
        found: Iterator[list[Array]] = (run.deviations for run in itertools.chain([first], runs))
        if also := self._formulas().get("also"):  # Most kernels pass at the first stage, which is spared its cost.
            others = (run.deviations for run in self._runs(also, ACCURATE, roundoff, start=STAGES[0]))
            found = _joined_later(found, others)
        return Noise(list(map(np.multiply, deviations, scales)) for deviations in found)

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
        later: list[Iterator[list[Array]]] = []
        tables: list[list[Array]] = []
        for level, formula in self._formulas().items():
            if level not in precision:
                continue
            if sources and level == "standard":  # Most kernels pass at the first stage, which is spared its cost.
                later.append(run.deviations for run in self._runs(formula, precision, U, start=STAGES[0]))
                continue
            runs = self._runs(formula, precision, 0 if level == "accurate" else U)
            if not (first := next(runs, None)):
                continue
            if first.arithmetic.has_added_noise:
                sources.append(run.deviations for run in itertools.chain([first], runs))
            may_be_table = first.arithmetic.has_functions and not first.arithmetic.longest_sum
            if may_be_table and level == "accurate" and "fast" in precision:
                tables = list(self._by_table())
                sources += map(itertools.repeat, tables[:1])
        if not sources:
            return None
        is_narrow = [layout.dtype != np.float64 for layout in self.call.layouts]  # no level is about float64
        largest: Iterator[list[Array]] = functools.reduce(
            _joined_later, later, map(_largest, zip(*sources, strict=False))
        )
        largest = itertools.chain(tables[1:], largest)
        return Noise((list(map(np.where, is_narrow, each, itertools.repeat(0))) for each in largest), self.values)

    def _formulas(self) -> dict[str, Formula]:
        return formulas_of(self.call.op.reference.load())

    def _runs(self, formula: Formula, precision: Precision, roundoff: float, start: int = 0) -> Iterator[_Run]:
        dtypes = (array.dtype for array in self.call.given if array is not None)
        narrow = next((dtype for dtype in dtypes if is_float(dtype) and dtype.itemsize == 2), None)
        memo: dict[Any, Any] = {}
        for run in itertools.count(start):
            boost = _BOOST if precision == ACCURATE and run >= STAGES[-2] else 1
            arithmetic = Arithmetic(precision, boost * roundoff, narrow, run, memo)
            if (deviations := self._deviations(formula, arithmetic)) is None:
                return
            yield _Run(arithmetic, [deviation / boost for deviation in deviations] if boost > 1 else deviations)

    def _deviations(self, formula: Formula, arithmetic: Arithmetic) -> list[Array] | None:
        """Where 16-bit intermediates overflow, the result may be anything. Elsewhere a NaN excuses nothing."""
        if (results := self._results(formula, arithmetic)) is None:
            return None
        deviations = [np.asarray(result - value) for result, value in zip(results, self.values, strict=True)]
        if all(np.isfinite(deviation).all() for deviation in deviations):
            return deviations
        wide = self._results(formula, Arithmetic(ACCURATE, 0, None, 0, {})) if arithmetic.has_overflowed else None
        return [
            np.where(np.isfinite(deviation), deviation, np.where(np.isfinite(without), np.inf, 0))
            for deviation, without in zip(deviations, wide or deviations, strict=True)
        ]

    def _results(self, formula: Formula, arithmetic: Arithmetic) -> list[Array] | None:
        try:
            result = run_traced(formula, self.call.inputs, self.call.keywords_for(formula), arithmetic)
            items = [
                each.value if isinstance(each, Reference) else each for each in as_outputs(result, len(self.values))
            ]
            pairs = zip(items, self.values, strict=True)
            results = [np.asarray(plain(item), np.float64).reshape(value.shape) for item, value in pairs]
        except Exception as error:  # the reference itself has run, so it is only the tracing that it can't take
            self.obstacle = describe_exception(error)
            return None
        if arithmetic.lost_track or any(isinstance(item, np.ndarray) and item.size for item in items):
            self.obstacle = "it takes values out of its arrays"
            return None
        return results

    def _by_table(self) -> Iterator[list[Array]]:
        """A function of one number may be looked up in a table of all float16 inputs, as ggml's activations are.

        Its error is known, so it needs no margin: that of the rounded argument, and half an ulp of the entry. After
        that come the two tables that lean most, for their gains, which would be lost among the other sources' signs.
        """
        (x, *others), (y, *more) = self.call.inputs, self.values
        if x is not None and x.dtype == np.float64 and x.shape == y.shape and not others and not more:
            held = round_to(x, _FLOAT16).astype(np.float64)
            [reference] = self.call.evaluate([np.where(np.isfinite(held), held, x)])
            entry = reference.value.astype(np.float64)
            error = np.abs(entry - y) + np.minimum(ulp(np.abs(entry), _FLOAT16) / 2, np.abs(entry))
            direction = round_to(entry, _FLOAT16) - y
            yield [np.asarray(np.copysign(np.nan_to_num(error, posinf=0) / MARGIN, direction))]
            # A table is filled in float32, so an entry that is near a tie may be either neighbour.
            lean = U * (entry + np.sign(entry) * (0 if reference.slack is None else reference.slack))
            for rounded in (round_to(entry - lean, _FLOAT16), round_to(entry + lean, _FLOAT16)):
                yield [np.asarray(np.nan_to_num(rounded - y, posinf=0, neginf=0) / MARGIN)]


def _joined_later(runs: Iterator[list[Array]], others: Iterator[list[Array]]) -> Iterator[list[Array]]:
    """The larger deviations of two formulas, of which the second has no runs in the first stage."""
    pairs = itertools.zip_longest(runs, itertools.chain([None] * STAGES[0], others))
    return (_largest([each for each in pair if each]) for pair in pairs)


def _largest(by_formula: Sequence[Sequence[Array]]) -> list[Array]:
    """For each element of each output, the deviation that is farthest from 0."""
    largest = list(by_formula[0])
    for deviations in by_formula[1:]:
        largest = [np.where(np.abs(new) > np.abs(old), new, old) for old, new in zip(largest, deviations, strict=True)]
    return largest

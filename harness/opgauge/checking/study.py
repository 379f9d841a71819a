"""What the reference shows of itself: its shapes, its steps, its cost, and the data that it can take."""

import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgauge.cases.case import Draw
from opgauge.checking.call import ExampleCall, Slot
from opgauge.checking.data import Distribution, Spread, follows_order, is_discrete, is_integer_mask, stand_in
from opgauge.checking.sizes import Shapes, Size
from opgauge.dtypes import Array, Shape
from opgauge.errors import SetupError, unknown
from opgauge.isolation.guards import same_bits
from opgauge.rounding.tally import Tally, TooCostly, Unmodelled
from opgauge.spec.document import Place
from opgauge.spec.functions import describe_exception
from opgauge.spec.grammar import Expression
from opgauge.spec.model import Layout

Point = Mapping[str, int]  # a value for each size

_HANDY = 50_000  # elements that all the steps of a case with hard data may have together
_WORTH_MEASURING = 20_000_000  # The cost of larger cases is extrapolated.
_MOST_WORK = 1_500_000_000  # of the one case at full size
_MOST_ELEMENTS = 1 << 26  # in its arrays
_OVERWRITING_STEPS = {"scatter", "index_put", "index_copy", "put"}
_SPECIAL: Mapping[str, np.ufunc] = {"NaN": np.isnan, "infinity": np.isinf}


class ReferenceStudy:
    def __init__(
        self, call: ExampleCall, shapes: Shapes, hold: Collection[str], varies: bool = True, is_finite: bool = False
    ) -> None:
        """`hold` names the inputs that keep their example's values. Unless it `varies`, only the example is studied."""
        self.call = call
        self.shapes = shapes
        self.is_finite = is_finite  # No case adds a NaN or an infinity to the inputs.
        self.notices: list[str] = []
        names = [slot.name for slot in call.slots]
        for name in {*hold} - {*names}:
            raise SetupError(f"hold: {unknown('input', name, names)}")
        self._inputs = [[Expression(entry, Place("", 0)) for entry in shape] for shape in shapes.inputs]
        self._outputs = [[Expression(entry, Place("", 0)) for entry in shape] for shape in shapes.outputs]
        self.example: Point = {size.name: size.example for size in shapes.sizes}
        self._has_special = [any(test(y.example).any() for y in call.outputs) for test in _SPECIAL.values()]
        self.aligned, self.tally, self.largest = self._climb()
        self.ragged = self._ragged()
        loose = [s for s in call.slots if varies and s.name not in hold and not follows_order(s.example)]
        self.rules = {slot.name: self._rule(slot) for slot in loose if is_discrete(slot.example)}
        self.spreads = {s.name: Spread.of(s.example) for s in loose if s.name not in self.rules and s.example.size}
        self.usual = self._usual()

    def elements(self, point: Point) -> int:
        return sum(math.prod(_shape(shape, point)) for shape in (*self._inputs, *self._outputs))

    def work(self, point: Point, limit: float) -> float | None:
        """The work of one run. It is infinite past the limit, and None if the reference refuses these sizes."""
        tally = Tally(limit)
        try:
            self.call.measure(self._arrays(point), tally)
        except TooCostly:
            return math.inf
        except Exception:  # Any refusal will do.
            return None
        return tally.work

    def objection(self, inputs: Sequence[Array], outputs: Sequence[Array], layouts: Sequence[Layout]) -> str:
        """Why a call with these results of the reference can prove nothing."""
        if [Layout(y.shape, y.dtype) for y in outputs] != [*layouts]:
            return "the reference gives another shape there"
        for (words, test), is_usual in zip(_SPECIAL.items(), self._has_special, strict=True):
            if not is_usual and any(test(y).any() for y in outputs) and not any(test(x).any() for x in inputs):
                return f"the reference itself gives {words} there"
        return ""

    def _arrays(self, point: Point) -> list[Array]:
        """Parts of the example. Where sizes differ from its own, indices are at their least."""
        if point == self.example:
            return self.call.examples
        return [stand_in(x, _shape(shape, point)) for x, shape in zip(self.call.examples, self._inputs, strict=True)]

    def _takes(self, point: Point, changes: Mapping[str, Array]) -> bool:
        arrays = [changes.get(slot.name, x) for slot, x in zip(self.call.slots, self._arrays(point), strict=True)]
        layouts = [
            Layout(_shape(s, point), y.example.dtype) for s, y in zip(self._outputs, self.call.outputs, strict=True)
        ]
        try:
            return not self.objection(arrays, self.call.probe(arrays), layouts)
        except Exception:  # Any refusal will do.
            return False

    def _ladder(self) -> Iterator[Point]:
        """The example's sizes, and then ever smaller ones. The lengths of rows are the last to shrink."""
        point = dict(self.example)
        rows = {name for shape in self._inputs if shape for name in shape[-1].names}
        while True:
            yield point
            halves = {size.name: size.near(point[size.name] // 2) for size in self.shapes.free}
            names = [name for name, half in halves.items() if 2 <= half < point[name]]
            if not names or self.elements(point) < 1024:
                return
            name = max(names, key=lambda name: point[name] / (6 if name in rows else 1))
            point = point | {name: halves[name]}

    def _climb(self) -> tuple[Point, Tally, Point]:
        """Sizes that are cheap enough for many cases, the tally of a run at those, and the largest affordable sizes."""
        rungs = [point for point in self._ladder() if point == self.example or self._is_worth_trying(point)][::-1]
        handy = rungs[0]
        first = self._watched(rungs[0])
        tally = first
        largest = handy
        costs = [max(first.elements, 1)]
        for point in rungs[1:]:
            if costs[-1] < _WORTH_MEASURING and (tally is first or costs[-1] < _HANDY or self._is_huge()):
                measured = Tally()
                try:
                    self.call.measure(self._arrays(point), measured)
                except Exception:  # The reference has rules about its sizes that the probes didn't show.
                    continue
                costs.append(max(measured.elements, 1))
                handy, tally = (point, measured) if measured.elements <= _HANDY else (handy, tally)
            else:
                costs.append(costs[-1] * max(math.sqrt(costs[-1] / costs[-3:][0]), 2))
            if costs[-1] > _MOST_WORK or self.elements(point) > _MOST_ELEMENTS:
                sizes = ", ".join(f"{size.name}={largest[size.name]}" for size in self.shapes.free)
                self.notices.append(f"the example is too large to judge whole; the largest case has {sizes}")
                break
            largest = point
        return handy, tally, largest

    def _is_huge(self) -> bool:
        return self.elements(self.example) > 1 << 18

    def _is_worth_trying(self, point: Point) -> bool:
        return self.elements(point) > _HANDY or self._takes(point, {})

    def _watched(self, point: Point) -> Tally:
        """One run that also looks for randomness, and for steps that the model can't follow."""
        tally = Tally(is_watchful=True)
        arrays = self._arrays(point)
        try:
            lost_at = self.call.measure(arrays, tally)
        except Unmodelled as error:
            raise SetupError(f"the reference {error}") from None
        except Exception as error:
            raise SetupError(f"in float64 the reference raised {describe_exception(error)}") from error
        first, second = ([*self.call.in_float64(arrays, {}), self.call.library.random_state()] for _ in range(2))
        # Two draws may agree by chance, but only a function that seeds itself leaves the generator as it was.
        if not all(map(same_bits, first, second)) and tally.random_step:
            raise SetupError(f"the reference is random in its step {tally.random_step}; a module may need .eval()")
        if not all(map(same_bits, first[:-1], second[:-1])):
            raise SetupError(
                f"the reference is random, or has state: two calls differ{_random_line(self.call.function)}"
            )
        if lost_at:
            self.notices.append(
                f"rounding can't be followed through {lost_at}; the bounds are estimates from the inputs' influence"
            )
        return tally

    def _ragged(self) -> Point:
        """Close to the aligned sizes, but odd multiples of their steps, and all different."""
        point = dict(self.aligned)
        for size in self.shapes.free:
            count = point[size.name] // size.step
            count = (count + 3 if count >= 16 else count + 1) | 1
            while count * size.step in point.values():
                count += 2
            point[size.name] = count * size.step
        return point if point == self.aligned or self._takes(point, {}) else self.aligned

    def _rule(self, slot: Slot) -> tuple[str, Size | None]:
        """What the values of a discrete input are: positions along a size, counts up to one, or anything."""
        example = slot.example
        if example.dtype.kind not in "iu" or example.itemsize == 1 or not example.size or not example.ndim:
            return "any", None
        shape = self._shape_of(slot)
        sizes = sorted((size for size in self.shapes.sizes if size.example >= example.max()), key=lambda s: s.example)
        for size in sizes:
            last, past = (np.full(shape, self.ragged[size.name] + more, example.dtype) for more in (-1, 0))
            if self._takes(self.ragged, {slot.name: last}) and not self._takes(self.ragged, {slot.name: past}):
                overwrites = bool(self.tally.steps & _OVERWRITING_STEPS) or not self.call.library.device
                is_distinct = (np.diff(np.sort(example)) != 0).all() and example.shape[-1] > 1
                return "distinct" if overwrites and is_distinct else "index", size
        if is_integer_mask(example):
            return "any", None
        # Lengths refer to some other axis than their own.
        own = {name for entry in self._inputs[self._position(slot)] for name in entry.names}
        sizes = [size for size in sizes if size.name not in own] or sizes
        return ("count", sizes[0]) if sizes and example.min() >= 0 and sizes[0].is_free else ("any", None)

    def _position(self, slot: Slot) -> int:
        return [each.name for each in self.call.slots].index(slot.name)

    def _shape_of(self, slot: Slot) -> Shape:
        return _shape(self._inputs[self._position(slot)], self.ragged)

    def _usual(self) -> dict[str, Distribution]:
        """The ordinary data of each float input: Gaussian like its example, within its range, or none but itself."""
        slots = {slot.name: slot for slot in self.call.slots}

        def are_taken(distributions: Mapping[str, Distribution]) -> bool:
            return self._takes(self.ragged, {name: self._drawn(slots[name], d) for name, d in distributions.items()})

        usual = {name: spread.usual() for name, spread in self.spreads.items()}
        if not usual or are_taken(usual):
            return usual
        usual = {}
        for name, spread in self.spreads.items():
            options = (usual | {name: option} for option in (spread.usual(), spread.within()))
            usual = next(filter(are_taken, options), usual)
        if kept := [name for name in self.spreads if name not in usual]:
            self.notices.append(f"most cases keep the example's {', '.join(kept)}: the reference takes no random one")
        return usual

    def _drawn(self, slot: Slot, distribution: Distribution) -> Array:
        [(name, parameters)] = distribution.items()
        draw = Draw(Layout(self._shape_of(slot), slot.example.dtype), name, parameters, nonnegative=False)
        return draw.make(np.random.default_rng(self._position(slot)), {})


def _shape(entries: Sequence[Expression], point: Point) -> Shape:
    return tuple(max(int(entry(point)), 0) for entry in entries)


def _random_line(function: Any) -> str:
    try:
        lines = inspect.getsource(function).splitlines()
    except (OSError, TypeError):
        return ""
    return next((f", after its step `{line.strip()}`" for line in lines if re.search(r"(random|rng)\.", line)), "")

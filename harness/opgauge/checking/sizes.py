"""Finds which axes of a call go together and which can change, by asking the reference about other shapes."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opgauge.checking.call import ExampleCall
from opgauge.checking.data import follows_order, stand_in
from opgauge.checking.size_formulas import causes, formula_for
from opgauge.dtypes import Array, Shape, is_float
from opgauge.errors import SetupError, unknown
from opgauge.isolation.guards import same_outputs

Axis = tuple[int, int]  # an input, and one of its axes

_HANDY = 64  # Larger axes are halved for a probe, and smaller ones doubled.
_MOST_SUBSETS = 150  # that are tried in search of the axes that go with one
_STEPS_AWAY = (1, 2, 3, 6, 13, 20, 31)


@dataclass(frozen=True)
class Size:
    """A size that some axes share. The length of each is its factor times the size."""

    name: str
    factors: Mapping[Axis, int]
    example: int
    is_free: bool = True
    step: int = 1
    least: int = 1

    def near(self, wanted: float) -> int:
        return max(round(wanted / self.step) * self.step, self.least) if self.is_free else self.example


@dataclass(frozen=True)
class Shapes:
    """Every input's and output's shape, as expressions over the sizes."""

    sizes: Sequence[Size]
    inputs: Sequence[Sequence[str]]
    outputs: Sequence[Sequence[str]]

    @property
    def free(self) -> list[Size]:
        return [size for size in self.sizes if size.is_free]

    def with_gradients(self, call: ExampleCall) -> "Shapes":
        """`call` is the one without them."""
        given = [shape for shape, y in zip(self.outputs, call.outputs, strict=True) if is_float(y.example.dtype)]
        by_name = {slot.name: shape for slot, shape in zip(call.slots, self.inputs, strict=True)}
        found = [by_name[slot.name] for slot in call.differentiable]
        return replace(self, inputs=[*self.inputs, *given], outputs=[*self.outputs, *found])


def infer_shapes(call: ExampleCall, pin: bool | Collection[str]) -> Shapes:
    """`pin` names inputs, or axes as in x_1, whose sizes must stay. True means all."""
    return _Probing(call).shapes(pin)


class _Probing:
    def __init__(self, call: ExampleCall) -> None:
        self.call = call
        self.example = {(i, axis): n for i, x in enumerate(call.examples) for axis, n in enumerate(x.shape)}
        self.lengths = dict(self.example)  # where probes start from; huge axes get smaller as they are understood
        self.sliced: list[Axis] = []  # The reference reads only as much of these as another axis asks for.

    def shapes(self, pin: bool | Collection[str]) -> Shapes:
        held = self._held(pin)
        loose = [axis for axis in self.example if axis not in held]
        self._make_handy(loose)
        self.sliced = self._find_sliced(loose)
        sizes = [self._with_rules(axes) for axes in self._groups(loose)]
        while isinstance(outputs := self._outputs(sizes), Size):
            sizes.remove(outputs)
        taken = {axis for size in sizes for axis in size.factors}
        for length in dict.fromkeys(n for axis, n in self.example.items() if axis not in taken):
            axes = [axis for axis, n in self.example.items() if n == length and axis not in taken]
            sizes.append(Size(self._name(axes[0]), dict.fromkeys(axes, 1), length, is_free=False))
        entries = {a: s.name if f == 1 else f"{f} * {s.name}" for s in sizes for a, f in s.factors.items()}
        inputs = [[entries[i, axis] for axis in range(x.ndim)] for i, x in enumerate(self.call.examples)]
        return Shapes(sorted(sizes, key=lambda size: min(size.factors)), inputs, outputs)

    def _name(self, axis: Axis) -> str:
        return f"{self.call.slots[axis[0]].name}_{axis[1]}"

    def _held(self, pin: bool | Collection[str]) -> set[Axis]:
        slots = self.call.slots
        if pin is True:
            return set(self.example)
        names = [pin] if isinstance(pin, str) else pin or ()
        known = [*(slot.name for slot in slots), *map(self._name, self.example)]
        for name in {*names} - {*known}:
            raise SetupError(f"pin: {unknown('input or axis', str(name), known)}")
        # Offsets into an axis end at its length, and would no longer fit another.
        ends = {int(slot.example.max()) for slot in slots if follows_order(slot.example)}
        return {
            axis
            for axis, length in self.example.items()
            if {slots[axis[0]].name, self._name(axis)} & {*names}
            or slots[axis[0]].role == "parameter"
            or follows_order(slots[axis[0]].example)
            or length in (0, *ends)
            or (length == 1 and (axis[1] > 0 or slots[axis[0]].example.size == 1))  # It is there to be broadcast.
        }

    def _results(self, changes: Mapping[Axis, int]) -> list[Array] | None:
        """The outputs, if the reference takes these lengths."""
        lengths = self.lengths | dict(changes)
        arrays = [stand_in(x, tuple(lengths[i, a] for a in range(x.ndim))) for i, x in enumerate(self.call.examples)]
        try:
            outputs = self.call.probe(arrays)
        except Exception:  # Any refusal will do.
            return None
        return outputs if [y.ndim for y in outputs] == [y.example.ndim for y in self.call.outputs] else None

    def _probe(self, changes: Mapping[Axis, int]) -> list[Shape] | None:
        outputs = self._results(changes)
        return None if outputs is None else [y.shape for y in outputs]

    def _gives(self, outputs: Sequence[Array], changes: Mapping[Axis, int]) -> bool:
        others = self._results(changes)
        return bool(
            others and [y.shape for y in others] == [y.shape for y in outputs] and same_outputs(others, outputs)
        )

    def _find_sliced(self, loose: Sequence[Axis]) -> list[Axis]:
        """A loop over time takes any input that is long enough. A candidate may need them all to be equally long."""
        lengths = [self.lengths[axis] for axis in loose]
        shared = [axis for axis, n in zip(loose, lengths, strict=True) if n > 1 and lengths.count(n) > 1]
        if not shared or not (usual := self._results({})):
            return []
        return [a for a in shared if self._gives(usual, {a: 2 * self.lengths[a] + 1}) and self._is_read_to_end(a, {})]

    def _is_read_to_end(self, axis: Axis, changes: Mapping[Axis, int]) -> bool:
        shorter = {**changes, axis: changes.get(axis, self.lengths[axis]) - 1}
        return not self._gives(self._results(changes) or [], shorter)

    def _scaled(self, axes: Sequence[Axis], factor: float) -> dict[Axis, int]:
        """The sliced axes grow too, so that they are long enough."""
        grown = {axis: int(self.lengths[axis] * max(factor, 1)) for axis in self.sliced}
        return grown | {axis: int(self.lengths[axis] * factor) for axis in axes}

    def _make_handy(self, loose: Sequence[Axis]) -> None:
        """Shorten the long axes, all at once if that works, so that the many later probes are cheap."""
        long = sorted({self.lengths[axis] for axis in loose if self.lengths[axis] > 4 * _HANDY}, reverse=True)
        if not long or sum(x.size for x in self.call.examples) < 1 << 16:
            return
        for lengths in [long, *([length] for length in long)]:
            for target in (_HANDY, 4 * _HANDY):
                axes = [axis for axis in loose if self.lengths[axis] in lengths]
                changes = {axis: target + _HANDY * long.index(self.lengths[axis]) for axis in axes}
                if changes and self._probe(changes):
                    self.lengths |= changes
                    break

    def _groups(self, loose: Sequence[Axis]) -> Iterator[list[Axis]]:
        """The smallest sets of axes that can change: first of one length, then of lengths that divide each other."""
        left = [axis for axis in loose if axis not in self.sliced]
        spare = list(self.sliced)
        for is_related in (False, True):
            for first in list(left):
                if first in left and (axes := next(filter(self._can_move, self._sets(first, left, is_related)), None)):
                    followers = [axis for axis in spare if self._follows(axis, axes)]
                    left = [axis for axis in left if axis not in axes]
                    spare = [axis for axis in spare if axis not in followers]
                    yield sorted(axes + followers)
        yield from ([axis] for axis in spare)

    def _follows(self, sliced: Axis, axes: Sequence[Axis]) -> bool:
        is_as_long = any(self.example[axis] == self.example[sliced] for axis in axes)
        return is_as_long and self._is_read_to_end(sliced, self._scaled(axes, 2))

    def _sets(self, first: Axis, left: Sequence[Axis], is_related: bool) -> Iterator[list[Axis]]:
        length = self.example[first]
        others = [axis for axis in left if axis != first and (self.example[axis] == 1) == (length == 1)]
        if is_related:
            others = [axis for axis in others if math.gcd(self.example[axis], length) in (length, self.example[axis])]
        else:
            others = [axis for axis in others if self.example[axis] == length]
        if length == 1:  # One of them alone would only be broadcast against the others.
            yield from [[first, *others]] * (not is_related)
            return
        subsets = (c for count in range(len(others)) for c in itertools.combinations(others, count))
        for subset in (*itertools.islice(subsets, _MOST_SUBSETS), others):
            ratios = {self.lengths[axis] / self.example[axis] for axis in (first, *subset)}
            is_new = not is_related or any(self.example[axis] != length for axis in subset)
            if len(ratios) == 1 and is_new:
                yield [first, *subset]

    def _can_move(self, axes: Sequence[Axis]) -> bool:
        lengths = [self.lengths[axis] for axis in axes]
        halves = min(lengths) > _HANDY and all(length % 2 == 0 for length in lengths)
        # Two factors, since a length may happen to become that of another axis.
        factors = (0.5, 1.5) if halves else (2, 3)
        return all(self._probe(self._scaled(axes, factor)) for factor in factors)

    def _with_rules(self, axes: Sequence[Axis]) -> Size:
        unit = min(axes, key=self.example.__getitem__)
        example = math.gcd(*(self.example[axis] for axis in axes))
        size = Size(self._name(unit), {axis: self.example[axis] // example for axis in axes}, example)
        current = self._value(size)
        divisors = [step for step in range(1, current + 1) if current % step == 0 and example % step == 0]
        step = next((step for step in divisors if self._at({size.name: current + step}, [size])), example)
        small = [step * count for count in (1, 2, 3, 4, 5, 7, 8, 12, 16, 32) if step * count < current]
        least = next((value for value in small if self._at({size.name: value}, [size])), min(current, example))
        return replace(size, step=step, least=least)

    def _value(self, size: Size) -> int:
        axis, factor = next(iter(size.factors.items()))
        return int(self.lengths[axis] // factor)

    def _at(self, values: Mapping[str, int], sizes: Sequence[Size]) -> list[Shape] | None:
        return self._probe({axis: factor * values[s.name] for s in sizes for axis, factor in s.factors.items()})

    def _outputs(self, sizes: Sequence[Size]) -> list[list[str]] | Size:
        """The outputs' shapes, or else a size that must stay because no formula says what it does to them."""
        example = [y.example.shape for y in self.call.outputs]
        if not sizes:
            return [[*map(str, shape)] for shape in example]
        self.lengths = {
            a: self.lengths[a] if any(a in s.factors for s in sizes) else n for a, n in self.example.items()
        }
        base = {size.name: self._value(size) for size in sizes}
        points = [base, *(base | {s.name: s.least} for s in sizes)]
        points += [base | {s.name: base[s.name] + away * s.step} for s in sizes for away in _STEPS_AWAY]
        points += [{s.name: base[s.name] + (i + 2) * s.step for i, s in enumerate(sizes)}]
        seen = [(point, shapes) for point in points if (shapes := self._at(point, sizes))]
        if not seen or seen[0][0] is not base:
            return sizes[-1]
        seen.append(({size.name: size.example for size in sizes}, example))
        outputs: list[list[str]] = [[] for _ in example]
        for i, shape in enumerate(example):
            for axis in range(len(shape)):
                samples = [(point, shapes[i][axis]) for point, shapes in seen]
                if (formula := formula_for(samples)) is None:
                    return next((size for size in sizes[::-1] if size.name in causes(samples)), sizes[-1])
                outputs[i].append(formula)
        return outputs

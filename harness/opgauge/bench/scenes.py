"""The inputs of each call that a benchmark makes.

No two timed calls may have the same inputs, or a kernel that caches its answers would win. Yet a reference for each of
thousands of calls would take too long. So timed calls alternate between two sets of inputs that differ plainly in a few
elements. Each call's number is also written into the last bits of some other elements, which hardly moves its outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opgauge.cases.case import Case
from opgauge.dtypes import Array, float_format, is_float
from opgauge.spec.functions import parameters_of, takes_any_keyword
from opgauge.spec.model import Inputs, Operation

_CODE_BITS = 32  # more numbers than any benchmark has calls
_CHANGED = 3  # so few elements that a kernel which compares only a sample of its input misses them
_CANDIDATES = 1024
_KEPT_AT_ENDS = 1024
_TIMED_DRAW = 1


class Scene(NamedTuple):
    """Names the inputs of one call, so that the judge can make them again."""

    draw: int  # of the case's random data, where 0 is the one that the check used
    is_changed: bool = False
    code: int = 0  # its bits say which elements are nudged


CHECKED = Scene(0)
PLAIN = Scene(_TIMED_DRAW)
CHANGED = Scene(_TIMED_DRAW, is_changed=True)
NUDGED = Scene(_TIMED_DRAW, code=(1 << _CODE_BITS) - 1)


@dataclass(frozen=True)
class _Switches:
    """Elements of an input that each have one of two values."""

    positions: Array  # flat
    off: Array
    on: Array

    def set(self, array: Array, states: Array | bool) -> None:
        array.flat[self.positions] = np.where(states, self.on, self.off)


@dataclass(frozen=True)
class _Edits:
    ends: _Switches  # These keep their values from the first call, to mislead a kernel that looks only there.
    changes: _Switches
    nudges: _Switches


class Scenes:
    """The scenes of one workload. They depend only on the case and the seed, so backends can share references."""

    def __init__(self, op: Operation, case: Case, seed: int) -> None:
        self.case = case
        self.seed = seed
        self._edits: dict[int, _Edits] = {}
        rng = case.generator(seed)
        fixed = _fixed_inputs(op, case)
        for i, (timed, other) in enumerate(zip(self.draw(PLAIN), self.draw(CHECKED), strict=True)):
            if timed is not None and other is not None and op.inputs[i].name not in fixed:
                self._edits[i] = _choose_edits(timed.reshape(-1), other.reshape(-1), rng)
        # Whether some input has enough elements to nudge, so that it can hold a call's number.
        self.can_count = any(len(edits.nudges.positions) == _CODE_BITS for edits in self._edits.values())

    def of_call(self, number: int) -> Scene:
        """The scene of a timed call. If too few elements can be nudged, every call has a draw of its own."""
        return Scene(_TIMED_DRAW, bool(number % 2), number) if self.can_count else Scene(_TIMED_DRAW + number)

    def draw(self, scene: Scene) -> list[Array | None]:
        inputs = self.case.draw(self.case.generator(self.seed + (scene.draw << 64)))
        for i, edits in self._edits.items() if scene.draw == _TIMED_DRAW else ():
            if (array := inputs[i]) is not None:
                edits.ends.set(array, True)
        self.edit(inputs, scene)
        return inputs

    def edit(self, inputs: Inputs, scene: Scene) -> None:
        """Turn the inputs of any scene of the same draw into those of this one."""
        bits = (scene.code >> np.arange(_CODE_BITS)) & 1
        for i, edits in self._edits.items() if scene.draw == _TIMED_DRAW else ():
            if (array := inputs[i]) is not None:
                edits.changes.set(array, scene.is_changed)
                edits.nudges.set(array, bits[: len(edits.nudges.positions)])

    def edited_bytes(self, inputs: Inputs) -> dict[int, bytes]:
        """By the input's position, what the elements that `edit` writes hold now."""
        return {
            i: array.flat[edits.changes.positions].tobytes() + array.flat[edits.nudges.positions].tobytes()
            for i, edits in self._edits.items()
            if (array := inputs[i]) is not None
        }


def raw_bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _fixed_inputs(op: Operation, case: Case) -> set[str]:
    """Those that are only ever drawn whole, since a change to one element could make the call invalid."""
    names = {tensor.name for tensor in op.inputs if tensor.is_index or tensor.blocks}
    names |= {name for name, view in case.views.items() if view.kind == "broadcast"}
    if case.relation:
        generator = case.relation.generator
        function = generator.function.load()
        read: Sequence[str] = [*case.draws] if takes_any_keyword(function) else [*parameters_of(function)]
        names |= {*generator.makes, *read}
    return names


def _choose_edits(timed: Array, other: Array, rng: np.random.Generator) -> _Edits:
    """New values come from another draw, or are a last bit nearer to zero, so they stay in the input's domain."""
    margin = min(timed.size // 8, _KEPT_AT_ENDS)
    ends = np.r_[:margin, timed.size - margin : timed.size]
    # Neighbours mostly share a row, so the nudges reach few outputs.
    count = min(timed.size - 2 * margin, _CANDIDATES)
    run = rng.integers(margin, timed.size - margin - count + 1) + np.arange(count)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(timed[run].astype(np.float64) - other[run].astype(np.float64)))
        order = np.argsort(gaps, kind="stable")
        nudged = order[: max(count - _CHANGED, 0)]
        changed = run[order[len(nudged) :]]
        if is_float(timed.dtype) and timed.itemsize > 1:
            sizes = np.abs(timed[run[nudged]].astype(np.float64))
            positions = run[nudged][(sizes > float_format(timed.dtype).smallest_normal) & (sizes < np.inf)][:_CODE_BITS]
            values = (raw_bits(timed[positions]) - 1).view(timed.dtype)
        else:
            positions = run[nudged][gaps[nudged] > 0][:_CODE_BITS]
            values = other[positions]
    return _Edits(
        ends=_Switches(ends, timed[ends], other[ends]),
        changes=_Switches(changed, timed[changed], other[changed]),
        nudges=_Switches(positions, timed[positions], values),
    )

"""One named case, and its inputs for a seed."""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgauge.cases.distributions import DISTRIBUTIONS, within_range
from opgauge.cases.stored import Stored
from opgauge.cases.views import View
from opgauge.dtypes import Array, DType, float_format, is_float, round_to
from opgauge.spec.document import Place
from opgauge.spec.functions import Function, parameters_of, takes_any_keyword
from opgauge.spec.model import Attributes, Generator, Layout, Operation, layouts_of

Gates = Mapping[str, Mapping[str, float]]  # output -> gate -> limit

# What any distribution takes besides its own parameters, with each one's type or choices.
_POSITIONS = ("first", "inside", "last")
MODIFIERS: dict[str, type | tuple[str, ...]] = {
    "zeros": float,
    "zero_rows": bool,
    "nan": _POSITIONS,
    "infinity": _POSITIONS,
    "subnormal": _POSITIONS,
    "peak": _POSITIONS,
}
_STOCK = 1 << 18
_RUN = 8191  # a prime, so that runs and rows never keep step
_WORTH_THE_STOCK = 4096


@dataclass(frozen=True)
class Draw:
    """How to make one input."""

    layout: Layout
    distribution: str | Function | Stored
    parameters: Mapping[str, Any]
    nonnegative: bool

    @property
    def is_plain(self) -> bool:
        return self.distribution == "normal" and not self.parameters

    @property
    def is_ordinary(self) -> bool:
        """Whether it is drawn as an input of its kind is by default, but for one large element."""
        is_usual = self.distribution in ("normal", "indices", "blocks", "codes")
        return is_usual and self.parameters.keys() <= {"below", "format", "peak"}

    def make(self, rng: np.random.Generator, earlier: Mapping[str, Array | None], quick: bool = False) -> Array:
        """With `quick`, a large Gaussian array is cut from a stock that is drawn only once."""
        shape, dtype = self.layout
        if quick and self.is_plain and is_float(dtype) and math.prod(shape) >= _WORTH_THE_STOCK:
            return _from_stock(rng, self.layout, self.nonnegative)
        own = {key: value for key, value in self.parameters.items() if key not in MODIFIERS}
        if "input" in own:
            own["input"] = earlier[own["input"]]
        fill = DISTRIBUTIONS[self.distribution] if isinstance(self.distribution, str) else self.distribution
        array = self.convert(fill(rng, shape, dtype, **own))
        if self.nonnegative:
            np.abs(array, out=array)
        if array.size and len(own) < len(self.parameters):
            self._modify(array, rng)
        return array

    def convert(self, given: Any) -> Array:
        """A new array of the input's shape and dtype."""
        shape, dtype = self.layout
        values = np.asarray(given)
        if is_float(dtype) and (values.dtype == np.float64 or values.dtype.kind == "i"):
            values = within_range(values.astype(np.float64, copy=False), dtype)
        return np.array(np.broadcast_to(round_to(values, dtype), shape), order="C")

    def _modify(self, array: Array, rng: np.random.Generator) -> None:
        zero = within_range(np.zeros(()), array.dtype) if is_float(array.dtype) else 0  # e8m0 has none
        if share := self.parameters.get("zeros"):
            array[rng.random(array.shape) < share] = zero
        if self.parameters.get("zero_rows"):
            np.atleast_2d(array)[..., ::2, :] = zero
        for name in ("peak", "nan", "infinity", "subnormal"):
            if position := self.parameters.get(name):
                at = {"first": 0, "inside": array.size * 4 // 7, "last": -1}[position]
                format = float_format(array.dtype)
                peak = min(4 * math.sqrt(array.size), format.largest)
                special = {"peak": peak, "nan": np.nan, "infinity": np.inf, "subnormal": format.smallest_normal / 8}
                array.reshape(-1)[at] = special[name]


@functools.cache
def _stock(dtype: DType, nonnegative: bool) -> Array:
    return Draw(Layout((_STOCK,), dtype), "normal", {}, nonnegative).make(np.random.default_rng(0), {})


def _from_stock(rng: np.random.Generator, layout: Layout, nonnegative: bool) -> Array:
    """Runs of the stock from random starts, one after another."""
    stock = _stock(layout.dtype, nonnegative)
    size = math.prod(layout.shape)
    starts = rng.integers(0, _STOCK - _RUN, -(-size // _RUN))
    return np.concatenate([stock[start : start + _RUN] for start in starts])[:size].reshape(layout.shape)


@dataclass(frozen=True)
class Relation:
    """How one case calls its spec's generator."""

    generator: Generator
    scope: Mapping[str, Any]  # the case's sizes, attributes and dtype variables
    parameters: Mapping[str, Any]  # what its group sets under `generator`

    def make(self, rng: np.random.Generator, drawn: Mapping[str, Array | None]) -> Mapping[str, Any]:
        """The function gets whatever its parameters name, or everything if it has `**`."""
        function = self.generator.function
        loaded = function.load()
        offered = {**self.scope, **drawn}
        if not takes_any_keyword(loaded):
            offered = {name: value for name, value in offered.items() if name in parameters_of(loaded)}
        made = function(rng, **offered, **self.parameters)
        needed = {name for name in self.generator.makes if drawn[name] is not None}
        if not isinstance(made, Mapping) or not needed <= made.keys() <= {*self.generator.makes}:
            raise function.place.error(f"{function} must return a dictionary of {', '.join(self.generator.makes)}")
        return {name: made[name] for name in needed}


@dataclass(frozen=True, eq=False)
class Case:
    id: str
    op: str
    group: str
    suite: str
    why: str
    dtype: str
    place: Place
    refusal: str | None  # the rule that it is meant to break
    gates: Gates
    sample: Mapping[str, int]  # size -> at how many of its independent positions the rounding noise is measured
    varied: tuple[str, ...]  # the attributes that one of its calls may change
    # What its group chose, and all that follows from that.
    settings: Mapping[str, Any] = field(default_factory=dict)
    attributes: Attributes = field(default_factory=dict)
    draws: Mapping[str, Draw | None] = field(default_factory=dict)
    relation: Relation | None = None
    views: Mapping[str, View] = field(default_factory=dict)  # of the arrays that aren't contiguous
    parameters: Mapping[str, Any] = field(default_factory=dict)  # its sizes, attributes and kinds of data
    elements: int = 0
    is_first: bool = False  # of its spec's cases that compute something; it gets every call, however large it is
    may_decline: bool = False  # an unusual layout or mix of dtypes, which a kernel must get right or raise on
    is_automatic: bool = False  # The spec's author didn't write it, so its reference may be unable to take it.
    memory: int = 0  # the bytes that a case of the suite `large` needs

    @property
    def refused(self) -> bool:
        return self.refusal is not None

    @property
    def gaps(self) -> dict[str, int]:
        """The elements between the rows of each sliced array."""
        return {name: view.gap for name, view in self.views.items() if view.kind == "sliced"}

    @property
    def is_substantial(self) -> bool:
        """Whether it has anything to compute. A kernel that does nothing can pass the others."""
        return not self.refused and all(0 not in draw.layout.shape for draw in self.draws.values() if draw)

    @property
    def is_plain(self) -> bool:
        """Whether every input is standard Gaussian."""
        return all(draw.is_plain for draw in self.draws.values() if draw)

    def scope(self, op: Operation) -> dict[str, Any]:
        """The value of every name in the spec for its call."""
        return op.bind([draw.layout if draw else None for draw in self.draws.values()], self.attributes)

    def generator(self, seed: int) -> np.random.Generator:
        """Randomness that depends on the id and the seed alone."""
        digest = hashlib.blake2b(f"{seed}/{self.id}".encode(), digest_size=16).digest()
        return np.random.default_rng(int.from_bytes(digest))

    def blank_arrays(self, op: Operation) -> tuple[list[Array | None], list[Array]]:
        """Inputs and outputs with the right layouts, and no values."""
        inputs = [np.empty(*draw.layout) if draw else None for draw in self.draws.values()]
        return inputs, [np.empty(*layout) for layout in op.output_layouts(op.bind(layouts_of(inputs), self.attributes))]

    def draw(self, rng: np.random.Generator) -> list[Array | None]:
        arrays: dict[str, Array | None] = {}
        try:
            for name, draw in self.draws.items():
                arrays[name] = draw.make(rng, arrays, quick=self.is_automatic) if draw else None
            for name, values in (self.relation.make(rng, arrays) if self.relation else {}).items():
                if draw := self.draws[name]:
                    arrays[name] = draw.convert(values)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.place.error(f"can't make {name} for {self.id}: {error}") from None
        for name, array in arrays.items():
            if array is not None and name in self.views:
                # Along a broadcast axis, every position is the same memory.
                first = [slice(None if stride else 1) for stride in self.views[name].strides(array.shape)]
                array[...] = array[(*first, ...)]
        return list(arrays.values())

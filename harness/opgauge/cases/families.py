"""Case families: each kind of hard input, defined once for every spec.

A family yields choices, and a group that uses it multiplies them with its own lists. When a wrong kernel
gets through, its whole kind is mended here.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opgauge.dtypes import FLOATS
from opgauge.spec.model import Operation


@dataclass(frozen=True)
class Choice:
    """Settings for a case, and the parts that they add to its id.

    A key is a size, an attribute, a dtype variable, an input (for its distribution), or `input.parameter`.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    labels: tuple[tuple[str, str], ...] = ()

    @classmethod
    def named(cls, settings: Mapping[str, Any]) -> "Choice":
        return cls(settings, tuple((key, label(value)) for key, value in settings.items()))

    def __or__(self, other: "Choice") -> "Choice":
        kept = self.settings
        if any("." in key for key in kept):  # a new distribution starts without the old one's parameters
            kept = {key: value for key, value in kept.items() if key.partition(".")[0] not in other.settings}
        return Choice({**kept, **other.settings}, self.labels + other.labels)


def label(value: Any) -> str:
    """A value as it stands in a case's id, in characters that pytest's -k and a shell both leave alone."""
    if isinstance(value, tuple):
        return ("x" if all(isinstance(item, int) for item in value) else "-").join(map(label, value)) or "none"
    text = f"{value:.9g}" if isinstance(value, float) else str(getattr(value, "name", value))
    text = text.lower() if isinstance(value, bool) else text.replace(" ", "").replace("*", "x")
    return "".join(c if c.isalnum() or c in "_.+-" else "_" for c in text)


Family = Callable[[Operation, Sequence[str], Sequence[str]], Iterator[Choice]]
FAMILIES: dict[str, Family] = {}

_TAILS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 46, 63, 64, 65, 96, 127, 128, 129)
_THRESHOLDS = (255, 256, 257, 512, 513, 1000, 1023, 1024, 1025, 2048, 2049, 4096, 4097, 16387, 65536, 66003)


def _family(function: Family) -> Family:
    FAMILIES[function.__name__] = function
    return function


def float_inputs(op: Operation) -> list[str]:
    """What `into` means where a group doesn't say."""
    return [t.name for t in op.inputs if not t.optional and op.dtypes_of(t)[0] in FLOATS]


def _data(name: str, into: Sequence[str], distribution: str, **parameters: Any) -> Choice:
    settings = dict.fromkeys(into, distribution)
    settings |= {f"{input}.{key}": value for input in into for key, value in parameters.items()}
    return Choice(settings, (("data", name),))


@_family
def tails(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """Lengths on both sides of every vector width. Each size in `along` meets them all."""
    for i in range(len(_TAILS) if along else 0):
        # Sizes start at different lengths, so that they are never all large at once.
        turns = [i + j * len(_TAILS) // len(along) for j in range(len(along))]
        yield Choice.named({size: _TAILS[t % len(_TAILS)] for size, t in zip(along, turns, strict=True)})


@_family
def thresholds(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """Lengths on both sides of tile and algorithm switches, up past 2^16, for one size in `along` at a time."""
    # One element among so many could go missing within the bound, so the last one is large.
    peak = Choice({f"{name}.peak": "last" for name in into[-1:]})
    return (Choice.named({size: length}) | peak for size in along for length in _THRESHOLDS)


@_family
def empty(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """Nothing to do: each size in `along` is 0 in turn."""
    return (Choice.named({size: 0}) for size in along)


@_family
def ranks(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """From none to four dimensions in the place of `...`."""
    for name in op.dims:
        for shape in ((), (1,), (2, 3), (3, 3), (3, 1, 5), (2, 3, 4, 2)):
            yield Choice.named({name: shape})


@_family
def hard_data(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """Data that shows cancellation, 0/0, a wrong identity, a stray epsilon or a narrow accumulator."""
    yield _data("offset", into, "normal", mean=1000)
    yield _data("negative", into, "uniform", low=-3, high=-1)
    yield _data("sparse", into, "normal", zeros=0.6)
    yield _data("zero_rows", into, "normal", zero_rows=True)
    for name in ("constant", "one_hot", "integers", "tiny", "huge", "wide", "row_scales"):
        yield _data(name, into, name)


@_family
def one_nan(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """One NaN, first, inside or last, must reach exactly the outputs that depend on it."""
    return (Choice.named({f"{name}.nan": at}) for name in into for at in ("first", "inside", "last"))


@_family
def each_parameter(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """Each attribute's `vary` values on their own, and every choice of optional inputs."""
    for attribute in op.attributes.values():
        yield from (Choice.named({attribute.name: value}) for value in attribute.vary)
    optional = [tensor.name for tensor in op.inputs if tensor.optional]
    for count in range(1, len(optional) + 1):
        for absent in itertools.combinations(optional, count):
            yield Choice.named(dict.fromkeys(absent, "absent"))


@_family
def strides(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """Gaps between the rows of each `strided` array: alone, then all equal, then all different."""
    names = [tensor.name for tensor in (*op.inputs, *op.outputs) if tensor.strided]
    for name in names:
        yield Choice.named({f"gaps.{name}": 1})
    if names:
        yield Choice.named({f"gaps.{name}": 64 for name in names})
        yield Choice.named({f"gaps.{name}": 3 + 8 * i for i, name in enumerate(names)})


@_family
def whole_range(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """For elementwise functions: every magnitude, a dense middle, and the special values in every lane and tail."""
    specials = (math.inf, -math.inf, 0.0, -0.0, 1e300, -1e300, 1.0, math.nan, -1.0)
    for size in along:
        yield _data("every_magnitude", into, "every_magnitude") | Choice({size: 65536})
        yield _data("middle", into, "uniform", low=-20, high=20) | Choice({size: 8192})
        for length in (1, 64 * len(specials) + 15):
            yield _data("specials", into, "values", of=specials) | Choice.named({size: length})


@_family
def extreme_data(op: Operation, along: Sequence[str], into: Sequence[str]) -> Iterator[Choice]:
    """Subnormals, infinities, and values whose squares underflow or overflow."""
    for name in ("subnormal", "underflowing", "overflowing"):
        yield _data(name, into, name)
    yield _data("one_subnormal", into[:1], "normal", subnormal="inside")
    yield _data("one_infinity", into[:1], "normal", infinity="inside")

"""Which data an input can take, as far as its example shows, and the hard data that follows from that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opgauge.dtypes import Array, Shape, is_float

Distribution = Mapping[str, Mapping[str, Any]]  # as a spec writes one

_SAMPLE = 1 << 16
_BITS = ((0, 1), (1, 1))  # the least and the greatest value of a mask


def resized(example: Array, shape: Shape) -> Array:
    """A corner of the example, repeated along any axis that is too short."""
    index: Any = (*(slice(length) for length in shape), ...)
    corner: Array = example[index]
    for axis, length in enumerate(shape):
        if corner.shape[axis] < length:
            corner = corner.take(np.arange(length), axis, mode="wrap")
    return corner


def follows_order(example: Array) -> bool:
    """Whether it looks like sorted offsets, which random values would make invalid. 0, 1, 2, ... doesn't count."""
    if example.dtype.kind not in "iu" or example.ndim != 1 or example.size < 3:
        return False
    steps = np.diff(example.astype(np.int64))
    return bool((steps >= 0).all() and steps.any() and (steps != 1).any() and (example[0] == 0 or example.size > 5))


def is_integer_mask(example: Array) -> bool:
    """Rows of ones, perhaps with some zeros, as a tokenizer gives."""
    return (
        example.dtype.kind in "iu" and example.ndim > 1 and example.size > 0 and (example.min(), example.max()) in _BITS
    )


def stand_in(example: Array, shape: Shape) -> Array:
    """Data like the example, for a call that only asks whether the reference takes this shape."""
    array = resized(example, shape)
    if is_float(example.dtype) and example.ndim > 1 and shape[-1] == shape[-2] > example.shape[-1] == example.shape[-2]:
        # Repeated rows would make a square matrix singular. Copies along the diagonal keep it as it was.
        block = np.arange(shape[-1]) // example.shape[-1]
        return np.where(block[:, None] == block, array, np.zeros((), array.dtype))
    may_be_indices = example.dtype.kind == "i" and example.itemsize >= 4 and example.size and example.ndim
    if not may_be_indices or follows_order(example) or is_integer_mask(example):
        return array
    return np.asarray(np.minimum(array, int(example.min() > 0)))  # Indices or counts of 0 or 1 fit any size.


def is_discrete(example: Array) -> bool:
    """Integers, and floats that take only two values, as a mask does."""
    if not is_float(example.dtype):
        return True
    values = np.unique(_sample(example))
    return example.size > 2 and len(values) == 2 and 0 in values


def redrawn(
    rng: np.random.Generator, example: Array, shape: Shape, kind: str = "", end: int = 0, was: int = 0
) -> Array:
    """Other values, as valid as the example's. They refer to a length that is `end`, and `was` in the example."""
    if not example.size or not example.ndim:
        return resized(example, shape)
    if example.dtype == np.bool_ or is_float(example.dtype) or (not kind and is_integer_mask(example)):
        return _mask(rng, example, shape)
    values = rng.choice(example.reshape(-1), shape)
    if not kind:
        return values
    if kind == "count":
        return np.asarray(np.clip(np.rint(values * (end / was)), min(example.min(), 1), end))
    positions = rng.integers(0, end, shape)
    if kind == "distinct":  # With too few positions, the last ones are out of range and the case is left out.
        positions = rng.random((*shape[:-1], max(end, shape[-1]))).argsort(-1)[..., : shape[-1]]
    elif positions.size:
        positions.flat[rng.integers(positions.size)] = end - 1
    return np.where(values < 0, values, positions)  # A negative one is a marker, such as a label to ignore.


def _mask(rng: np.random.Generator, example: Array, shape: Shape) -> Array:
    """The first position of each row is like the example's first, so that no row is masked as a whole."""
    first = example.flat[0]
    others = example[example != first]
    second = others[0] if others.size else not first
    is_first = rng.random(shape) < np.clip(1 - others.size / example.size, 0.3, 0.7)
    is_first[..., :1] |= len(shape) > 1 or shape[0] > 1
    return np.asarray(np.where(is_first, first, second))


class Hard(NamedTuple):
    name: str
    why: str
    distribution: Distribution
    has_kinks: bool = False  # It has zeros or ties, where a gradient may be one of several.
    needs_32_bits: bool = False


@dataclass(frozen=True)
class Spread:
    """The range of a float input's example."""

    mean: float
    deviation: float
    low: float
    high: float
    is_masked: bool  # whether some of it is −inf

    @classmethod
    def of(cls, example: Array) -> "Spread":
        values = _sample(example)
        usual = values[np.abs(values) < 1e30]
        is_masked = bool(np.isneginf(values).any())
        if not usual.size or not usual.any():
            return cls(0, 0.5, -1, 1, is_masked)
        mean = float(usual.mean())
        if not usual.std():  # Such as a norm's weights, which start as ones and hide a kernel that ignores them.
            return cls(mean, abs(mean) / 4, mean - abs(mean) / 2, mean + abs(mean) / 2, is_masked)
        is_centred = abs(mean) < 4 * usual.std() / np.sqrt(usual.size)
        return cls(0 if is_centred else mean, float(usual.std()), float(usual.min()), float(usual.max()), is_masked)

    def within(self, factor: float = 1) -> Distribution:
        return {"uniform": {"low": _short(self.low * factor), "high": _short(self.high * factor)}}

    def usual(self, factor: float = 1, **modifiers: Any) -> Distribution:
        """An input that has only one sign may have to keep it, as a variance or the logarithm of a gate does."""
        normal = {"normal": {"mean": _short(self.mean * factor), "std": _short(self.deviation * factor)}}
        [(name, parameters)] = (normal if self.low < 0 < self.high else self.within(factor)).items()
        return {name: {key: value for key, value in parameters.items() if (key, value) != ("mean", 0)} | modifiers}

    def shifted(self, deviations: float) -> Distribution:
        return {"normal": {"mean": _short(self.mean + deviations * self.deviation), "std": _short(self.deviation)}}

    def hard(self) -> Iterator[Hard]:
        """The most telling first."""
        yield Hard("huge", "Large values overflow an exponential or a square, and reach every clamp.", self.usual(300))
        yield Hard("small", "Small values show a missing or misplaced epsilon.", self.usual(2**-10))
        yield Hard("above", "A mean far above the spread shows cancellation and overflow.", self.shifted(100))
        yield Hard("below", "A mean far below 0 shows a wrong identity, and underflow.", self.shifted(-100))
        # A one-pass variance errs with the square of the shift. At 100 deviations, float32 still hides that within the
        # error that the level `fast` allows a reciprocal root. 16 bits can't hold both this mean and the spread.
        why = "Here cancellation costs far more than any approximate instruction does."
        yield Hard("far_above", why, self.shifted(1000), needs_32_bits=True)
        yield Hard("signed", "A kernel may rely on the sign or the size of the example.", {"normal": {"std": 3}})
        yield Hard("large", "Moderately large values reach the tails of a function.", self.usual(32))
        yield Hard("zero_rows", "A row of zeros gives 0/0.", self.usual(zero_rows=True), has_kinks=True)
        yield Hard("whole", "Whole numbers meet thresholds exactly, and tie.", {"integers": {}}, has_kinks=True)
        yield Hard("row_scales", "Rows of different scales show what leaks between them.", {"row_scales": {}})
        yield Hard("constant", "Equal values have no variance, and round alike.", {"constant": {}}, has_kinks=True)
        yield Hard("tiny", "Tiny values show an epsilon that the definition doesn't have.", {"tiny": {}})
        yield Hard("peak", "One large value at the end must count.", self.usual(peak="last"))


def _sample(example: Array) -> Array:
    return example.flat[:: example.size // _SAMPLE | 1].astype(np.float64)


def _short(value: float) -> float:
    return float(f"{value:.3g}")

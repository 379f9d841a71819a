"""Finds the formula by which an output's size follows from the inputs' sizes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from opgauge.spec.document import Place
from opgauge.spec.grammar import Expression

Sample = tuple[Mapping[str, int], int]  # the free sizes, and the output's size there

_LARGEST_STRIDE = 64


def causes(samples: Sequence[Sample]) -> list[str]:
    """The sizes whose change alone has changed the output. The first sample is the one that the others differ from."""
    base, usual = samples[0]
    moves = ([name for name in base if sizes[name] != base[name]] for sizes, size in samples if size != usual)
    return list(dict.fromkeys(moved[0] for moved in moves if len(moved) == 1))


def formula_for(samples: Sequence[Sample]) -> str | None:
    """The simplest that fits every sample."""
    for text in _guesses(causes(samples), samples):
        formula = Expression(text, Place("", 0))
        if all(formula(sizes) == size for sizes, size in samples):
            return text
    return None


def _guesses(names: Sequence[str], samples: Sequence[Sample]) -> Iterator[str]:
    base, usual = samples[0]
    if not names:
        yield str(usual)
        yield from (f"min({', '.join(pair)})" for pair in itertools.combinations(base, 2))
        return
    product = math.prod(base[name] for name in names)
    if usual % product == 0:
        yield " * ".join([str(usual // product)] * (usual != product) + [*names])
    yield _plus(" + ".join(names), usual - sum(base[name] for name in names))
    if len(names) == 1:
        yield from _strided(names[0], samples)
        yield f"min({names[0]}, {max(size for _, size in samples)})"
    for first, second in itertools.permutations(base, 2):
        yield from (f"min({first}, {second})", f"max({first}, {second})")
        yield _plus(f"{first} - {second}", usual - base[first] + base[second])
    common = math.gcd(usual, product)
    yield f"{' * '.join(names)} * {usual // common} // {product // common}"


def _strided(name: str, samples: Sequence[Sample]) -> Iterator[str]:
    """(a·n + b) // stride, as convolutions and pooling have it."""
    points = sorted((sizes[name], size) for sizes, size in samples)
    slope = (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])
    for stride in range(1, _LARGEST_STRIDE + 1):
        if (factor := round(slope * stride)) > 0:
            offset = max(size * stride - factor * n for n, size in points)
            numerator = _plus(f"{factor} * {name}" if factor > 1 else name, offset)
            yield f"({numerator}) // {stride}" if stride > 1 else numerator


def _plus(text: str, offset: int) -> str:
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text

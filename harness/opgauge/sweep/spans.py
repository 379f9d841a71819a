"""Where a kernel fails, as a few spans of inputs however many fail."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from opgauge.dtypes import Array

MAX_SPANS = 32


@dataclass(frozen=True)
class Example:
    """One input, by its position in the sweep."""

    position: int
    got: float
    expected: float
    ulps: float
    share: float  # of its bound


@dataclass(frozen=True)
class Span:
    """A range of inputs whose first and last fail. `failed` counts all in it that do."""

    first: int
    last: int
    failed: int
    worst: Example


def groups(firsts: Array, lasts: Array, most: int = MAX_SPANS) -> list[slice]:
    """Cut ascending runs at their widest gaps. What comes out doesn't depend on how they were joined before."""
    gaps = firsts[1:] - lasts[:-1] - 1
    cuts = np.flatnonzero(gaps)
    cuts = np.sort(cuts[np.argsort(-gaps[cuts], kind="stable")[: most - 1]]) + 1
    return [slice(*ends) for ends in pairwise([0, *cuts.tolist(), len(firsts)])] if len(firsts) else []


def joined(spans: Sequence[Span], most: int = MAX_SPANS) -> list[Span]:
    firsts, lasts = np.array([span.first for span in spans]), np.array([span.last for span in spans])
    parts = [spans[group] for group in groups(firsts, lasts, most)]
    return [Span(p[0].first, p[-1].last, sum(span.failed for span in p), worst_of(p)) for p in parts]


def worst_of(spans: Sequence[Span]) -> Example:
    return max((span.worst for span in spans), key=lambda example: example.share)

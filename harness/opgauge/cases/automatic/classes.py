"""The classes of sizes by which kernels choose their code."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

VECTOR = 8
TILE = 64
NARROWEST_MODEL = 3072
WIDEST_MODEL = 16384


@dataclass(frozen=True)
class Limits:
    """The values that a size can take: the multiples of `step` from `low` to `high`."""

    step: int = 1
    low: int = 1
    high: float = math.inf

    @property
    def first(self) -> int:
        return self.at_least(1)

    def at_least(self, value: int) -> int:
        return -(-max(value, self.low) // self.step) * self.step


@dataclass(frozen=True, eq=False)
class SizeClass:
    name: str
    meaning: str
    members: tuple[int, ...]  # those that cases use, with the usual one first
    contains: Callable[[int, Limits], bool]

    def members_within(self, limits: Limits) -> tuple[int, ...]:
        return _members_within(self, limits)


@functools.cache
def _members_within(size_class: SizeClass, limits: Limits) -> tuple[int, ...]:
    own = size_class.members
    if size_class in (ONE, FEW):  # These count whole multiples, such as blocks or groups of heads.
        choices = [[limits.at_least(member * limits.step) for member in own]]
    else:
        choices = [[limits.at_least(member) for member in own], sorted(math.lcm(member, limits.step) for member in own)]
        choices.append([*range(limits.first, NARROWEST_MODEL, limits.step)])
    for values in choices:
        if valid := [v for v in values if limits.low <= v <= limits.high and size_class.contains(v, limits)]:
            return tuple(dict.fromkeys(valid))[: len(own)]
    return ()


def _is_whole_tiles(size: int) -> bool:
    return 0 < size < NARROWEST_MODEL and size % TILE == 0


ONE = SizeClass("one", "1, or the least that the size can be", (1,), lambda size, limits: size == limits.first)
FEW = SizeClass(
    "few",
    f"2 to {VECTOR - 1}, or that many of what it is a multiple of",
    (2, 3, 4, 5, 7),
    lambda size, limits: limits.first < size < VECTOR * limits.step,
)
VECTORS = SizeClass(
    "vectors",
    f"a multiple of {VECTOR}, but not of {TILE}",
    (16, 8, 24, 32, 48, 80, 136),
    lambda size, _: size < NARROWEST_MODEL and size % VECTOR == 0 and size % TILE != 0,
)
RAGGED = SizeClass(
    "ragged",
    f"over {TILE}, and no multiple of {VECTOR}",
    (65, 67, 100, 131, 259),
    lambda size, _: TILE < size < NARROWEST_MODEL and size % VECTOR != 0,
)
POWER = SizeClass(
    "power",
    f"a power of two, from {TILE}",
    (64, 128, 256, 1024),
    lambda size, _: _is_whole_tiles(size) and size.bit_count() == 1,
)
TILES = SizeClass(
    "tiles",
    f"any other multiple of {TILE}",
    (192, 320, 384, 768),
    lambda size, _: _is_whole_tiles(size) and size.bit_count() > 1,
)
WIDE = SizeClass(
    "wide",
    f"a model's width, {NARROWEST_MODEL} to {WIDEST_MODEL:,}; the classes above end below it",
    (3072, 4096, 5120, 6144, 8192, 12288, 16384),
    lambda size, _: NARROWEST_MODEL <= size <= WIDEST_MODEL,
)
CLASSES = (ONE, FEW, VECTORS, RAGGED, POWER, TILES, WIDE)

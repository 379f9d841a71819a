"""Precision levels: the shortcuts in arithmetic that a kernel says it takes."""

from collections.abc import Iterable
from dataclasses import dataclass

from opgauge.errors import unknown

LEVELS = ("accurate", "standard", "tf32", "half", "fast", "int8")  # the tightest first


@dataclass(frozen=True)
class Precision:
    """Some levels together. Every level but `accurate` includes `standard`."""

    levels: frozenset[str]

    @classmethod
    def of(cls, names: str | Iterable[str]) -> "Precision":
        given = {name.strip().lower() for name in (names.split("+") if isinstance(names, str) else names)}
        for name in sorted(given - {*LEVELS}):
            raise ValueError(unknown("precision level", name, LEVELS))
        if not given:
            raise ValueError(f"expected at least one of: {', '.join(LEVELS)}")
        return cls(frozenset(given | {"accurate"} | ({"standard"} if given != {"accurate"} else set())))

    def __contains__(self, level: str) -> bool:
        return level in self.levels

    def __str__(self) -> str:
        names = [level for level in LEVELS if level in self.levels]
        return "+".join(names[2:] or names[-1:])

    def with_level(self, level: str) -> "Precision":
        return Precision.of([*self.levels, level])


ACCURATE = Precision.of("accurate")
STANDARD = Precision.of("standard")

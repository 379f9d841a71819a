"""From a case's settings, which may depend on each other, to a plain value for every name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opgauge.spec.grammar import Expression
from opgauge.spec.model import Operation


@dataclass(frozen=True)
class About:
    """A value for a declared size that the spec's author didn't write. It moves to fit the declaration."""

    value: int
    counts_multiples: bool = False  # whether 3 means three of what the size is a multiple of


def resolve(op: Operation, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Sizes, attributes and all other settings. ValueError if a size has no whole value."""
    scope = _Scope(op, settings)
    return {name: scope[name] for name in scope.written}


class _Scope(dict[str, Any]):
    """Works out each value when it is first needed, so the order of the settings doesn't matter."""

    def __init__(self, op: Operation, settings: Mapping[str, Any]) -> None:
        self.op = op
        self.written: dict[str, Any] = {name: a.default_formula or a.default for name, a in op.attributes.items()}
        self.written |= settings
        for name, size in op.sizes.items():
            if size.value:
                self.written[name] = size.value
            elif name not in settings and isinstance(self.written[name], int):
                self.written[name] = About(self.written[name])
        self.open: list[str] = []

    def __missing__(self, name: str) -> Any:
        if name in self.open:
            raise ValueError(f"these depend on each other: {', '.join(self.open[self.open.index(name) :])}")
        written = self.written[name]
        self.open.append(name)
        value = self._evaluate(name, written)
        self.open.pop()
        if name in self.op.dims:
            value = value if isinstance(value, tuple) else (value,)
            if not all(isinstance(size, int) and size >= 0 for size in value):
                raise ValueError(f"{name} is {value}; sizes are whole numbers ≥ 0")
        self[name] = value
        return value

    def _evaluate(self, name: str, value: Any) -> Any:
        if isinstance(value, Expression):
            return value(self)
        if isinstance(value, About):
            size = self.op.sizes[name]
            return size.fit(value.value * (size.step(self) if value.counts_multiples else 1), self)
        if isinstance(value, tuple):
            return tuple(self._evaluate(name, item) for item in value)
        return value

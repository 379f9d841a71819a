"""What a spec declares about a size: how it follows from others, or which values it can take."""

from collections.abc import Iterator
from dataclasses import dataclass

from opgauge.spec.grammar import Expression, Scope


@dataclass(frozen=True)
class Size:
    """A size of an array, or a whole-number attribute that is declared as one."""

    name: str
    value: Expression | None = None  # if it is derived from others
    multiple_of: Expression | None = None
    one_of: tuple[Expression, ...] = ()
    min: Expression | None = None
    max: Expression | None = None  # the most that opgauge chooses by itself; larger calls are still valid

    @property
    def tied_to(self) -> set[str]:
        """The names that can't change without a change to this size."""
        rules = [rule for rule in (self.value, self.multiple_of, *self.one_of) if rule]
        return {name for rule in rules for name in rule.names}

    def conditions(self) -> Iterator[tuple[str, str]]:
        """For each rule, the condition under which a call breaks it, and the rule in words."""
        name = self.name
        if self.multiple_of:
            yield f"not is_multiple({name}, {self.multiple_of})", f"be a multiple of {self.multiple_of}"
        if self.one_of:
            options = [str(option) for option in self.one_of]
            yield f"{name} not in [{', '.join(options)}]", f"be {' or '.join(options)}"
        if self.min:
            yield f"{name} < ({self.min})", f"be at least {self.min}"

    def step(self, scope: Scope) -> int:
        return max(int(self.multiple_of(scope)), 1) if self.multiple_of else 1

    def fit(self, wanted: int, scope: Scope) -> int:
        """The first valid value from `wanted` upward, or the last one below the maximum."""
        if self.one_of:
            options: list[int] = [option(scope) for option in self.one_of]
            return wanted if wanted in options else options[0]
        step = self.step(scope)
        if self.max:
            wanted = min(wanted, max(int(self.max(scope)) // step, 1) * step)
        if self.min:
            wanted = max(wanted, int(self.min(scope)))
        return -(-wanted // step) * step

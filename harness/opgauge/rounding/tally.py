"""What one run of a function was made of, and how much it cost."""

import math
from dataclasses import dataclass, field

_OVERHEAD = 6000  # A step of any size takes as long as so many elements do.


class Unmodelled(Exception):
    """The model of arithmetic can't follow a function. The text continues the words "the reference"."""


class TooCostly(Exception):
    """A run has passed its tally's limit."""


@dataclass
class Tally:
    """Work is counted in elements and not in seconds, so that the same call always gets the same cases."""

    limit: float = math.inf
    is_watchful: bool = False  # whether the run also looks for steps that the model can't see, which is slower
    elements: float = 0
    work: float = 0  # the elements, and a fixed amount for each step
    steps: set[str] = field(default_factory=set)
    random_step: str = ""  # the first that drew random numbers

    def count(self, step: str, elements: float) -> None:
        self.steps.add(step)
        self.elements += elements
        self.work += elements + _OVERHEAD
        if self.work > self.limit:
            raise TooCostly

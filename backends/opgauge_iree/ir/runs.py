"""A run is 32 consecutive elements of a row, which is the unit that block formats pack."""

from collections.abc import Iterator
from dataclasses import dataclass

from opgauge_iree.ir.task import Buffer, Strip, Task
from opgauge_iree.ir.values import INDEX, Value, concatenate, constant, select

RUN = 32
HALF_RUN = RUN // 2


@dataclass(frozen=True)
class Run:
    """The lanes that decode one run. A CPU holds all of it in one vector, and a GPU's thread holds one element."""

    task: Task
    strip: Strip  # Its positions count from the start of the run.

    def bytes(self, buffer: Buffer) -> Value:
        """One byte for each lane. They stay 8 bits wide on a CPU, and a GPU extends them to 32 with their sign."""
        return self._widened(self.strip.load_picked(buffer, lambda position: position))

    def nibbles(self, buffer: Buffer, span: int) -> Value:
        """Each `span` bytes hold `span` elements in their low 4 bits, and the next `span` in their high 4 bits."""
        packed = self.strip.load_picked(buffer, lambda position: position // (2 * span) * span + position % span)
        is_high = (self.strip.positions().to("i32") & span).differs(0)
        packed = self._widened(packed)
        return select(is_high, packed >> 4, packed) & 15

    def halves(self) -> list[Value]:
        """The numbers of the halves of the run that these lanes hold."""
        positions = self.strip.positions()
        return [constant(half, INDEX) for half in range(2)] if positions.lanes else [positions // HALF_RUN]

    @staticmethod
    def spread(values: list[Value]) -> Value:
        """Give each lane its own value, given one for each of its `halves`."""
        return values[0] if len(values) == 1 else concatenate([value.splat(HALF_RUN) for value in values])

    @staticmethod
    def _widened(stored: Value) -> Value:
        return stored if stored.lanes else stored.to("i32", signed=True)


def runs(task: Task, count: Value) -> Iterator[tuple[Value, Run]]:
    """This task's share of some runs, each with its number. The launch's grid must have a width of RUN."""
    task.lanes = RUN
    for number in task.items(count):
        for strip in task.strips(constant(RUN, INDEX)):
            yield number, Run(task, strip)

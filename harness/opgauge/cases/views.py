"""How an array lies in memory, where that isn't one element after another."""

import math
from dataclasses import dataclass

from opgauge.dtypes import Shape

VIEW_KINDS = ("transposed", "permuted", "sliced", "stepped", "broadcast")


@dataclass(frozen=True)
class View:
    """One of the views that array libraries hand to kernels:

    transposed  the last two axes are swapped in memory
    permuted    the first two axes are swapped in memory, as with heads and tokens
    sliced      some columns of a wider array, so that rows have a gap between them
    stepped     every second element of each row
    broadcast   one row stands for all rows, as in an expanded gradient
    """

    kind: str
    gap: int = 0  # elements between the rows of a sliced array
    is_promised: bool = False  # whether the spec says that every kernel takes it

    def strides(self, shape: Shape) -> Shape:
        """In elements. An array with too few axes for this view stays contiguous."""
        if not shape or 0 in shape:
            return dense_strides(shape)
        if self.kind == "sliced":
            return dense_strides((*shape[:-1], shape[-1] + self.gap))
        if self.kind == "stepped":
            return tuple(2 * stride for stride in dense_strides(shape))
        if len(shape) == 1:
            return (1,)
        if self.kind == "broadcast":
            return (*[0] * (len(shape) - 1), 1)
        first = 0 if self.kind == "permuted" else len(shape) - 2
        return _swapped(dense_strides(_swapped(shape, first)), first)


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _swapped(items: Shape, first: int) -> Shape:
    return (*items[:first], items[first + 1], items[first], *items[first + 2 :])

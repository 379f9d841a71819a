"""Calls whose arrays have a layout that the kernels can't read or write, by way of contiguous copies."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from opgauge import Array, Inputs, Kernel


def with_blanks(arrays: Inputs, replaced: Collection[int], first: int = 0) -> list[Any]:
    """The arrays, numbered from `first`, with an empty contiguous one in the place of each that is `replaced`."""
    return [np.empty(a.shape, a.dtype) if a is not None and i in replaced else a for i, a in enumerate(arrays, first)]


class CopyingKernel(Kernel):
    """`copied` counts through the inputs and then the outputs. The copies are part of the transfers."""

    def __init__(self, kernel: Kernel, copied: Collection[int]) -> None:
        self.kernel = kernel
        self.copied = copied

    def upload(self, inputs: Inputs, out: Sequence[Array]) -> Any:
        sources = [a.copy() if a is not None and i in self.copied else a for i, a in enumerate(inputs)]
        return out, self.kernel.upload(sources, with_blanks(out, self.copied, len(inputs)))

    def call(self, arguments: Any) -> Any:
        out, uploaded = arguments
        return out, self.kernel.call(uploaded)

    def download(self, results: Any) -> tuple[Array, ...]:
        out, finished = results
        for array, filled in zip(out, self.kernel.download(finished), strict=True):
            if filled is not array:
                array[...] = filled
        return tuple(out)


class CopyingOnHost(Kernel):
    """With no transfers to leave out, the copies are part of the call and of its time."""

    def __init__(self, kernel: Kernel, copied: Collection[int]) -> None:
        self.copying = CopyingKernel(kernel, copied)

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> Any:
        return self.copying.run(*arguments)

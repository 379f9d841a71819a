"""Times one backend's kernel on one workload, in the process that holds the backend."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgauge.backend import Backend, dtypes_of
from opgauge.cases.case import Case
from opgauge.direct import as_function
from opgauge.dtypes import Array
from opgauge.plugins import Source
from opgauge.spec.model import Operation


@dataclass(frozen=True)
class Round:
    """Medians over the calls of one round, in seconds."""

    kernel: float
    transfers: float


class Workload:
    """With `as_called`, a call goes through `opgauge.kernel`, and so includes allocation and transfers."""

    def __init__(self, backend: Backend, op: Operation, case: Case, seed: int, as_called: bool = False) -> None:
        self.rng = case.generator(seed)
        named = zip(op.inputs, case.draw(self.rng), strict=True)
        self.inputs = [a if a is None else _with_gaps(a, case.gaps.get(t.name, 0)) for t, a in named]
        blank = zip(op.outputs, case.blank_arrays(op)[1], strict=True)
        self.out = [_with_gaps(array, case.gaps.get(output.name, 0)) for output, array in blank]
        self.keywords = {**case.attributes, "out": self.out if case.gaps else None}
        self.function = as_function(backend, op) if as_called else None

        started = time.perf_counter()
        self.kernel = backend.prepare(op, dtypes_of(op, self.inputs), dict(case.attributes))
        self.uploaded = self.kernel.upload(self.inputs, self.out)
        self.call()
        self.first_call = time.perf_counter() - started  # with the set-up and any compilation

    def call(self) -> Any:
        if self.function:
            return self.function(*self.inputs, **self.keywords)
        results = self.kernel.call(self.uploaded)
        self.kernel.synchronize()
        return results

    def round(self, seconds: float) -> Round:
        """No call sees the same inputs as an earlier one, so that a remembered answer can't win."""
        arrays = [array for array in self.inputs if array is not None and array.size > 1]
        for array in arrays:
            array[...] = np.roll(array, 1)
        kernel, transfers, clock = list[float](), list[float](), time.perf_counter
        deadline = clock() + seconds
        while not kernel or clock() < deadline:
            for array in arrays:
                i, j = self.rng.integers(array.size, size=2).tolist()
                array.flat[i], array.flat[j] = array.flat[j], array.flat[i]
            before = clock()
            if not self.function:
                self.uploaded = self.kernel.upload(self.inputs, self.out)
            start = clock()
            results = self.call()
            stop = clock()
            if not self.function and not kernel:  # once: it may be slow, and it would cool the caches
                self.kernel.download(results)
                transfers.append(start - before + clock() - stop)
            kernel.append(stop - start)
            del results
        return Round(statistics.median(kernel), sum(transfers))


def _with_gaps(array: Array, gap: int) -> Array:
    if not gap:
        return array
    spaced = np.empty((*array.shape[:-1], array.shape[-1] + gap), array.dtype)[..., : array.shape[-1]]
    spaced[...] = array
    return spaced


class Stopwatch:
    """What a timing worker holds."""

    def __init__(self, source: Source) -> None:
        self.backend = source.load()

    def begin(self, op: Operation, case: Case, seed: int, as_called: bool) -> tuple[float, bool]:
        """Gives the time of the first call, and whether the backend runs on the host."""
        self.workload = Workload(self.backend, op, case, seed, as_called)
        return self.workload.first_call, bool(self.backend.on_host)

    def round(self, seconds: float) -> Round:
        return self.workload.round(seconds)

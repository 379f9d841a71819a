"""Times one kernel on one workload, looks at what every call gave, and keeps the calls that are to be judged."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opgauge.backend import BadOutputs
from opgauge.bench.contention import Contention
from opgauge.bench.distance import Baseline
from opgauge.bench.scenes import CHANGED, CHECKED, NUDGED, PLAIN, Scene
from opgauge.bench.workload import Misbehaviour, Workload
from opgauge.dtypes import Array
from opgauge.faults import Fault
from opgauge.judge.verdict import Outputs
from opgauge.spec.functions import describe_exception

_MOST_DRAWS = 3  # in a round, where every call needs a reference of its own


@dataclass(frozen=True)
class Round:
    """Medians over the calls of one round, in seconds."""

    kernel: float
    transfers: float
    lost: float  # the share of the round that it waited for a CPU, because of other programs


@dataclass(frozen=True)
class KeptCall:
    number: int  # among all the calls of its workload, from 1
    scene: Scene
    outputs: Outputs


class Stopwatch:
    def __init__(self, workload: Workload, ignored: Sequence[Array | None]) -> None:
        """`ignored` has, for each output, the positions that may hold anything in a timed call."""
        self.workload = workload
        self._ignored = ignored
        self._kept: list[KeptCall] = []
        self._baseline: Baseline | None = None
        self._farthest: KeptCall | None = None
        self._greatest_distance = -1.0

    def begin(self) -> float:
        """Gives the time of the first call, with the set-up and any compilation."""
        workload = self.workload
        first_call = workload.setup_seconds + self._call(CHECKED) + workload.upload_seconds
        for scene in (PLAIN, CHANGED, NUDGED):
            self._call(scene)
        plain, changed, nudged = (call.outputs for call in self._kept[-3:])
        if workload.scenes.can_count:
            self._baseline = Baseline(plain, changed, nudged, self._ignored)
        return first_call

    def round(self, seconds: float) -> Round:
        workload = self.workload
        kernel: list[float] = []
        transfers: list[float] = []
        contention = Contention()
        started = time.perf_counter()
        deadline = started + seconds
        while not kernel or (time.perf_counter() < deadline if self._baseline else len(kernel) < _MOST_DRAWS):
            kernel.append(self._call(workload.scenes.of_call(workload.calls)))
            transfers.append(workload.upload_seconds + workload.download_seconds)
        lost = contention.lost_seconds(len(kernel)) / (time.perf_counter() - started)
        return Round(statistics.median(kernel), statistics.median(transfers), min(lost, 1))

    def finish(self) -> None:
        """Go back to the first inputs, which a kernel gets wrong if it has learnt anything from the timed ones."""
        self._call(CHECKED)

    def inspect(self) -> None:
        """After each call. A timed one is kept only if it is the farthest so far from its baseline."""
        workload = self.workload
        outputs = workload.collect()
        if not self._baseline or not workload.scene.code:
            self._kept.append(self._copy(outputs))
        elif (distance := self._baseline.distance(outputs, workload.scene.is_changed)) > self._greatest_distance:
            self._greatest_distance = distance
            self._farthest = self._copy(outputs)
        workload.discard(outputs)

    def take_kept(self, with_farthest: bool) -> list[KeptCall]:
        """Hand over the calls that were kept since the last time."""
        kept = self._kept
        self._kept = []
        if with_farthest and self._farthest:
            kept.append(self._farthest)
            self._farthest = None
        return kept

    def _call(self, scene: Scene) -> float:
        self.workload.stage(scene)
        started = time.perf_counter()
        self.workload.call()
        seconds = time.perf_counter() - started
        self.inspect()
        if (own := self.workload.own_seconds) is None:
            return seconds
        self.workload.download_seconds += seconds - own  # The rest of the call was the way there and back.
        return own

    def _copy(self, outputs: Outputs) -> KeptCall:
        copies = [None if array is None else np.array(array, order="C") for array in outputs]
        return KeptCall(self.workload.calls, self.workload.scene, copies)


def fault_of(error: BaseException) -> Fault:
    """For anything that a step of a stopwatch raised."""
    if isinstance(error, Misbehaviour | BadOutputs):
        return Fault(error.kind if isinstance(error, Misbehaviour) else "type", str(error))
    kinds = {MemoryError: "memory", SystemExit: "crash", NotImplementedError: "refusal"}
    kind = next((kind for raised, kind in kinds.items() if isinstance(error, raised)), "error")
    return Fault(kind, f"raised {describe_exception(error)}")

"""One backend in a persistent worker, which is replaced whenever it can't be trusted."""

import collections
import functools
import math
import time
from collections.abc import Sequence

from opgauge.cases.data import CaseData
from opgauge.errors import SetupError
from opgauge.isolation.caller import Description, KernelCaller, Observation
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.judge.verdict import Fault
from opgauge.plugins import Source
from opgauge.spec.model import Operation

LOAD_SECONDS = 120.0  # importing a framework may take far longer than any case
MEMORY_ALLOWANCE = 4 << 30  # beyond what the backend holds once loaded
MEMORY_PER_INPUT_BYTE = 16


class IsolatedBackend:
    def __init__(self, source: Source, timeout: float) -> None:
        self.source, self.timeout = source, timeout
        self.printed = ""  # by the last trial
        self.worker: Worker[KernelCaller] | None = None
        self._ops: dict[str, Operation] = {}
        self._loaded_memory = 0
        self._hangs = collections.Counter[str]()
        self._slowest = 0.0

    def describe(self, ops: Sequence[Operation]) -> Description:
        try:
            return self._start().call(KernelCaller.describe, ops)
        except WorkerLost as lost:
            return Description(f"its availability check failed: {lost}")
        finally:
            self.close()

    def exercise(self, op: Operation, trial: CaseData) -> Observation:
        used = self.worker is not None
        observation = self._attempt(op, trial, fence=True)
        fault = observation.fault
        if fault and fault.kind == "memory" and used:  # earlier cases may have filled its caches
            return self._attempt(op, trial, fence=True)
        if (
            fault
            and fault.kind == "crash"
            and not trial.once
            and ("SIGSEGV" in fault.reason or "SIGBUS" in fault.reason)
        ):
            printed = self.printed
            if not self._attempt(op, trial, fence=False).fault:
                reason = f"touches memory past the end of an input: {fault.reason} when a protected page follows it"
                return Observation(fault=Fault("overrun", reason))
            self.printed = printed
        return observation

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker, self._ops = None, {}

    def _start(self) -> Worker[KernelCaller]:
        if self.worker is None:
            try:
                self.worker = Worker(functools.partial(KernelCaller, self.source), max(LOAD_SECONDS, self.timeout))
            except WorkerLost as lost:
                raise SetupError(f"the backend {self.source.label} can't be loaded: {lost}") from None
            self._loaded_memory = self.worker.memory
        return self.worker

    def _patience(self, op: Operation) -> float:
        """A kernel that keeps hanging has failed already, and would take hours at the full timeout."""
        if self._hangs[op.name] < 2:
            return self.timeout
        return min(self.timeout, max(2, math.ceil(20 * self._slowest)))

    def _attempt(self, op: Operation, trial: CaseData, fence: bool) -> Observation:
        worker = self._start()
        size = sum(array.nbytes for array in trial.inputs if array is not None)
        worker.timeout, started = self._patience(op), time.monotonic()
        worker.max_memory = self._loaded_memory + MEMORY_ALLOWANCE + MEMORY_PER_INPUT_BYTE * size
        try:
            if self._ops.get(op.name) is not op:
                worker.call(KernelCaller.learn, op)
                self._ops[op.name] = op
            observation = worker.call(KernelCaller.exercise, op.name, trial, fence)
            self._slowest = max(self._slowest, time.monotonic() - started)
        except WorkerLost as lost:
            self._hangs[op.name] += lost.kind == "hang"
            observation = Observation(fault=Fault(lost.kind, str(lost)))
        except BaseException:
            self.close()  # its answer may still be on the way
            raise
        self.printed = worker.printed
        if observation.fault and observation.fault.kind in ("crash", "hang", "memory", "overrun"):
            self.close()
        return observation

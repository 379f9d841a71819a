"""One backend in a persistent worker, which is replaced whenever it can't be trusted."""

import collections
import functools
import math
import os
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

import threadpoolctl

from opgauge.contract import Contract
from opgauge.errors import SetupError
from opgauge.faults import Fault
from opgauge.isolation.caller import Description, KernelCaller
from opgauge.isolation.record import CallRecord, Observation
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.plugins import Source
from opgauge.spec.model import Operation

LOAD_SECONDS = 120.0  # importing a framework may take far longer than any case
MEMORY_ALLOWANCE = 4 << 30  # beyond what the backend holds once loaded
MEMORY_PER_INPUT_BYTE = 16


def memory_limit(loaded: int, input_bytes: int) -> int:
    return loaded + MEMORY_ALLOWANCE + MEMORY_PER_INPUT_BYTE * input_bytes


def kernel_python() -> str:
    """The Python that loads backends. If it is an emulated one, the references are still computed at full speed."""
    if not (name := os.environ.get("OPGAUGE_KERNEL_PYTHON")):
        return sys.executable
    if not (path := shutil.which(name)):
        raise SetupError(f"OPGAUGE_KERNEL_PYTHON is {name!r}, and there is no such program")
    return path


def _start_caller(source: Source) -> KernelCaller:
    """There is a worker for each core, so threads that spin while they wait would take most of the others' time.

    Only NumPy's BLAS is loaded yet. The kernel's own libraries keep all their threads, so that a race still shows.
    """
    threadpoolctl.threadpool_limits(1)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    return KernelCaller(source)


class IsolatedBackend:
    def __init__(self, source: Source, timeout: float) -> None:
        self.source = source
        self.timeout = timeout
        self.printed = ""  # during the last record
        self.worker: Worker[KernelCaller] | None = None
        self._learnt: dict[str, Operation] = {}  # by this worker
        self._contracts: dict[str, Sequence[Contract]] = {}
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

    def contracts(self, op: Operation) -> Sequence[Contract]:
        if op.name not in self._contracts:
            self._start(op)
        return self._contracts[op.name]

    def perform(self, op: Operation, record: CallRecord) -> list[Observation]:
        """What each call did, up to the first that the worker didn't survive."""
        was_used = self.worker is not None
        seen = self._attempt(op, record)
        if was_used and _has_fault(seen[-1], "memory"):  # earlier cases may have filled its caches
            seen = self._attempt(op, record)
        printed = self.printed
        call = record.calls[len(seen) - 1]
        if call.placement != "inside" and _has_fault(seen[-1], "crash", "SIGSEGV", "SIGBUS"):
            rest = replace(record, calls=record.calls[len(seen) :])
            seen[-1] = self._explained(op, replace(record, calls=[call]), seen[-1])
            if rest.calls and not seen[-1].is_fatal:
                seen += self.perform(op, rest)
        self.printed = printed
        return seen

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None
        self._learnt = {}

    def _explained(self, op: Operation, record: CallRecord, crashed: Observation) -> Observation:
        """Repeat a call that crashed beside a protected page: with that page open, and then with it read-only."""
        [call] = record.calls
        calls = [replace(call, protection="open"), replace(call, protection="read-only")]
        opened, *read_only = self._attempt(op, replace(record, calls=calls))
        if _has_fault(opened, "crash"):
            return crashed
        side, page = ("past the end", "follows") if call.placement == "end" else ("before the start", "precedes")
        is_write = any(_has_fault(each, "crash") for each in read_only)
        what = f"writes {side} of an array" if is_write else f"touches memory {side} of an input or an output"
        fault = Fault(
            "overrun", f"{what}: {crashed.faults[0].reason} when a protected page {page} it", is_stray_write=is_write
        )
        return replace(opened, faults=[fault, *opened.faults])

    def _start(self, op: Operation | None = None) -> Worker[KernelCaller]:
        try:
            if self.worker is None:
                make = functools.partial(_start_caller, self.source)
                self.worker = Worker(make, max(LOAD_SECONDS, self.timeout), kernel_python())
                self._loaded_memory = self.worker.memory
            if op and self._learnt.get(op.name) is not op:
                self.worker.timeout = max(LOAD_SECONDS, self.timeout)
                self.worker.max_memory = math.inf
                self._contracts[op.name] = self.worker.call(KernelCaller.learn, op)
                self._learnt[op.name] = op
                if len(self._learnt) == 1:  # a backend may import its library only now
                    self._loaded_memory = self.worker.memory
        except WorkerLost as lost:
            self.close()
            raise SetupError(f"the backend {self.source.label} can't be loaded: {lost}") from None
        return self.worker

    def _patience(self, op: Operation) -> float:
        """A kernel that keeps hanging has failed already, and would take hours at the full timeout."""
        if self._hangs[op.name] < 2:
            return self.timeout
        return min(self.timeout, max(2, math.ceil(20 * self._slowest)))

    def _attempt(self, op: Operation, record: CallRecord) -> list[Observation]:
        worker = self._start(op)
        inputs = (operand.values for operand in record.calls[0].inputs if operand)
        worker.max_memory = memory_limit(self._loaded_memory, sum(a.nbytes for a in inputs if a is not None))
        worker.timeout = self._patience(op)
        started = time.monotonic()
        seen: list[Observation] = []
        try:
            for observation in worker.stream(KernelCaller.perform, record):
                twin = observation.repeats
                seen.append(observation if twin is None else replace(observation, outputs=seen[twin].outputs))
            self._slowest = max(self._slowest, time.monotonic() - started)
        except WorkerLost as lost:
            self._hangs[op.name] += lost.kind == "hang"
            # A worker may also be lost just after its last call, as when that call has corrupted the heap.
            seen[len(record.calls) - 1 :] = []
            seen.append(Observation(faults=[Fault(lost.kind, str(lost))], is_fatal=True))
        except BaseException:
            self.close()  # its answer may still be on the way
            raise
        self.printed = worker.printed
        if seen[-1].is_fatal and not seen[-1].is_replaced:
            self.close()
        return seen


def _has_fault(observation: Observation, kind: str, *signals: str) -> bool:
    return any(f.kind == kind and (not signals or any(s in f.reason for s in signals)) for f in observation.faults)

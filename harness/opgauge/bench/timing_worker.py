"""A backend in a process of its own, which runs only during its turns, since idle thread pools spin."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from opgauge.bench.judging import Entry
from opgauge.bench.stopwatch import KeptCall, Round, Stopwatch, fault_of
from opgauge.bench.workload import Workload
from opgauge.errors import SetupError
from opgauge.faults import Fault
from opgauge.isolation.backend import LOAD_SECONDS, kernel_python, memory_limit
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.plugins import Source
from opgauge.spec.model import Operation


@dataclass
class Turn:
    """What came of one step."""

    first_call: float | None = None
    round: Round | None = None
    kept: list[KeptCall] = field(default_factory=list)
    fault: Fault | None = None  # after which the workload can't go on


class _Host:
    """The worker's side."""

    def __init__(self, source: Source) -> None:
        self.backend = source.load()
        self.stopwatch: Stopwatch | None = None

    def begin(self, op: Operation, entry: Entry, as_called: bool) -> Turn:
        def step() -> Turn:
            workload = Workload(self.backend, op, entry.fit.contract, entry.scenes, as_called)
            self.stopwatch = Stopwatch(workload, entry.ignored)
            return Turn(first_call=self.stopwatch.begin())

        return self._attempt(step)

    def round(self, seconds: float) -> Turn:
        stopwatch = self._begun()
        return self._attempt(lambda: Turn(round=stopwatch.round(seconds)))

    def finish(self) -> Turn:
        turn = self._attempt(self._begun().finish, is_last=True)
        self.stopwatch = None
        return turn

    def _begun(self) -> Stopwatch:
        assert self.stopwatch
        return self.stopwatch

    def _attempt(self, step: Callable[[], Turn | None], is_last: bool = False) -> Turn:
        try:
            turn = step() or Turn()
            self._begun().workload.check_inputs()
        except SetupError:
            raise
        except BaseException as error:
            turn = Turn(fault=fault_of(error))
        if self.stopwatch:
            turn.kept = self.stopwatch.take_kept(with_farthest=is_last or bool(turn.fault))
        return turn


class TimingWorker:
    """Its process is started when it is first needed, and again after a fault."""

    def __init__(self, source: Source, timeout: float) -> None:
        self.source = source
        self.timeout = timeout
        self._worker: Worker[_Host] | None = None
        self._loaded_memory = 0
        self._array_bytes = 0

    def begin(self, op: Operation, entry: Entry, as_called: bool, array_bytes: int) -> Turn:
        self._array_bytes = array_bytes
        return self._turn(lambda worker: worker.call(_Host.begin, op, entry, as_called))

    def round(self, seconds: float) -> Turn:
        return self._turn(lambda worker: worker.call(_Host.round, seconds), seconds)

    def finish(self) -> Turn:
        return self._turn(lambda worker: worker.call(_Host.finish))

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _turn(self, step: Callable[[Worker[_Host]], Turn], seconds: float = 0) -> Turn:
        try:
            if not self._worker:
                make = functools.partial(_Host, self.source)
                self._worker = Worker(make, max(LOAD_SECONDS, self.timeout), kernel_python())
                self._loaded_memory = self._worker.memory
            self._worker.timeout = self.timeout + seconds
            self._worker.max_memory = memory_limit(self._loaded_memory, self._array_bytes)
            self._worker.resume()
            turn = step(self._worker)
            self._worker.pause()
        except WorkerLost as lost:
            turn = Turn(fault=Fault(lost.kind, str(lost)))
        except RuntimeError as error:  # The backend has loaded before, but doesn't now.
            turn = Turn(fault=Fault("error", str(error).strip().splitlines()[-1]))
        if turn.fault:
            self.close()
        return turn

"""Judge processes, and how tasks are spread over them."""

import ctypes
import functools
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Concatenate

import threadpoolctl

from opgauge.errors import SetupError
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.run.case_runner import LEAST_JUDGING_SECONDS, CaseRunner, CaseTask
from opgauge.spec.model import Operation


def start_runner(ops: Sequence[Operation], seed: int, timeout: float) -> CaseRunner:
    """In a process of its own. There is one for each core, so more BLAS threads would only fight the others."""
    threadpoolctl.threadpool_limits(1)
    _keep_freed_memory()
    return CaseRunner(ops, seed, timeout, owns_process=True)


def _keep_freed_memory() -> None:
    """A reference makes many large temporaries. If glibc returned each one, the next would fault its pages in anew."""
    trim_threshold, mmap_threshold = -1, -3  # as malloc.h numbers them
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(mmap_threshold, 32 << 20)
    mallopt(trim_threshold, 256 << 20)


def perform(runner: CaseRunner, task: CaseTask) -> list[Any]:
    return task.perform(runner)


def lost_judge(lost: WorkerLost, timeout: float, case: str = "") -> SetupError:
    where = f" in the case {case}" * bool(case)
    if "SIGALRM" in str(lost):
        limit = max(timeout, LEAST_JUDGING_SECONDS)
        return SetupError(f"the spec's own code gave no answer within {limit:g} s{where}; --timeout allows more")
    return SetupError(f"the process that computes references was lost{where}: {lost}")


class JudgeProcess:
    """A `CaseRunner` in a process that is started when it is first needed, and again after it is lost."""

    def __init__(self, ops: Sequence[Operation], seed: int, timeout: float) -> None:
        self.timeout = timeout
        self._start = functools.partial(start_runner, ops, seed, timeout)
        self._worker: Worker[CaseRunner] | None = None

    def perform(self, task: CaseTask) -> list[Any]:
        return self._call(task.case.id, perform, task)

    def call[**P, R](
        self, function: Callable[Concatenate[CaseRunner, P], R], *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        return self._call("", function, *arguments, **keywords)

    def kill(self) -> None:
        """Safe from any thread."""
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _call[R](self, case: str, function: Callable[..., R], *arguments: Any, **keywords: Any) -> R:
        try:
            self._worker = self._worker or Worker(self._start)
            return self._worker.call(function, *arguments, **keywords)
        except SetupError:
            raise
        except BaseException as error:
            self.close()  # its answer may still be on the way
            if isinstance(error, WorkerLost):
                raise lost_judge(error, self.timeout, case) from None
            raise


def execute(
    ops: Sequence[Operation], tasks: Iterable[CaseTask], seed: int, timeout: float, jobs: int
) -> Generator[Any, None, None]:
    """Results as they come. `tasks` is read as judges become free; closing the iterator stops every worker."""
    pending, lock, stopped = iter(tasks), threading.Lock(), threading.Event()
    finished: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
    judges = [JudgeProcess(ops, seed, timeout) for _ in range(jobs)]

    def take() -> CaseTask | None:
        with lock:
            return None if stopped.is_set() else next(pending, None)

    def drive(judge: JudgeProcess) -> None:
        try:
            while task := take():
                finished.put(judge.perform(task))
        except BaseException as error:
            finished.put(error)
        finally:
            judge.close()
            finished.put(None)

    for judge in judges:
        threading.Thread(target=drive, args=[judge], daemon=True).start()
    try:
        for _ in judges:
            while (message := finished.get()) is not None:
                if isinstance(message, BaseException):
                    raise message
                yield from message
    finally:
        stopped.set()
        for judge in judges:
            judge.kill()

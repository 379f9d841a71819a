"""Spreads tasks over judge processes, one for each core."""

import functools
import queue
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from opgauge.errors import SetupError
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.run.case_runner import CaseRunner, CaseTask
from opgauge.spec.model import Operation


def perform(runner: CaseRunner, task: CaseTask) -> list[Any]:
    return task.perform(runner)


def execute(
    ops: Sequence[Operation], tasks: Iterable[CaseTask], seed: int, timeout: float, jobs: int
) -> Generator[Any, None, None]:
    """Results as they come. `tasks` is read as judges become free; closing the iterator stops every worker."""
    pending, lock, stopped = iter(tasks), threading.Lock(), threading.Event()
    finished: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
    judges: list[Worker[CaseRunner]] = []

    def take() -> CaseTask | None:
        with lock:
            return None if stopped.is_set() else next(pending, None)

    def drive() -> None:
        judge = task = None
        try:
            judges.append(judge := Worker(functools.partial(CaseRunner, ops, seed, timeout)))
            while task := take():
                finished.put(judge.call(perform, task))
        except WorkerLost as lost:
            where = f" in the case {task.case.id}" if task else ""
            finished.put(SetupError(f"the process that computes references was lost{where}: {lost}"))
        except BaseException as error:
            finished.put(error)
        finally:
            if judge:
                judge.close()
            finished.put(None)

    for _ in range(jobs):
        threading.Thread(target=drive, daemon=True).start()
    try:
        for _ in range(jobs):
            while (message := finished.get()) is not None:
                if isinstance(message, BaseException):
                    raise message
                yield from message
    finally:
        stopped.set()
        for judge in judges:
            judge.kill()

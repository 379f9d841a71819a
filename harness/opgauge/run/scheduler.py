"""Spreads units of work over judge processes, one for each core."""

import functools
import queue
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from opgauge.errors import SetupError
from opgauge.run.session import Session, Unit
from opgauge.run.worker import Worker, WorkerLost
from opgauge.spec.model import Operation


def perform(session: Session, unit: Unit) -> list[Any]:
    return unit.perform(session)


def execute(
    ops: Sequence[Operation], units: Iterable[Unit], seed: int, timeout: float, jobs: int
) -> Generator[Any, None, None]:
    """Results as they come. `units` is read as judges become free; closing the iterator stops every worker."""
    pending, lock, stopped = iter(units), threading.Lock(), threading.Event()
    finished: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
    judges: list[Worker[Session]] = []

    def take() -> Unit | None:
        with lock:
            return None if stopped.is_set() else next(pending, None)

    def drive() -> None:
        judge = unit = None
        try:
            judges.append(judge := Worker(functools.partial(Session, ops, seed, timeout)))
            while unit := take():
                finished.put(judge.call(perform, unit))
        except WorkerLost as lost:
            where = f" in the case {unit.case.id}" if unit else ""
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

"""Sends tasks to the Dask workers that can do them, and takes each result exactly once."""

import collections
import concurrent.futures as futures
import contextlib
import itertools
import logging
import pickle
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import distributed
import numpy as np

from opgauge.cluster import remote, shipping
from opgauge.cluster.remote import Gone, Job, Survey
from opgauge.errors import ClusterLost, SetupError
from opgauge.isolation.caller import Description
from opgauge.plugins import Source
from opgauge.run.case_runner import CaseTask
from opgauge.spec.model import Operation

PATIENCE = 15  # seconds to wait for a scheduler, or for a worker that can do the work
_ATTEMPTS = 8  # of one batch, on workers that are lost while they have it
_MOST_IN_FLIGHT = 256


@dataclass(frozen=True)
class _Call:
    """Unpickling this makes the call. So Dask sees only `pickle.loads` and bytes: the scheduler needs no opgauge,
    and a worker without it fails one task rather than its connection.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return remote.answer, (self.function, *self.arguments)


class Cluster:
    def __init__(self, address: str, send: Sequence[Path] = ()) -> None:
        self.address = address
        self.send = send
        self.run = secrets.token_hex(8)
        self.machines: dict[str, Survey] = {}  # by name: all that have taken part
        self.notices: list[str] = []
        self._members: dict[str, tuple[Survey | None, Any]] = {}  # by address, with the future that keeps the run there
        self._threads: dict[str, int] = {}
        self._lock = threading.Lock()
        self._refreshed = 0.0
        self._closed = False
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # we report what matters, once
        warnings.filterwarnings("ignore", "Mismatched versions")
        try:
            distributed.comm.get_address_host_port(address)  # a client with a bad address is slow to close
        except (ValueError, NotImplementedError) as error:
            raise SetupError(f"--scheduler needs an address such as tls://host:8786: {error}") from None
        try:
            self._client = distributed.Client(address, timeout=PATIENCE // 3, set_as_default=False, name="opgauge")
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise SetupError(f"can't reach a Dask scheduler at {address}: {error.__cause__ or error}") from None

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._client.close(timeout=2)

    def survey(
        self, sources: Sequence[Source], ops: Sequence[Operation], seed: int, timeout: float
    ) -> dict[Source, Description]:
        """Send the run to every worker. A backend is available if any of them has it."""
        files = shipping.gather(sources, ops, self.send)
        self._job = shipping.pack(Job(ops, [*map(shipping.portable, sources)], seed, timeout, Path.cwd(), files))
        modules = [op.reference.module for op in ops if isinstance(op.reference.module, str)]
        self._code = remote.fingerprints({"opgauge", *(module.partition(".")[0] for module in modules)})
        self._wait_for(lambda: self._members.keys(), "any worker")
        if not self.machines:
            raise SetupError("\n".join([f"no worker at {self.address} can take part", *self.notices]))
        return {source: self._describe(source.label) for source in sources}

    def execute(self, tasks: Iterable[CaseTask], batch: int) -> Generator[Any, None, None]:
        """Results as they come. `tasks` is read as workers become free, and sent `batch` at a time."""
        batches = self._batches(iter(tasks), batch)
        running = set[futures.Future[list[Any]]]()
        pool = futures.ThreadPoolExecutor(_MOST_IN_FLIGHT)
        try:
            while True:
                room = min(max(2 * sum(self._threads.values()), 1), _MOST_IN_FLIGHT) - len(running)
                running |= {pool.submit(self._perform, each) for each in itertools.islice(batches, max(room, 0))}
                if not running:
                    return
                done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                for finished in sorted(done, key=lambda future: future.exception() is not None):
                    yield from finished.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def describe_machines(self) -> dict[str, Any]:
        return {
            name: {**survey.facts, "backends": {k: d.device for k, d in survey.backends.items() if not d.unavailable}}
            for name, survey in self.machines.items()
        }

    def _describe(self, label: str) -> Description:
        found = {name: survey.backends[label] for name, survey in self.machines.items()}
        if not (able := [description for description in found.values() if not description.unavailable]):
            reasons = {description.unavailable: name for name, description in found.items()}
            return Description("no worker has it" + "".join(f"; {name}: {why}" for why, name in reasons.items()))
        devices = "; ".join(dict.fromkeys(description.device for description in able))
        return replace(able[0], device=devices, contracts={op: c for each in able for op, c in each.contracts.items()})

    def _able(self, needs: Collection[tuple[str, str]]) -> frozenset[str]:
        """The workers that have each of these operations on its backend."""
        return frozenset(
            address
            for address, (survey, _) in list(self._members.items())
            if survey and all(op in survey.backends[label].ops for label, op in needs)
        )

    def _batches(self, tasks: Iterator[CaseTask], size: int) -> Iterator[list[CaseTask]]:
        """A task's backends stay together, and so share its reference, where the same workers have them."""
        while some := list(itertools.islice(tasks, size)):
            batches = collections.defaultdict(list)
            for task in some:
                together = collections.defaultdict(list)
                for backend in task.backends:
                    together[self._able([(backend.label, task.case.op)])].append(shipping.portable(backend))
                for workers, backends in together.items():
                    batches[workers].append(replace(task, backends=backends))
            yield from batches.values()

    def _perform(self, tasks: Sequence[CaseTask]) -> list[Any]:
        """A batch's results count only when all are back, so a lost worker loses none and doubles none."""
        needs = {(backend.label, task.case.op) for task in tasks for backend in task.backends}
        labels = " and ".join(sorted({label for label, _ in needs}))
        packed = shipping.pack(tasks)
        for _ in range(_ATTEMPTS):
            workers = self._wait_for(lambda: self._able(needs), f"a worker that has {labels}")
            try:
                results: list[Any] = self._answer(self._submit(workers, remote.work, self.run, packed), workers)
            except Gone:
                time.sleep(1)  # until the scheduler knows too
            else:
                return results
        raise ClusterLost(f"the cases from {tasks[0].case.id} on lost their worker {_ATTEMPTS} times")

    def _wait_for(self, find: Callable[[], Collection[str]], what: str) -> Collection[str]:
        deadline = time.monotonic() + PATIENCE
        while True:
            self._refresh()
            if workers := find():
                return workers
            if time.monotonic() > deadline:
                raise ClusterLost(f"the cluster at {self.address} has been without {what} for {PATIENCE} s")
            time.sleep(0.1)

    def _refresh(self) -> None:
        """Forget the workers that have left, and send the run to those that have joined."""
        with self._lock:
            if time.monotonic() - self._refreshed < 0.5:
                return
            self._threads = present = self._present()
            self._members = {address: member for address, member in self._members.items() if address in present}
            joining = [address for address in present if address not in self._members]
            sent = [self._submit([address], remote.settle, self.run, self._code, self._job) for address in joining]
            for address, future in zip(joining, sent, strict=True):
                try:
                    self._admit(address, self._answer(future, [address]), future)
                except Gone:
                    continue
                except ClusterLost:
                    raise
                except Exception as error:
                    self.notices.append(f"the worker {address} is left out: {error}")
                    self._members[address] = None, None
            self._refreshed = time.monotonic()

    def _admit(self, address: str, survey: Survey, future: Any) -> None:
        self.machines[survey.name] = survey
        self._members[address] = (survey, future)
        if survey.facts["numpy"] != np.__version__:
            self.notices.append(f"{survey.name} has NumPy {survey.facts['numpy']}, which may draw other inputs")

    def _present(self) -> dict[str, int]:
        with self._connected():
            return dict(self._client.nthreads())

    def _submit(self, workers: Collection[str], function: Callable[..., Any], *arguments: Any) -> Any:
        call = pickle.dumps(_Call(function, arguments), pickle.HIGHEST_PROTOCOL)
        with self._connected():
            return self._client.submit(pickle.loads, call, workers=[*workers], key=f"opgauge-{secrets.token_hex(8)}")

    def _answer(self, future: Any, workers: Collection[str]) -> Any:
        """Dask moves a task on when its worker dies, but would wait for ever once all that may take it have."""
        try:
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(timeout=1)
                if not future.done() and not self._present().keys() & workers:
                    raise Gone
            answer = pickle.loads(future.result(timeout=4 * PATIENCE))
        except (distributed.KilledWorker, futures.CancelledError, OSError):
            raise Gone from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            if self._closed or self._client.status != "running":
                raise OSError("the connection has closed")
            yield
        except (OSError, RuntimeError, futures.CancelledError) as error:
            raise ClusterLost(f"lost the scheduler at {self.address}: {error}") from None

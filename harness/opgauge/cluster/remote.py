"""What a Dask worker holds for one run: its files, and a judge for each busy thread."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opgauge.cluster import shipping
from opgauge.errors import SetupError
from opgauge.isolation.caller import Description
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.machine import describe_machine
from opgauge.plugins import Source
from opgauge.run.case_runner import CaseRunner
from opgauge.run.catalog import describe
from opgauge.run.scheduler import lost_judge, perform, start_runner
from opgauge.spec.model import Operation

_runs: dict[tuple[str, str], "_RemoteRun"] = {}  # by run and worker, since workers may share a process


class Gone(Exception):
    """The worker is leaving, has lost its judge, or no longer knows the run."""


@dataclass(frozen=True)
class Job:
    ops: Sequence[Operation]
    sources: Sequence[Source]
    seed: int
    timeout: float
    folder: Path
    files: Mapping[Path, bytes]


@dataclass(frozen=True)
class Survey:
    """What a worker can do."""

    name: str
    facts: Mapping[str, Any]
    backends: Mapping[str, Description]  # by label


def fingerprints(packages: Iterable[str]) -> dict[str, str]:
    """A hash of each package's code. All machines must agree on it, or inputs and verdicts could differ."""

    def digest(package: str) -> str:
        spec = importlib.util.find_spec(package)
        folders = map(Path, spec.submodule_search_locations or ()) if spec else ()
        files = sorted(file for folder in folders for file in folder.rglob("*.py"))
        if not files and spec and spec.has_location:
            files = [Path(str(spec.origin))]
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

    return {package: digest(package) for package in packages}


def answer(function: Callable[..., Any], *arguments: Any) -> bytes:
    """What a task gives Dask: a result, or an error that the client expects, as bytes."""
    try:
        return pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
    except (SetupError, OSError) as error:  # the client would take an OSError for a lost connection
        return pickle.dumps(SetupError(str(error)))
    except (Gone, WorkerLost):
        return pickle.dumps(Gone())


def settle(run: str, wanted: Mapping[str, str], packed: bytes) -> Survey:
    """The run stays on this worker as long as Dask keeps this result, so it also ends when its client dies."""
    from distributed import get_worker

    for package, digest in fingerprints(wanted).items():
        if digest != wanted[package]:
            raise SetupError(f"its {package} is missing, or differs from this machine's")
    worker = get_worker()
    task = worker.get_current_task()
    key = (run, worker.address)
    remote = _runs[key] = _RemoteRun(packed, worker.local_directory, f"{worker.name} on {socket.gethostname()}")

    def watch() -> None:
        while task in worker.state.tasks and worker.status.name != "closed":
            time.sleep(0.2)
        remote.close()
        if _runs.get(key) is remote:
            del _runs[key]

    threading.Thread(target=watch, daemon=True).start()
    return remote.survey()


def work(run: str, packed: bytes) -> list[Any]:
    from distributed import get_worker

    if not (remote := _runs.get((run, get_worker().address))):
        raise Gone
    return remote.work(packed)


def _runner(job: Job) -> CaseRunner:
    os.chdir(job.folder)
    return start_runner(job.ops, job.seed, job.timeout)


def _describe(runner: CaseRunner, sources: Sequence[Source]) -> list[Description]:
    return list(describe(dict.fromkeys(sources, False), list(runner.ops.values())).values())


class _RemoteRun:
    def __init__(self, packed: bytes, scratch: str, name: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="opgauge-", dir=scratch, ignore_cleanup_errors=True)
        self.name = name
        self.root = Path(self._folder.name).absolute()
        self.is_closed = False
        job: Job = shipping.unpack(packed, self.root)
        shipping.write_out(job.files)
        job.folder.mkdir(parents=True, exist_ok=True)
        self.job = replace(job, files={})
        self._idle: list[Worker[CaseRunner]] = []
        self._busy: set[Worker[CaseRunner]] = set()
        self._lock = threading.Lock()

    def survey(self) -> Survey:
        backends = {}
        for source, found in zip(self.job.sources, self._call(_describe, self.job.sources), strict=True):
            if known := found.expected_failures:
                found = replace(found, expected_failures=known._replace(name=self._as_sent(known.name)))
            backends[source.label] = replace(found, unavailable=found.unavailable and self._as_sent(found.unavailable))
        return Survey(self.name, describe_machine(), backends)

    def work(self, packed: bytes) -> list[Any]:
        tasks = shipping.unpack(packed, self.root)
        try:
            return [replace(result, machine=self.name) for task in tasks for result in self._call(perform, task)]
        except SetupError as error:
            raise SetupError(f"{self._as_sent(str(error))}\n  on {self.name}") from None

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            for judge in self._busy:
                judge.kill()
            while self._idle:
                self._idle.pop().close()
        self._folder.cleanup()

    def _as_sent(self, text: str) -> str:
        return text.replace(str(self.root), "")

    def _call(self, function: Any, argument: Any) -> Any:
        with self._lock:
            if self.is_closed:
                raise Gone
            judge = self._idle.pop() if self._idle else Worker(functools.partial(_runner, self.job))
            self._busy.add(judge)
        with contextlib.ExitStack() as failing:
            failing.callback(judge.close)
            failing.callback(self._busy.discard, judge)
            try:
                result = judge.call(function, argument)
            except WorkerLost as lost:
                raise lost_judge(lost, self.job.timeout) if "SIGALRM" in str(lost) else lost from None
            with self._lock:
                if self.is_closed:  # its files may have gone from under the kernel
                    raise Gone
                self._busy.remove(judge)
                self._idle.append(judge)
            failing.pop_all()
        return result

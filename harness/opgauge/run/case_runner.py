"""Runs cases and gives verdicts, in a process that never loads a kernel. Every front goes through this."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from opgauge.cases.case import Case
from opgauge.cases.data import make_data
from opgauge.cases.expand import cases_of
from opgauge.errors import SetupError
from opgauge.isolation.backend import IsolatedBackend
from opgauge.isolation.caller import Observation
from opgauge.plugins import Source
from opgauge.run import DEFAULT_TIMEOUT
from opgauge.run.case_judge import CaseJudge
from opgauge.run.results import Result
from opgauge.spec.model import Operation


class CaseRunner:
    def __init__(self, ops: Sequence[Operation], seed: int = 0, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.ops, self.seed, self.timeout = {op.name: op for op in ops}, seed, timeout
        self._sandboxes: dict[Source, IsolatedBackend] = {}
        self._left_out: dict[tuple[Source, str, str, Any], bool] = {}
        self._current: tuple[str, CaseJudge] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for sandbox in self._sandboxes.values():
            sandbox.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the workers off the CPUs while something else is timed."""
        workers = [sandbox.worker for sandbox in self._sandboxes.values() if sandbox.worker]
        for worker in workers:
            worker.pause()
        yield
        for worker in workers:
            worker.resume()

    def sandbox(self, backend: Source) -> IsolatedBackend:
        if backend not in self._sandboxes:
            self._sandboxes[backend] = IsolatedBackend(backend, self.timeout)
        return self._sandboxes[backend]

    def examiner(self, case: Case) -> CaseJudge:
        if not self._current or self._current[0] != case.id:
            op = self.ops[case.op]
            self._current = case.id, CaseJudge(op, make_data(op, case, self.seed))
        return self._current[1]

    def run(self, case: Case, backend: Source) -> Result:
        started = time.perf_counter()
        examiner, sandbox = self.examiner(case), self.sandbox(backend)
        seen = sandbox.exercise(examiner.op, examiner.trial)
        printed = sandbox.printed
        result = functools.partial(Result, backend.label, case.op, case.id)
        if reason := self.skip_reason(case, backend, seen):
            return result("skip", reason)
        try:
            verdict = examiner.verdict(seen)
        except SetupError as error:
            raise SetupError(f"{error}\n  in the case {case.id}") from None
        seconds = time.perf_counter() - started
        if fault := verdict.fault:
            return result("fail", fault.reason, fault.kind, fault.traits, fault.wrong, verdict.scores, printed, seconds)
        return result("pass", verdict.note, outputs=verdict.scores, seconds=seconds)

    def skip_reason(self, case: Case, backend: Source, seen: Observation) -> str | None:
        what = seen.refusal == "unsupported" and self._unsupported(case, backend)
        return f"{what} is not supported: {seen.message}" if what else None

    def _unsupported(self, case: Case, backend: Source) -> str | None:
        """The dtype or enumerated value of this case that the backend refuses in every case, if there is one.

        Asking the backend, rather than looking at other results, keeps the verdict the same under any selection.
        """
        op = self.ops[case.op]
        for name, value in _enumerated(op, case).items():
            key = (backend, op.name, name, value)
            if key not in self._left_out:
                alike = [c for c in cases_of(op) if not c.refused and _enumerated(op, c).get(name) == value]
                # A kernel may well answer an empty call before it looks at anything else.
                alike = [c for c in alike if all(0 not in d.layout.shape for d in c.draws.values() if d)]
                alike.sort(key=lambda c: c.elements)
                self._left_out[key] = bool(alike) and all(
                    self.sandbox(backend).exercise(op, make_data(op, c, self.seed)).refusal == "unsupported"
                    for c in alike
                )
            if self._left_out[key]:
                return str(value) if name == "dtype" else f"{name} = {value}"
        return None


@dataclass(frozen=True)
class CaseTask:
    """One case with all its backends, so that they share its reference."""

    case: Case
    backends: Sequence[Source]

    def perform(self, runner: CaseRunner) -> list[Any]:
        return [runner.run(self.case, backend) for backend in self.backends]


def _enumerated(op: Operation, case: Case) -> Mapping[str, Any]:
    names = ["dtype", *list(op.dtypes)[1:], *(name for name in case.attributes if op.attributes[name].values)]
    return {name: case.parameters[name] for name in names}

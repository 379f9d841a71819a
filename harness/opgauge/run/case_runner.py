"""Runs cases and gives verdicts, in a process that never loads a kernel. Every front goes through this."""

import collections
import contextlib
import functools
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from opgauge.cases.case import Case
from opgauge.cases.data import make_data
from opgauge.cases.expand import cases_of
from opgauge.cases.fitting import Fit, fit
from opgauge.contract import Contract
from opgauge.errors import SetupError
from opgauge.faults import VALUE_KINDS
from opgauge.isolation.backend import IsolatedBackend
from opgauge.isolation.record import Observation
from opgauge.judge.blas import require_right_products
from opgauge.judge.verdict import Verdict
from opgauge.machine import available_memory
from opgauge.plugins import Source
from opgauge.rounding.levels import LEVELS
from opgauge.run import DEFAULT_TIMEOUT
from opgauge.run.case_judge import OWN, CaseJudge
from opgauge.run.results import Result
from opgauge.spec.model import Operation

LEAST_JUDGING_SECONDS = 15.0  # a short timeout is meant for the kernel, and a reference is far slower
_LEAST_FOR_A_LARGE_CASE = 600.0


class _SpecCodeFailed(SetupError):
    """A spec's reference, generator or check raised."""


class CaseRunner:
    def __init__(
        self, ops: Sequence[Operation], seed: int = 0, timeout: float = DEFAULT_TIMEOUT, owns_process: bool = False
    ) -> None:
        """If it `owns_process`, a spec's function that hangs ends that process, which nothing else could stop."""
        require_right_products()
        self.ops = {op.name: op for op in ops}
        self.seed = seed
        self.timeout = timeout
        self.owns_process = owns_process
        self.tries_levels = True  # whether a failure is judged again at the looser precision levels, for the report
        self._backends: dict[Source, IsolatedBackend] = {}
        self._left_out: dict[tuple[Source, str, str, Any], bool] = {}
        self._judges: dict[str, CaseJudge] = {}  # of the current case, and of where contracts have moved it
        self._unmet_levels: dict[tuple[Source, str], set[str]] = collections.defaultdict(set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for backend in self._backends.values():
            backend.close()

    def pause(self, is_paused: bool) -> None:
        """Keep the workers off the CPUs while something else is timed."""
        for worker in filter(None, (backend.worker for backend in self._backends.values())):
            (worker.pause if is_paused else worker.resume)()

    @contextlib.contextmanager
    def judging(self, case: Case) -> Iterator[None]:
        """Around anything that runs a spec's own code."""
        if self.owns_process:  # The signal's default action also ends code that is stuck outside Python.
            least = _LEAST_FOR_A_LARGE_CASE if case.memory else LEAST_JUDGING_SECONDS
            signal.setitimer(signal.ITIMER_REAL, min(max(self.timeout, least), 1e8))
        try:
            yield
        except SetupError as error:
            raise _SpecCodeFailed(f"{error}\n  in the case {case.id}") from None
        finally:
            if self.owns_process:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def isolated(self, source: Source) -> IsolatedBackend:
        if source not in self._backends:
            self._backends[source] = IsolatedBackend(source, self.timeout)
        return self._backends[source]

    def fit(self, case: Case, source: Source) -> Fit | str:
        op = self.ops[case.op]
        return fit(op, case, self.isolated(source).contracts(op))

    def judge_of(self, fitted: Fit) -> CaseJudge:
        case = fitted.case
        if (key := repr((case.id, self.seed, case.parameters, fitted.moved))) not in self._judges:
            self._forget_all_but(case)
            with self.judging(case):
                self._judges[key] = CaseJudge(self.ops[case.op], make_data(self.ops[case.op], case, self.seed))
        return self._judges[key]

    def run(self, case: Case, source: Source) -> Result:
        skip = functools.partial(Result, source.label, case.op, case.id, "skip", is_plain=case.is_plain)
        self._forget_all_but(case)
        if case.memory and not self._judges and (available := available_memory()) < case.memory:
            reason = f"it needs {case.memory / 2**30:.1f} GiB of memory, and {available / 2**30:.1f} GiB are available"
            return skip(reason, left_out="this machine has too little memory")
        try:
            return self._run(case, source)
        except _SpecCodeFailed as error:
            if not case.is_automatic:
                raise
            left_out = "the spec's own code can't take this automatic case"
            return skip(f"{left_out}: {str(error).splitlines()[0]}", left_out=left_out)

    def _forget_all_but(self, case: Case) -> None:
        self._judges = {key: judge for key, judge in self._judges.items() if key.startswith(f"({case.id!r}")}

    def _run(self, case: Case, source: Source) -> Result:
        started = time.perf_counter()
        result = functools.partial(Result, source.label, case.op, case.id, is_plain=case.is_plain)
        if isinstance(fitted := self.fit(case, source), str):
            return result("skip", fitted, left_out=fitted)
        judge, backend = self.judge_of(fitted), self.isolated(source)
        if case.is_automatic:  # A kernel isn't asked what its reference can't answer.
            with self.judging(case):
                _ = judge.output_judge(OWN).truth.at(fitted.contract.level).references
        seen = backend.perform(judge.op, judge.record(fitted.contract))
        printed = backend.printed
        if skip := self.skip(fitted.case, source, seen):
            return result("skip", f"{skip[0]}: {skip[1]}", left_out=skip[0])
        with self.judging(case):
            verdict = judge.verdict(seen, fitted.contract)
            meets = self._levels_met(source, judge, seen, fitted.contract, verdict) if self.tries_levels else []
        judged = result(
            "pass", verdict.note, outputs=verdict.scores, moved=fitted.moved, seconds=time.perf_counter() - started
        )
        if fault := verdict.fault:
            return replace(
                judged,
                status="fail",
                reason=fault.reason,
                kind=fault.kind,
                faults=verdict.faults,
                printed=printed,
                meets=meets,
            )
        return replace(judged, status="inconclusive") if verdict.is_inconclusive else judged

    def skip(self, case: Case, source: Source, seen: Sequence[Observation]) -> tuple[str, str] | None:
        """What the kernel may leave out and did, and its own words."""
        kinds = {fault.kind for each in seen for fault in each.faults}
        # Array libraries promote the result of mixed dtypes, which is as plain to see as an exception.
        op = self.ops[case.op]
        if kinds == {"type"} and case.may_decline and op.has_mixed_dtypes(case.scope(op)):
            return "it returns another type for a mix of dtypes", next(f.reason for each in seen for f in each.faults)
        if any(each.outputs is not None or any(f.kind != "error" for f in each.faults) for each in seen):
            return None
        message = seen[0].message or seen[0].faults[0].reason
        if seen[0].refusal == "unsupported" and (what := self._unsupported(case, source)):
            return f"{what} is not supported", message
        if case.may_decline and not any(each.is_fatal for each in seen):
            return "it raises on an unusual layout or mix of dtypes", message
        return None

    def _levels_met(
        self, source: Source, judge: CaseJudge, seen: Sequence[Observation], contract: Contract, verdict: Verdict
    ) -> list[str]:
        """The looser levels at which these outputs conform. One that this kernel has missed isn't tried again."""
        if not verdict.faults or any(fault.kind not in VALUE_KINDS for fault in verdict.faults):
            return []
        unmet = self._unmet_levels[source, judge.op.name]
        levels = [level for level in LEVELS if level not in contract.level and level not in unmet]
        unmet.update(
            level for level in levels if judge.verdict(seen, contract, contract.level.with_level(level)).faults
        )
        return [level for level in levels if level not in unmet]

    def _unsupported(self, case: Case, source: Source) -> str | None:
        """The dtype or enumerated value of this case that the backend refuses in every case, if there is one.

        Asking the backend, rather than looking at other results, keeps the verdict the same under any selection.
        """
        op = self.ops[case.op]

        def is_refused(fitted: Fit) -> bool:
            judge = CaseJudge(op, make_data(op, fitted.case, self.seed))
            record = judge.record(fitted.contract)
            return (
                self.isolated(source).perform(op, replace(record, calls=record.calls[:1]))[0].refusal == "unsupported"
            )

        for name, value in _enumerated(op, case).items():
            key = (source, op.name, name, value)
            if key not in self._left_out:
                # A kernel may well answer an empty call before it looks at anything else.
                alike = [c for c in cases_of(op) if c.is_substantial and _enumerated(op, c).get(name) == value]
                fits = (self.fit(c, source) for c in sorted(alike, key=lambda c: c.elements))
                self._left_out[key] = bool(alike) and all(is_refused(f) for f in fits if isinstance(f, Fit))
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

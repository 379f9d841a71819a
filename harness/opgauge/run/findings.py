"""From a run's failures to its findings: each group's diagnosis, its tightest level, and a file that replays it."""

import collections
import hashlib
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opgauge.cases.case import Case
from opgauge.cases.expand import changed
from opgauge.cases.fitting import Fit, fit
from opgauge.errors import SetupError
from opgauge.faults import VALUE_KINDS, Fault
from opgauge.plugins import Source
from opgauge.rounding.levels import LEVELS
from opgauge.run import diagnosis, replay, scheduler
from opgauge.run.case_runner import CaseRunner, CaseTask
from opgauge.run.plan import Worklist
from opgauge.run.results import Finding, Result
from opgauge.run.shrink import shrink, sizes_of

FOLDER = Path(".opgauge/failures")
_SHRINKS_IN_ALL = 10  # however many findings there are, shrinking takes no longer than for so many
_TOO_COSTLY_TO_RERUN = ("hang", "memory")


@dataclass(frozen=True)
class _Addition:
    """What a task found out about one finding."""

    index: int
    fields: dict[str, Any]
    notice: str = ""
    machine: str = ""


class Investigation:
    """`findings` holds at once all that needs no kernel, so an interrupt leaves something to report."""

    def __init__(self, plan: Worklist, results: Sequence[Result]) -> None:
        self.plan = plan
        self.findings: list[Finding] = []
        self.notices: list[str] = []
        self._experiments: list[_Experiments] = []
        self._replays: list[_Saving] = []
        self._cases = {task.case.id: task.case for task in plan.tasks}
        sources = {source.label: source for source in plan.backends}
        sections = collections.defaultdict(list)
        for result in results:
            sections[result.op, result.backend].append(result)
        for (_, backend), members in sections.items():
            for kind, _ in collections.Counter(r.kind or "" for r in members if r.status == "fail").most_common():
                self._add(sources[backend], kind, members)

    def run(self, shrink_seconds: float, runs_kernels: bool, jobs: int | None) -> None:
        plan, request = self.plan, self.plan.request
        # Shrinking runs the kernel here, which a cluster's user may not be able to do.
        seconds = (
            shrink_seconds * min(_SHRINKS_IN_ALL / max(len(self._replays), 1), 1) * (runs_kernels and not plan.cluster)
        )
        local: list[CaseTask] = [replace(task, seconds=seconds) for task in self._replays]
        experiments = self._experiments if runs_kernels else []
        jobs = min(jobs or plan.usual_jobs, len(local))
        if plan.cluster:
            self._take(plan.cluster.execute(experiments, 1))
        else:
            local = [*experiments, *local]
        self._take(scheduler.execute(plan.ops, local, request.seed, request.timeout, jobs))

    def run_in(self, runner: CaseRunner, shrink_seconds: float) -> None:
        """The same with a runner that is at hand."""
        tasks = [*self._experiments, *(replace(task, seconds=shrink_seconds) for task in self._replays)]
        self._take(addition for task in tasks for addition in task.perform(runner))

    def _take(self, additions: Any) -> None:
        try:
            for addition in additions:
                self.findings[addition.index] = replace(self.findings[addition.index], **addition.fields)
                self.notices += filter(None, [addition.notice])
        except SetupError as error:  # The verdicts stand without it.
            self.notices.append(f"the failures could not all be examined: {error}")
        finally:
            additions.close()

    def _add(self, source: Source, kind: str, results: Sequence[Result]) -> None:
        failures = [result for result in results if result.status == "fail" and result.kind == kind]
        fits = {result.case: self._fitted(result, source) for result in failures}
        failed = [self._as_called(result, fits[result.case].case) for result in failures]
        passes = [result for result in results if result.status == "pass"]
        passed = [c for c in (self._fitted(result, source).case for result in passes) if not c.refused]
        traits = diagnosis.shared_traits(failures)
        if all(case.refused for case in failed):
            extent = "only in " + ", ".join(dict.fromkeys(case.group for case in failed))
        else:
            extent = "in nearly every case" if len(failed) > 4 * len(passed) else ""
        worst = max(failures, key=lambda result: (_finite_share(result), -fits[result.case].case.elements))
        smallest = min(failures, key=lambda r: (not fits[r.case].case.is_substantial, fits[r.case].case.elements))
        index = len(self.findings)
        self.findings.append(
            Finding(
                backend=source.label,
                op=worst.op,
                kind=kind,
                cases=[result.case for result in failures],
                worst=worst.case,
                pattern="; ".join(filter(None, [extent, *traits])),
                hint=self._hint(failed, results),
                level=_tightest_level(results) if kind in VALUE_KINDS else "",
            )
        )
        fitted = fits[smallest.case]
        self._replays.append(
            _Saving(fitted.case, [source], index, fitted, smallest.faults[0], is_worst=smallest is worst)
        )
        if passed and kind not in _TOO_COSTLY_TO_RERUN and not all(case.refused for case in failed):
            surest_first = sorted(zip(failed, failures, strict=True), key=lambda pair: -min(pair[1].share, 1e3))
            cases = [case for case, _ in surest_first]
            self._experiments.append(_Experiments(cases[0], [source], index, kind, cases, passed, traits))

    def _fitted(self, result: Result, source: Source) -> Fit:
        op = next(op for op in self.plan.ops if op.name == result.op)
        fitted = fit(op, self._cases[result.case], self.plan.backends[source].contracts[op.name])
        assert isinstance(fitted, Fit)  # or it would have been skipped
        return fitted

    def _as_called(self, result: Result, case: Case) -> Case:
        """With the attributes of the call that failed."""
        if not (attributes := result.faults[0].attributes):
            return case
        try:
            return changed(next(op for op in self.plan.ops if op.name == case.op), case, attributes)
        except ValueError:
            return case

    def _hint(self, failed: Sequence[Case], results: Sequence[Result]) -> str:
        sizes = collections.Counter(self._cases[result.case].group for result in results)
        hits = collections.Counter(self._cases[result.case].group for result in results if result.status == "fail")
        telling = max(failed, key=lambda case: (hits[case.group] / sizes[case.group], -case.elements))
        is_telling = hits[telling.group] / sizes[telling.group] >= max(1 / 3, 2 * hits.total() / len(results))
        return (
            f"{telling.group}: {' '.join(telling.why.split())}"
            if is_telling and telling.why and not telling.refused
            else ""
        )


@dataclass(frozen=True)
class _Experiments(CaseTask):
    index: int
    kind: str
    failed: Sequence[Case]
    passed: Sequence[Case]
    traits: Sequence[str]

    def perform(self, runner: CaseRunner) -> list[_Addition]:
        [source] = self.backends

        def fails(case: Case) -> bool | None:
            try:
                result = runner.run(case, source)
            except SetupError:  # sizes that the reference has no meaning for
                return None
            has_verdict = result.status in ("pass", "fail") and not result.moved
            return any(f.kind == self.kind and not f.attributes for f in result.faults) if has_verdict else None

        if not (found := diagnosis.conditions(runner.ops[self.case.op], self.failed, self.passed, fails)):
            return []
        return [_Addition(self.index, {"pattern": "; ".join([f"only where {' and '.join(found)}", *self.traits])})]


@dataclass(frozen=True)
class _Saving(CaseTask):
    index: int
    fitted: Fit
    fault: Fault
    is_worst: bool
    seconds: float = 0

    def perform(self, runner: CaseRunner) -> list[_Addition]:
        [source], case, contract = self.backends, self.case, self.fitted.contract
        try:
            judge, fault = runner.judge_of(self.fitted), self.fault
            if self.seconds and fault.kind not in _TOO_COSTLY_TO_RERUN and not case.refused:
                judge, fault = shrink(judge, runner.isolated(source), contract, fault, self.seconds)
            digest = hashlib.sha256(repr((source.argument, fault.kind, case.id, runner.seed)).encode()).hexdigest()
            path = FOLDER / f"{case.op}-{digest[:8]}.npz"
            FOLDER.mkdir(parents=True, exist_ok=True)
            replay.save(replay.Replay(judge, source.argument, case.id, fault.reason), contract.level, path)
        except (OSError, SetupError) as error:  # The verdicts stand without it.
            return [_Addition(self.index, {}, f"no replay file for {case.id}: {error}")]
        fields = {"replay": f"opgauge replay {shlex.quote(str(path))}"}
        if fault is not self.fault or not self.is_worst:
            sizes = ", ".join(f"{name}={size}" for name, size in sizes_of(judge.op, judge.data).items())
            sizes = sizes if "batch[1]" in sizes else sizes.replace("batch[0]", "batch")
            fields["smallest"] = f"{sizes}, from {case.id}" if sizes else case.id
        return [_Addition(self.index, fields)]


def _tightest_level(results: Sequence[Result]) -> str:
    """The first at which every failure of a kernel would conform."""
    failures = [result for result in results if result.status == "fail"]
    return next((level for level in LEVELS if all(level in result.meets for result in failures)), "")


def _finite_share(result: Result) -> float:
    """An example with a measured error tells more than a NaN does."""
    return result.share if result.share < math.inf else 0.0

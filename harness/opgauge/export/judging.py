"""Judges the outputs that came back from an export. It is a normal run, in which they stand in for the kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opgauge.backend import Backend
from opgauge.cases.case import Case
from opgauge.cases.expand import cases_of
from opgauge.cases.fitting import Fit
from opgauge.cases.selection import Cases
from opgauge.contract import Contract
from opgauge.errors import SetupError
from opgauge.export.choice import single_call
from opgauge.export.folder import Export
from opgauge.isolation.backend import IsolatedBackend
from opgauge.isolation.caller import Description
from opgauge.isolation.record import CallRecord, Observation
from opgauge.plugins import Source
from opgauge.run.case_judge import OWN, CaseJudge, Step
from opgauge.run.case_runner import CaseRunner
from opgauge.run.findings import Investigation
from opgauge.run.plan import Request, RunPlan
from opgauge.run.results import Outcome, Result
from opgauge.spec.model import Operation, layouts_of


@dataclass(frozen=True)
class _Elsewhere:
    """The kernels that gave the outputs, as a `Source`. A replay file names their mapping, if there is one."""

    label: str
    argument: str

    def load(self) -> Backend:
        raise SetupError(f"{self.label} ran on another machine")


class SavedPlan(RunPlan):
    """Takes its contracts and its cases from an export, and so loads no backend."""

    def __init__(self, export: Export, request: Request, files: Sequence[Path]) -> None:
        self.source = _Elsewhere((export.mapping or files[0]).stem, str(export.mapping or ""))
        self._export = export
        self._device = f"outputs from {', '.join(file.name for file in files)}"
        super().__init__(replace(request, ops=[*export.contracts], seed=export.seed))
        self._remarks = []  # They name the suites that weren't run, and an export may be of any suite.

    def _describe_backends(self, *_: object) -> Mapping[Source, Description]:
        return {self.source: Description(device=self._device, contracts=self._export.contracts)}

    def _pairs(self, cases: Cases | None) -> Iterator[tuple[Case, Source]]:
        known = {case.id: case for op in self.ops for case in cases_of(op)}
        for stored in self._export.cases:
            if stored.id not in known:
                raise _changed_spec(stored.id)
            yield known[stored.id], self.source


class _SavedCalls(IsolatedBackend):
    """Starts no worker. Every call gets `answer`, which holds the saved outputs of the case that is being judged."""

    def __init__(self, source: Source, export: Export) -> None:
        super().__init__(source, timeout=0)
        self._export = export
        self.answer: list[Observation] = []

    def contracts(self, op: Operation) -> Sequence[Contract]:
        return self._export.contracts[op.name]

    def perform(self, op: Operation, record: CallRecord) -> list[Observation]:
        return self.answer


class _SavedRunner(CaseRunner):
    def __init__(self, plan: SavedPlan, export: Export, seen: Mapping[int, list[Observation]]) -> None:
        super().__init__(plan.ops, export.seed)
        self._calls = self._backends[plan.source] = _SavedCalls(plan.source, export)
        self._stored = {export.cases[number].id: export.cases[number] for number in seen}
        self._seen = {export.cases[number].id: observations for number, observations in seen.items()}
        self.results: list[tuple[Case, Result]] = []

    def judge(self, case: Case) -> Result:
        self._calls.answer = self._seen[case.id]
        result = super().run(case, self._calls.source)
        if isinstance(fitted := self.fit(case, self._calls.source), Fit):
            self.results.append((fitted.case, result))
        return result

    def run(self, case: Case, source: Source) -> Result:
        """A diagnosis asks for new cases. No kernel is here to run them, so only one that was exported has a result."""
        alike = (result for other, result in self.results if (other.op, other.parameters) == (case.op, case.parameters))
        return replace(next(alike, Result(source.label, case.op, case.id, "skip")), moved={})

    def judge_of(self, fitted: Fit) -> CaseJudge:
        """The inputs are the stored ones, in case this release of opgauge or NumPy would draw others."""
        op = self.ops[fitted.case.op]
        data = single_call(op, fitted.case, self.seed)
        inputs = [self._stored[fitted.case.id].inputs.get(tensor.name) for tensor in op.inputs]
        if layouts_of(inputs) != layouts_of(data.inputs):
            raise _changed_spec(fitted.case.id)
        return CaseJudge(op, replace(data, inputs=inputs), [Step(OWN, "inside")] * len(self._seen[fitted.case.id]))

    def skip(self, case: Case, source: Source, seen: Sequence[Observation]) -> None:
        """The contract took every exported case, so the kernel may decline none."""


def judge_returned(plan: SavedPlan, export: Export, seen: Mapping[int, list[Observation]]) -> Outcome:
    runner = _SavedRunner(plan, export, seen)
    results = [plan.settle(runner.judge(task.case)) for number, task in enumerate(plan.tasks) if number in seen]
    investigation = Investigation(plan, results)
    investigation.run_in(runner, shrink_seconds=0)
    missing = [f"{number} ({case.id})" for number, case in enumerate(export.cases) if number not in seen]
    absent = [f"{len(missing)} of {plan.size} cases have no outputs; the first is {missing[0]}"] if missing else []
    return Outcome(
        environment=plan.environment() | {"interrupted": False},
        results=results,
        findings=investigation.findings,
        notices=[*plan.notices(results), *investigation.notices, *absent],
        unjudged=absent or plan.unjudged(results),
    )


def _changed_spec(case: str) -> SetupError:
    return SetupError(f"the spec no longer has {case} as it was exported; run `opgauge export` again")

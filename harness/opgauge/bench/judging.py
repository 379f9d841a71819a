"""What a benchmark asks of its judge process, which alone computes references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opgauge.bench.scenes import CHECKED, PLAIN, Scene, Scenes
from opgauge.bench.stopwatch import KeptCall
from opgauge.cases.fitting import Fit
from opgauge.dtypes import Array
from opgauge.faults import Fault
from opgauge.isolation.guards import same_outputs
from opgauge.judge.reference import evaluate_reference
from opgauge.judge.verdict import OutputJudge, Outputs
from opgauge.plugins import Source
from opgauge.rounding.levels import Precision
from opgauge.run.case_judge import OWN, CaseJudge
from opgauge.run.case_runner import CaseRunner, CaseTask
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result

TIMED_STATUSES = ("pass", "xfail", "inconclusive")


@dataclass(frozen=True)
class Entry:
    """All that is needed to time one backend on one workload."""

    fit: Fit
    scenes: Scenes  # one object for all the backends that get the same call
    ignored: Sequence[Array | None]  # of each output, flat: where a timed call may leave anything


@dataclass(frozen=True)
class Check(CaseTask):
    """Judges the workload as any other case. Its workers are then paused, so that they take no CPU from the timing."""

    def perform(self, runner: CaseRunner) -> list[Result]:
        runner.tries_levels = False  # No timing shows them, and on a large workload they take minutes.
        runner.pause(False)
        results = super().perform(runner)
        runner.pause(True)
        return results


@dataclass(frozen=True)
class Prepare(CaseTask):
    """Gives an `Entry` for each backend. Their contracts are known from the check, so no worker has to run."""

    def perform(self, runner: CaseRunner) -> list[Entry]:
        entries: list[Entry] = []
        for source in self.backends:
            fitted = runner.fit(self.case, source)
            assert isinstance(fitted, Fit)
            if same_call := next((entry for entry in entries if entry.fit.moved == fitted.moved), None):
                entries.append(replace(same_call, fit=fitted))
                continue
            checked = runner.judge_of(fitted).output_judge(OWN)
            with runner.judging(self.case):
                scenes = Scenes(checked.op, fitted.case, runner.seed)
                entries.append(Entry(fitted, scenes, _ignored(checked, scenes)))
        return entries


def _ignored(checked: OutputJudge, scenes: Scenes) -> list[Array | None]:
    references = checked.truth.references
    if any(reference.ignored is not None for reference in references):  # These can depend on the data.
        references = evaluate_reference(checked.op, scenes.draw(PLAIN), scenes.case.attributes)
    return [r.ignored if r.ignored is None else np.broadcast_to(r.ignored, r.value.shape).ravel() for r in references]


@dataclass(frozen=True)
class JudgeCalls(CaseTask):
    """Gives the faults of each backend's kept calls. One reference at a time is in memory, and serves them all."""

    entries: Mapping[Source, Entry]
    calls: Mapping[Source, Sequence[KeptCall]]

    def perform(self, runner: CaseRunner) -> list[list[Fault]]:
        by_scene: dict[tuple[Scenes, Scene], list[tuple[Source, KeptCall]]] = {}
        for source in self.backends:
            for call in self.calls[source]:
                by_scene.setdefault((self.entries[source].scenes, call.scene), []).append((source, call))
        faults: dict[Source, list[Fault]] = {source: [] for source in self.backends}
        for (_, scene), calls in by_scene.items():
            judge = self._judge_of(runner, self.entries[calls[0][0]], scene)
            conforming: list[tuple[Precision, Outputs]] = []
            for source, call in calls:
                level = self.entries[source].fit.contract.level
                if any(level == other and same_outputs(call.outputs, outputs) for other, outputs in conforming):
                    continue
                with runner.judging(self.case):
                    found = judge.judge(call.outputs, level, scored=False).faults
                conforming += [(level, call.outputs)] * (not found)
                faults[source] += [replace(fault, reason=f"in call {call.number}, {fault.reason}") for fault in found]
        return list(faults.values())

    def _judge_of(self, runner: CaseRunner, entry: Entry, scene: Scene) -> OutputJudge:
        checked = runner.judge_of(entry.fit)
        if scene == CHECKED:
            return checked.output_judge(OWN)
        with runner.judging(self.case):
            inputs = entry.scenes.draw(scene)
        # Data of the same kind gets the same judge, which spares ordinary data most runs of the rounding model.
        return CaseJudge(checked.op, replace(checked.data, inputs=inputs, gates={})).output_judge(OWN)


def with_faults(plan: RunPlan, result: Result, faults: Sequence[Fault]) -> Result:
    """The verdict once these are found while timing. An expected failure excuses only those that it names."""
    if not faults or result.status == "fail":
        return result
    timed = [replace(fault, reason=f"while being timed: {fault.reason}") for fault in faults]
    failed = replace(result, status="fail", reason=timed[0].reason, kind=timed[0].kind, faults=timed, expected="")
    return plan.settle(failed)

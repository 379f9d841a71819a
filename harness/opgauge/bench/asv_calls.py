"""The calls that asv measures, in its own process. Its set-up stages each one, and its tear-down judges it."""

from opgauge.bench.judging import Entry, JudgeCalls, Prepare, with_faults
from opgauge.bench.scenes import CHECKED
from opgauge.bench.stopwatch import Stopwatch
from opgauge.bench.workload import Workload
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result
from opgauge.run.scheduler import JudgeProcess

_WARM_UP_SECONDS = 0.03  # before every sample, since judging cools the caches and lets the kernel's threads sleep


class MeasuredCalls:
    """Those of a plan's one workload, which `judge` has checked. A step raises if the kernel goes wrong."""

    def __init__(self, plan: RunPlan, judge: JudgeProcess, result: Result) -> None:
        self._plan = plan
        self._judge = judge
        self._result = result
        self._case = plan.tasks[0].case
        [self._source] = plan.tasks[0].backends
        self._entry: Entry = judge.perform(Prepare(self._case, [self._source]))[0]
        self.workload = Workload(self._source.load(), plan.ops[0], self._entry.fit.contract, self._entry.scenes)
        self._stopwatch = Stopwatch(self.workload, self._entry.ignored)

    def stage_first(self) -> None:
        """For peak memory, which must not include the outputs that a timed call is compared with."""
        self.workload.stage(CHECKED)

    def stage_timed(self) -> None:
        if not self.workload.calls:
            self._stopwatch.begin()
        self._stopwatch.repeat(_WARM_UP_SECONDS)
        self.workload.stage(self._stopwatch.next_scene())

    def judge(self) -> None:
        """asv doesn't say which call is its last, so nothing can wait."""
        self._stopwatch.inspect()
        self.workload.check_inputs()
        if kept := self._stopwatch.take_kept(with_farthest=True):
            source = self._source
            [faults] = self._judge.perform(JudgeCalls(self._case, [source], {source: self._entry}, {source: kept}))
            require_right(with_faults(self._plan, self._result, faults))


def require_right(result: Result) -> None:
    if result.status == "fail":
        raise RuntimeError(f"a wrong kernel gets no time: {result.reason}")

"""The calls that asv measures, in its own process. Its tear-down judges them."""

from opgauge.bench.judging import Entry, JudgeCalls, Prepare, with_faults
from opgauge.bench.scenes import CHECKED
from opgauge.bench.stopwatch import Stopwatch
from opgauge.bench.workload import Workload
from opgauge.run.plan import RunPlan
from opgauge.run.results import Result
from opgauge.run.scheduler import JudgeProcess

_ROUND_SECONDS = 0.03


class MeasuredCalls:
    """The calls on a plan's one workload, which `judge` has checked. A step raises if the kernel goes wrong."""

    def __init__(self, plan: RunPlan, judge: JudgeProcess, result: Result) -> None:
        self._plan = plan
        self._judge = judge
        self._result = result
        self._case = plan.tasks[0].case
        [self._source] = plan.tasks[0].backends
        self._entry: Entry = judge.perform(Prepare(self._case, [self._source]))[0]
        self._workload = Workload(self._source.load(), plan.ops[0], self._entry.fit.contract, self._entry.scenes)
        self._stopwatch = Stopwatch(self._workload, self._entry.ignored)
        self._is_pending = False  # whether a call's outputs have yet to be looked at

    def call_once(self) -> None:
        """For peak memory, which must not include the outputs that timed calls are compared with."""
        self._workload.stage(CHECKED)
        self._workload.call()
        self._is_pending = True

    def begin(self) -> None:
        if not self._workload.calls:
            self._stopwatch.begin()

    def time_round(self) -> float:
        """The median time of a call, as `opgauge bench` measures it."""
        return self._stopwatch.round(_ROUND_SECONDS).kernel

    def judge(self) -> None:
        """Judge all the calls so far, since asv doesn't say which sample is its last."""
        if self._is_pending:
            self._is_pending = False
            self._stopwatch.inspect()
        self._workload.check_inputs()
        if kept := self._stopwatch.take_kept(with_farthest=True):
            source = self._source
            [faults] = self._judge.perform(JudgeCalls(self._case, [source], {source: self._entry}, {source: kept}))
            require_right(with_faults(self._plan, self._result, faults))


def require_right(result: Result) -> None:
    if result.status == "fail":
        raise RuntimeError(f"a wrong kernel gets no time: {result.reason}")

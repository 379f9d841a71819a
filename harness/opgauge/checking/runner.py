"""Runs the cases of a check. A case in which the reference itself is not sound proves nothing, and is counted apart."""

from collections.abc import Sequence
from dataclasses import replace

from opgauge.cases.case import Case
from opgauge.cases.data import make_data
from opgauge.cases.fitting import Fit
from opgauge.checking.candidate import InProcessBackend
from opgauge.checking.spec_text import EXAMPLE, ORDINARY
from opgauge.checking.study import ReferenceStudy
from opgauge.contract import Contract
from opgauge.dtypes import Array
from opgauge.errors import SetupError
from opgauge.faults import VALUE_KINDS
from opgauge.isolation.backend import IsolatedBackend
from opgauge.isolation.record import Observation
from opgauge.judge.verdict import Verdict
from opgauge.plugins import InMemory, Source
from opgauge.run.case_judge import OWN, CaseJudge
from opgauge.run.case_runner import CaseRunner
from opgauge.run.results import Result
from opgauge.spec.model import Attributes, Inputs, Operation, layouts_of

UNSOUND = "the reference itself is outside the bound"
_FAR_WORSE = 32  # A candidate whose error is so many times the reference's is wrong even there.
_WITH_OTHER_DATA = (ORDINARY, "whole_tiles")  # These get a second call on other data, which shows stale state.


class _LeftOut(SetupError):
    """The reference can't answer a case."""


class CheckRunner(CaseRunner):
    def __init__(self, op: Operation, study: ReferenceStudy, seed: int, timeout: float) -> None:
        super().__init__([op], seed, timeout)
        self.op = op
        self.study = study
        self._latest: tuple[str, CaseJudge] | None = None
        self._own_outputs: dict[str, Sequence[Array]] = {}  # the reference's, for each call of that judge

    def isolated(self, source: Source) -> IsolatedBackend:
        if isinstance(source, InMemory) and source not in self._backends:
            self._backends[source] = InProcessBackend(source)
        return super().isolated(source)

    def judge_of(self, fitted: Fit) -> CaseJudge:
        """The reference answers first, since data that it refuses could crash a kernel."""
        case = fitted.case
        key = repr((case.id, case.parameters, fitted.moved))
        if not self._latest or self._latest[0] != key:
            self._latest = None
            data = replace(make_data(self.op, case, self.seed), other_attributes=None)
            outputs = self._reference(case, data.inputs, data.attributes)
            has_others = case.group in _WITH_OTHER_DATA or (case.is_automatic and case.elements < 4096)
            judge = CaseJudge(self.op, data if has_others else replace(data, other_inputs=None))
            try:
                self._own_outputs = {
                    name: outputs if name == OWN else self._reference(case, *arguments)
                    for name, arguments in judge.arguments.items()
                }
            except _LeftOut:
                judge = CaseJudge(self.op, replace(data, other_inputs=None))
                self._own_outputs = {OWN: outputs}
            self._latest = key, judge
        return self._latest[1]

    def run(self, case: Case, source: Source) -> Result:
        try:
            result = super().run(case, source)
        except _LeftOut as reason:
            return Result(source.label, case.op, case.id, "skip", str(reason), left_out=str(reason))
        if result.status != "fail" or any(fault.kind not in VALUE_KINDS for fault in result.faults):
            return result
        fitted = self.fit(case, source)
        assert isinstance(fitted, Fit)  # or it would have been skipped
        own = self.verdict_on_reference(fitted)
        if not own.fault:
            return result
        shares = {name: max(score.share, 1) for name, score in own.scores.items()}
        if any(score.share > _FAR_WORSE * shares.get(name, 1) for name, score in result.outputs.items()):
            return result
        return Result(source.label, case.op, case.id, "inconclusive", UNSOUND, printed=own.fault.reason)

    def verdict_on_reference(self, fitted: Fit) -> Verdict:
        """On its results in its own dtypes, as if they were a candidate's."""
        judge = self.judge_of(fitted)
        contract = Contract(precision=fitted.contract.precision)
        return judge.verdict([Observation(self._own_outputs[s.arguments]) for s in judge.steps(contract)], contract)

    def _reference(self, case: Case, inputs: Inputs, attributes: Attributes) -> Sequence[Array]:
        arrays = [array for array in inputs if array is not None]
        try:
            outputs = self.study.call.natively(arrays, attributes)
        except Exception:  # Any refusal will do.
            raise _LeftOut("the reference refuses the call") from None
        layouts = self.op.output_layouts(self.op.bind(layouts_of(inputs), attributes))
        if objection := self.study.objection(arrays, outputs, layouts):
            raise _LeftOut(objection)
        return outputs


def hides_a_large_error(result: Result) -> bool:
    """A candidate that is far off on ordinary data must not pass, however wide the bound is."""
    is_ordinary = result.case.split("/")[1] in (EXAMPLE, ORDINARY)
    return is_ordinary and result.status == "inconclusive" and result.reason != UNSOUND


def is_telling(result: Result) -> bool:
    """Whether it is a verdict on ordinary data. Hard data alone may leave a wrong kernel nothing to get wrong."""
    return result.status in ("pass", "fail") and result.case.split("/")[1] in (EXAMPLE, *_WITH_OTHER_DATA)

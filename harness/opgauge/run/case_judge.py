"""One case's calls: the record that a kernel is sent, and the verdict on what it did."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opgauge.cases.data import CaseData
from opgauge.cases.views import dense_strides
from opgauge.contract import Contract
from opgauge.dtypes import Array
from opgauge.faults import VALUE_KINDS, Fault, Trait
from opgauge.isolation.guards import same_outputs
from opgauge.isolation.record import POISONS, Call, CallRecord, Observation, Operand, Placement
from opgauge.judge.reference import ReferenceCall
from opgauge.judge.truth import Truth
from opgauge.judge.verdict import OutputJudge, Outputs, Verdict
from opgauge.rounding.levels import Precision
from opgauge.spec.model import Attributes, Inputs, Layout, Operation, layouts_of

OWN, OTHER_DATA, OTHER_ATTRIBUTES = "own", "other_data", "other_attributes"


@dataclass(frozen=True)
class Step:
    """One call: which of the case's arguments it gets, and where they lie."""

    arguments: str
    placement: Placement
    is_judged: bool = True


class CaseJudge:
    """Serves any number of kernels, and computes each reference at most once."""

    def __init__(self, op: Operation, data: CaseData, steps: Sequence[Step] | None = None) -> None:
        self.op = op
        self.data = data
        self.refusals = op.refusals_of(op.bind(layouts_of(data.inputs), data.attributes))
        self.invalid = [rule for rule in self.refusals if rule.verdict == "invalid"]
        self.arguments: dict[str, tuple[Inputs, Attributes]] = {OWN: (data.inputs, data.attributes)}
        if data.other_inputs is not None:
            self.arguments[OTHER_DATA] = data.other_inputs, data.attributes
            if data.other_attributes is not None:
                self.arguments[OTHER_ATTRIBUTES] = data.other_inputs, data.other_attributes
        inside = [Step(name, "inside") for name in self.arguments] if data.other_inputs is not None else []
        # The first call always gets the same poison, so that one fault looks alike in all cases.
        edges = [Step(OWN, "end"), Step(OWN, "start")] if inside else [Step(OWN, "start"), Step(OWN, "end")]
        self._steps = steps or [*inside, *edges]
        self.judges: dict[str, OutputJudge] = {}
        self._latest: dict[str, tuple[Outputs, Precision, Verdict]] = {}

    def steps(self, contract: Contract) -> list[Step]:
        """Those whose arguments the contract takes."""
        if OTHER_ATTRIBUTES not in self.arguments:
            return list(self._steps)
        inputs, attributes = self.arguments[OTHER_ATTRIBUTES]
        is_taken = contract.applies_to(self.op, self.op.bind(layouts_of(inputs), attributes))
        return [step for step in self._steps if step.arguments != OTHER_ATTRIBUTES or is_taken]

    def record(self, contract: Contract) -> CallRecord:
        calls = []
        for step in self.steps(contract):
            inputs, outputs = self._operands[step.arguments]
            inputs = [operand and self._laid_out(operand, contract) for operand in inputs]
            given = [self._laid_out(outputs[name], contract) for name in contract.output_names(self.op)]
            for output, source in contract.in_place.items():
                if not any(each and (each.name, each.layout) == (source, outputs[output].layout) for each in inputs):
                    raise contract.error("in_place", f"{output} and {source} differ in shape or dtype")
            poison = POISONS[step.placement == "end" or step.arguments != OWN]
            calls.append(Call(inputs, given, self.arguments[step.arguments][1], step.placement, poison))
        return CallRecord(
            self.op.name, calls, self.data.skew, contract.alignment, contract.reads_past, contract.in_place
        )

    def output_judge(self, name: str) -> OutputJudge:
        if name not in self.judges:
            inputs, attributes = self.arguments[name]
            truth = Truth(
                ReferenceCall(self.op, inputs, attributes), self.data.sample, is_ordinary=self.data.is_ordinary
            )
            self.judges[name] = OutputJudge(self.op, inputs, attributes, self.data.gates if name == OWN else {}, truth)
        return self.judges[name]

    def verdict(self, seen: Sequence[Observation], contract: Contract, precision: Precision | None = None) -> Verdict:
        """On every call that was made. Its faults are the first of each kind."""
        precision = precision or contract.level
        faults: list[Fault] = []
        own: list[Verdict] = []
        later: list[tuple[Step, Outputs]] = []
        for step, observation in zip(self.steps(contract), seen, strict=False):
            faults += [self._in_call(fault, step) for fault in self._behaviour(step, observation)]
            if observation.outputs is None or self.invalid or not step.is_judged:
                continue
            given = dict(zip(contract.output_names(self.op), observation.outputs, strict=True))
            outputs: Outputs = [given.get(output.name) for output in self.op.outputs]
            if step.arguments == OWN:
                own.append(self._judge(OWN, outputs, precision))
            else:
                later.append((step, outputs))
        verdict = _of_repeated_calls(own) if own else Verdict()
        for step, outputs in later if not verdict.faults else ():  # a wrong kernel needs no more references
            found = self._judge(step.arguments, outputs, precision).faults
            is_stale = bool(own) and same_outputs(outputs, self._latest[OWN][0])
            traits = [Trait("calls", "returns the result of an earlier call")] * is_stale
            faults += [self._in_call(replace(fault, traits=[*traits, *fault.traits]), step) for fault in found]
        distinct: dict[tuple[str, bool], Fault] = {}
        for fault in (fault for fault in faults if fault.kind not in VALUE_KINDS):
            distinct.setdefault((fault.kind, fault.is_stray_write), fault)
        values = [*verdict.faults, *(fault for fault in faults if fault.kind in VALUE_KINDS)]
        return replace(verdict, faults=[*distinct.values(), *values])

    def _laid_out(self, operand: Operand, contract: Contract) -> Operand:
        view = self.data.views.get(operand.name)
        if not view or not contract.takes_view(operand.name, view.kind):
            return operand
        return replace(operand, strides=view.strides(operand.layout.shape))

    @functools.cached_property
    def _operands(self) -> dict[str, tuple[list[Operand | None], dict[str, Operand]]]:
        def operand(name: str, layout: Layout, values: Array | None = None) -> Operand:
            return Operand(name, layout, dense_strides(layout.shape), values)

        operands = {}
        for name, (inputs, attributes) in self.arguments.items():
            layouts = self.op.output_layouts(self.op.bind(layouts_of(inputs), attributes))
            named = zip(self.op.inputs, inputs, strict=True)
            operands[name] = (
                [None if a is None else operand(tensor.name, Layout(a.shape, a.dtype), a) for tensor, a in named],
                {o.name: operand(o.name, layout) for o, layout in zip(self.op.outputs, layouts, strict=True)},
            )
        return operands

    def _judge(self, name: str, outputs: Outputs, precision: Precision) -> Verdict:
        latest = self._latest.get(name)
        # Right kernels often agree to the bit.
        if not latest or latest[1] != precision or not same_outputs(latest[0], outputs):
            verdict = self.output_judge(name).judge(outputs, precision, scored=name == OWN)
            latest = self._latest[name] = outputs, precision, verdict
        return latest[2]

    def _behaviour(self, step: Step, seen: Observation) -> list[Fault]:
        """All that is wrong with a call but its values."""
        if seen.refusal:
            return [*seen.faults, *self._refused(step, seen)]
        if not self.invalid:
            return [fault for fault in seen.faults if step.is_judged or fault.kind != "error"]
        harms = [fault for fault in seen.faults if fault.kind not in ("error", "type")]
        if seen.is_fatal:
            return harms or list(seen.faults)
        did = next((fault.reason for fault in seen.faults if fault.kind == "error"), "accepted the call")
        return [*harms, Fault("refusal", f"{did}, but must raise ValueError: {self.invalid[0].why}")]

    def _refused(self, step: Step, seen: Observation) -> list[Fault]:
        if seen.refusal in {rule.verdict for rule in self.refusals} or not step.is_judged:
            return []
        if self.refusals:
            rule = self.refusals[0]
            wanted = "ValueError" if self.invalid else "NotImplementedError, or the right answer"
            reason = f"raised {seen.message}, but the call is {rule.verdict} and needs {wanted}: {rule.why}"
            return [Fault("refusal", reason)]
        if seen.refusal == "invalid":
            return [Fault("error", f"raised {seen.message} on a valid call")]
        if step.arguments == OTHER_ATTRIBUTES:  # the cases that have that value decide whether it may be left out
            return []
        reason = (
            f"raised {seen.message}; only a whole dtype or enumerated value can be left out, unless a contract says so"
        )
        return [Fault("refusal", reason)]

    def _in_call(self, fault: Fault, step: Step) -> Fault:
        """A fault names its own call's arguments, where those aren't the case's."""
        if step.arguments == OWN:
            return fault
        attributes = self.arguments[step.arguments][1]
        changes = {name: value for name, value in attributes.items() if self.data.attributes.get(name) != value}
        which = "".join(
            f" and {name}={value:.9g}" if isinstance(value, float) else f" and {name}={value}"
            for name, value in changes.items()
        )
        return replace(fault, reason=f"in a further call, with other data{which}: {fault.reason}", attributes=changes)


def _of_repeated_calls(verdicts: Sequence[Verdict]) -> Verdict:
    """Calls on the same data may differ, as with atomic additions, so long as all conform."""
    first = verdicts[0]
    if all(verdict is first for verdict in verdicts):
        return first
    if not (failed := [verdict for verdict in verdicts if verdict.faults]):
        shown = next((verdict for verdict in verdicts if verdict.is_inconclusive), first)
        return replace(shown, note=shown.note or "differs between calls, within its bound")
    fault = failed[0].faults[0]
    if len(failed) < len(verdicts):
        return replace(
            failed[0], faults=[replace(fault, kind="state", reason=f"differs between calls: {fault.reason}")]
        )
    fault = replace(fault, traits=[*fault.traits, Trait("calls", "differs between calls")])
    return replace(first, faults=[fault, *first.faults[1:], *(other for v in failed[1:] for other in v.faults)])

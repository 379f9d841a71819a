"""An audit's score and survivors."""

from collections.abc import Mapping, Sequence

from opgauge.audit.auditor import Subject
from opgauge.machine import describe_machine
from opgauge.report.json_file import render_document
from opgauge.report.terminal import Cell, say, table

Waived = Mapping[str, Mapping[str, str]]


def _score(subjects: Sequence[Subject], is_right: bool) -> tuple[str, str]:
    judged = [not subject.misjudged for subject in subjects if subject.is_right == is_right]
    return f"{sum(judged)} of {len(judged)}", "green" if all(judged) else "bold red"


def _mistake(subject: Subject) -> str:
    if subject.failure:
        return "false alarm"
    return "survivor" if subject.passes or subject.slip else "never ran"


def show_audit(subjects: Sequence[Subject], waived: Waived) -> None:
    by_op = {op: [s for s in subjects if s.op == op] for op in sorted({subject.op for subject in subjects})}
    rows: list[list[Cell]] = [[op, _score(own, False), _score(own, True)] for op, own in by_op.items()]
    table(["operation", "wrong kernels failed", "right kernels passed"], rows)
    say()
    for subject in subjects:
        if subject.misjudged:
            seed = f" with --seed {subject.seed}" * bool(subject.seed)
            advice = f": {subject.advice}" * bool(subject.advice)
            say((_mistake(subject), "bold red"), f"  {subject.op}  {subject.source.label}", seed, advice)
            if subject.failure:
                say(f"  {subject.failure.case}: {subject.failure.reason}")
            elif slip := subject.slip:
                say(f"  its only failures may be slips, such as {slip.case}: {slip.reason}")
                say(f"  if that is its fault, end its name with _{slip.kind}")
    for op, reasons in waived.items():
        for name, reason in reasons.items():
            say((f"not audited  {op}  {name}: {reason}", "dim"))
    share = sum(not subject.misjudged for subject in subjects) * 1000 // len(subjects) / 10
    say(
        f"score {share:g}%: ",
        _score(subjects, False),
        " wrong kernels failed, ",
        _score(subjects, True),
        " right ones passed",
    )


def render_audit_json(subjects: Sequence[Subject], waived: Waived, seed: int) -> str:
    kernels = [
        {
            "op": subject.op,
            "kernel": subject.source.label,
            "seed": subject.seed,
            "right": subject.is_right,
            "misjudged": subject.misjudged,
            "failure": subject.failure and subject.failure._asdict(),
        }
        for subject in subjects
    ]
    return render_document(environment=describe_machine() | {"seed": seed}, kernels=kernels, unaudited=waived)

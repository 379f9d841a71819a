"""A project's own tolerances, in place of a spec's. Every report says that they were used."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from opgauge.spec.document import Node, parse, read_bytes
from opgauge.spec.model import Operation
from opgauge.spec.reader import read_tolerance

FORMAT = 1


@dataclass(frozen=True)
class Override:
    op: str
    output: str
    tolerance: str
    replaces: str
    gates: bool  # whether the output's gates still apply
    reason: str

    def __str__(self) -> str:
        gates = "" if self.gates else ", and its gates are off"
        change = f"{self.op} {self.output} is held to {self.tolerance} instead of {self.replaces}{gates}"
        return f"tolerance overridden: {change} ({self.reason})"


def load_overrides(path: Path, operations: Mapping[str, Operation]) -> tuple[dict[str, Operation], list[Override]]:
    fields = parse(read_bytes(path), str(path)).versioned(FORMAT).fields(("format", "tolerances"))
    changed, overrides = dict(operations), []
    for name, section in fields["tolerances"].fields((), operations).items():
        changed[name], made = apply_overrides(operations[name], section)
        overrides += made
    return changed, overrides


def apply_overrides(op: Operation, section: Node) -> tuple[Operation, list[Override]]:
    outputs, overrides = {output.name: output for output in op.outputs}, []
    for name, node in section.fields((), outputs).items():
        fields = node.fields(("tolerance", "reason"), ("gates",))
        before, tolerance = outputs[name].tolerance, read_tolerance(fields["tolerance"], op.case_dtypes)
        gated = "gates" not in fields or fields["gates"].boolean()
        outputs[name] = replace(outputs[name], tolerance=replace(tolerance, gated=gated))
        overrides.append(Override(op.name, name, str(tolerance), str(before), gated, fields["reason"].text()))
    return replace(op, outputs=tuple(outputs.values()), overrides=section), overrides

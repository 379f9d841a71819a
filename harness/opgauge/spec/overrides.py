"""A project's own tolerances, in place of a spec's. Every report says that they were used."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from opgauge.spec.document import Node, parse, read_bytes
from opgauge.spec.grammar import expression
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
    when: str = ""  # the calls that it is for, if not all

    def __str__(self) -> str:
        where = f" where {self.when}" * bool(self.when)
        gates = "" if self.gates else ", and its gates are off"
        change = f"{self.op} {self.output} is held to {self.tolerance} instead of {self.replaces}{where}{gates}"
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
    for name, entries in section.fields((), outputs).items():
        before = str(outputs[name].tolerance)
        for node in entries.items():
            fields = node.fields(("tolerance", "reason"), ("gates", "when"))
            gated = "gates" not in fields or fields["gates"].boolean()
            tolerance = replace(read_tolerance(fields["tolerance"], op.case_dtypes), gated=gated)
            when = expression(fields["when"], op.names) if "when" in fields else None
            if when:
                outputs[name] = replace(outputs[name], overrides=(*outputs[name].overrides, (when, tolerance)))
            else:
                outputs[name] = replace(outputs[name], tolerance=tolerance)
            reason = fields["reason"].text()
            overrides.append(Override(op.name, name, str(tolerance), before, gated, reason, when=str(when or "")))
    return replace(op, outputs=tuple(outputs.values()), overrides=section), overrides

"""`opgauge.check`."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opgauge.checking.call import ExampleCall, identifier
from opgauge.checking.candidate import backend_of, twins_of
from opgauge.checking.export import write_spec
from opgauge.checking.libraries import Function
from opgauge.checking.session import Options, Session, spec_in_memory, study_reference
from opgauge.checking.study import ReferenceStudy
from opgauge.contract import Contract
from opgauge.errors import SetupError, printable
from opgauge.plugins import InMemory
from opgauge.report.summary import Summary
from opgauge.report.terminal import finding_lines
from opgauge.run.results import Finding, Outcome, Result


@dataclass(frozen=True, repr=False)
class Report:
    """It is true if the candidate passed. Its text is the diagnosis."""

    name: str
    outcome: Outcome
    _study: ReferenceStudy = field(compare=False)

    @property
    def passed(self) -> bool:
        return self.outcome.exit_status == 0

    @property
    def results(self) -> Sequence[Result]:
        return self.outcome.results

    @property
    def findings(self) -> Sequence[Finding]:
        return self.outcome.findings

    def write_spec(self, folder: str | Path, reference: str | None = None) -> Path:
        """Write the spec, and give its path. `reference` is `file.py:name`, unless the function has such a name."""
        unsound = {result.case.split("/")[1] for result in self.results if result.status in ("skip", "inconclusive")}
        return write_spec(self._study, self.name, Path(folder), reference, unsound)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        summary = Summary(self.outcome)
        [section] = summary.sections
        lines = [f"{section.backend} {'matches' if self.passed else 'differs from'} {self.name}: {summary.totals}"]
        for finding in section.findings:
            first, *rest = finding_lines(section, finding)
            lines += [f"  {finding.kind:<8}{len(finding.cases):>4}  {first}", *(" " * 16 + line for line in rest)]
        if level := next((finding.level for finding in section.findings if finding.level), None):
            lines.append(f'  the cases that ran would conform with precision="{level}"')
        lines += [f"  {count} × {note}" for note, count in section.notes.items()]
        return "\n".join(map(printable, [*lines, *(f"  {notice}" for notice in summary.notices)]))


def check(
    candidate: Function,
    reference: Function,
    inputs: Sequence[Any],
    *,
    keywords: Mapping[str, Any] | None = None,
    raises: bool = True,
    name: str | None = None,
    **options: Any,
) -> Report:
    """Judge `candidate` against `reference`, on the example `inputs` and on harder calls like them.

    If it is wrong, this raises an AssertionError with the diagnosis, or with `raises=False` returns a false report.
    If no verdict can be given, it raises `opgauge.SetupError`. docs/check.md describes the options.
    """
    __tracebackhide__ = True
    report = check_quietly(candidate, reference, inputs, keywords or {}, Options.of(options), name)
    if report.outcome.exit_status == 2:
        raise SetupError("\n".join(report.outcome.unjudged))
    if raises and not report:
        raise AssertionError(str(report))
    return report


def check_quietly(
    candidate: Function,
    reference: Function,
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    options: Options,
    name: str | None = None,
) -> Report:
    if not callable(candidate):
        raise SetupError(f"the candidate must be callable, not {type(candidate).__name__}")
    name = identifier(name or _name_of(reference, "reference"))
    with warnings.catch_warnings(action="ignore"):  # Hard data causes warnings, which a test may make errors.
        parameters = twins_of(reference, candidate) if options.parameters else {}
        study = study_reference(ExampleCall.of(reference, inputs, keywords, parameters), options)
        with spec_in_memory(study, name) as op:
            session = Session(op, study, options)
            backend = backend_of(study.call, candidate, name, Contract(**session.contract_keys()))
            outcome = session.run(InMemory(_name_of(candidate, "candidate"), backend))
    findings = [replace(each, replay=each.replay and f"{each.replay} --backend FILE") for each in outcome.findings]
    return Report(name, replace(outcome, findings=findings), study)


def _name_of(function: Function, otherwise: str) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else otherwise

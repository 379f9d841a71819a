"""Exit status 0 must mean that everything the user named was run and judged. These are the checks for that."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opgauge.cases.case import Case
from opgauge.cases.expand import cases_of
from opgauge.cases.fitting import Fit, fit
from opgauge.errors import SetupError, unknown
from opgauge.isolation.caller import Description
from opgauge.run.results import VERDICTS, Result
from opgauge.spec.model import Operation

_SIMILAR = 0.8  # of two names, for one to pass as a slip for the other


@dataclass(frozen=True)
class Named:
    """What the user asked for by name."""

    backends: Collection[str]
    ops: Collection[str]
    dtypes: Collection[str]
    references: Collection[str]  # the backends whose verdicts prove nothing, unless no other was wanted

    def unjudged(self, planned: Sequence[tuple[Case, str]], results: Sequence[Result]) -> list[str]:
        """Words for each thing that got no verdict. An empty call is no test, unless nothing else was selected."""
        judged = {(result.case, result.backend) for result in results if result.status in VERDICTS}
        only_references = bool(self.backends) and {*self.backends} <= {*self.references}
        counted = [pair for pair in planned if only_references or pair[1] not in self.references]
        subjects = {f"the backend {name}": [p for p in planned if p[1] == name] for name in self.backends}
        subjects |= {f"the operation {name}": [p for p in counted if p[0].op == name] for name in self.ops}
        subjects |= {f"the dtype {name}": [p for p in counted if p[0].dtype == name.lower()] for name in self.dtypes}
        for case, backend in planned if self.ops and len(self.backends) > 1 else ():
            if backend in self.backends:
                subjects.setdefault(f"{case.op} on {backend}", []).append((case, backend))
        reasons = {(result.case, result.backend): result.reason for result in results}
        found = []
        for subject, pairs in (subjects or {"the run": counted}).items():
            telling = [(case.id, b) for case, b in pairs if case.is_substantial] or [(case.id, b) for case, b in pairs]
            if not telling:
                found.append(f"nothing ran for {subject}: no case of the selection reaches a kernel")
            elif judged.isdisjoint(telling):
                found.append(
                    f"nothing ran for {subject}: every case was skipped or empty, or proved nothing "
                    f"({reasons.get(telling[0])})"
                )
        if not found and subjects and judged.isdisjoint((case.id, backend) for case, backend in counted):
            found.append("nothing was judged but the references themselves")
        return found


def check_contracts(op: Operation, found: Description) -> None:
    """A contract under which no case can run would leave its kernel untested."""
    contracts = found.contracts.get(op.name, ())
    if len(contracts) < 2 and not any(contract.conditions for contract in contracts):
        return
    idle = {id(contract): contract for contract in contracts}
    for case in cases_of(op):
        if case.is_substantial and isinstance(fitted := fit(op, case, contracts), Fit):
            idle.pop(id(fitted.contract), None)
        if not idle:
            return
    contract = next(iter(idle.values()))
    unless = ", unless an earlier kernel takes it" * (contract is not contracts[0])
    wanted = " and ".join(map(str, contract.conditions)) or "it"
    raise contract.error(
        "where", f"this leaves nothing of {op.name} to run: no case can be made to meet {wanted}{unless}"
    )


def misspelt_kernels(label: str, found: Description, operations: Mapping[str, Operation]) -> Iterator[str]:
    """Notices of names that are nearly those of operations. SetupError where a name can only be meant as one."""
    for name, place in found.kernel_names.items():
        if name in operations or name.startswith("_"):
            continue
        missing = [op for op in operations if op not in found.kernel_names]
        close = difflib.get_close_matches(name.lower(), operations if place else missing, n=1, cutoff=_SIMILAR)
        if place and (close or not found.kernel_names.keys() & operations.keys()):
            raise place.error(unknown("operation", name, operations) + "; --specs adds your own")
        if place:
            yield f"{place}: {name} was not run, since no spec defines it; --specs adds your own"
        elif close:
            yield f"{label} has a function {name}, which is no operation; did you mean {close[0]}?"


def left_out_suites(op: Operation, suite: str) -> Iterator[str]:
    """Notices of a spec's own suites that aren't being run. SetupError for one that is a slip for the chosen suite."""
    groups = {case.group: case for case in cases_of(op) if case.suite not in (suite, "default", "extreme", "large")}
    for group, case in groups.items() if suite not in ("all", "benchmark", "sweep") else ():
        if suite in ("default", "extreme") and difflib.get_close_matches(case.suite.lower(), [suite], cutoff=_SIMILAR):
            raise SetupError(f"{case.place}: the suite {case.suite!r} would leave {group} out; did you mean {suite!r}?")
        yield f"{op.name}/{group} was not run, since it is in the suite {case.suite}"

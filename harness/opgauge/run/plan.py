"""From what a user asked for to the work to do. The command line, pytest and asv all start here."""

import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from opgauge.cases.case import Case
from opgauge.cases.expand import benchmarks_of, cases_of, own_cases_of
from opgauge.cases.fitting import Fit, fit
from opgauge.cases.selection import Cases, choose_cases, choose_operations, keyword_filter, narrowed, pair_id
from opgauge.errors import SetupError
from opgauge.isolation.caller import Description
from opgauge.machine import available_memory, cpu_count, describe_machine
from opgauge.plugins import Source, find_backend
from opgauge.run import DEFAULT_TIMEOUT, coverage, expected
from opgauge.run.case_runner import CaseTask
from opgauge.run.catalog import Catalog
from opgauge.run.results import Result
from opgauge.run.scheduler import execute
from opgauge.spec.document import Node, parse
from opgauge.spec.model import Operation
from opgauge.spec.overrides import Override, load_overrides

_CASES_WORTH_A_CORE = 50
_CASES_WORTH_A_TASK = 32
_SMALL_ELEMENTS = 1 << 13


@dataclass(frozen=True)
class Request:
    backends: Sequence[str] = ()
    ops: Sequence[str] = ()
    keyword: str = ""
    dtypes: Sequence[str] = ()
    suite: str = "default"
    specs: Sequence[Path] = ()
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    expected: Sequence[Path] = ()
    tolerances: Path | None = None
    workloads: Sequence[str] = ()  # as YAML, in place of the spec's benchmarks


class Machines(Protocol):
    """Other machines that can do a run's tasks, as a cluster's workers can."""

    notices: list[str]

    def survey(
        self, sources: Sequence[Source], ops: Sequence[Operation], seed: int, timeout: float
    ) -> dict[Source, Description]: ...

    def execute(self, tasks: Iterable[CaseTask], batch: int) -> Generator[Any, None, None]: ...

    def describe_machines(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class Worklist:
    """Cases that are already chosen, with their backends. It is all that a diagnosis and a report need of a run."""

    request: Request
    ops: Sequence[Operation]
    backends: Mapping[Source, Description]
    tasks: Sequence[CaseTask] = ()
    overrides: Sequence[Override] = ()
    cluster: Machines | None = None

    @property
    def usual_jobs(self) -> int:
        """Each job opens every device anew, and a context on a GPU can take gigabytes."""
        return cpu_count() if all(found.on_host for found in self.backends.values()) else 1

    @property
    def size(self) -> int:
        return sum(len(task.backends) for task in self.tasks)

    @property
    def devices(self) -> dict[str, str]:
        return {backend.label: found.device for backend, found in self.backends.items() if not found.unavailable}

    def environment(self) -> dict[str, Any]:
        return describe_machine() | {
            "seed": self.request.seed,
            "suite": self.request.suite,
            "backends": self.devices,
            "contracts": {
                source.label: {
                    op.name: [*map(str, found.contracts[op.name])] for op in self.ops if op.name in found.contracts
                }
                for source, found in self.backends.items()
            },
            "dtypes": {op.name: op.case_dtypes for op in self.ops},
            "machines": self.cluster.describe_machines() if self.cluster else {},
            "tolerance_overrides": [asdict(override) for override in self.overrides],
        }


class RunPlan(Worklist):
    def __init__(self, request: Request, cluster: Machines | None = None, cases: Cases | None = None) -> None:
        """`cases` gives an operation's, if they are not those of its spec."""
        if not request.timeout > 0:
            raise SetupError(f"the timeout must be above 0 seconds, not {request.timeout}")
        matches = keyword_filter(request.keyword)
        if not all(name.strip() for name in request.backends):  # such as a shell variable that isn't set
            raise SetupError("the name of a backend is empty")
        self.catalog = Catalog.load(request.specs)
        operations: Mapping[str, Operation] = self.catalog.operations
        overrides: list[Override] = []
        if request.tolerances:
            operations, overrides = load_overrides(request.tolerances, operations)
        chosen = choose_operations(operations, request.ops or _owner_of(request.keyword.strip(), operations))
        self._wanted = [op.name for op in chosen]
        if request.workloads:
            if len(chosen) != 1:
                raise SetupError("--workload needs exactly one --op")
            chosen = [_with_workloads(chosen[0], request.workloads)]
        backends = self._describe_backends(request, chosen, cluster, request.suite == "benchmark" or cases is not None)
        ops = [op for op in chosen if any(op.name in found.ops for found in backends.values())]
        overrides = [override for override in overrides if any(op.name == override.op for op in ops)]
        super().__init__(request, ops, backends, overrides=overrides, cluster=cluster)

        read = functools.cache(expected.read_expected)
        given = [entry for path in request.expected for entry in expected.load_expected(path)]
        self.expected = {
            backend.label: given + (read(*found.expected_failures) if found.expected_failures else [])
            for backend, found in self.backends.items()
        }
        self._remarks = [
            *(n for b, found in self.backends.items() for n in coverage.misspelt_kernels(b.label, found, operations)),
            *(n for op in self.ops if op.name in self.catalog.own for n in coverage.left_out_suites(op, request.suite)),
        ]
        for op, found in itertools.product(self.ops, self.backends.values()):
            coverage.check_contracts(op, found)
        pairs = [pair for pair in self._pairs(cases) if matches(pair_id(pair[0].id, pair[1].label))]
        wanted = narrowed(request.keyword, pairs, lambda pair: (pair[0].id, pair_id(pair[0].id, pair[1].label)))
        by_case = itertools.groupby(wanted, key=lambda pair: pair[0])
        self.tasks = [CaseTask(case, [backend for _, backend in group]) for case, group in by_case]
        self.named = coverage.Named(
            backends=[find_backend(name, self.catalog.plugins).label for name in request.backends if name != "all"],
            ops=request.ops,
            dtypes=request.dtypes,
            references=[source.label for source, found in self.backends.items() if found.is_reference],
        )

    def _describe_backends(
        self, request: Request, ops: Sequence[Operation], cluster: Machines | None, timed: bool
    ) -> Mapping[Source, Description]:
        survey = functools.partial(cluster.survey, seed=request.seed, timeout=request.timeout) if cluster else None
        return self.catalog.backends(request.backends, ops, timed=timed, survey=survey, timeout=request.timeout)

    def _pairs(self, cases: Cases | None) -> Iterator[tuple[Case, Source]]:
        """A kernel that takes only some values of a list that takes turns also gets the turns that it would miss."""
        request = self.request
        # The references, unless they were asked for, are there only to show that a spec can run.
        is_named = bool(request.backends) or request.suite not in ("default", "all")
        in_full = {source for source, found in self.backends.items() if is_named or not found.is_reference}

        def cases_for(op: Operation) -> list[Case]:
            is_full = any(op.name in self.backends[source].contracts for source in in_full)
            return cases_of(op) if is_full else own_cases_of(op, frozenset())

        usual = choose_cases(self.ops, request.suite, request.dtypes, cases or (None if is_named else cases_for))
        yield from (
            (case, source)
            for case in usual
            for source, found in self.backends.items()
            if case.op in found.contracts and (source in in_full or _is_small_and_own(case))
        )
        known = {case.id for case in usual}
        for (source, found), op in itertools.product(self.backends.items(), self.ops):
            if cases or request.suite == "benchmark" or not (crossed := _restricted(op, found)):
                continue
            for case in choose_cases([op], request.suite, request.dtypes, functools.partial(cases_of, crossed=crossed)):
                if case.id not in known and isinstance(fit(op, case, found.contracts[op.name]), Fit):
                    yield case, source

    def require_kernels(self) -> None:
        """Every backend and operation that the user named has a kernel to run."""
        wanted = ", ".join(self.request.ops or self._wanted)
        problems = [
            f"{source.label} has no kernel for any of: {wanted}" + _variants_hint(found)
            for source, found in self.backends.items()
            if source.label in self.named.backends and not found.contracts
        ]
        names = ", ".join(source.label for source in self.backends)
        have = {op.name for op in self.ops}
        problems += [f"there is no kernel for {name} in {names}" for name in self.request.ops if name not in have]
        if problems or not self.ops:
            unavailable = [
                f"{b.label} is unavailable: {d.unavailable}" for b, d in self.backends.items() if d.unavailable
            ]
            first = problems[0] if problems else f"no backend has a kernel for any of: {wanted}"
            raise SetupError("\n".join([f"nothing to run: {first}", *unavailable, *self._remarks]))

    def require_work(self) -> None:
        self.require_kernels()
        if not self.tasks:
            raise SetupError("nothing to run: no case matches the selection; `opgauge list cases` shows them")

    def unjudged(self, results: Sequence[Result]) -> list[str]:
        """Words for whatever the user named that these results give no verdict on."""
        return self.named.unjudged(
            [(task.case, source.label) for task in self.tasks for source in task.backends], results
        )

    def settle(self, result: Result) -> Result:
        return expected.settle(result, self.expected[result.backend])

    def execute(self, tasks: Iterable[CaseTask], jobs: int, batch: int) -> Generator[Any, None, None]:
        """In `jobs` judges here, or on the cluster in batches."""
        if self.cluster:
            return self.cluster.execute(tasks, batch)
        return execute(self.ops, tasks, self.request.seed, self.request.timeout, jobs)

    def run(self, jobs: int | None = None) -> Generator[Result, None, None]:
        """Results as they come. Closing the iterator stops the workers."""
        useful = math.ceil(len(self.tasks) / _CASES_WORTH_A_CORE)
        jobs = min(jobs or min(self.usual_jobs, max(useful, 2)), len(self.tasks))
        if most := max((task.case.memory for task in self.tasks), default=0):  # Each job may hold the largest case.
            jobs = max(min(jobs, available_memory() // most), 1)
        results = self.execute(self.tasks, jobs, _CASES_WORTH_A_TASK)
        try:
            yield from map(self.settle, results)
        finally:
            results.close()

    def in_order(self, results: Iterable[Result]) -> list[Result]:
        """By operation, then as the spec has its cases, then by backend."""
        ops = [op.name for op in self.ops]
        cases = {task.case.id: position for position, task in enumerate(self.tasks)}
        backends = [source.label for source in self.backends]
        return sorted(results, key=lambda r: (ops.index(r.op), cases[r.case], backends.index(r.backend)))

    def notices(self, results: Sequence[Result]) -> list[str]:
        """What every report says besides the verdicts."""
        notices = [f"the plugin {p.entry.name} is broken: {p.error}" for p in self.catalog.plugins if p.error]
        notices += [f"{b.label} is unavailable: {d.unavailable}" for b, d in self.backends.items() if d.unavailable]
        notices += [
            f"loading {source.label} changed the floating-point mode: its process {found.floating_point_mode}"
            for source, found in self.backends.items()
            if found.floating_point_mode
        ]
        notices += self._remarks
        notices += map(str, self.overrides)
        notices += self.cluster.notices if self.cluster else []
        notices += [
            f"{op.name} is that of {op.document.place.file}, not the built-in one"
            for op in self.ops
            if op.name in self.catalog.replaced
        ]
        if entries := list(dict.fromkeys(entry for listed in self.expected.values() for entry in listed)):
            notices += expected.now_passing(results, entries)
            if self.request.suite != "sweep" and not self.request.workloads:  # which replace the spec's cases
                notices += self._unmatched(entries)
        return notices

    def _unmatched(self, entries: Sequence[expected.ExpectedFailure]) -> Iterable[str]:
        ids = [case.id for op in self.ops for case in (*cases_of(op), *benchmarks_of(op))]
        ids += [task.case.id for task in self.tasks]
        in_use = {op.name for op in self.ops} - {*self.catalog.replaced}
        return expected.unmatched(entries, ids, [name for name in self.catalog.operations if name not in in_use])


def _owner_of(id: str, operations: Mapping[str, Operation]) -> list[str]:
    """The operation that has a case of this whole id, if any. It takes seconds to make the cases of all the others."""
    op = operations.get(id.partition("/")[0])
    return [op.name] if op and any(case.id == id for case in cases_of(op)) else []


def _is_small_and_own(case: Case) -> bool:
    return not case.is_automatic and case.elements <= _SMALL_ELEMENTS


def _restricted(op: Operation, found: Description) -> frozenset[str]:
    """The enumerated attributes that a backend's contracts have conditions on."""
    conditions = [condition for contract in found.contracts.get(op.name, ()) for condition in contract.conditions]
    return frozenset(n for c in conditions for n in c.names if n in op.attributes and op.attributes[n].values)


def _variants_hint(found: Description) -> str:
    return f"; its variants run under the option variant=: {', '.join(found.variants)}" * bool(found.variants)


def _with_workloads(op: Operation, texts: Sequence[str]) -> Operation:
    groups = {f"own{i + 1}": text for i, text in enumerate(texts)}
    section = {name: replace(parse(text.encode(), "--workload"), key=name) for name, text in groups.items()}
    fields = op.document.mapping() | {"benchmarks": Node(section, op.document.place)}
    return replace(op, document=replace(op.document, value=fields))

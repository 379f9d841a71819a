"""From what a user asked for to the work to do. The command line, pytest and asv all start here."""

import functools
import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opgauge.cases.expand import benchmarks_of, cases_of
from opgauge.cases.selection import choose_cases, choose_operations, keyword_filter, pair_id
from opgauge.errors import SetupError
from opgauge.machine import cpu_count
from opgauge.plugins import Source
from opgauge.run import DEFAULT_TIMEOUT, expected
from opgauge.run.catalog import Catalog
from opgauge.run.executor import Description
from opgauge.run.results import Result
from opgauge.run.scheduler import Unit, execute
from opgauge.spec.document import Node, parse
from opgauge.spec.model import Operation
from opgauge.spec.overrides import Override, load_overrides

_CASES_WORTH_A_CORE = 50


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


class Plan:
    def __init__(self, request: Request) -> None:
        if not request.timeout > 0:
            raise SetupError(f"the timeout must be above 0 seconds, not {request.timeout}")
        self.request, matches = request, keyword_filter(request.keyword)
        self.catalog = Catalog.load(request.specs)
        operations: Mapping[str, Operation] = self.catalog.operations
        overrides: list[Override] = []
        if request.tolerances:
            operations, overrides = load_overrides(request.tolerances, operations)
        chosen = choose_operations(operations, request.ops)
        if request.workloads:
            if len(chosen) != 1:
                raise SetupError("--workload needs exactly one --op")
            chosen = [_with_workloads(chosen[0], request.workloads)]
        self.backends: dict[Source, Description] = self.catalog.backends(
            request.backends, chosen, timed=request.suite == "benchmark"
        )
        self.ops = [op for op in chosen if any(op.name in found.ops for found in self.backends.values())]
        self.overrides = [override for override in overrides if any(op.name == override.op for op in self.ops)]

        load = functools.cache(expected.load_expected)
        given = [entry for path in request.expected for entry in load(path)]
        self.expected = {
            backend.label: given + (load(found.expected_failures) if found.expected_failures else [])
            for backend, found in self.backends.items()
        }
        pairs = [
            (case, backend)
            for case in choose_cases(self.ops, request.suite, request.dtypes)
            for backend, found in self.backends.items()
            if case.op in found.ops and matches(pair_id(case.id, backend.label))
        ]
        # A whole id means that case alone, even if it is a part of another.
        exact = [(c, b) for c, b in pairs if request.keyword.strip() in (c.id, pair_id(c.id, b.label))]
        by_case = itertools.groupby(exact or pairs, key=lambda pair: pair[0])
        self.units = [Unit(case, [backend for _, backend in group]) for case, group in by_case]

    @property
    def size(self) -> int:
        return sum(len(unit.backends) for unit in self.units)

    def require_work(self) -> None:
        if not self.ops:
            names = ", ".join(backend.label for backend in self.backends) or "no backend"
            wanted = ", ".join(self.request.ops or self.catalog.operations)
            raise SetupError(f"nothing to run: {names} has no kernel for any of: {wanted}")
        if not self.units:
            raise SetupError("nothing to run: no case matches the selection; `opgauge list cases` shows them")

    def settle(self, result: Result) -> Result:
        return expected.settle(result, self.expected[result.backend])

    def run(self, jobs: int | None = None) -> Generator[Result, None, None]:
        """Results as they come. Closing the iterator stops the workers."""
        useful = math.ceil(len(self.units) / _CASES_WORTH_A_CORE)
        jobs = min(jobs, len(self.units)) if jobs else min(cpu_count(), max(useful, 2), len(self.units))
        results = execute(self.ops, self.units, self.request.seed, self.request.timeout, jobs)
        try:
            yield from map(self.settle, results)
        finally:
            results.close()

    def notices(self, results: Sequence[Result]) -> list[str]:
        """What every report says besides the verdicts."""
        notices = [f"the plugin {p.entry.name} is broken: {p.error}" for p in self.catalog.plugins if p.error]
        notices += [f"{b.label} is unavailable: {d.unavailable}" for b, d in self.backends.items() if d.unavailable]
        notices += map(str, self.overrides)
        if entries := list(dict.fromkeys(entry for listed in self.expected.values() for entry in listed)):
            notices += expected.now_passing(results, entries)
            ids = [case.id for op in self.ops for case in (*cases_of(op), *benchmarks_of(op))]
            left_out = [name for name in self.catalog.operations if all(op.name != name for op in self.ops)]
            notices += expected.unmatched(entries, ids, left_out)
        return notices


def _with_workloads(op: Operation, texts: Sequence[str]) -> Operation:
    groups = {f"own{i + 1}": text for i, text in enumerate(texts)}
    section = {name: replace(parse(text.encode(), "--workload"), key=name) for name, text in groups.items()}
    fields = op.document.mapping() | {"benchmarks": Node(section, op.document.place)}
    return replace(op, document=replace(op.document, value=fields))

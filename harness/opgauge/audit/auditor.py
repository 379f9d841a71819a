"""Runs one spec against its mutants and a user's own wrong and right kernels."""

import collections
import itertools
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opgauge.audit.mutants import Call, Mutant, mutant_named, mutants_of
from opgauge.backend import Backend, Kernel
from opgauge.cases.case import Case
from opgauge.cases.selection import choose_cases
from opgauge.dtypes import Array, DType
from opgauge.errors import SetupError
from opgauge.plugins import NamedSource, Source, find_backend
from opgauge.run.case_runner import CaseRunner, CaseTask
from opgauge.run.catalog import Catalog, describe
from opgauge.run.results import Result
from opgauge.run.scheduler import execute
from opgauge.spec.model import Attributes, Inputs, Operation

_SLIPS = ("type", "refusal", "error")
_CHEAP_ELEMENTS = 1 << 17


class Failure(NamedTuple):
    case: str
    kind: str
    reason: str


@dataclass
class Subject:
    """A kernel whose verdict is known, and how the spec did on it."""

    source: Source
    op: str
    is_right: bool
    advice: str = ""
    failure: Failure | None = None  # its first
    shows_in: Callable[[Case], bool] | None = None  # the only cases that could fail it, where that is known
    passes: int = 0
    # A wrong type, a missed refusal or an exception may be a slip in a wrong kernel's own code, and would then show
    # nothing about the fault that it was written to have. Those kinds catch it only if they are meant.
    meant_kinds: Collection[str] = ()
    slip: Failure | None = None  # its first failure of a kind that isn't
    seed: int = 0

    def is_due(self, case: Case, sampled: Collection[Case]) -> bool:
        if self.failure:
            return False
        if self.is_right:
            return case in sampled
        # Each runs at least once, so that a survivor is known to work.
        return not self.shows_in or not self.passes or self.shows_in(case)

    def take(self, result: Result) -> None:
        self.passes += result.status == "pass"
        for fault in result.faults:
            failure = Failure(result.case, fault.kind, fault.reason)
            if self.is_right or fault.kind not in _SLIPS or fault.kind in self.meant_kinds:
                self.failure = self.failure or failure
            elif not self.slip or fault.kind == "error":
                self.slip = failure
        # If the kernel passes other cases, its code works, so the exception is a real fault of some calls.
        if self.slip and self.slip.kind == "error" and self.passes:
            self.failure = self.failure or self.slip

    @property
    def misjudged(self) -> bool:
        return bool(self.failure or not self.passes) if self.is_right else not self.failure


@dataclass(frozen=True)
class _MutantSource:
    label: str

    @property
    def argument(self) -> str:
        return self.label

    def load(self) -> Backend:
        return _MutantBackend(self.label)


@dataclass
class _MutantBackend(Backend):
    name: str
    memory: dict[Any, Any] = field(default_factory=dict)
    mutant: Mutant | None = None

    def prepare(self, op: Operation, dtypes: Mapping[str, DType], attributes: Attributes) -> Kernel:
        self.mutant = mutant = self.mutant or mutant_named(op, self.name)
        return _MutantKernel(lambda inputs, out: mutant.behave(Call(op, inputs, attributes, out, self.memory)))


@dataclass
class _MutantKernel(Kernel):
    behave: Callable[[Inputs, Sequence[Array]], Sequence[Array]]

    def call(self, arguments: tuple[Inputs, Sequence[Array]]) -> tuple[Array, ...]:
        return tuple(self.behave(*arguments))


@dataclass(frozen=True)
class _AuditTask(CaseTask):
    seed: int

    def perform(self, runner: CaseRunner) -> list[Any]:
        runner.tries_levels = False  # An audit asks only whether a kernel fails.
        runner.seed = self.seed
        return [(self.seed, result) for result in super().perform(runner)]


def waived(op: Operation) -> dict[str, str]:
    """The mutants that the spec says don't apply to it, with its reasons."""
    section = op.document.mapping().get("unaudited")
    entries = section.fields((), [mutant.name for mutant in mutants_of(op)]) if section else {}
    return {name: node.text("a reason") for name, node in entries.items()}


def generic_subjects(op: Operation) -> list[Subject]:
    left_out = waived(op)
    mutants = [mutant for mutant in mutants_of(op) if mutant.name not in left_out]
    return [
        Subject(
            _MutantSource(mutant.name),
            op.name,
            mutant.is_right,
            mutant.advice,
            shows_in=mutant.shows_in,
            meant_kinds=_SLIPS,
        )
        for mutant in mutants
    ]


def own_subjects(catalog: Catalog, names: Sequence[str], ops: Sequence[Operation], is_right: bool) -> list[Subject]:
    """One for each operation of each backend, and of each variant in a kernel file."""
    subjects = []
    for name in names:
        whole: NamedSource = find_backend(name, catalog.plugins)
        found = describe({whole: True}, ops)
        variants = [replace(whole, options=(*whole.options, ("variant", variant))) for variant in found[whole].variants]
        found |= describe(dict.fromkeys(variants, True), ops)
        for source, description in found.items():
            subjects += [Subject(source, op, is_right, meant_kinds=_meant_kinds(source)) for op in description.ops]
        if not any(description.ops for description in found.values()):
            raise SetupError(f"{name} has no kernel for the operations being audited")
    return subjects


def _meant_kinds(source: Source) -> list[str]:
    """Those that a kernel's name ends with, as in `knn__int32_indices_type`."""
    return [kind for kind in _SLIPS if source.label.endswith(f"_{kind}")]


def audit(
    op: Operation, subjects: Sequence[Subject], suite: str, timeout: float, jobs: int, sample: int | None = None
) -> Iterator[Subject]:
    """Gives each subject once its verdict is in. A kernel stops at its first failure on each seed.

    With a `sample`, right kernels meet only so many cases of each group, which the seed picks.
    """
    waiting = {(subject.seed, subject.source.label): subject for subject in subjects}
    cases = {case.id: case for case in _varied_first(choose_cases([op], suite))}
    caught_by: dict[Source, Case] = {}

    def tasks(seed: int) -> Iterator[CaseTask]:
        groups = _shuffled_groups(choose_cases([op], suite), seed)
        sampled = {case for group in groups for case in group[:sample]}
        own = [subject for subject in subjects if subject.seed == seed]
        # The case that caught a kernel on one seed will most likely catch it on the next.
        for source, case in list(caught_by.items()):
            yield _AuditTask(case, [source], seed)
        for case in cases.values():
            if sources := [subject.source for subject in own if subject.is_due(case, sampled)]:
                yield _AuditTask(case, sources, seed)

    seeds = sorted({subject.seed for subject in subjects})
    for seed, result in execute([op], itertools.chain.from_iterable(map(tasks, seeds)), seeds[0], timeout, jobs):
        if subject := waiting.get((seed, result.backend)):
            subject.take(result)
            if subject.failure:
                caught_by[subject.source] = cases[subject.failure.case]
                yield waiting.pop((seed, result.backend))
    yield from waiting.values()


def _shuffled_groups(cases: Sequence[Case], seed: int) -> list[list[Case]]:
    groups = collections.defaultdict(list)
    for case in random.Random(seed).sample(cases, len(cases)):
        groups[case.group].append(case)
    return list(groups.values())


def _varied_first(cases: Sequence[Case]) -> list[Case]:
    """One case of each group in turn, so that most faults show early. Large and automatic cases come last."""
    in_turn = [case for turn in itertools.zip_longest(*_shuffled_groups(cases, 0)) for case in turn if case]
    return sorted(in_turn, key=lambda case: (case.is_automatic, case.elements > _CHEAP_ELEMENTS))

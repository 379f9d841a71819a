"""Checks files. One worker studies the reference and judges, and each solution runs in a worker of its own."""

import collections
import functools
import hashlib
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opgauge.checking.call import identifier, module_of
from opgauge.checking.export import write_spec_for
from opgauge.checking.libraries import parameters_of_module
from opgauge.checking.problems import call_of, load_problem, shared_parameters
from opgauge.checking.session import Options, Session, study_reference
from opgauge.errors import SetupError
from opgauge.files import write_atomically
from opgauge.isolation.backend import LOAD_SECONDS
from opgauge.isolation.worker import Worker, WorkerLost
from opgauge.plugins import NamedSource
from opgauge.run.results import Outcome
from opgauge.spec.reader import read_spec

FOLDER = Path(".opgauge/checks")
_BACKEND = '''"""A function under test, as a backend for {op}.yaml. opgauge wrote this file."""

from pathlib import Path

from opgauge.checking.problems import backend_for

OPGAUGE_BACKEND = backend_for({problem}, {solution}, {op!r}, {contract!r}, **{settings!r})
'''


@dataclass(frozen=True)
class Written:
    """A spec on disk, with the backends that are worth timing on it: the reference, and the solutions that passed."""

    op: str
    spec: Path
    backends: Sequence[Path]


@dataclass
class FileCheck:
    problem: Path
    solutions: Sequence[Path]
    given: Mapping[str, Any]  # options, which override the problem's own
    device: str
    outcomes: list[Outcome] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)

    def run(self) -> tuple[Outcome, list[Written]]:
        warnings.simplefilter("ignore")  # Hard data causes many.
        problem = load_problem(self.problem, self.device)
        options = Options.of({**problem.options, **self.given})
        has_parameters = options.parameters and parameters_of_module(module_of(problem.reference))
        # Solutions that share the same parameters with the reference can share a spec.
        groups = collections.defaultdict(list)
        for solution in self.solutions:
            ask = functools.partial(shared_parameters, self.problem, solution, self.device)
            try:
                limit = max(LOAD_SECONDS, options.timeout)
                groups[in_worker(ask, f"loading {solution.name}", limit) if has_parameters else ()].append(solution)
            except SetupError as error:
                self.unjudged.append(f"no verdict on {solution.stem}: {error}")
        written = [self._judge(parameters, solutions, options) for parameters, solutions in groups.items()]
        if not self.outcomes:
            raise SetupError("\n".join(self.unjudged))
        return self._merged(), written

    def _judge(self, parameters: tuple[str, ...], solutions: Sequence[Path], options: Options) -> Written:
        name = identifier(f"check_{self.problem.stem[:40]}")
        settings = {"parameters": parameters, "gradients": options.gradients, "device": self.device}
        digest = hashlib.sha256(repr((self.problem, settings, options)).encode()).hexdigest()[:8]
        folder = (FOLDER / f"{name}-{digest}").absolute()
        study = study_reference(call_of(self.problem, parameters, self.device), options)
        spec = write_spec_for(study, name, folder, _as_source(self.problem), settings, without=())
        session = Session(read_spec(spec.read_bytes(), str(spec)), study, options)
        contract = session.contract_keys()

        def write_backend(solution: Path | None) -> Path:
            path = folder / "solutions" / solution.name if solution else folder / "the_reference.py"
            path.parent.mkdir(exist_ok=True)
            keys = contract if solution else {"precision": contract["precision"], "validates": False}
            paths = {"problem": _as_source(self.problem), "solution": solution and _as_source(solution)}
            write_atomically(path, _BACKEND.format(op=name, contract=keys, settings=settings, **paths))
            return path

        passed = []
        for solution in solutions:
            path = write_backend(solution)
            try:
                self.outcomes.append(outcome := session.run(NamedSource(solution.stem, None, path)))
                passed += [path] * (outcome.exit_status == 0)
            except SetupError as error:  # One solution that doesn't build must not stop the others.
                self.unjudged.append(f"no verdict on {solution.stem}: {error}")
        return Written(name, spec, [write_backend(None), *passed] if passed else [])

    def _merged(self) -> Outcome:
        outcomes = self.outcomes
        by_backend = {
            key: {label: value for outcome in outcomes for label, value in outcome.environment[key].items()}
            for key in ("backends", "contracts")
        }
        notices = [notice for outcome in outcomes for notice in outcome.notices]
        unjudged = [*self.unjudged, *(words for outcome in outcomes for words in outcome.unjudged)]
        # A failure decides the exit status, so solutions with no verdict then become notices.
        has_failure = any(outcome.exit_status == 1 for outcome in outcomes)
        return replace(
            outcomes[0],
            environment={**outcomes[0].environment, **by_backend},
            results=[result for outcome in outcomes for result in outcome.results],
            findings=[finding for outcome in outcomes for finding in outcome.findings],
            notices=list(dict.fromkeys(notices + unjudged * has_failure)),
            unjudged=[] if has_failure else unjudged,
            seconds=sum(outcome.seconds for outcome in outcomes),
        )


def solutions_in(problem: Path, named: Sequence[Path]) -> list[Path]:
    """The files, and those in the folders. With none, the problem's own file has the candidate."""
    found: list[Path] = []
    for path in (problem, *named):
        if not path.exists() or (path is problem and not path.is_file()):
            raise SetupError(f"{path}: no such file")
    for path in named:
        inside = [file for file in sorted(path.glob("[!_.]*.py")) if not file.samefile(problem)]
        if path.is_dir() and not inside:
            raise SetupError(f"{path} holds no .py file of a solution")
        found += inside if path.is_dir() else [path]
    solutions = list(dict.fromkeys(path.absolute() for path in found or [problem]))
    for stem, count in collections.Counter(path.stem for path in solutions).items():
        if count > 1:
            raise SetupError(f"{count} solutions would all be called {stem}")
    return solutions


def in_worker[T](function: Callable[[], T], what: str, timeout: float) -> T:
    try:
        worker = Worker(functools.partial(functools.partial, function), timeout)
        try:
            result: T = worker.call(operator.call)
        finally:
            worker.close()
    except WorkerLost as lost:
        raise SetupError(f"{what} failed: {lost}") from None
    return result


def _as_source(path: Path) -> str:
    return f"Path({str(path)!r})"

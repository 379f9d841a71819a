"""What the pytest plugin does once a test asks for it."""

import functools
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import pytest

from opgauge.cases.case import Case
from opgauge.cases.selection import narrowed, pair_id
from opgauge.contract import Contract
from opgauge.errors import SetupError, printable, unknown
from opgauge.plugins import Source
from opgauge.report.text import case_text, level_text
from opgauge.run.case_runner import CaseTask
from opgauge.run.plan import Request, RunPlan
from opgauge.run.results import VERDICTS, Result
from opgauge.run.scheduler import JudgeProcess

_ARGUMENTS = ("backend", "op", "k", "dtype", "suite", "specs", "seed", "timeout", "expected", "tolerances")


class Collection:
    """The cases of one marker, and the workers that run them."""

    def __init__(self, request: Request) -> None:
        self.plan = RunPlan(request)
        self.plan.require_work()
        self.judge = JudgeProcess(self.plan.ops, request.seed, request.timeout)
        self.notices = self.plan.notices([]) + [
            f"contract of {source.label} for {op}: {contract}"
            for source, found in self.plan.backends.items()
            for op, contracts in found.contracts.items()
            for contract in contracts
            if replace(contract, precision="standard") != Contract() or len(contract.level.levels) > 2
        ]
        self._has_substance = any(task.case.is_substantial for task in self.plan.tasks)

    def is_telling(self, case: Case, source: Source) -> bool:
        """Whether a verdict on this case shows that a kernel was tested.

        An empty call doesn't, unless the marker has no other. Nor does a reference that the marker doesn't name.
        """
        named = self.plan.named
        is_unasked_reference = source.label in named.references and source.label not in named.backends
        return (case.is_substantial or not self._has_substance) and not is_unasked_reference


class _WatchedResult(Result):
    """A result that knows whether the test has read its verdict. A test may well expect a kernel to fail."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("status", "kind"):
            vars(self)["was_read"] = True
        return super().__getattribute__(name)

    def unwatched(self) -> Result:
        return Result(**_fields_of(self))

    def __repr__(self) -> str:
        return repr(self.unwatched())  # To print a result is not to check it.


def _fields_of(result: Result) -> dict[str, Any]:
    return {each.name: object.__getattribute__(result, each.name) for each in fields(result)}


@dataclass(frozen=True)
class OpgaugeCase:
    _collection: Collection
    case: Case
    _source: Source
    _test: pytest.Item
    _results: list[_WatchedResult] = field(default_factory=list, compare=False)

    @property
    def id(self) -> str:
        return self.case.id

    @property
    def op(self) -> str:
        return self.case.op

    @property
    def backend(self) -> str:
        return self._source.label

    def __repr__(self) -> str:
        return f"<opgauge case {pair_id(self.id, self.backend)}>"

    def run(self) -> Result:
        """The result, with its statistics, whatever the verdict."""
        [found] = self._collection.judge.perform(CaseTask(self.case, [self._source]))
        result = self._collection.plan.settle(found)
        notices = list(self._collection.notices)
        if result.status == "pass" and result.expected:
            notices.append(f"expected to fail, but now passes on {self.backend}: {self.id}")
        self._test.user_properties += [("opgauge", printable(notice)) for notice in notices]
        self._results.append(_WatchedResult(**_fields_of(result)))
        return self._results[-1]

    def check(self) -> Result:
        """Run it, and give the test the same verdict as the command line would."""
        __tracebackhide__ = True
        try:
            result = self.run()
        except SetupError as error:
            raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        self._give_verdict(result)
        return result

    def conclude(self) -> None:
        """After a test that would pass: run the case if the test didn't, and give any verdict that it ignored."""
        __tracebackhide__ = True
        if not self._results:
            self.check()
        for result in sorted(self._results, key=lambda result: result.unwatched().status != "fail"):
            if not result.was_read:
                self._give_verdict(result)

    @property
    def judged(self) -> dict[str, bool]:
        """For the backend and the operation, if the marker names them: whether this case had a verdict."""
        if not self._results:
            return {}
        request = self._collection.plan.request
        subjects = [f"the backend {self.backend}"] if {*request.backends} - {"all"} else []
        subjects += [f"the operation {self.op}"] if request.ops else []
        judged = self._collection.is_telling(self.case, self._source) and any(
            r.unwatched().status in VERDICTS for r in self._results
        )
        return dict.fromkeys(map(printable, subjects or ["the default backends"]), judged)

    def _give_verdict(self, result: Result) -> None:
        __tracebackhide__ = True
        if result.status == "xfail":
            pytest.xfail(printable(result.expected))
        if result.status == "fail":
            lines = [f"{result.kind}: {result.reason}", case_text(result) * bool(result.moved), result.printed.rstrip()]
            lines += [*map(level_text, result.meets[:1]), f"To shrink it: {self._command()}"]
            pytest.fail(printable("\n".join(filter(None, lines))), pytrace=False)
        if result.status != "pass":
            pytest.skip(printable(result.reason))

    def _command(self) -> str:
        request = self._collection.plan.request
        words = ["opgauge", "run", "--backend", self._source.argument, "-k", self.id]
        words += ["--suite", self.case.suite] * (self.case.suite != "default")
        words += ["--seed", str(request.seed)] * bool(request.seed)
        words += [word for path in request.specs for word in ("--specs", str(path))]
        return shlex.join(words + ["--tolerances", str(request.tolerances)] * bool(request.tolerances))


class Collections:
    """The collections of a whole session. Markers that ask for the same cases share their workers."""

    def __init__(self) -> None:
        self._by_request: dict[str, Collection] = {}
        self._markers: dict[int, pytest.Mark] = {}  # by identity, since a marker may not be hashable

    def has_used(self, marker: pytest.Mark) -> bool:
        return id(marker) in self._markers

    def parametrize(self, metafunc: pytest.Metafunc, markers: Sequence[pytest.Mark]) -> None:
        """The test gets the cases of every marker on it, its class and its module."""
        tests: dict[tuple[str, Source, str], tuple[Collection, Case, Source]] = {}
        for marker in markers:
            collection = self._collect(metafunc, marker)
            conditions = repr(replace(collection.plan.request, backends=(), ops=(), keyword="", dtypes=(), suite=""))
            for task in collection.plan.tasks:
                for backend in task.backends:
                    tests.setdefault((task.case.id, backend, conditions), (collection, task.case, backend))
        metafunc.parametrize(
            "opgauge_case",
            [functools.partial(OpgaugeCase, *test) for test in tests.values()],
            ids=[pair_id(case.id, backend.label) for _, case, backend in tests.values()],
            indirect=True,
        )

    def _collect(self, metafunc: pytest.Metafunc, marker: pytest.Mark) -> Collection:
        try:
            if "opgauge_case" not in metafunc.fixturenames:
                raise SetupError("a test with this marker must take the fixture opgauge_case")
            request = _request(marker, metafunc)
            if (key := repr(request)) not in self._by_request:
                self._by_request[key] = Collection(request)
                metafunc.config.add_cleanup(self._by_request[key].judge.close)
        except SetupError as error:
            raise pytest.fail.Exception(printable(f"@pytest.mark.opgauge: {error}"), pytrace=False) from None
        self._markers[id(marker)] = marker
        return self._by_request[key]


def narrow(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Make -k with a whole id select what it does on the command line."""

    def ids(item: pytest.Item) -> tuple[str, ...]:
        if not hasattr(item, "callspec") or "opgauge_case" not in item.callspec.params:
            return ()
        _, case, backend = item.callspec.params["opgauge_case"].args
        return case.id, pair_id(case.id, backend.label)

    kept = dict.fromkeys(narrowed(config.option.keyword, items, ids))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


def _request(marker: pytest.Mark, metafunc: pytest.Metafunc) -> Request:
    given: dict[str, Any] = dict(zip(_ARGUMENTS, marker.args, strict=False))
    for name in given.keys() & marker.kwargs.keys():
        raise SetupError(f"{name} is given twice")
    given |= marker.kwargs
    for name in given:
        if name not in _ARGUMENTS:
            raise SetupError(unknown("argument", name, _ARGUMENTS))
    folders = (metafunc.definition.path.parent, metafunc.config.rootpath, metafunc.config.invocation_params.dir)

    def several(name: str) -> list[str]:
        value = given.get(name) or ()
        return [os.fspath(item) for item in ([value] if isinstance(value, str | os.PathLike) else value)]

    def located(text: str) -> str:
        """Files are found beside the test, or in the project's root."""
        return next((str(folder / text) for folder in folders if (folder / text.partition(":")[0]).exists()), text)

    backends = several("backend")
    if given.get("backend") is not None and not backends:  # The default backends would run in its place.
        raise SetupError("backend is empty")
    tolerances = [Path(located(text)) for text in several("tolerances")]
    if len(tolerances) > 1:
        raise SetupError("tolerances takes one file")
    seed = metafunc.config.getoption("opgauge_seed")
    return Request(
        backends=[located(name) if Path(name.partition(":")[0]).suffix else name for name in backends],
        ops=several("op"),
        keyword=given.get("k", ""),
        dtypes=several("dtype"),
        specs=[Path(located(text)) for text in several("specs")],
        seed=given.get("seed", 0) if seed is None else seed,
        expected=[Path(located(text)) for text in several("expected")],
        tolerances=tolerances[0] if tolerances else None,
        **{name: given[name] for name in ("suite", "timeout") if name in given},
    )

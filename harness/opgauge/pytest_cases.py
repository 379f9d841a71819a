"""What the pytest plugin does once a test asks for it."""

import functools
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from opgauge.cases.case import Case
from opgauge.cases.selection import narrowed, pair_id
from opgauge.errors import SetupError, unknown
from opgauge.plugins import Source
from opgauge.report.text import printable
from opgauge.run.case_runner import CaseRunner
from opgauge.run.plan import Request, RunPlan
from opgauge.run.results import Result

_ARGUMENTS = ("backend", "op", "k", "dtype", "suite", "specs", "seed", "timeout", "expected", "tolerances")


class Collection:
    """The cases of one marker, and the workers that run them."""

    def __init__(self, request: Request) -> None:
        self.plan = RunPlan(request)
        self.plan.require_work()
        self.runner = CaseRunner(self.plan.ops, request.seed, request.timeout)
        self.notices = self.plan.notices([])


@dataclass(frozen=True)
class OpgaugeCase:
    _collection: Collection
    case: Case
    _source: Source
    _test: pytest.Item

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
        result = self._collection.plan.settle(self._collection.runner.run(self.case, self._source))
        notices = list(self._collection.notices)
        if result.status == "pass" and result.expected:
            notices.append(f"expected to fail, but now passes on {self.backend}: {self.id}")
        self._test.user_properties += [("opgauge", printable(notice)) for notice in notices]
        return result

    def check(self) -> Result:
        """Run it, and give the test the same verdict as the command line would."""
        __tracebackhide__ = True
        try:
            result = self.run()
        except SetupError as error:
            raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        if result.status == "skip":
            pytest.skip(printable(result.reason))
        if result.status == "xfail":
            pytest.xfail(printable(result.expected))
        if result.status == "fail":
            lines = [f"{result.kind}: {result.reason}", result.printed.rstrip(), f"To shrink it: {self._command()}"]
            pytest.fail(printable("\n".join(filter(None, lines))), pytrace=False)
        return result

    def _command(self) -> str:
        request = self._collection.plan.request
        words = ["opgauge", "run", "--backend", self._source.argument, "-k", self.id]
        words += ["--suite", self.case.suite] * (self.case.suite != "default")
        words += ["--seed", str(request.seed)] * bool(request.seed)
        words += [word for path in request.specs for word in ("--specs", str(path))]
        return shlex.join(words + ["--tolerances", str(request.tolerances)] * bool(request.tolerances))


def collect(metafunc: pytest.Metafunc, marker: pytest.Mark, collections: dict[str, Collection]) -> None:
    try:
        if "opgauge_case" not in metafunc.fixturenames:
            raise SetupError("a test with this marker must take the fixture opgauge_case")
        request = _request(marker, metafunc)
        if (key := repr(request)) not in collections:
            collections[key] = Collection(request)
            metafunc.config.add_cleanup(collections[key].runner.__exit__)
    except SetupError as error:
        raise pytest.fail.Exception(printable(f"@pytest.mark.opgauge: {error}"), pytrace=False) from None
    pairs = [(task.case, backend) for task in collections[key].plan.tasks for backend in task.backends]
    metafunc.parametrize(
        "opgauge_case",
        [functools.partial(OpgaugeCase, collections[key], *pair) for pair in pairs],
        ids=[pair_id(case.id, backend.label) for case, backend in pairs],
        indirect=True,
    )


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
    given: dict[str, Any] = dict(zip(_ARGUMENTS, marker.args, strict=False)) | dict(marker.kwargs)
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

    seed = metafunc.config.getoption("opgauge_seed")
    return Request(
        backends=[located(name) if Path(name.partition(":")[0]).suffix else name for name in several("backend")],
        ops=several("op"),
        keyword=given.get("k", ""),
        dtypes=several("dtype"),
        specs=[Path(located(text)) for text in several("specs")],
        seed=given.get("seed", 0) if seed is None else seed,
        expected=[Path(located(text)) for text in several("expected")],
        tolerances=next((Path(located(text)) for text in several("tolerances")), None),
        **{name: given[name] for name in ("suite", "timeout") if name in given},
    )

"""Makes each case and backend a pytest test. It imports nothing more until a test has the marker."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opgauge.pytest_cases import Collections, OpgaugeCase

_COLLECTIONS: "pytest.StashKey[Collections]" = pytest.StashKey()
_CASE = pytest.StashKey["OpgaugeCase"]()
_UNJUDGED = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opgauge")
    group.addoption("--opgauge-seed", type=int, metavar="N", help="the seed of opgauge's inputs")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Coverage())
    config.addinivalue_line(
        "markers",
        "opgauge(backend, op, k, dtype, suite, specs, seed, timeout, expected, tolerances): "
        "run the test once for each conformance case, given as the fixture opgauge_case",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if markers := list(metafunc.definition.iter_markers("opgauge")):
        from opgauge.pytest_cases import Collections

        metafunc.config.stash.setdefault(_COLLECTIONS, Collections()).parametrize(metafunc, markers)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.keyword and _COLLECTIONS in config.stash:
        from opgauge.pytest_cases import narrow

        narrow(config, items)


@pytest.fixture
def opgauge_case(request: pytest.FixtureRequest) -> "OpgaugeCase":
    """One case on one backend. `check()` runs it, and passes, fails or skips the test."""
    if not hasattr(request, "param"):
        pytest.fail("opgauge_case needs @pytest.mark.opgauge(backend=...) on the test", pytrace=False)
    case: OpgaugeCase = request.param(request.node)
    request.node.stash[_CASE] = case
    return case


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A test with the marker never passes without its case's verdict."""
    __tracebackhide__ = True
    case = item.stash.get(_CASE, None)
    for marker in item.iter_markers("opgauge"):
        if not case or not item.config.stash[_COLLECTIONS].has_used(marker):
            pytest.fail(
                "@pytest.mark.opgauge made no cases here; put it on a test function that takes opgauge_case, "
                "or on its class or module",
                pytrace=False,
            )
    yield
    if case:
        case.conclude()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if case := item.stash.get(_CASE, None):
        vars(report)["opgauge_judged"] = case.judged  # pytest-xdist sends a report's attributes along
    return report


class _Coverage:
    """Fails a session in which a marker named a backend or an operation, and all of its cases were skipped."""

    def __init__(self) -> None:
        self.judged: dict[str, bool] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for subject, judged in getattr(report, "opgauge_judged", {}).items():
            self.judged[subject] = judged or self.judged.get(subject, False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        unjudged = [subject for subject, judged in self.judged.items() if not judged]
        if unjudged and session.exitstatus == pytest.ExitCode.OK:
            session.config.stash[_UNJUDGED] = unjudged
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Notices travel in the tests' reports, so that they also arrive from pytest-xdist's workers."""
    reports = [report for reports in terminalreporter.stats.values() for report in reports]
    notices = [text for report in reports for name, text in getattr(report, "user_properties", ()) if name == "opgauge"]
    for notice in dict.fromkeys(notices):
        terminalreporter.write_line(f"opgauge: {notice}", yellow=True)
    for subject in terminalreporter.config.stash.get(_UNJUDGED, ()):
        terminalreporter.write_line(f"opgauge: nothing ran: every case of {subject} was skipped", red=True)

"""Makes each case and backend a pytest test. It imports nothing more until a test has the marker."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opgauge.pytest_cases import Collection, OpgaugeCase

_COLLECTIONS = pytest.StashKey[dict[str, "Collection"]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opgauge")
    group.addoption("--opgauge-seed", type=int, metavar="N", help="the seed of opgauge's inputs")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "opgauge(backend, op, k, dtype, suite, specs, seed, timeout, expected, tolerances): "
        "run the test once for each conformance case, given as the fixture opgauge_case",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("opgauge"):
        from opgauge.pytest_cases import collect

        collections = metafunc.config.stash.setdefault(_COLLECTIONS, {})
        collect(metafunc, marker, collections)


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
    return case


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Notices travel in the tests' reports, so that they also arrive from pytest-xdist's workers."""
    reports = [report for reports in terminalreporter.stats.values() for report in reports]
    notices = [text for report in reports for name, text in getattr(report, "user_properties", ()) if name == "opgauge"]
    for notice in dict.fromkeys(notices):
        terminalreporter.write_line(f"opgauge: {notice}", yellow=True)

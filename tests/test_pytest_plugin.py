"""The plugin in a stranger's repository."""

import re

import pytest

from support import REFERENCE, with_halve

TEST = """
import pytest

@pytest.mark.opgauge(backend="mine.py", op="halve", specs="specs"{})
def test_conforms(opgauge_case):
    opgauge_case.check()
"""
MIXED = """
def halve(x, *, sign):
    if x.dtype == "float16":
        raise NotImplementedError
    return x / (2 if sign == "plus" or x.shape[1] == 9 else -2) + (x.shape[1] == 1)
"""


@pytest.fixture
def stranger(project, pytester):
    project.path = pytester.path
    return project


@pytest.mark.parametrize("options", [[], ["-n", "2"]])
def test_ids_and_verdicts_are_those_of_the_command_line(stranger, pytester, options):
    stranger.write("mine.expected.yaml", "format: 1\nfailures: [{cases: ['*/n:1/*', '*/n:4/*'], reason: Known.}]")
    report = stranger.run(*with_halve(stranger, MIXED), status=1)
    stranger.write("tests/test_mine.py", TEST.format(""))
    run = pytester.runpytest_subprocess("-v", "-rN", *options)
    words = {"pass": "PASSED", "fail": "FAILED", "skip": "SKIPPED", "xfail": "XFAIL"}
    lines = [line for line in run.outlines if "::test_conforms[" in line and re.search("|".join(words.values()), line)]
    verdicts = {
        re.search(r"conforms\[(.*?)\]", line)[1]: re.search("|".join(words.values()), line)[0] for line in lines
    }
    assert verdicts == {f"{r['case']}-{r['backend']}": words[r["status"]] for r in report["results"]}
    assert set(verdicts.values()) == set(words.values())
    run.stdout.fnmatch_lines(["To shrink it: opgauge run --backend *", "opgauge: expected to fail, but now passes*"])


def test_k_selects_a_case_by_its_id(stranger, pytester):
    with_halve(stranger, REFERENCE)
    stranger.write("test_mine.py", TEST.format(""))
    pytester.runpytest_subprocess("-k", "halve/sizes/n:4/sign:minus/float16").assert_outcomes(passed=1, deselected=11)


@pytest.mark.slow
def test_a_whole_id_selects_no_case_that_it_is_a_part_of(pytester):
    marker = "@pytest.mark.opgauge(backend='numpy', k='softmax/long/float32 and numpy')"
    pytester.makepyfile(f"import pytest\n{marker}\ndef test_it(opgauge_case):\n    assert opgauge_case.op == 'softmax'")
    pytester.runpytest_subprocess("-k", "softmax/long/float32").assert_outcomes(passed=1, deselected=1)


@pytest.mark.parametrize(
    ("extra", "message"), [(", k='nothing'", "no case matches"), (", dtypes='x'", "did you mean 'dtype'")]
)
def test_a_wrong_marker_is_an_error(stranger, pytester, extra, message):
    with_halve(stranger, REFERENCE)
    stranger.write("test_mine.py", TEST.format(extra))
    run = pytester.runpytest_subprocess()
    run.assert_outcomes(errors=1)
    assert message in run.stdout.str()


def test_it_is_inert_unless_asked_for(pytester):
    loaded = "sorted(name for name in sys.modules if name.startswith(('opgauge', 'numpy', 'iree')))"
    pytester.makepyfile(f"import sys\ndef test_other():\n    assert {loaded} == ['opgauge', 'opgauge.pytest_plugin']")
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)


KERNELS = {
    "good": REFERENCE,
    "bad": "def halve(x, *, sign): return x",
    "none": "def halve(x, *, sign): raise NotImplementedError",
}
HEAD = """
import pytest, unittest

def on(name):
    return pytest.mark.opgauge(backend=f"{name}.py", specs="specs", k="halve/sizes/n:4/sign:plus/float32")
"""


def outcomes(stranger, pytester, tests, *options):
    """The exit status, and each test's outcome under its name and its backend."""
    with_halve(stranger)
    for name, kernel in KERNELS.items():
        stranger.write(f"{name}.py", kernel)
    stranger.write("test_mine.py", HEAD + tests)
    run = pytester.runpytest_subprocess("-v", "-rN", *options)
    found = re.findall(r"::test_(\w+)(?:\[.*-(\w+)\])? (PASSED|FAILED|SKIPPED)", run.stdout.str())
    return run.ret, sorted(" ".join(filter(None, words)) for words in found)


def test_markers_add_up(stranger, pytester):
    tests = """
pytestmark = on("bad")

@on("none")
class TestAll:
    @on("good")
    @on("bad")
    def test_it(self, opgauge_case): opgauge_case.check()
"""
    assert outcomes(stranger, pytester, tests) == (1, ["it bad FAILED", "it good PASSED", "it none SKIPPED"])


def test_no_test_passes_without_its_verdict(stranger, pytester):
    tests = """
@on("good")
@on("bad")
@on("none")
class TestCareless:
    def test_unrun(self, opgauge_case): opgauge_case.check
    def test_ignored(self, opgauge_case): print(opgauge_case.run())

@on("bad")
def test_meant_to_fail(opgauge_case): assert opgauge_case.run().status == "fail"

@on("bad")
class TestOldStyle(unittest.TestCase):
    def test_unittest(self): pass

@on("good")
@pytest.mark.parametrize("n", [pytest.param("n", marks=on("bad"))])
def test_late_marker(n, opgauge_case): opgauge_case.check()
"""
    careless = [f"{t} {v}" for t in ("unrun", "ignored") for v in ("good PASSED", "bad FAILED", "none SKIPPED")]
    others = ["meant_to_fail bad PASSED", "unittest FAILED", "late_marker n FAILED"]
    assert outcomes(stranger, pytester, tests) == (1, sorted(careless + others))


@pytest.mark.parametrize("options", [[], ["-n", "1"]])
def test_a_backend_that_skips_everything_fails_the_session(stranger, pytester, options, capsys):
    tests = '@on("good")\n@on("none")\ndef test_it(opgauge_case): opgauge_case.check()'
    assert outcomes(stranger, pytester, tests, *options)[0] == 1
    printed = capsys.readouterr().out
    assert "1 passed, 1 skipped" in printed
    assert "every case of the backend none was skipped" in printed


@pytest.mark.parametrize(("given", "message"), [("backend=[]", "empty"), ("'a.py', backend='b.py'", "given twice")])
def test_a_marker_drops_no_backend(pytester, given, message):
    pytester.makepyfile(f"import pytest\n@pytest.mark.opgauge({given})\ndef test_it(opgauge_case): pass")
    run = pytester.runpytest_subprocess()
    run.assert_outcomes(errors=1)
    assert f"backend is {message}" in run.stdout.str()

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

"""Exit status 0 needs a verdict on everything that the user named."""

import pytest

from support import REFERENCE, SPEC, with_halve

GOOD = "import numpy as np\ndef exp(x):\n    return np.exp(x.astype('f8')).astype(x.dtype)\n"
STUB = "def exp(x):\n    raise NotImplementedError\n"
ONLY_EMPTY = "def exp(x):\n    if x.size:\n        raise NotImplementedError\n    return x.copy()\n"
ONLY_FLOAT32 = GOOD.replace("    return", "    if x.itemsize < 4:\n        raise NotImplementedError\n    return")


@pytest.mark.parametrize(
    ("kernel", "words", "message"),
    [
        ("def Exp(x): ...", "-b numpy --op exp", "mine has a function Exp, which is no operation; did you mean exp?"),
        ("def exp__fast(x): ...", "--op exp", "its variants run under the option variant=: fast"),
        (GOOD, "--op exp --op tanh", "there is no kernel for tanh in mine"),
        (GOOD, "-b numpy --op exp --op tanh", "nothing ran for the operation tanh"),
        (STUB, "-b numpy --op exp", "nothing ran for the backend mine"),
        (GOOD + STUB.replace("exp", "tanh"), "-b plain-numpy --op exp --op tanh", "nothing ran for tanh on mine"),
        (ONLY_EMPTY, "", "every case was skipped or empty"),
        (ONLY_FLOAT32, "--dtype float32 --dtype float16", "nothing ran for the dtype float16"),
    ],
    ids=range(8),
)
def test_something_named_that_gets_no_verdict(project, kernel, words, message):
    project.write("mine.py", kernel)
    assert message in project.command("run", "-b", "mine.py", *words.split(), "-k", "ranks or empty", status=2)


def test_a_misspelt_function_beside_a_good_one_gets_a_hint(project):
    project.write("mine.py", GOOD + "def sigmod(x): ...\ndef expand(x): ...")
    assert project.run("-b", "mine.py", "-k", "ranks")["notices"] == [
        "mine has a function sigmod, which is no operation; did you mean sigmoid?"
    ]


@pytest.mark.slow
def test_the_reference_alone_is_a_verdict_only_if_it_was_asked_for(project):
    options = *with_halve(project)[:2], "-k", "halve/sizes"
    assert "nothing ran" in project.command("run", *options, status=2)
    assert "is empty" in project.command("run", *options, "-b", "", status=2)
    project.command("run", *options, "-b", "numpy")


def test_a_group_in_another_suite_is_never_dropped_in_silence(project):
    options = with_halve(project, REFERENCE, SPEC.replace("benchmarks:", "  more: {n: 3, suite: defualt}\nbenchmarks:"))
    assert "halve.yaml:15: the suite 'defualt' would leave more out" in project.command("run", *options, status=2)
    project.command("run", *options, "--suite", "defualt")
    with_halve(project, REFERENCE, SPEC.replace("benchmarks:", "  more: {n: 3, suite: nightly}\nbenchmarks:"))
    assert project.run(*options)["notices"] == ["halve/more was not run, since it is in the suite nightly"]


def test_a_whole_id_names_the_operation_that_a_backend_lacks(project):
    options = with_halve(project)
    text = project.command("run", *options, "-k", "two_sum/tails/batch:1/float32", status=2)
    assert "mine has no kernel for any of: two_sum\n" in text

import ast

import pytest

from support import RIGHT, WRONG, operations, with_halve


def kernels_in(path):
    return [node.name for node in ast.parse(path.read_text()).body if "__" in getattr(node, "name", "")]


def test_the_corpus_is_large_enough():
    assert len(kernels_in(WRONG)) >= 60
    assert len(kernels_in(RIGHT)) >= 20
    assert {name.partition("__")[0] for name in kernels_in(WRONG) + kernels_in(RIGHT)} == set(operations())


@pytest.mark.slow
@pytest.mark.parametrize("op", operations())
def test_every_wrong_kernel_fails_and_no_right_one(project, op):
    """.ci/full repeats this with a far larger sample of the class mutants."""
    options = "--wrong", WRONG, "--right", RIGHT, "--sample", 4, "--timeout", 300
    project.command("audit", "--op", op, *options, "--json", "audit.json")
    kernels = project.read_json("audit.json")["kernels"]
    own = [name for name in kernels_in(WRONG) + kernels_in(RIGHT) if name.startswith(f"{op}__")]
    assert sum(":variant=" in kernel["kernel"] for kernel in kernels) == len(own)
    # A kernel that failed by a slip in its own code would prove nothing about the suite.
    slips = {kernel["kernel"] for kernel in kernels if kernel["failure"] and kernel["failure"]["kind"] == "error"}
    assert slips <= {"empty_fails", "wrong:variant=fails_on_no_rows"}


def test_a_thin_spec_has_survivors(project):
    text = project.command("audit", *with_halve(project)[:2], status=1)
    assert "survivor  halve  n_tail_dropped: add the family tails along n" in text
    assert "survivor  halve  nan_lost" in text
    assert "y_zeros" not in text


def test_a_tolerance_that_is_too_tight_is_a_false_alarm(project):
    options = with_halve(project)[:2]
    project.write("specs/halve_reference.py", "def halve(x, *, sign):\n    return (x + 100) / 3 - 100 / 3")
    assert "false alarm  halve  float32_arithmetic" in project.command("audit", *options, status=1)

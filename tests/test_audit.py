import ast

import pytest

from support import REFERENCE, RIGHT, WRONG, operations, with_halve

# Each pair of files has the faulty and the correct kernels of some operations.
PAIRS = [(WRONG, RIGHT), (WRONG.with_stem("wrong_layers"), RIGHT.with_stem("right_layers"))]


def kernels_in(path, op=""):
    names = [node.name for node in ast.parse(path.read_text()).body if "__" in getattr(node, "name", "")]
    return [name for name in names if op in ("", name.partition("__")[0])]


def test_the_corpus_is_large_enough():
    for wrong, right in PAIRS:
        assert len(kernels_in(wrong)) >= 100
        assert len(kernels_in(right)) >= 30
    names = [name for pair in PAIRS for path in pair for name in kernels_in(path)]
    assert {name.partition("__")[0] for name in names} == set(operations())


@pytest.mark.slow
@pytest.mark.parametrize("op", operations())
def test_every_wrong_kernel_fails_and_no_right_one(project, op):
    """.ci/full repeats this with a far larger sample of the class mutants."""
    [(wrong, right)] = [pair for pair in PAIRS if kernels_in(pair[0], op)]
    options = "--wrong", wrong, "--right", right, "--sample", 4, "--timeout", 300
    project.command("audit", "--op", op, *options, "--json", "audit.json")
    kernels = project.read_json("audit.json")["kernels"]
    own = kernels_in(wrong, op) + kernels_in(right, op)
    assert sum(":variant=" in kernel["kernel"] for kernel in kernels) == len(own)
    # A kernel that failed by a slip in its own code would prove nothing about the suite.
    slips = {kernel["kernel"] for kernel in kernels if kernel["failure"] and kernel["failure"]["kind"] == "error"}
    # Under another value of an attribute, such as an axis or a format, the inputs may be invalid.
    misread = {"attributes_cached", *(f"{name}_ignored" for name in operations()[op].attributes)}
    assert slips <= {"empty_fails", "wrong:variant=fails_on_no_rows", *misread}


def test_a_thin_spec_has_survivors(project):
    text = project.command("audit", *with_halve(project)[:2], status=1)
    assert "survivor  halve  n_tail_dropped: add the family tails along n" in text
    assert "survivor  halve  nan_lost" in text
    assert "y_zeros" not in text


@pytest.mark.slow
def test_a_tolerance_that_is_too_tight_is_a_false_alarm(project):
    options = with_halve(project)[:2]
    project.write("specs/halve_reference.py", "def halve(x, *, sign):\n    return (x + 100) / 3 - 100 / 3")
    assert "false alarm  halve  float32_arithmetic" in project.command("audit", *options, status=1)


@pytest.mark.slow
def test_each_seed_has_its_own_data_and_verdict(project):
    options = with_halve(project, f"{REFERENCE.rstrip()} + (x.shape[1] == 9 and x[0, 0] > 1.3)")
    words = "audit", *options[:2], "--no-mutants", "--wrong", "mine.py", "--seed", 3, "--seeds", 12, "--json", "a.json"
    text = project.command(*words, status=1)
    survives = {kernel["seed"]: kernel["misjudged"] for kernel in project.read_json("a.json")["kernels"]}
    assert [*survives] == [*range(3, 15)]
    for seed in {outcome: seed for seed, outcome in survives.items()}.values():
        project.command("run", *options, "--seed", seed, status=int(not survives[seed]))
        assert (f"mine with --seed {seed}\n" in text) == survives[seed]
    assert {*survives.values()} == {True, False}

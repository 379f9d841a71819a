"""A precision level admits its own arithmetic, and nothing else."""

import functools

import pytest

import support
from in_process import cases_of, contract_of, failures, kernels_in, status_of, verdicts
from opgauge import Precision
from opgauge.rounding.levels import LEVELS

RIGHT, WRONG = (support.ROOT / "tests" / "kernels" / f"{kind}_at_levels.py" for kind in ("right", "wrong"))
operations = functools.cache(support.operations)


def ops_in(path):
    return sorted({name.partition("__")[0] for name in kernels_in(path)})


def has_hard_data(case):
    """Most other cases are there for their sizes, which matter little to a level."""
    return not case.is_plain and case.elements < 20_000 and "tails" not in case.group


def is_long(case):
    return bool(case.gates) and case.elements < 200_000


def assert_passes(op, kernels, cases, seed=0):
    for name, by_case in verdicts(op, kernels, cases, seed).items():
        assert not failures(by_case), (name, seed)
        assert [*map(status_of, by_case.values())].count("pass") > len(by_case) / 2, name


@pytest.mark.parametrize("name", ops_in(RIGHT))
def test_right_kernels_pass_at_their_level(name):
    op = operations()[name]
    assert_passes(op, kernels_in(RIGHT, name), cases_of(op, lambda case: has_hard_data(case) or is_long(case)))


@pytest.mark.parametrize("name", ops_in(RIGHT))
def test_right_kernels_fail_at_every_tighter_level(name):
    op = operations()[name]
    cases = cases_of(op)
    kernels = kernels_in(RIGHT, name)
    for i, level in enumerate(LEVELS):
        looser = {key: kernel for key, kernel in kernels.items() if str(contract_of(kernel).level) in LEVELS[i + 1 :]}
        found = verdicts(op, looser, cases, level=Precision.of(level), until_failure=True)
        assert [key for key, by_case in found.items() if not failures(by_case)] == [], level


@pytest.mark.parametrize("name", ops_in(WRONG))
def test_no_level_excuses_another_fault(name):
    op = operations()[name]
    found = verdicts(op, kernels_in(WRONG, name), cases_of(op), until_failure=True)
    assert [key for key, by_case in found.items() if not failures(by_case)] == []


@pytest.mark.parametrize(
    ("kernel", "level"),
    [
        ("gelu__one_plus_erf", "standard"),
        ("matmul__truncated_tf32", "tf32"),
        ("silu__sigmoid_in_16_bits", "half"),
        ("tanh__approximate_instruction", "fast"),
        ("matmul__q8_k_activations", "int8"),
    ],
)
def test_the_report_names_the_tightest_level(project, kernel, level):
    op, _, variant = kernel.partition("__")
    backend = f"{RIGHT}:variant={variant},precision=accurate"
    report = project.run("--backend", backend, "--op", op, "-k", "hard_data", "--jobs", 1, status=1)
    assert f'it would conform with precision="{level}"' in report["text"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ops_in(RIGHT))
def test_right_kernels_pass_on_20_seeds(name):
    op = operations()[name]
    kernels = kernels_in(RIGHT, name) | kernels_in(support.RIGHT, name)
    for seed in range(1, 21):
        assert_passes(op, kernels, cases_of(op, lambda case: has_hard_data(case) or is_long(case)), seed)

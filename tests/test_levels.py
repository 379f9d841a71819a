"""A precision level admits its own arithmetic, and nothing else."""

import functools
import random

import pytest

import support
from in_process import cases_of, contract_of, failures, kernels_in, status_of, verdicts
from opgauge import Precision
from opgauge.rounding.levels import LEVELS

RIGHT, WRONG = (support.ROOT / "tests" / "kernels" / f"{kind}_at_levels.py" for kind in ("right", "wrong"))
operations = functools.cache(support.operations)

# The kernels of wrong.py that a level lets through. Each has that level's own arithmetic,
OF_THE_LEVEL = {
    "gelu__one_plus_erf": LEVELS[1:],
    "matmul__tf32_when_deep": ["tf32"],
    "pairwise_distance__tf32_when_long": ["tf32"],
    "matmul__partial_sums_in_the_output": ["half"],
    "l2_normalize__float16_squares_overflow": ["half"],
    "layer_norm__rounded_before_scale": ["half"],
    "pairwise_distance__differences_in_input_type": ["half"],
    "layer_norm__float16_partial_sums": ["half"],
    "softmax__terms_kept_in_the_output": ["half"],
    "silu__sigmoid_rounded_first": ["half"],
    "exp__short_polynomial": ["fast"],
    "sigmoid__from_tanh": ["fast"],
    "l2_normalize__estimated_reciprocal_root": ["fast"],
    "pairwise_distance__expanded_l2": ["fast"],
    "pairwise_distance__expanded_past_25_rows": ["fast"],
    "knn__expanded_past_128000_components": ["fast"],
    "knn__chosen_by_expansion_then_recomputed": ["fast"],
}
# or else an error that is everywhere smaller than what that arithmetic may do, so that no bound could tell them apart.
BELOW_THE_LEVEL = {
    "layer_norm__one_pass_in_bfloat16_only": ["half"],  # 2^−24·mean², where a bfloat16 mean costs 2^−16·mean²
    "gelu__short_constant": ["fast"],  # 1e-5, where tanh.approx has 5e-4
    "tanh__saturates_early": ["fast"],  # the same
    "l2_normalize__tf32_squares_when_long": ["fast"],  # 2^−12 at most, where an estimated root has 1.5 times that
    "matmul__tf32_when_deep": ["int8"],
    "matmul__partial_sums_in_the_output": ["int8"],
    "pairwise_distance__tf32_when_long": ["int8"],
}
NOT_IN_ONE_CALLS_VALUES = ("packed_once", "centres_in_place", "its_workspace", "lost_update", "no_rows", "indices_type")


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


@pytest.mark.slow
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


@pytest.mark.full
@pytest.mark.parametrize("name", ops_in(RIGHT))
def test_only_the_listed_wrong_kernels_survive_a_level(name):
    def survivors(kernels, level):
        found = verdicts(op, kernels, cases, level=Precision.of(level), until_failure=True)
        return {key: kernels[key] for key, by_case in found.items() if not failures(by_case)}

    op = operations()[name]
    cases = cases_of(op)
    wrong = kernels_in(support.WRONG, name)
    suspects = survivors({key: wrong[key] for key in wrong if not key.endswith(NOT_IN_ONE_CALLS_VALUES)}, LEVELS)
    listed = [*OF_THE_LEVEL.items(), *BELOW_THE_LEVEL.items()]
    for level in LEVELS[1:]:
        assert {*survivors(suspects, level)} == {key for key, levels in listed if key in wrong and level in levels}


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


@pytest.mark.full
@pytest.mark.parametrize("name", ops_in(RIGHT))
def test_right_kernels_pass_on_20_seeds(name):
    op = operations()[name]
    kernels = kernels_in(RIGHT, name) | kernels_in(support.RIGHT, name)
    cases = cases_of(op, lambda case: has_hard_data(case) or is_long(case))
    for seed in range(1, 21):
        assert_passes(op, kernels, random.Random(seed).sample(cases, min(len(cases), 100)), seed)

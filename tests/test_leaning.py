"""Data on which the rounding errors of a right kernel all go one way, and grow with n and not with its root."""

import functools

import numpy as np
import pytest

import support
from in_process import kernels_in, outputs_of
from kernels import parts
from opgauge import Precision
from opgauge.judge.verdict import OutputJudge

F32 = np.float32
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 21))]
operations = functools.cache(support.operations)


def judge_of(name, *inputs, **attributes):
    op = operations()[name]
    return OutputJudge(op, inputs, op.complete(attributes), {})


def assert_all_pass(judge):
    for name, kernel in kernels_in(support.RIGHT, judge.op.name).items():
        assert not judge.judge(outputs_of(kernel, judge.truth.call)).fault, name


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("n", [37, 300, 2051])
def test_layer_norm_of_rising_rows(n, seed):
    rng = np.random.default_rng(seed)
    rising = [np.linspace(0, 1, n) * rng.uniform(0.5, 4, (2, 1)), np.sort(rng.normal(size=(2, n)))]
    x = np.concatenate([rows + offset for rows in rising for offset in (1, 100, 1e4)])
    assert_all_pass(judge_of("layer_norm", x.astype(F32), None, None))


@pytest.mark.parametrize("seed", SEEDS)
def test_softmax_of_very_long_flat_rows(seed):
    x = np.repeat(np.random.default_rng(seed).uniform(-3, 0, (2, 1)), 150_000, 1).astype(F32)
    x[:, 0] = 0
    assert_all_pass(judge_of("softmax", x))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_of_constant_rows_that_is_too_large_to_try(seed):
    rng = np.random.default_rng(seed)
    a, b = (np.repeat(rng.uniform(0.5, 4, (40, 1)), 4096, 1).astype(F32) for _ in range(2))
    assert_all_pass(judge_of("matmul", a, b.T))


def aligning_tensor_core(a, b):
    """Each instruction cuts 8 products and the sum so far one bit below the largest one's last place, and truncates."""
    total = np.zeros((len(a), b.shape[1], 1))
    for first in range(0, len(b), 8):
        products = a[:, None, first : first + 8].astype(float) * b.T[:, first : first + 8].astype(float)
        terms = np.concatenate([total, products], -1)
        last = np.ldexp(1.0, np.frexp(abs(terms).max(-1, keepdims=True))[1] - 25)
        total = (np.trunc(terms / last) * last).sum(-1, keepdims=True)
        total = np.trunc(total / (2 * last)) * (2 * last)
    return total[..., 0].astype(a.dtype)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mean", [0, 1])
def test_a_tensor_core_meets_the_standard_level(mean, seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(mean, 1, shape).astype(np.float16) for shape in ((24, 8192), (8192, 24)))
    assert not judge_of("matmul", a, b).judge([aligning_tensor_core(a, b)], Precision.of("standard")).fault


@pytest.mark.parametrize("lowest", [-np.inf, 0])
def test_half_does_not_excuse_a_one_pass_variance_of_nearly_constant_rows(lowest):
    def moments(x):
        return x.mean(-1), np.maximum(parts.serial(x * x) / F32(64) - x.mean(-1) ** 2, lowest)

    x = np.random.default_rng(0).normal(500, 0.1, (16, 64)).astype(np.float16)
    judge = judge_of("layer_norm", x, None, None)
    with np.errstate(invalid="ignore"):
        one_pass = parts.layer_norm(x, None, None, 1e-5, moments)[0]
    assert judge.judge([one_pass, None, None], Precision.of("half")).fault
    assert not judge.judge([parts.layer_norm(x, None, None, 1e-5)[0], None, None], Precision.of("half")).fault


def test_weights_that_are_nearly_equal_round_unequally():
    """FlashAttention rounds its weights to float16. Two of them go the same way here, but not equally far."""
    q = np.float16([[[[2.0**-12]]]])
    k = np.float16([[[[0], [-0.05], [-0.95]]]])
    v = np.float16([[[[0], [1], [-1]]]])
    weights = np.exp((q * k.swapaxes(2, 3)).astype(np.float32))
    y = weights.astype(np.float16).astype(np.float32) @ v / weights.sum()
    op = operations()["attention"]
    judge = OutputJudge(op, [q, k, v, None], op.complete({}, [q, k, v, None]), {})
    assert not judge.judge([y.astype(np.float16)], Precision.of("standard")).fault
    assert judge.judge([y.astype(np.float16)], Precision.of("accurate")).fault

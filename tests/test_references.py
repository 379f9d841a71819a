"""The references against upstream's own outputs, and against exact or 40-digit arithmetic."""

import tracemalloc
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opgauge
from opgauge.judge.verdict import OutputJudge
from support import array, operations, vectors

mpmath.mp.dps = 40
EXACT_OPS = ("pack_uint32", "dequantize", "sigmoid_qu8", "leaky_relu_qu8", "two_sum", "compensated_sum")


def reference(name, *inputs, **attributes):
    op = operations()[name]
    return opgauge.evaluate_reference(op, inputs, op.complete(attributes))


def precise(values):
    return [mpmath.mpf(float(value)) for value in values]


@pytest.mark.parametrize("backend", ["numpy", "iree-cpu"])
@pytest.mark.parametrize("vector", vectors("operations"), ids=lambda vector: vector["op"])
def test_upstream_vectors(backend, vector):
    op, kernel = operations()[vector["op"]], opgauge.kernel(backend, vector["op"])
    inputs = [array(stored) for stored in vector["inputs"]]
    if "refused" in vector:
        with pytest.raises({"invalid": ValueError, "unsupported": NotImplementedError}[vector["refused"]]):
            kernel(*inputs, **vector["attributes"])
        return
    upstream, result = [array(stored) for stored in vector["outputs"]], kernel(*inputs, **vector["attributes"])
    ours = result if isinstance(result, tuple) else [result]
    if op.name in EXACT_OPS:
        assert [(a.dtype, a.tolist()) for a in ours] == [(a.dtype, a.tolist()) for a in upstream]
    expectation = OutputJudge(op, inputs, op.complete(vector["attributes"]), {})
    assert expectation.judge(upstream).fault is None
    assert expectation.judge(ours).fault is None


def log_term(x, mean):
    return x * mpmath.log(x / mean) if x else 0


DEFINITIONS = {
    "inner_product": lambda pairs: sum(a * b for a, b in pairs),
    "l1": lambda pairs: sum(abs(a - b) for a, b in pairs),
    "l2": lambda pairs: sum((a - b) ** 2 for a, b in pairs),
    "lp": lambda pairs: sum(abs(a - b) ** 2.5 for a, b in pairs),
    "linf": lambda pairs: max(abs(a - b) for a, b in pairs),
    "canberra": lambda pairs: sum(abs(a - b) / (abs(a) + abs(b)) for a, b in pairs if a or b),
    "bray_curtis": lambda pairs: sum(abs(a - b) for a, b in pairs) / sum(abs(a + b) for a, b in pairs),
    "jensen_shannon": lambda pairs: sum(log_term(a, (a + b) / 2) + log_term(b, (a + b) / 2) for a, b in pairs) / 2,
}


@pytest.mark.parametrize("metric", DEFINITIONS)
@pytest.mark.parametrize("sizes", [(3, 4, 21), (21, 3, 4), (3, 21, 4)])
def test_distances_and_neighbours(metric, sizes):
    rng, (m, n, d) = np.random.default_rng(1), sizes
    queries, others = (rng.standard_normal((count, d), np.float32) for count in (m, n))
    others[0], others[1] = queries[0], queries[1] * np.float32(1 + 1e-5)
    queries[:, 0] = others[:, 0] = others[:, 1] = 0
    if metric == "jensen_shannon":
        queries, others = abs(queries), abs(others)
    exact = [[DEFINITIONS[metric]([*zip(precise(a), precise(b), strict=True)]) for b in others] for a in queries]
    exact = np.array(exact, float)
    [distances] = reference("pairwise_distance", queries, others, metric=metric, p=2.5)
    np.testing.assert_allclose(distances.value, exact, rtol=1e-13, atol=1e-15)
    best, indices = reference("knn", queries, others, k=3, metric=metric, p=2.5)
    ordered = -np.sort(-exact) if metric == "inner_product" else np.sort(exact)
    np.testing.assert_allclose(best.value, ordered[:, :3], rtol=1e-13, atol=1e-15)
    np.testing.assert_allclose(np.take_along_axis(exact, indices.value, 1), best.value, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_norms(offset):
    x, scale, bias = np.random.default_rng(2).standard_normal((3, 77), np.float32)
    x += np.float32(offset)
    row = precise(x)
    mean = sum(row) / 77
    variance = sum((v - mean) ** 2 for v in row) / 77
    y = [
        (v - mean) / mpmath.sqrt(variance + 0.25) * s + b
        for v, s, b in zip(row, *map(precise, (scale, bias)), strict=True)
    ]
    for ours, exact in zip(reference("layer_norm", x, scale, bias, epsilon=0.25), (y, mean, variance), strict=True):
        np.testing.assert_allclose(ours.value, np.array(exact, float), rtol=1e-13, atol=1e-15 * (1 + offset))
    unit = [v / mpmath.sqrt(0.25 + sum(v * v for v in row)) for v in row]
    np.testing.assert_allclose(
        reference("l2_normalize", x, axis=0, epsilon=0.25)[0].value, np.array(unit, float), 1e-14
    )


@given(st.lists(st.floats(-1e300, 1e300), max_size=60))
def test_the_sum_is_exact(values):
    [total] = reference("compensated_sum", np.array([*values, *(-v for v in values[::2])], float))
    exact = sum(map(Fraction, values[1::2]))
    assert float(total.value) == float(exact)
    assert float(total.residual) == float(exact - Fraction(float(total.value)))


@given(st.data(), st.sampled_from([32, 64]))
def test_two_sum_is_exact(data, width):
    a, b = (np.array([data.draw(st.floats(-(2.0**126), 2.0**126, width=width))], f"float{width}") for _ in "ab")
    total, error = (float(part.value[0]) for part in reference("two_sum", a, b))
    assert total == (a + b)[0]
    assert Fraction(total) + Fraction(error) == Fraction(float(a[0])) + Fraction(float(b[0]))


def nearest_bfloat16(value):
    step = Fraction(2) ** (int(mpmath.floor(mpmath.log(abs(float(value)) or 1, 2))) - 7)
    return round(value / step) * step


def test_dequantize_rounds_at_every_step():
    low, high = (nearest_bfloat16(Fraction(float(np.float32(end)))) for end in (-1.3, 2.7))
    step = nearest_bfloat16(nearest_bfloat16(high - low) / 255)
    exact = [nearest_bfloat16(nearest_bfloat16(code * step) + low) for code in range(256)]
    packed = opgauge.kernel("numpy", "pack_uint32")(np.arange(256, dtype=np.uint8))
    [y] = reference("dequantize", packed, bits=8, range_min=-1.3, range_max=2.7)
    assert [Fraction(float(value)) for value in y.value] == exact


def test_tables_are_the_nearest_codes():
    codes = np.arange(256, dtype=np.uint8)[None]
    common = {"input_zero_point": 100, "output_min": 0, "output_max": 255}
    [y] = reference("sigmoid_qu8", codes, input_scale=3 / 64, output_zero_point=0, output_scale=1 / 256, **common)
    exact = [min(int(mpmath.nint(256 / (1 + mpmath.exp(mpmath.mpf(100 - c) * 3 / 64)))), 255) for c in range(256)]
    assert y.value[0].tolist() == exact
    [y] = reference(
        "leaky_relu_qu8", codes, negative_slope=0.25, input_scale=1, output_zero_point=77, output_scale=2, **common
    )
    exact = [round(Fraction(c - 100, 8 if c < 100 else 2)) + 77 for c in range(256)]
    assert y.low[0].tolist() == y.high[0].tolist() == exact  # exact ties leave no choice


def test_signed_codes_keep_their_bits():
    assert reference("pack_uint32", np.array([1, -2, 3, 4], np.int8))[0].value.tolist() == [0x01FE0304]


def test_a_search_never_holds_all_distances():
    queries, others = np.ones((1000, 2), np.float32), np.ones((20_000, 2), np.float32)
    operations()
    tracemalloc.start()
    reference("knn", queries, others, k=2, metric="l1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 20_000 * 8 / 5


def logistic(x):
    return 1 / (1 + mpmath.exp(-x))


def gelu_by_tanh(x):
    with mpmath.workdps(400):  # 1 + tanh cancels
        return x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3))) / 2


@pytest.mark.parametrize(
    ("name", "attributes", "definition"),
    [
        ("exp", {}, mpmath.exp),
        ("tanh", {}, mpmath.tanh),
        ("sigmoid", {}, logistic),
        ("silu", {}, lambda x: x * logistic(x)),
        ("gelu", {"approximate": "none"}, lambda x: x * mpmath.ncdf(x)),
        ("gelu", {"approximate": "tanh"}, gelu_by_tanh),
    ],
)
def test_elementwise_functions(name, attributes, definition):
    x = np.concatenate([np.linspace(-15, 15, 301), np.geomspace(1e-40, 100, 99), [-1e-20, -100]]).astype(np.float32)
    [found] = reference(name, x, **attributes)
    assert found.value == pytest.approx([float(definition(value)) for value in precise(x)], rel=1e-12, abs=1e-300)


@pytest.mark.parametrize(
    ("name", "x", "steps"),
    [("exp", -7, 17), ("exp", 0, 3), ("sigmoid", 2, 6), ("sigmoid", -50, 102), ("tanh", -1, 20)],
)
def test_the_limits_are_tosas(name, x, steps):
    [found] = reference(name, np.float32([x]))
    assert found.slack * 2**-24 == pytest.approx(steps * 2**-23 * abs(found.value), rel=1e-12, abs=0)


def test_softmax_rms_norm_and_matmul():
    rng = np.random.default_rng(2)
    x, scale = rng.normal(900, 9, 7).astype(np.float32), rng.standard_normal(7, np.float32)
    total, root = sum(map(mpmath.exp, precise(x))), mpmath.sqrt(sum(v * v for v in precise(x)) / 7 + 0.5)
    pairs = list(zip(precise(x), precise(scale), strict=True))
    for [found], expected in [
        (reference("softmax", x), [mpmath.exp(v) / total for v, _ in pairs]),
        (reference("log_softmax", x), [v - mpmath.log(total) for v, _ in pairs]),
        (reference("rms_norm", x, scale, epsilon=0.5), [v / root * s for v, s in pairs]),
        (reference("matmul", x[None], scale[:, None]), [sum(v * s for v, s in pairs)]),
    ]:
        assert found.value.ravel() == pytest.approx([*map(float, expected)], rel=1e-12, abs=1e-15)


@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_either_the_limit_or_nan_at_minus_infinity(name):
    op = operations()[name]
    judge = OutputJudge(op, [np.float32([-np.inf, 0])], op.complete({}), {}).judge
    passed = [not judge([np.float32(y)]).fault for y in ([0, 0], [np.nan, 0], [-np.inf, 0], [-1, 0], [0, np.nan])]
    assert passed == [True, True, False, False, False]


@pytest.mark.parametrize("power", [-16, -14, -13, 0, 3])
def test_rms_norm_may_round_again_when_scaling_makes_a_subnormal(power):
    op, x = operations()["rms_norm"], np.random.default_rng(3).standard_normal((40, 50)).astype(np.float16)
    scale = np.full(50, 2.0**power, np.float16)
    [normalized] = reference("rms_norm", x, np.ones_like(scale))
    twice_rounded = normalized.value.astype(np.float16) * scale
    assert OutputJudge(op, [x, scale], op.complete({}), {}).judge([twice_rounded]).fault is None

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernels import parts
from opgauge import DTYPES, Reference, round_to
from opgauge.judge.bounds import Bound
from opgauge.judge.comparison import Score
from opgauge.judge.gates import broken_gate
from opgauge.judge.verdict import OutputJudge
from opgauge.rounding.noise import pooled
from opgauge.spec.model import Tolerance
from support import operations

NARROW = ["float32", "float16", "bfloat16"]


def bound(value, dtype="float32", reference=None, signed_zeros=False, **constants):
    tolerance = Tolerance({name: {dtype: c} for name, c in constants.items()}, signed_zeros=signed_zeros)
    return Bound(Reference(np.atleast_1d(value), **reference or {}), tolerance, DTYPES[dtype], dtype)


def conforms(got, *arguments, **keywords):
    limits = bound(*arguments, **keywords)
    with np.errstate(all="ignore"):
        return limits.shares(np.array([got], limits.dtype))[0] <= 1


@given(st.floats(1e-30, 6e4), st.sampled_from(NARROW))
def test_half_an_ulp_admits_the_nearest_value_and_no_farther_one(value, dtype):
    nearest = round_to([value], DTYPES[dtype])
    bits = nearest.view(f"i{nearest.itemsize}")
    assert conforms(nearest[0], value, dtype, ulp=0.5)
    for other in ((bits + step).view(nearest.dtype)[0] for step in (-1, 1) if bits[0] + step >= 0):
        distances = [abs(Fraction(float(x)) - Fraction(value)) for x in (other, nearest[0])]
        assert distances[0] >= distances[1]
        is_binade_edge = np.frexp(float(nearest[0]))[0] == 0.5  # below it, values lie twice as close
        assert distances[0] == distances[1] or is_binade_edge or not conforms(other, value, dtype, ulp=0.5)


def test_bfloat16_rounds_once():
    assert float(round_to(1 + 2**-8 + 2**-40, DTYPES["bfloat16"])) == 1 + 2**-7


@pytest.mark.parametrize(
    ("got", "value", "rule", "passes"),
    [
        (np.nan, np.nan, {}, True),
        (np.nan, 1.0, {"atol": 1e30}, False),
        (1.0, np.nan, {"atol": 1e30}, False),
        (-np.inf, np.inf, {"rtol": 1}, False),
        (1.0, np.inf, {"rtol": 1}, False),
        (np.inf, 1e39, {"ulp": 0.5}, True),
        (np.inf, 3e38, {"ulp": 0.5}, False),
        (np.inf, 65519.0, {"dtype": "float16", "ulp": 0.5}, False),
        (np.inf, 65519.0, {"dtype": "float16", "ulp": 0.5, "atol": 2}, True),
        (-0.0, 0.0, {}, True),
        (-0.0, 0.0, {"signed_zeros": True}, False),
        (0.0, 1e-40, {}, True),
        (0.0, 1e-6, {"dtype": "float16"}, False),
        (0.0, 1e-310, {"dtype": "float64"}, False),
        (1.001, 1.0, {"rtol": 1e-3, "atol": 1e-6}, True),
        (1.002, 1.0, {"rtol": 1e-3, "atol": 1e-6}, False),
        (1 + 2**-22, 1.0, {"slack": 1, "reference": {"slack": 4.0}}, True),
        (1 + 2**-22, 1.0, {"slack": 1, "reference": {"slack": 3.9}}, False),
        (2**60 + 1, 2**60, {"dtype": "int64"}, False),
    ],
)
def test_rules(got, value, rule, passes):
    assert conforms(got, value, **rule) == passes


def test_gates_count_only_what_lies_clear_of_the_bound():
    limits = bound([1.0, 1e-9, -1.0], atol=1e-6)
    stats = Score(share=0, relative_l2=0.2, stats={"snr_bits": np.inf, "weighted_average_l1": 0.5})
    gates = {"min_snr_bits": 20, "max_sign_flips": 0, "max_rounded_to_zero": 0}
    assert broken_gate(gates, stats, limits, np.array([1, -1e-9, -1])) is None
    assert "1 sign flips" in broken_gate(gates, stats, limits, np.array([1, 0, 1]))
    assert "1 values rounded to zero" in broken_gate(gates, stats, limits, np.array([0, 0, -1]))
    assert "weighted L1" in broken_gate({"max_weighted_l1": 0.1}, stats, limits, np.ones(3))
    assert "relative L2" in broken_gate({"max_relative_l2": 0.1}, stats, limits, np.ones(3))
    assert broken_gate({"max_relative_l2": 0.3}, stats, limits, np.ones(3)) is None


magnitudes = st.one_of(st.just(0.0), st.floats(2.0**-20, 2.0**20, width=32), st.floats(1000, 1001, width=32))
numbers = st.builds(lambda size, sign: size * sign, magnitudes, st.sampled_from([1, 1, -1]))
orders = st.sampled_from([parts.serial, parts.backwards, parts.pairwise, parts.lane_sums])


def fault(name, inputs, outputs, **attributes):
    op = operations()[name]
    return OutputJudge(op, inputs, op.complete(attributes), {}).judge(outputs).fault


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=70), st.sampled_from([*parts.METRICS]), orders)
def test_distance_bounds_hold_in_any_order(pairs, metric, total):
    a, b = np.array(pairs, np.float32).T[:, None]
    a, b = (abs(a), abs(b)) if metric == "jensen_shannon" else (a, b)
    with np.errstate(all="ignore"):
        got = parts.distances(a, b, metric, 1.5, total)
    assert fault("pairwise_distance", [a, b], [got], metric=metric, p=1.5) is None


@given(
    st.lists(st.tuples(numbers, numbers, numbers), min_size=1, max_size=70),
    orders,
    st.sampled_from(["float32", "bfloat16"]),
)
def test_norm_bounds_hold_in_any_order(columns, total, dtype):
    x, scale, bias = np.array(columns, DTYPES[dtype]).T
    got = parts.layer_norm(x, scale, bias, 1e-5, lambda wide: parts.two_pass(wide, total))
    assert fault("layer_norm", [x, scale, bias], got) is None
    assert fault("l2_normalize", [x], [parts.l2_normalize(x, 0, 1e-10, total)], axis=0) is None


def test_pooled_noise_lifts_only_what_is_like_its_neighbours():
    reach = np.array([1.0] * 12 + [0.1, 1e-6, 0, np.inf])
    assert pooled(reach) == pytest.approx([1.083] * 13 + [5e-5, 0, np.inf], rel=1e-3)

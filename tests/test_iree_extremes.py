"""Right values where float32 arithmetic overflows, vanishes or stops growing on the way to a result that fits.

The specs' bounds allow for any order of summation, so they say little here. These tests are much stricter.
"""

import numpy as np
import pytest

import opgauge
from opgauge_iree.cpu import isa
from support import require
from test_iree_layouts import as_tuple

LARGEST = float(np.finfo(np.float32).max)
LARGEST_DOUBLE = float(np.finfo(np.float64).max)


def floats(values, dtype="float32"):
    return None if values is None else np.array(values, opgauge.DTYPES[dtype])


def assert_like_numpy(backend, name, *inputs, rtol=1e-5, **attributes):
    got, wanted = (as_tuple(opgauge.kernel(each, name)(*inputs, **attributes)) for each in (backend, "numpy"))
    for mine, right in zip(got, wanted, strict=True):
        assert not np.isnan(right).any()
        np.testing.assert_allclose(mine.astype(float), right.astype(float), rtol=rtol)


# Every target must get these right.
OUT_OF_RANGE = [
    ("l2_normalize", [[[3e38, -2e38, 1e10], [3, 4, 0], [3e-30, 4e-30, 0]]], {"axis": 1, "epsilon": 0}),
    ("l2_normalize", [[[3e38, 3, 3e-30, 1e19] * 9, [1e10, 4, 4e-30, 3e19] * 9]], {"axis": 0, "epsilon": 0}),
    ("l2_normalize", [[1e19, 1e19]], {"axis": 0, "epsilon": 3e38}),
    ("rms_norm", [[[3e38, -2e38] * 40, [1e-25, 1e-30] * 40], [2, 1e30] * 40], {"epsilon": 0}),
    ("layer_norm", [[[3e37] * 40, [1e19, -1e19] * 20, [3e38, 2e38] * 20], None, None], {}),
    ("layer_norm", [[1e-30, 3e-30, 8e-30], [1, 2, 3], [4, 5, 6]], {"epsilon": 0}),
    ("layer_norm", [[1.1e20] * 777, None, None], {}),
    ("softmax", [[3e38, -3e38, 3e38]], {}),
    ("log_softmax", [[3e38, -3e38, 3e38, 1]], {}),
    ("two_sum", [[-3 * 2.0**103, LARGEST], [LARGEST, -3 * 2.0**103]], {}),
    ("compensated_sum", [[[3e38, 3e38, -3e38, -3e38, 1e-30], [3e38, -2e38, 3e38, -2e38, 0]]], {}),
    ("compensated_sum", [[2.0**127] * 70_000 + [-(2.0**127)] * 70_000 + [5]], {}),
    ("matmul", [[[3e38, 3e38, -3e38]], [[1] * 70] * 3], {}),
    ("matmul", [[[3e38, 3e38, -3e38], [1, 2, 3]] * 9, [[1, -1, 0.5] * 30] * 3], {}),
    ("matmul", [[[[3e38, 3e38, -3e38]]] * 2, [[[1]] * 3, [[-1]] * 3]], {}),
    *[
        (name, [[[3e38, 1.5e38] * d] * m, [[2e38, 3e38] * d, [1e38, 1] * d]], {"metric": metric} | more)
        for name, more in [("pairwise_distance", {}), ("knn", {"k": 2})]
        for metric in ("canberra", "bray_curtis")
        for m, d in [(7, 1), (1, 40)]
    ],
    ("pairwise_distance", [[[3e38, 1e37, 0]], [[1e38, 2e38, 3e38], [3e38, 1e37, 0]]], {"metric": "jensen_shannon"}),
    ("pairwise_distance", [[[3e38, 1]], [[-3e38, 5], [3e38, 5]]], {"metric": "lp", "p": 0.5}),
    ("pairwise_distance", [[[1.2e-38]], [[1.3e-38]]], {"metric": "lp", "p": 0.1}),
    ("knn", [[[3e38, 3e38, -3e38]], [[1, 1, 1], [1, 0.1, 0], [2, 2, 3.5]]], {"metric": "inner_product", "k": 3}),
]


@pytest.mark.parametrize(("name", "inputs", "attributes"), OUT_OF_RANGE)
def test_a_result_that_fits_survives_steps_that_do_not(name, inputs, attributes):
    assert_like_numpy("iree-cpu", name, *map(floats, inputs), **attributes)


@pytest.mark.slow
def test_the_same_on_vulkan(vulkan):
    for name, inputs, attributes in OUT_OF_RANGE:
        assert_like_numpy("iree-vulkan", name, *map(floats, inputs), **attributes)


def test_a_bias_brings_back_a_huge_product_on_a_processor_without_fma():
    require(not isa.missing(isa.ISAS["x86-64"]), "an x86 host")
    assert_like_numpy("iree-cpu:target=x86-64", "layer_norm", *map(floats, [[0, 0, 3], [3e38] * 3, [0, 0, -3e38]]))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_huge_products_that_cancel_leave_the_rest(rows, dtype):
    a, b = floats([[1e30, 1e30, 2]] * rows, dtype), floats([[1e30] * 40, [-1e30] * 40, [3] * 40], dtype)
    assert (opgauge.kernel("iree-cpu", "matmul")(a, b) == 6).all()


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("l2_normalize", [[3e-42, 4e-42]], {"axis": 0, "epsilon": 0}),
        ("l2_normalize", [[3e-30, 4e-30]], {"axis": 0, "epsilon": 1e-40}),
        ("pairwise_distance", [[[1.2e-38]], [[1.3e-38]]], {"metric": "canberra"}),
        ("pairwise_distance", [[[1.2e-38]], [[1.3e-38]]], {"metric": "bray_curtis"}),
        ("dequantize", [], {"bits": 8, "range_min": 0, "range_max": 1e-36}),
    ],
)
def test_a_subnormal_on_the_way_to_a_normal_result(name, inputs, attributes):
    arrays = [*map(floats, inputs)] or [np.array([0xFF804020], np.uint32)]
    assert_like_numpy("iree-cpu", name, *arrays, **attributes)


def test_float64_sums_at_both_ends_of_the_range():
    two_sum, total = (opgauge.kernel("iree-cpu:threads=2", name) for name in ("two_sum", "compensated_sum"))
    tiny = np.full(1 << 19, 5e-324)  # enough for a helper to take a share
    assert [set(part) for part in two_sum(np.ones_like(tiny), tiny)] == [{1}, {5e-324}]
    assert total(tiny) == 5e-324 * 2**19
    assert total(np.array([1, 1, -1, -1, 0.5]) * LARGEST_DOUBLE) == LARGEST_DOUBLE / 2


@pytest.mark.parametrize("d", [2, 100])
def test_a_vector_with_a_nan_is_the_farthest_under_linf(d):
    vectors = np.zeros((3, d), np.float32)
    vectors[:, 0] = np.nan, 2, 1
    assert opgauge.kernel("iree-cpu", "knn")(vectors[1:2] * 0, vectors, k=3, metric="linf")[1].tolist() == [[2, 1, 0]]


LONG = (1 << 21) + 4099  # where a plain sum of equal terms in each lane has lost more than these tests allow


@pytest.mark.parametrize("shape", [(1, LONG), (1, LONG // 16, 5)])
@pytest.mark.parametrize("name", ["l2_normalize", "softmax"])
def test_very_many_equal_values_along_an_axis(name, shape):
    x = np.full(shape, 1.1, np.float32)
    x[0, 0] = 1.5
    assert_like_numpy("iree-cpu", name, x, axis=1)


def test_the_moments_of_a_very_long_row():
    x = np.full(LONG, 1.1, np.float32)
    y, mean, variance = opgauge.kernel("iree-cpu", "layer_norm")(x, None, None)
    assert (y.any(), mean, variance) == (False, x[0], 0)
    x[: LONG // 2] = 3.3
    assert_like_numpy("iree-cpu", "layer_norm", x, None, None, rtol=3e-5)


@pytest.mark.parametrize(("m", "d", "n"), [(1, LONG, 1), (7, 100_003, 17)])
@pytest.mark.parametrize("metric", ["inner_product", "l2", "bray_curtis"])
def test_distances_with_very_many_equal_terms(metric, m, d, n):
    queries, vectors = np.full((m, d), 1.1, np.float32), np.full((n, d), 0.3, np.float32)
    assert_like_numpy("iree-cpu", "pairwise_distance", queries, vectors, metric=metric, rtol=1e-4)


@pytest.mark.parametrize("k", [4096, 4097, 8192, 100_003])
@pytest.mark.parametrize("m", [2, 7])
def test_products_with_very_many_equal_terms(m, k):
    a, b = np.full((m, k), 1.1, np.float32), np.full((k, 33), 0.3, np.float32)
    assert_like_numpy("iree-cpu", "matmul", a, b, rtol=1e-4)

"""What the specs' cases leave open in the kernels that work row by row."""

import numpy as np
import pytest

import opgauge
from test_iree_cpu import RNG, assert_conforms


@pytest.fixture(params=["iree-cpu", pytest.param("iree-vulkan", marks=pytest.mark.slow)])
def backend(request):
    if request.param == "iree-vulkan":
        request.getfixturevalue("vulkan")
    return request.param


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_has_exact_angles_at_any_position(backend, interleaved):
    """The spec allows a float32 angle, which says nothing at such positions."""
    positions = np.array([0, 1, 131_071, 2**24 + 1, 2**31 - 1, -(2**31)], np.int32)
    x = RNG.uniform(-1, 1, (len(positions), 3, 80)).astype(np.float32)
    got, wanted = (opgauge.kernel(each, "rope")(x, positions, interleaved=interleaved) for each in (backend, "numpy"))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-6)
    assert np.array_equal(got[0], x[0])


def test_rope_copies_a_head_of_which_nothing_turns(backend):
    x = RNG.standard_normal((2, 3, 6), np.float32)
    assert np.array_equal(opgauge.kernel(backend, "rope")(x, np.array([5, 9], np.int32), rotary=0), x)


def test_a_total_that_overflows_is_still_normalized(backend):
    x = np.array([[3e38, -3e38, 1e30, 0]], np.float32)
    y, total = opgauge.kernel(backend, "add_rms_norm")(x, x, np.ones(4, np.float32))
    np.testing.assert_allclose(y, x / np.sqrt(np.mean(np.square(x, dtype=float))), rtol=1e-6)
    np.testing.assert_array_equal(total, np.array([[np.inf, -np.inf, 2e30, 0]], np.float32))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_pieces_of_a_long_row_may_differ_in_any_way(backend, name):
    x = RNG.standard_normal((6, 70_001), np.float32)
    x[0, :40_000] = -np.inf
    x[1] = -np.inf
    x[2] += np.linspace(0, 300, x.shape[1])
    x[3, :40_000] = np.nan
    x[4, -1] = np.inf
    x[5, :-1] = np.finfo(np.float32).min
    assert_conforms(backend, name, x, axis=1)


def test_a_long_softmax_row_is_the_same_on_any_number_of_threads():
    x = RNG.standard_normal((1, 206_758), np.float32)
    one, three = (opgauge.kernel(f"iree-cpu:threads={threads}", "softmax")(x) for threads in (1, 3))
    assert np.array_equal(one, three)

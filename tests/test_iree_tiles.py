"""What the specs' cases can't show about the kernels that are built on tiles."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

import opgauge
from opgauge_iree.cpu import device, isa
from support import require, statuses
from test_iree_cpu import RNG, assert_conforms
from test_iree_extremes import assert_like_numpy


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def encoded(weights, format):
    return opgauge.kernel("numpy", "quantize_blocks")(weights, format=format)


CALLS = [
    ("matmul", [normal(3, 700), normal(700, 1500)], {}),
    ("matmul", [normal(101, 700), normal(700, 333)], {}),
    ("matmul", [normal(7, 700), normal(333, 700).T], {}),
    ("attention", [normal(1, 6, 150, 40), normal(1, 2, 290, 40), normal(1, 2, 290, 24), None], {"causal": "top_left"}),
    ("attention", [normal(1, 6, 1, 40), normal(1, 2, 3001, 40), normal(1, 2, 3001, 24), None], {}),
    ("conv2d", [normal(2, 9, 30, 41), normal(70, 9, 3, 3), None], {"padding": (1, 1, 1, 1)}),
    ("conv2d", [normal(2, 9, 90, 41), normal(9, 1, 3, 3), normal(9)], {"groups": 9, "stride": (2, 2)}),
    ("quantized_matmul", [normal(1, 512), encoded(normal(1300, 512), "q4_0")], {"format": "q4_0"}),
    ("quantized_matmul", [normal(20, 512), encoded(normal(130, 512), "q4_0")], {"format": "q4_0"}),
]


@pytest.mark.parametrize(("name", "inputs", "attributes"), CALLS)
def test_results_do_not_depend_on_the_threads(name, inputs, attributes):
    assert_conforms("iree-cpu:threads=7", name, *inputs, **attributes)
    one, seven = (opgauge.kernel(f"iree-cpu:threads={threads}", name)(*inputs, **attributes) for threads in (1, 7))
    assert np.array_equal(one, seven)


@pytest.mark.slow
def test_the_register_shapes_of_avx512_on_any_host(monkeypatch):
    """The compiler splits the vectors that the host lacks, so the schedules run as they would there."""
    wide = dataclasses.replace(isa.host(), name="wide", register_bytes=64, registers=32)
    name, inputs, attributes = CALLS[-1]
    usual = opgauge.kernel("iree-cpu:precision=int8", name)(*inputs, **attributes)
    monkeypatch.setattr(isa, "host", lambda: wide)
    assert np.array_equal(usual, opgauge.kernel("iree-cpu:precision=int8,threads=3", name)(*inputs, **attributes))
    for name, inputs, attributes in CALLS:
        assert_conforms("iree-cpu", name, *inputs, **attributes)


def peak_bytes(name, *inputs, **attributes):
    """Of one call, with its scratch memory."""
    kernel = opgauge.kernel("iree-cpu:threads=2", name)
    kernel(*inputs, **attributes)
    device._spare_scratch.clear()
    tracemalloc.start()
    kernel(*inputs, **attributes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_attention_never_holds_all_its_scores():
    q = normal(1, 1, 4096, 8)
    assert peak_bytes("attention", q, q, q, None) < 4096**2 * 4 / 32


@pytest.mark.parametrize("rows", [1, 40])
def test_weights_are_never_expanded(rows):
    blocks = np.tile(encoded(normal(4, 4096), "q4_0"), (512, 1))
    assert peak_bytes("quantized_matmul", normal(rows, 4096), blocks, format="q4_0") < blocks.nbytes / 3


def test_a_wrong_page_or_length_reads_nothing_outside_the_arrays():
    cache = normal(3, 4, 1, 16)
    pages = np.array([[2**31 - 1, -(2**31)], [0, 1]], np.int32)
    lengths = np.array([2**31 - 1, -5], np.int32)
    y = opgauge.kernel("iree-cpu", "paged_attention")(normal(2, 2, 16), cache, cache, pages, lengths)
    assert np.abs(y).max() <= np.abs(cache).max()


@pytest.mark.parametrize("outputs", [1, 9])  # The first is depthwise.
def test_a_convolution_that_fits_survives_sums_that_do_not(outputs):
    x = np.full((3, 1, 20, 40), 3e38, np.float32)
    w = np.tile(np.array([[1, 1, -1], [1, -1, -1], [1, 0.5, -1]], np.float32), (outputs, 1, 1, 1))
    assert_like_numpy("iree-cpu", "conv2d", x, w, None)


@pytest.mark.parametrize("backend", ["iree-cpu", "iree-cpu:precision=int8"])
@pytest.mark.parametrize("rows", [1, 3, 12])
@pytest.mark.parametrize("size", [3e38, 1e-36])
def test_a_quantized_product_at_the_ends_of_the_range(backend, rows, size):
    weights = np.tile(np.repeat(np.array([127, -127, 0.25 * 127, 0], np.float32), 32), (5, 1)) / 2**10
    x = np.full((rows, 128), size, np.float32)
    assert_like_numpy(backend, "quantized_matmul", x, encoded(weights, "q8_0"), format="q8_0", rtol=1e-4)


@pytest.mark.parametrize("backend", ["iree-cpu", "iree-cpu:precision=int8"])
@pytest.mark.parametrize("rows", [1, 5])
def test_scales_whose_product_is_subnormal(backend, rows):
    blocks = np.tile(np.array([20] + [0x77] * 16, np.uint8), (3, 4))  # Each weight is 6 · 2^−107.
    x = np.full((rows, 128), 2.0**-14, np.float32)
    assert_like_numpy(backend, "quantized_matmul", x, blocks, format="mxfp4", rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 200])
def test_int8_rounds_the_activations_alike_for_any_threads(rows):
    require("AVX2" in isa.host().features, "a host with AVX2")
    inputs = normal(rows, 1056), encoded(normal(300, 1056), "q4_0")
    exact, one, seven = (
        opgauge.kernel(f"iree-cpu{options}", "quantized_matmul")(*inputs, format="q4_0")
        for options in ("", ":precision=int8,threads=1", ":precision=int8,threads=7")
    )
    assert np.array_equal(one, seven)
    assert 0.002 < np.linalg.norm(one - exact) / np.linalg.norm(exact) < 0.01


@pytest.mark.slow
def test_int8_conforms_at_its_level(project):
    groups = "/tiles/ or /tails/ or /block_counts/ or hard_ or one_ or lowest_code or large_"
    report = project.run("-b", "iree-cpu:precision=int8", "--op", "quantized_matmul", "-k", f"float32 and ({groups})")
    assert statuses(report).keys() == {"pass"}

"""Our kernels take arrays of any layout, as inputs and as `out`."""

import itertools

import numpy as np
import pytest

import opgauge
from test_iree_cpu import RNG, SIGMOID


def _spread(array, *steps):
    """The same values at these steps along the last axes, in memory whose other elements are 77."""
    steps = (1,) * array.ndim + steps
    steps = steps[len(steps) - array.ndim :]
    memory = np.full([size * abs(step) for size, step in zip(array.shape, steps, strict=True)], 77, array.dtype)
    view = memory[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


def _in_records(array):
    """Strides that are no whole number of elements."""
    records = np.zeros(array.shape, [("value", array.dtype), ("padding", np.uint8)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "contiguous": np.copy,
    "column_major": lambda array: np.array(array, order="F"),
    "row_gaps": lambda array: _spread(array, 2, 1),
    "sliced": lambda array: _spread(array, 3),
    "reversed": lambda array: _spread(array, -1, -1),
    "rows_reversed": lambda array: _spread(array, -1, 1),
    "records": _in_records,
}
CALLS = [
    ("layer_norm", [(5, 37), (37,), (37,)], {}),
    ("softmax", [(3, 5, 7)], {"axis": 1}),
    ("add_rms_norm", [(5, 37), (5, 37), (37,)], {}),
    ("two_sum", [(4, 9), (4, 9)], {}),
    ("matmul", [(2, 19), (19, 40)], {}),
    ("matmul", [(9, 19), (19, 40)], {}),
    ("matmul", [(1, 40), (40, 1)], {}),
    ("matmul", [(3, 2, 19), (3, 19, 40)], {}),
    ("pairwise_distance", [(5, 37), (9, 37)], {"metric": "l1"}),
    ("knn", [(1, 37), (300, 37)], {"metric": "l2", "k": 3}),
]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_takes_every_layout(backend, name, shapes, attributes):
    kernel = opgauge.kernel(backend, name)
    # Small whole numbers add up to the same in any order, so the results don't depend on the schedule.
    inputs = [RNG.integers(-30, 30, shape).astype(np.float32) for shape in shapes]
    wanted = as_tuple(kernel(*inputs, **attributes))
    for first, others in itertools.product(LAYOUTS.values(), repeat=2):
        out = tuple(first(np.zeros_like(array)) for array in wanted)
        kernel(first(inputs[0]), *map(others, inputs[1:]), out=out, **attributes)
        assert all(map(np.array_equal, out, wanted))
    for i, array in enumerate(inputs):
        for axis in range(array.ndim):
            views = [*inputs[:i], np.broadcast_to(array.take([0], axis), array.shape), *inputs[i + 1 :]]
            wanted = as_tuple(kernel(*map(np.ascontiguousarray, views), **attributes))
            assert all(map(np.array_equal, as_tuple(kernel(*views, **attributes)), wanted))


@pytest.mark.parametrize(("name", "shapes", "attributes"), CALLS)
def test_any_layout_gives_the_contiguous_result(name, shapes, attributes):
    assert_takes_every_layout("iree-cpu", name, shapes, attributes)


@pytest.mark.slow
def test_the_same_on_vulkan(vulkan):
    for call in CALLS:
        assert_takes_every_layout("iree-vulkan", *call)


def test_the_gaps_in_out_stay_as_they_were():
    codes = RNG.integers(0, 256, (6, 40), np.uint8)
    kernel, memory = opgauge.kernel("iree-cpu", "sigmoid_qu8"), np.full((6, 80), 77, np.uint8)
    kernel(np.asfortranarray(codes), out=memory[:, ::2], **SIGMOID)
    assert np.array_equal(memory[:, ::2], kernel(codes, **SIGMOID))
    assert (memory[:, 1::2] == 77).all()

"""What our own kernels promise beyond the conformance cases."""

import multiprocessing
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgauge
from opgauge.judge.verdict import OutputJudge
from support import operations

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 40), np.float32)
CODES = RNG.integers(0, 256, (6, 40), np.uint8)
SIGMOID = {
    "input_zero_point": 128,
    "input_scale": 0.05,
    "output_zero_point": 0,
    "output_scale": 1 / 256,
    "output_min": 0,
    "output_max": 255,
}


def assert_conforms(backend, name, *inputs, **attributes):
    op, result = operations()[name], opgauge.kernel(backend, name)(*inputs, **attributes)
    outputs = result if isinstance(result, tuple) else [result]
    assert OutputJudge(op, inputs, op.complete(attributes, inputs), {}).judge(outputs).fault is None


@pytest.mark.parametrize("backend", ["numpy", "iree-cpu"])
@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("layer_norm", [X, X[0, :39], None], {}, "scale has n = 39, but n is 40"),
        ("layer_norm", [X, X[0].astype(np.float16), None], {}, "scale is float16"),
        ("layer_norm", [X.astype(np.float64), None, None], {}, "x is float64"),
        ("layer_norm", [X.astype(">f4"), None, None], {}, "x is >f4"),
        ("layer_norm", [None, None, None], {}, "x is not optional"),
        ("layer_norm", [X], {}, "takes 3 arrays"),
        ("layer_norm", [X.tolist(), None, None], {}, "not list"),
        ("layer_norm", [X, None, None], {"eps": 1}, "unknown attribute"),
        ("l2_normalize", [X], {}, "needs the attribute axis"),
        ("l2_normalize", [X], {"axis": 2}, "axis must be one of"),
        ("l2_normalize", [X], {"axis": [1]}, "must be of type int"),
        ("l2_normalize", [X], {"axis": 1, "out": np.empty((6, 39), np.float32)}, "out must be float32 [6, 40]"),
        ("l2_normalize", [X], {"axis": 1, "out": np.broadcast_to(X, X.shape)}, "read-only"),
        ("pairwise_distance", [X, X[0]], {"metric": "l1"}, "expected [n, d]"),
        ("pairwise_distance", [X, X], {"metric": "cosine"}, "unknown metric"),
        ("pairwise_distance", [X, X], {"metric": "lp", "p": 0}, "p must be positive"),
        ("matmul", [X, X], {}, "b has k = 6, but k is 40"),
        ("matmul", [X.reshape(2, 3, 40), X.reshape(3, 40, 2)], {}, "cannot be broadcast"),
        ("softmax", [X], {"axis": -3}, "axis must be one of"),
        ("knn", [X, X], {"metric": "l1", "k": 0}, "k must be at least 1"),
        ("sigmoid_qu8", [CODES], SIGMOID | {"output_max": 256}, "lie in 0..255"),
        ("sigmoid_qu8", [np.lib.stride_tricks.sliding_window_view(CODES.ravel(), 40)], SIGMOID, "40 wide but 1 apart"),
    ],
)
def test_a_malformed_call_is_a_value_error(backend, name, inputs, attributes, message):
    with pytest.raises(ValueError) as raised:
        opgauge.kernel(backend, name)(*inputs, **attributes)
    assert message in str(raised.value)


@pytest.mark.parametrize("offset", [1, 2, 3, 4, 33])
def test_read_only_arrays_at_any_address(offset):
    x = np.frombuffer(bytes(offset) + X.tobytes(), np.float32, offset=offset).reshape(X.shape)
    assert_conforms("iree-cpu", "layer_norm", x, x[0], x[1])
    assert_conforms("iree-cpu", "knn", x, x, k=2, metric="l2")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1, 9), (70, 1), (531, 37)])
def test_column_major_vectors(shape, dtype):
    queries, vectors = (RNG.standard_normal(s).astype(opgauge.DTYPES[dtype]) for s in ((7, shape[1]), shape))
    assert_conforms("iree-cpu", "pairwise_distance", queries, np.asfortranarray(vectors), metric="l1")
    assert_conforms("iree-cpu", "knn", queries, np.asfortranarray(vectors), k=3, metric="inner_product")


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(("m", "n"), [(1, 60_001), (700, 900), (5000, 3), (13, 20_000)])
def test_any_number_of_threads(threads, m, n):
    backend = f"iree-cpu:threads={threads}"
    queries, vectors = (RNG.standard_normal((count, 21), np.float32) for count in (m, n))
    assert_conforms(backend, "knn", queries, vectors, k=7, metric="l2")
    assert_conforms(backend, "pairwise_distance", queries, vectors, metric="inner_product")
    assert_conforms(backend, "l2_normalize", vectors, axis=0)
    assert_conforms(backend, "compensated_sum", vectors.reshape(-1))


def test_rows_of_no_length():
    assert opgauge.kernel("iree-cpu", "compensated_sum")(np.empty((2, 0), np.float32)).tolist() == [0, 0]
    assert opgauge.kernel("iree-cpu", "pack_uint32")(np.empty((2, 0), np.int8)).shape == (2, 0)
    nothing = np.empty((3, 0), np.float32)
    assert_conforms("iree-cpu", "pairwise_distance", nothing, nothing, metric="l2")
    assert_conforms("iree-cpu", "layer_norm", nothing, None, None)


def test_working_in_place_is_safe():
    a, b = X.copy(), X * np.float32(1e-9)
    total, error = opgauge.kernel("iree-cpu", "two_sum")(a, b, out=(b, a))
    assert total is b
    assert np.array_equal(total.astype(float) + error, X.astype(float) + X * np.float32(1e-9))


def test_working_in_place_on_strided_rows():
    kernel, codes = opgauge.kernel("iree-cpu", "sigmoid_qu8"), CODES.copy()
    kernel(codes[:, :7], out=codes[:, :7], **SIGMOID)
    assert np.array_equal(codes, np.hstack([kernel(CODES, **SIGMOID)[:, :7], CODES[:, 7:]]))


def test_nothing_is_copied_and_a_search_holds_only_tiles():
    vectors, search = np.ones((1_000_000, 8), np.float32), opgauge.kernel("iree-cpu", "knn")
    normalize, out = opgauge.kernel("iree-cpu", "l2_normalize"), np.empty_like(vectors)
    for traced in (False, True):  # the first turn may compile
        if traced:
            tracemalloc.start()
        search(vectors[:300], vectors, k=10, metric="l2")
        normalize(vectors, axis=1, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


def test_calls_from_many_threads():
    search = opgauge.kernel("iree-cpu", "knn")
    data = [RNG.standard_normal((3000, 16), np.float32) for _ in range(8)]

    def nearest(vectors):
        return search(vectors[:200], vectors, k=1, metric="l2")[1].ravel().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(nearest, data * 5)) == [list(range(200))] * 40


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_go_on():
    total, ones = opgauge.kernel("iree-cpu:threads=2", "compensated_sum"), np.ones(2**21, np.float32)
    total(ones)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(total(ones) != 2**21)), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_the_cache_survives_races_damage_and_being_unwritable(tmp_path):
    script = "import opgauge, numpy as np; print(opgauge.kernel('iree-cpu', 'compensated_sum')(np.ones(9)))"

    def run(count, folder=tmp_path):
        env = os.environ | {"OPGAUGE_CACHE_DIR": str(folder)}
        started = [
            subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE) for _ in range(count)
        ]
        assert [process.communicate()[0] for process in started] == [b"9.0\n"] * count

    run(4)
    [module] = tmp_path.rglob("*.vmfb")
    whole, written = module.read_bytes(), module.stat().st_mtime_ns
    run(1)
    assert module.stat().st_mtime_ns == written
    for damaged in (whole[: len(whole) // 2], whole[:-99] + bytes(99), b""):
        module.write_bytes(damaged)
        run(1)
        assert len(module.read_bytes()) == len(whole)
    run(1, module / "not a folder")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rows", [1, 6, 50])
def test_matmul_takes_a_transposed_b_and_gaps(threads, rows):
    a, b = RNG.standard_normal((rows, 310), np.float32)[:, :301], RNG.standard_normal((301, 5000), np.float32)
    for other in (b[:, :4500], np.asfortranarray(b)):
        assert_conforms(f"iree-cpu:threads={threads}", "matmul", a, other)
    assert_conforms(f"iree-cpu:threads={threads}", "matmul", np.stack([a, -a]), np.stack([b, b[::-1]]))
    assert_conforms(f"iree-cpu:threads={threads}", "matmul", a, np.stack([b.T, b.T]).swapaxes(1, 2)[..., :9])


@pytest.mark.parametrize("k", [1, 2, 3, 4, 5, 6, 7, 129, 130])
@pytest.mark.parametrize("order", "CF")
def test_a_bfloat16_product_reads_nothing_stale(k, order):
    """Components may be staged in pairs, in scratch memory that an earlier call has filled."""
    bfloat16 = opgauge.DTYPES["bfloat16"]
    opgauge.kernel("iree-cpu", "matmul")(np.full((9, 200), np.nan, bfloat16), np.full((200, 83), np.nan, bfloat16))
    a, b = (RNG.standard_normal(shape).astype(bfloat16) for shape in ((9, k), (k, 83)))
    assert_conforms("iree-cpu", "matmul", a, np.asarray(b, order=order))


@pytest.mark.parametrize("offset", range(16))
def test_a_short_product_from_any_place_in_a_cache_line(offset):
    memory = RNG.standard_normal(16 + 11 * 1040, np.float32)
    b = memory[offset:][: 11 * 1040].reshape(11, 1040)
    assert_conforms("iree-cpu", "matmul", RNG.standard_normal((2, 11), np.float32), b)

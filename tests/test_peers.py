"""Real libraries. Every failure must be one whose cause is known, or else a bound is unsound."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

import opgauge
from opgauge.backend import contract_for, contracts_of
from opgauge.judge.verdict import OutputJudge
from opgauge.rounding.levels import ACCURATE
from opgauge_peers import LIBRARIES, Peer
from support import operations, require, statuses

# What the suite must go on seeing.
FAULTS = {
    "torch": ["l2_normalize/extreme/"],
    "faiss": ["l2_normalize/one_nan/", "knn/extreme/"],
    "jax": ["layer_norm/offset/n:256/x.mean:10000/float32"],
    "xnnpack": ["exp/ends/"],
    "ggml": [
        "quantized_matmul/one_nan/",
        "quantize_blocks/magnitudes/",
        "l2_normalize/one_nan/",
        "attention/together/",
    ],
    "onnxruntime": ["quantized_matmul/one_nan/", "add_rms_norm/extreme/"],
    "simsimd": ["pairwise_distance/hard_data/data:one_hot/metric:jensen_shannon/float32"],
    "plain-numpy": ["matmul/extreme/"],
}
# What all but .ci/full leaves out, for time. XLA compiles every shape anew.
COSTLY = "thresholds or /classes/ or /widths/ or /long_rows/ or /wide_batch/"
LAYERS = "attention/ or rope/ or swiglu/ or add_rms_norm/ or quantize_blocks/ or _matmul/ or conv2d"
# A few groups of each operation, which between them use every attribute and meet the known faults.
SAMPLE = "/one_nan/ or /empty/ or data:overflowing or /together/ or /partial/ or /magnitudes/ or /zero_blocks/"
FEWER = {
    "torch": ["-k", f"not ({COSTLY} or narrow_tails) and (not ({LAYERS}) or {SAMPLE})"],
    "faiss": ["-k", f"not ({COSTLY} or narrow_tails)"],
    "jax": [
        "--dtype",
        "float32",
        "--dtype",
        "uint32",
        "-k",
        f"not ({COSTLY} or tails or /square/) and (not ({LAYERS}) or {SAMPLE})",
    ],
    "xnnpack": ["-k", f"not ({LAYERS}) or {SAMPLE} or /paths/ or /depthwise/"],
    "ggml": ["-k", f"({SAMPLE} or conv2d/depthwise/) and not bfloat16"],
    "onnxruntime": ["-k", f"({SAMPLE} or _qu8/each_parameter/) and not bfloat16"],
    "simsimd": ["-k", f"{SAMPLE} or /hard_data/"],
    "plain-numpy": ["-k", f"not ({COSTLY})"],
}


def need(backend):
    require(importlib.util.find_spec(LIBRARIES[backend]), backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", LIBRARIES)
def test_only_known_failures(project, backend):
    need(backend)
    fewer = [] if os.environ.get("OPGAUGE_FULL") else FEWER.get(backend, [])
    report = project.run(
        "-b", backend, "--suite", "all", "--timeout", 300, "--seed", os.environ.get("OPGAUGE_SEED", 0), *fewer
    )
    assert statuses(report)["pass"] > 100
    assert report["notices"] == []
    known = [result["case"] for result in report["results"] if result["status"] == "xfail"]
    assert [fault for fault in FAULTS[backend] if not any(case.startswith(fault) for case in known)] == []


def f32(*rows):
    return np.array(rows, np.float32)


def leaky(**changed):
    usual = {"input_zero_point": 128, "input_scale": 1, "output_zero_point": 77, "output_scale": 1}
    return usual | {"negative_slope": 0.5, "output_min": 0, "output_max": 255} | changed


def block(*start):
    """A row of 32 values, of which the rest are 0."""
    return np.pad(f32(start), [(0, 0), (0, 32 - len(start))])


def q8_0(*start):
    """Those whole numbers, with a scale of 1."""
    return np.hstack([np.float16([[1]]).view("u1"), block(*start).astype("u1")])


def heads(dtype, *values):
    """One head, with one component for each token."""
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def one_sum(bias, multiplier, shift):
    """The inputs of a `conv2d_qs8` whose only sum is its bias."""
    return [np.zeros((1, 1, 1, 1), "i1"), np.ones((1, 1, 1, 1), "i1"), *np.int32([[bias], [multiplier], [shift]])]


# The smallest inputs of docs/findings.md: the call, the library's first value (None if that depends
# on the CPU), and the right one.
TRADE_OFFS = [
    ("faiss", "pairwise_distance", [f32([10000]), f32([10001])], {"metric": "l2"}, 0, 1),
    (
        "faiss",
        "knn",
        [np.full((1000, 128), 10000, "f4"), np.full((1, 128), 10001, "f4")],
        {"metric": "l2", "k": 1},
        None,
        128,
    ),
    ("torch", "pairwise_distance", [f32([10000]), np.full((26, 1), 10001, "f4")], {"metric": "l2"}, 0, 1),
    ("torch", "gelu", [f32(-5, -5)], {}, None, -1.43326e-6),
    ("torch", "log_softmax", [np.array([0, -6], opgauge.DTYPES["bfloat16"])], {}, 0, -0.0024719),
    ("torch", "softmax", [np.array([[-1], [0]], opgauge.DTYPES["bfloat16"])], {"axis": 0}, 0.267578, 0.269531),
    ("xnnpack", "leaky_relu_qu8", [np.full((1, 1), 80, "u1")], leaky(negative_slope=0.01), 76, 77),
    ("xnnpack", "conv2d_qs8", one_sum(1, 2**30, 0), {}, 0, 1),
    ("onnxruntime", "conv2d_qs8", one_sum(1, 2**30, 0), {}, 0, 1),
    ("onnxruntime", "sigmoid", [f32(-18)], {}, 0, 1.523e-8),
    ("onnxruntime", "pairwise_distance", [f32([10000]), f32([10001])], {"metric": "l2"}, 0, 1),
    (
        "onnxruntime",
        "attention",
        [heads("f2", 3), heads("f2", 683, 683.5), heads("f2", 0, 1), None],
        {},
        0.880859,
        0.817383,
    ),
    ("onnxruntime", "quantized_matmul", [block(1, 1000), q8_0(1)], {"format": "q8_0"}, 0, 1),
    ("ggml", "quantized_matmul", [block(1, 1000), q8_0(1)], {"format": "q8_0"}, 0, 1),
    (
        "ggml",
        "attention",
        [heads("f2", 0), heads("f2", *[0] * 500), heads("f2", *[1.1] * 500), None],
        {},
        1.05371,
        1.09961,
    ),
    ("ggml", "gelu", [f32(1e-8)], {"approximate": "tanh"}, 0, 5e-9),
]
FINDINGS = [
    ("faiss", "l2_normalize", [f32(1, np.nan)], {"axis": 0}, 1, np.nan),
    ("faiss", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0}, 0, 0.6),
    ("faiss", "pairwise_distance", [f32([1e-42, 1]), f32([0.5, 0.5])], {"metric": "jensen_shannon"}, -np.inf, 0.21576),
    ("torch", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0}, 0, 0.6),
    ("xnnpack", "exp", [f32(88.5)], {}, np.inf, 2.72309e38),
    ("jax", "layer_norm", [f32(9999, 10001), None, None], {}, -316.23, -1),
    ("ggml", "quantized_matmul", [block(np.nan, *[1] * 31), q8_0(1)], {"format": "q8_0"}, None, np.nan),
    ("onnxruntime", "quantized_matmul", [block(np.nan, *[1] * 31), q8_0(1)], {"format": "q8_0"}, None, np.nan),
    (
        "ggml",
        "attention",
        [np.zeros((1, 1, 64, 16), "f4"), np.zeros((1, 1, 1, 16), "f4"), np.ones((1, 1, 1, 16), "f4"), None],
        {"softcap": 1, "scale": 1},
        0.0413626,
        1,
    ),
    ("ggml", "l2_normalize", [f32(1, np.nan)], {"axis": 0, "epsilon": 0}, np.inf, np.nan),
    ("ggml", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0, "epsilon": 0}, 0, 0.6),
    ("onnxruntime", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0}, 0, 0.6),
    ("simsimd", "pairwise_distance", [f32([1, 0]), f32([0, 1])], {"metric": "jensen_shannon"}, None, 0.693147),
    ("simsimd", "pairwise_distance", [f32([np.nan]), f32([1])], {"metric": "jensen_shannon"}, 0, np.nan),
]


@pytest.mark.parametrize(
    ("backend", "name", "inputs", "attributes", "gives", "right", "is_fault"),
    [(*row, False) for row in TRADE_OFFS] + [(*row, True) for row in FINDINGS],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_findings(backend, name, inputs, attributes, gives, right, is_fault):
    def outputs(of):
        result = opgauge.kernel(of, name)(*inputs, **attributes)
        return result if isinstance(result, tuple) else [result]

    assert float(outputs("numpy")[0].flat[0]) == pytest.approx(right, rel=1e-4, abs=0, nan_ok=True)
    need(backend)
    op, theirs = operations()[name], outputs(backend)
    complete = op.complete(attributes, inputs)
    judge = OutputJudge(op, inputs, complete, {})
    contract = contract_for(op, contracts_of(Peer(backend, LIBRARIES[backend]), op), inputs, complete)
    assert judge.judge(theirs, ACCURATE).fault
    assert bool(judge.judge(theirs, contract.level).fault) == is_fault
    assert gives is None or float(theirs[0].flat[0]) == pytest.approx(gives, rel=1e-4, abs=0)


def test_ggmls_mxfp4_exponent_wraps_around():
    need("ggml")
    x = block(2e-38)
    decoded = [
        opgauge.BLOCK_FORMATS["mxfp4"].decode(opgauge.kernel(of, "quantize_blocks")(x, format="mxfp4"))[0, 0]
        for of in ("numpy", "ggml")
    ]
    assert decoded == pytest.approx([1.76e-38, np.nan], rel=0.01, abs=0, nan_ok=True)


def test_ggmls_two_q8_0_encoders_break_ties_differently_and_both_conform():
    need("ggml")
    import ggml

    require(ggml.ggml_cpu_has_avx2(), "AVX2")
    x = block(127, 0.5, 2.5)
    by_vectors = opgauge.kernel("ggml", "quantize_blocks")(x, format="q8_0")
    by_scalars = np.zeros_like(by_vectors)
    source = x.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    ggml.ggml_quantize_chunk(ggml.GGML_TYPE_Q8_0, source, by_scalars.ctypes.data, 0, 1, 32, None)
    assert (by_vectors == q8_0(127, 0, 2)).all()
    assert (by_scalars == q8_0(127, 1, 3)).all()
    judge = OutputJudge(operations()["quantize_blocks"], [x], {"format": "q8_0"}, {})
    assert [judge.judge([blocks]).fault for blocks in (by_vectors, by_scalars)] == [None, None]


def test_ggml_multiplies_by_repacked_weights():
    need("ggml")
    import ggml

    from opgauge_peers.ggml_graph import Graph

    require(ggml.ggml_cpu_has_avx2(), "AVX2")
    graph = Graph()
    weights = graph.tensor(np.zeros((16, 18), "u1"), "q4_0")
    graph.repack(weights, graph.mul_mat(weights, graph.tensor(block(1))))
    assert weights.contents.extra  # which names the kernels for the new layout


def test_pytorchs_bfloat16_convolution_spreads_nan_where_the_processor_multiplies_pairs():
    need("torch")
    import torch

    x, w = (np.array(row, opgauge.DTYPES["bfloat16"]).reshape(1, 1, 1, -1) for row in ([1, 1, np.nan], [1, 1]))
    assert opgauge.kernel("numpy", "conv2d")(x, w, None).flat[0] == 2
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        pytest.skip("seen only with AVX-512's bfloat16 products")
    assert np.isnan(opgauge.kernel("torch:device=cpu", "conv2d")(x, w, None).flat[0])


def test_simsimd_truncates_differences_of_bfloat16_where_the_processor_multiplies_that_type():
    need("simsimd")
    import simsimd

    a, b = (np.array([[x]], opgauge.DTYPES["bfloat16"]) for x in (256, 1.25))
    difference = 254 if simsimd.get_capabilities()["genoa"] else 254.75
    assert opgauge.kernel("simsimd", "pairwise_distance")(a, b, metric="l2") == difference**2


def test_telemetry_is_off_before_onnx_runtime_is_imported(project):
    """A stand-in for the library reports what it finds, so the real one never starts without the setting."""
    project.write("onnxruntime.py", "import os\nraise SystemExit(f'setting: {os.environ[\"ORT_DISABLE_TELEMETRY\"]}')")
    command = [sys.executable, "-c", "import opgauge_peers.onnxruntime_peer"]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    done = subprocess.run(command, cwd=project.path, env=environment, capture_output=True, text=True)
    assert done.stderr.strip() == "setting: 1"


def test_fixed_point_admits_only_its_own_rounding():
    """A slope of 1/2 is exact in fixed point, so only its ties may go either way."""
    op = operations()["leaky_relu_qu8"]
    judge = OutputJudge(op, [np.array([[0, 1]], "u1")], leaky(), {})
    verdicts = [judge.judge([np.array([codes], "u1")], opgauge.Precision.of("fast")) for codes in ([13, 14], [14, 14])]
    assert [bool(verdict.fault) for verdict in verdicts] == [False, True]


def test_the_option_tf32_reaches_pytorch_for_the_call_alone(monkeypatch):
    need("torch")
    import torch

    from opgauge_peers import torch_peer

    seen = []
    monkeypatch.setitem(
        torch_peer._DIRECT, "matmul", lambda a, b: seen.append(torch.get_float32_matmul_precision()) or a @ b
    )
    for backend in ("torch:precision=tf32", "torch"):
        assert opgauge.kernel(backend, "matmul")(f32([2]), f32([3])) == 6
    assert seen == ["high", "highest"]


@pytest.mark.parametrize(("name", "attributes"), [("pairwise_distance", {}), ("knn", {"k": 2})])
def test_jax_asks_for_float32_products(name, attributes):
    need("jax")
    import jax

    from opgauge_peers import jax_peer

    function = functools.partial(getattr(jax_peer, name), metric="inner_product", **attributes)
    program = jax.jit(function).lower(np.ones((3, 4), "f4"), np.ones((5, 4), "f4")).as_text()
    [product] = [line for line in program.splitlines() if "dot_general" in line]
    assert "precision = [HIGHEST, HIGHEST]" in product


@pytest.mark.parametrize(
    ("m", "n", "d", "k", "reason"),
    [(0, 3, 2, 1, "empty"), (3, 0, 2, 1, "empty"), (3, 3, 0, 1, "empty"), (3, 3, 2, 2049, "at most 2048")],
)
def test_what_faiss_refuses_on_a_gpu_is_a_skip(m, n, d, k, reason):
    need("faiss")
    from opgauge_peers import faiss_peer

    with pytest.raises(NotImplementedError, match=reason):
        faiss_peer._on_gpu(faiss_peer.faiss.knn_gpu, None, np.ones((m, d)), np.ones((n, d)), metric="l2", k=k)

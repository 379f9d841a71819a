"""Real libraries. Every failure must be one whose cause is known, or else a bound is unsound."""

import functools
import importlib.util
import os

import numpy as np
import pytest

import opgauge
from opgauge.judge.verdict import OutputJudge
from support import operations, require, statuses

LIBRARIES = {"torch": "torch", "faiss": "faiss", "jax": "jax", "xnnpack": "ai_edge_litert", "plain-numpy": "numpy"}
# What the default suite must go on seeing.
FAULTS = {
    "torch": ["pairwise_distance/large/metric:l2/m:1030", "leaky_relu_qu8/halves/channels:15/", "gelu/whole_range/"],
    "faiss": ["pairwise_distance/hard_data/data:offset/metric:l2", "knn/large/metric:l2/m:1030/n:9/d:128/"],
    "jax": ["layer_norm/offset/n:256/x.mean:10000/float32"],
    "xnnpack": ["leaky_relu_qu8/each_parameter/negative_slope:0.01/"],
    "plain-numpy": ["knn/large/metric:l2/"],
}


def need(backend):
    require(importlib.util.find_spec(LIBRARIES[backend]), backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", LIBRARIES)
def test_only_known_failures(project, backend):
    need(backend)
    # XLA compiles every shape anew, so only .ci/full gives it every dtype and length.
    is_cut = backend == "jax" and not os.environ.get("OPGAUGE_FULL")
    fewer = ["--dtype", "float32", "--dtype", "uint32", "-k", "not (tails or thresholds)"] if is_cut else []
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


# The smallest inputs of docs/findings.md: the call, the library's first value (None if that depends
# on the CPU), and the right one.
FINDINGS = [
    ("faiss", "pairwise_distance", [f32([10000]), f32([10001])], {"metric": "l2"}, 0, 1),
    (
        "faiss",
        "knn",
        [np.full((1000, 128), 10000, "f4"), np.full((1, 128), 10001, "f4")],
        {"metric": "l2", "k": 1},
        None,
        128,
    ),
    ("faiss", "l2_normalize", [f32(1, np.nan)], {"axis": 0}, 1, np.nan),
    ("faiss", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0}, 0, 0.6),
    ("faiss", "pairwise_distance", [f32([1e-42, 1]), f32([0.5, 0.5])], {"metric": "jensen_shannon"}, -np.inf, 0.21576),
    ("torch", "pairwise_distance", [f32([10000]), np.full((26, 1), 10001, "f4")], {"metric": "l2"}, 0, 1),
    ("torch", "leaky_relu_qu8", [np.full((1, 1), 127, "u1")], leaky(), 76, 77),
    ("torch", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0}, 0, 0.6),
    ("torch", "gelu", [f32(-5, -5)], {}, None, -1.43326e-6),
    ("torch", "log_softmax", [np.array([0, -6], opgauge.DTYPES["bfloat16"])], {}, 0, -0.0024719),
    ("torch", "softmax", [np.array([[-1], [0]], opgauge.DTYPES["bfloat16"])], {"axis": 0}, 0.267578, 0.269531),
    ("xnnpack", "exp", [f32(np.nan)], {}, 0, np.nan),
    ("xnnpack", "exp", [f32(88.5)], {}, np.inf, 2.72309e38),
    ("jax", "layer_norm", [f32(9999, 10001), None, None], {}, -316.23, -1),
    ("jax", "pairwise_distance", [f32([np.nan]), f32([1])], {"metric": "jensen_shannon"}, np.inf, np.nan),
    ("xnnpack", "leaky_relu_qu8", [np.full((1, 1), 80, "u1")], leaky(negative_slope=0.01), 76, 77),
]


@pytest.mark.parametrize(
    ("backend", "name", "inputs", "attributes", "gives", "right"),
    FINDINGS,
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_findings(backend, name, inputs, attributes, gives, right):
    def outputs(of):
        result = opgauge.kernel(of, name)(*inputs, **attributes)
        return result if isinstance(result, tuple) else [result]

    assert float(outputs("numpy")[0].flat[0]) == pytest.approx(right, rel=1e-4, nan_ok=True)
    need(backend)
    op, theirs = operations()[name], outputs(backend)
    assert OutputJudge(op, inputs, op.complete(attributes), {}).judge(theirs).fault
    assert gives is None or float(theirs[0].flat[0]) == pytest.approx(gives, rel=1e-4)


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

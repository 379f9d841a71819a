"""Real libraries. Every failure must be one whose cause is known, or else a bound is unsound."""

import functools
import importlib.util
import os

import numpy as np
import pytest

import opgauge
from opgauge.backend import contract_for, contracts_of
from opgauge.judge.verdict import OutputJudge
from opgauge.rounding.levels import ACCURATE
from opgauge_peers import Peer
from support import operations, require, statuses

LIBRARIES = {"torch": "torch", "faiss": "faiss", "jax": "jax", "xnnpack": "ai_edge_litert", "plain-numpy": "numpy"}
# What the suite must go on seeing.
FAULTS = {
    "torch": ["leaky_relu_qu8/halves/channels:15/", "l2_normalize/extreme/"],
    "faiss": ["l2_normalize/one_nan/", "knn/extreme/"],
    "jax": ["layer_norm/offset/n:256/x.mean:10000/float32"],
    "xnnpack": ["exp/one_nan/", "exp/ends/"],
    "plain-numpy": ["matmul/extreme/"],
}
# What all but .ci/full leaves out, for time. XLA compiles every shape anew.
COSTLY = "thresholds or /classes/ or /widths/ or /long_rows/ or /wide_batch/"
FEWER = {
    "torch": ["-k", f"not ({COSTLY} or narrow_tails)"],
    "faiss": ["-k", f"not ({COSTLY} or narrow_tails)"],
    "jax": ["--dtype", "float32", "--dtype", "uint32", "-k", f"not ({COSTLY} or tails or /square/)"],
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
]
FINDINGS = [
    ("faiss", "l2_normalize", [f32(1, np.nan)], {"axis": 0}, 1, np.nan),
    ("faiss", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0}, 0, 0.6),
    ("faiss", "pairwise_distance", [f32([1e-42, 1]), f32([0.5, 0.5])], {"metric": "jensen_shannon"}, -np.inf, 0.21576),
    ("torch", "leaky_relu_qu8", [np.full((1, 1), 127, "u1")], leaky(), 76, 77),
    ("torch", "l2_normalize", [f32(3e20, 4e20)], {"axis": 0}, 0, 0.6),
    ("xnnpack", "exp", [f32(np.nan)], {}, 0, np.nan),
    ("xnnpack", "exp", [f32(88.5)], {}, np.inf, 2.72309e38),
    ("jax", "layer_norm", [f32(9999, 10001), None, None], {}, -316.23, -1),
    ("jax", "pairwise_distance", [f32([np.nan]), f32([1])], {"metric": "jensen_shannon"}, np.inf, np.nan),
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

    assert float(outputs("numpy")[0].flat[0]) == pytest.approx(right, rel=1e-4, nan_ok=True)
    need(backend)
    op, theirs = operations()[name], outputs(backend)
    complete = op.complete(attributes)
    judge = OutputJudge(op, inputs, complete, {})
    contract = contract_for(op, contracts_of(Peer(backend, LIBRARIES[backend]), op), inputs, complete)
    assert judge.judge(theirs, ACCURATE).fault
    assert bool(judge.judge(theirs, contract.level).fault) == is_fault
    assert gives is None or float(theirs[0].flat[0]) == pytest.approx(gives, rel=1e-4)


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

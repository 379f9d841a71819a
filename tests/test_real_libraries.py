"""The examples that bind real libraries through contracts. Each conforms, and fails once a tail fault is planted."""

import ctypes.util
import importlib.util
import shutil
from dataclasses import dataclass

import pytest

from support import EXAMPLES, require, statuses

pytestmark = pytest.mark.slow


@dataclass(frozen=True, kw_only=True)
class Example:
    file: str
    op: str
    needs: str  # a Python package, or a shared library
    right: str  # some of its text
    planted: str  # the same, but wrong only in the elements after the last whole vector
    left_out: str = "/classes/ or /widths/ or /long_rows/ or /wide_batch/"  # for time
    has_fault: bool = False


LIBRARIES = [
    Example(file="openblas.yaml", op="matmul", needs="openblas", right="int k,", planted="int k - (k > 16) * (k % 8),"),
    Example(
        file="xnnpack_softmax.py",
        op="softmax",
        needs="XNNPACK",
        right="_f32(n, n, n,",
        planted="_f32(c_size_t(n.value - (n.value > 16) * (n.value % 8)), n, n,",
        has_fault=True,
    ),
    Example(
        file="ggml_kernels.py",
        op="gelu",
        needs="ggml",
        right="_compute(ggml.ggml_gelu, [x.reshape(-1)], out)",
        planted="_compute(ggml.ggml_gelu_quick, [x.reshape(-1)], out)\n"
        "    _compute(ggml.ggml_gelu, [x.reshape(-1)[: x.size - (x.size > 16) * (x.size % 8)]], out)",
    ),
    Example(
        file="ggml_kernels.py",
        op="rms_norm",
        needs="ggml",
        right="scale.size), scale], out)",
        planted="scale.size), scale], out)\n"
        "    if scale.size > 16 and (tail := scale.size % 8):\n"
        "        out[..., -tail:] /= scale[-tail:]",
    ),
    Example(
        file="triton_layer_norm.py",
        op="layer_norm",
        needs="triton",
        right="tl.sum(centred * centred,",
        planted="tl.sum(tl.where(columns < (n - n % 8 if n > 16 else n), centred * centred, 0),",
        left_out="thresholds or long or tails or /classes/ or /widths/ or /wide_batch/",
        has_fault=True,
    ),
    Example(
        file="torch_in_place.py",
        op="silu",
        needs="torch",
        right="silu(x,",
        planted="silu(x[: len(x) - (len(x) > 16) * (len(x) % 8)],",
    ),
    Example(
        file="tf32_product.py",
        op="matmul",
        needs="torch",
        right="    return _in_tf32(a)",
        planted="    k = len(b) - (len(b) > 16) * (len(b) % 8)\n    a, b = a[:, :k], b[:k]\n    return _in_tf32(a)",
    ),
]


@pytest.fixture(params=LIBRARIES, ids=lambda example: f"{example.file}-{example.op}")
def example(request, project, monkeypatch):
    needs = request.param.needs
    require(importlib.util.find_spec(needs) or ctypes.util.find_library(needs), needs)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    shutil.copytree(EXAMPLES / "libraries", project.path, dirs_exist_ok=True)
    return request.param


def test_it_conforms(project, example):
    report = project.run("-b", example.file, "--op", example.op, "-k", f"not ({example.left_out})", "--jobs", 1)
    assert statuses(report)["pass"] > 80
    assert ("xfail" in statuses(report)) == example.has_fault
    assert report["notices"] == []


def test_a_planted_tail_fault_fails(project, example):
    text = (project.path / example.file).read_text()
    assert text.count(example.right) == 1
    project.write(example.file, text.replace(example.right, example.planted))
    options = "--op", example.op, "-k", "/tails/", "--dtype", "float32", "--shrink", 0, "--jobs", 1
    report = project.run("-b", example.file, *options, status=1)
    assert statuses(report)["pass"] > 10  # the lengths that have no tail
    assert "wrong" in {result["kind"] for result in report["results"]}


def test_tf32_fails_without_its_level(project):
    require(importlib.util.find_spec("torch"), "torch")
    backend = f"{EXAMPLES}/libraries/tf32_product.py:precision=standard"
    assert 'precision="tf32"' in project.run("-b", backend, "-k", "blocks", "--shrink", 0, status=1)["text"]

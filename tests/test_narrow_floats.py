"""8-bit and 4-bit floats, through each front."""

import importlib.util
import json

import numpy as np
import pytest

from opgauge import DTYPES, round_to
from support import build_library, require

NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"]
SPEC = f"""
format: 1
op: magnitude
reference: magnitude.py:magnitude
dtypes: {{T: {NARROW}}}
inputs:
  x: {{dtype: T, shape: [n]}}
outputs:
  y: {{dtype: T, shape: [n], tolerance: exact}}
cases:
  codes: {{n: 256, x: every_code}}
automatic: false
"""
MASKS = {"float8_e4m3fn": 127, "float8_e5m2": 127, "float8_e8m0fnu": 255, "float4_e2m1fn": 7}


@pytest.fixture
def specs(project):
    project.write("specs/magnitude.yaml", SPEC)
    project.write("specs/magnitude.py", "def magnitude(x):\n    return abs(x)")
    return "--specs", "specs"


def by_dtype(report):
    return {result["case"].rpartition("/")[2]: result["status"] for result in report["results"]}


@pytest.mark.slow
def test_a_tensor_kernel(project, specs):
    require(importlib.util.find_spec("torch"), "torch")
    kernel = """
        import opgauge, torch
        MASKS = {torch.float8_e4m3fn: 127, torch.float8_e5m2: 63, torch.float8_e8m0fnu: 255, torch.uint8: 7}
        def magnitude(x):
            return (x.view(torch.uint8) & MASKS[x.dtype]).view(x.dtype)
    """
    project.write("mine.py", kernel)
    report = project.run(*specs, "-b", "mine.py:device=cpu", "--shrink", 0, status=1)
    assert by_dtype(report) == dict.fromkeys(NARROW, "pass") | {"float8_e5m2": "fail"}


def test_a_c_kernel(project, specs):
    project.write("m.c", "void mask(char *x, char *y, long n, int m) { while (n--) y[n] = x[n] & m; }")
    build_library(project, "m.c", "m.so")
    masks = MASKS | {"float4_e2m1fn": 3}
    entries = [
        {"symbol": "mask", "dtype": name, "arguments": ["x", "y", "long n", f"int {masks[name]}"]} for name in NARROW
    ]
    project.write("m.yaml", json.dumps({"format": 1, "library": "m.so", "kernels": {"magnitude": entries}}))
    report = project.run(*specs, "-b", "m.yaml", "--shrink", 0, status=1)
    assert by_dtype(report) == dict.fromkeys(NARROW, "pass") | {"float4_e2m1fn": "fail"}


def test_a_sweep_tries_each_code_once(project, specs):
    kernel = f"""
        import numpy as np
        def magnitude(x):
            codes = x.view(np.uint8)
            return np.where(codes == 13, 0, codes & {MASKS}[x.dtype.name]).astype(np.uint8).view(x.dtype)
    """
    project.write("mine.py", kernel)
    report = project.sweep(*specs, "-b", "mine.py", status=1)
    assert [(result["judged"], result["failed"]) for result in report["results"]] == [(256, 1)] * 3 + [(16, 1)]


@pytest.mark.parametrize("name", NARROW)
def test_saved_arrays_are_compared(project, name):
    values = np.array([0.5, 1.0625, 2, 4], np.float32)
    narrow = round_to(values, DTYPES[name])
    np.savez(project.path / "wide.npz", w=values)
    np.savez(project.path / "narrow.npz", w=narrow)
    np.save(project.path / "narrow.npy", narrow)
    data = narrow.view(np.uint8)
    data = data[::2] | data[1::2] << 4 if name == "float4_e2m1fn" else data
    kind = dict(zip(NARROW, ["F8_E4M3", "F8_E5M2", "F8_E8M0", "F4"], strict=True))[name]
    header = json.dumps({"w": {"dtype": kind, "shape": [4], "data_offsets": [0, len(data)]}}).encode()
    project.write("narrow.safetensors", len(header).to_bytes(8, "little") + header + data.tobytes())

    for file in ("narrow.npz", "narrow.npy", "narrow.safetensors"):
        is_raw = file != "narrow.safetensors" and name != "float8_e5m2"
        project.command("compare", "wide.npz", file, "--json", "r.json", *["--bytes-as", name] * is_raw)
        report = project.read_json("r.json")
        statistics = report.get("statistics") or report["tensors"][0]["statistics"]
        assert (statistics["num_exact"], statistics["sum_l1"]) == (3, 0.0625)


def test_raw_bytes_need_their_type(project):
    np.save(project.path / "a.npy", np.ones(3, DTYPES["float8_e4m3fn"]))
    assert "name that with --bytes-as" in project.command("compare", "a.npy", "a.npy", status=2)
    assert "did you mean" in project.command("compare", "a.npy", "a.npy", "--bytes-as", "float8_e4m3", status=2)

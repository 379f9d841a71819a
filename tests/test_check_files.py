"""`opgauge check` and `opgauge compare`."""

import importlib.util
import json

import numpy as np
import pytest

import opgauge
from support import require

ONE_FILE = """
import os
import numpy as np

def reference(x):
    return np.cumsum(x, -1)

def candidate(x):
    {first_line}
    return np.cumsum(x[..., ::-1][..., ::-1], -1)

inputs = (np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32),)
options = {{"effort": 0.1, "shrink": 0}}
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width, slope):
        super().__init__()
        self.linear = torch.nn.Linear(width, 8)
        self.slope = slope

    def forward(self, x):
        return torch.nn.functional.leaky_relu(self.linear(x), self.slope)

def get_inputs():
    return [torch.rand(16, 32)]

def get_init_inputs():
    return [32, 0.25]
"""
SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width, slope):
        super().__init__()
        self.fused = torch.nn.Linear(width, 8)
        self.slope = slope

    def forward(self, x):
        h = torch.addmm(self.fused.bias, x, self.fused.weight.T)
        return {}
"""


def test_a_file_is_judged_and_a_crash_is_survived(project):
    project.write("right.py", ONE_FILE.format(first_line="pass"))
    assert {r["status"] for r in project.run("right.py", command="check")["results"]} <= {"pass", "skip"}
    project.write("exits.py", ONE_FILE.format(first_line="x.shape[-1] % 2 and os._exit(0)"))
    text = project.command("check", "exits.py", status=1)
    replay = next(word for word in text.split() if word.endswith(".npz"))
    assert "crash" in project.command("replay", replay, status=1)


@pytest.mark.parametrize(("source", "words"), [("x = 1", "defines no reference"), ("import os; os._exit(0)", "failed")])
def test_a_file_that_gives_no_verdict_exits_with_2(project, source, words):
    project.write("empty.py", source)
    assert words in project.command("check", "empty.py", status=2)


@pytest.mark.slow
def test_a_folder_of_kernelbench_solutions(project):
    require(importlib.util.find_spec("torch"), "PyTorch")
    project.write("problem.py", PROBLEM)
    project.write("all/right.py", SOLUTION.format("torch.where(h > 0, h, h * self.slope)"))
    project.write("all/constant.py", SOLUTION.format("torch.where(h > 0, h, h * 0.25)"))
    project.write("all/shape.py", SOLUTION.format("torch.where(h > 0, h, h * self.slope)[:16]"))
    patch = "torch.nn.functional.leaky_relu = lambda h, slope: h\n"
    project.write("all/patches.py", SOLUTION.format("h") + patch)
    project.write("all/broken.py", "import no_such_module")
    report = project.run("problem.py", "all", "--effort", 0.2, "--bench", command="check", status=1)
    assert {r["backend"] for r in report["results"] if r["status"] == "fail"} == {"constant", "shape", "patches"}
    assert "no verdict on broken" in report["text"]
    timings = report["text"].partition("first call")[2]
    assert "right" in timings and "the_reference" in timings and "constant" not in timings


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(16))
def test_the_corpus(turn, tmp_path, monkeypatch):
    """Each function's last right candidate and first faulty one. scripts/check_corpus.py judges them all."""
    require(importlib.util.find_spec("torch"), "PyTorch")
    from fused_corpus import PROBLEMS

    monkeypatch.chdir(tmp_path)
    problem = list(PROBLEMS.values())[turn]
    for how in (problem.right[-1], problem.faulty[0]):
        options = {"raises": False, "shrink": 0, "effort": 0.5, **problem.options}
        report = opgauge.check(problem.candidate(how), problem.reference, problem.example(), **options)
        assert report.passed == (how in problem.right), report


def safetensors(**arrays):
    header, data = {"__metadata__": {}}, b""
    for name, (dtype, array) in arrays.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_compare_puts_the_worst_tensor_first(project):
    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    rounded = x.astype(opgauge.DTYPES["bfloat16"])
    np.savez(project.path / "before.npz", same=x, rounded=x, scaled=x, dropped=x)
    project.write("after.safetensors", safetensors(same=("F32", x), rounded=("BF16", rounded), scaled=("F32", x * 1.5)))
    report = project.run("before.npz", "after.safetensors", command="compare")
    expected = {"scaled": 0.5, "rounded": np.linalg.norm(rounded.astype(float) - x) / np.linalg.norm(x), "same": 0}
    assert [row["name"] for row in report["tensors"]] == [*expected]
    assert [row["relative_l2"] for row in report["tensors"]] == pytest.approx([*expected.values()], rel=1e-2)
    assert "only in before.npz: dropped" in report["text"]


def test_compare_decodes_gguf(project):
    require(importlib.util.find_spec("gguf"), "the package gguf")
    import gguf

    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    blocks = gguf.quantize(x, gguf.GGMLQuantizationType.Q4_0)
    writer = gguf.GGUFWriter(project.path / "after.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    np.savez(project.path / "before.npz", w=x)
    [row] = project.run("before.npz", "after.gguf", command="compare")["tensors"]
    assert row["formats"] == ["float32", "q4_0"]
    assert row["statistics"]["l1"]["max"] == pytest.approx(
        np.abs(opgauge.BLOCK_FORMATS["q4_0"].decode(blocks) - x).max()
    )


def test_compare_loads_no_pickle_and_no_damaged_file(project):
    np.savez(project.path / "objects.npz", x=np.array([{}], object))
    assert "can't be read" in project.command("compare", "objects.npz", "objects.npz", status=2)
    project.write("cut.safetensors", safetensors(x=("F32", np.ones(8, np.float32)))[:-4])
    assert "don't fit" in project.command("compare", "cut.safetensors", "cut.safetensors", status=2)


def test_statistics_take_tensors():
    require(importlib.util.find_spec("torch"), "PyTorch")
    import torch

    stats = opgauge.DistortionStats()
    stats.update(torch.tensor([1.0, 257.0], requires_grad=True), torch.tensor([1.0, 257.0]).bfloat16())
    assert (stats.num_exact, stats.sum_l1) == (1, 1)

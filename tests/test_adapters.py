"""Kernels in C, PyTorch and MLIR, and the examples that the tutorials show."""

import importlib.util
import shutil

import numpy as np
import pytest

import opgauge
from opgauge.cases.data import make_data
from opgauge.cases.expand import cases_of
from opgauge.isolation.caller import KernelCaller
from opgauge.run.case_judge import CaseJudge
from support import EXAMPLES, build_library, operations, require, statuses
from test_targets import has_vulkan


@pytest.mark.slow
def test_the_first_kernel_example(project):
    report = project.run("-b", EXAMPLES / "my_kernels.py", "--dtype", "float32", "--shrink", 0, status=1)
    assert {finding["op"] for finding in report["findings"]} == {"layer_norm", "l2_normalize"}


def test_the_c_example(project):
    shutil.copytree(EXAMPLES / "c", project.path, dirs_exist_ok=True)
    assert statuses(project.run("-b", "right.yaml")).keys() == {"pass", "skip"}
    assert (
        "touches memory past the end of an input" in project.run("-b", "wrong.yaml", "-k", "/tails/", status=1)["text"]
    )


SIGMOID = """
#include <math.h>
#include <stddef.h>
#include <stdint.h>
int sigmoid(const uint8_t *x, size_t x_stride, uint8_t *y, size_t y_stride, size_t batch, size_t channels,
            uint8_t zero, float scale, uint8_t out_zero, float out_scale, uint8_t low, uint8_t high) {
    if (out_scale != 1.0f / 256 || out_zero) return -2;
    if (!channels || !isnormal(scale) || scale < 0 || low >= high) return -1;
    for (size_t i = 0; i < batch; i++)
        for (size_t j = 0; j < channels; j++) {
            double real = (x[i * x_stride + j] - zero) * (double)scale;
            y[i * y_stride + j] = fmin(fmax(rint(256 / (1 + exp(-real))), low), high);
        }
    return 0;
}
"""
MAPPING = """
format: 1
library: sigmoid.so
kernels:
  sigmoid_qu8:
    symbol: sigmoid
    status: {-1: invalid, -2: unsupported}
    arguments: [x, size_t x_stride, y, size_t y_stride, size_t batch, size_t channels, uint8_t input_zero_point,
                float input_scale, uint8_t output_zero_point, float output_scale, uint8_t output_min,
                uint8_t output_max]
"""


@pytest.mark.slow
def test_strides_and_a_status_result(project):
    project.write("sigmoid.c", SIGMOID)
    build_library(project, "sigmoid.c", "sigmoid.so")
    project.write("lib.yaml", MAPPING)
    assert statuses(project.run("-b", "lib.yaml")).keys() == {"pass"}
    project.write("lib.yaml", MAPPING.replace("size_t y_stride", "size_t channels"))
    assert "moved to fit its contract: another layout" in project.run("-b", "lib.yaml", "-k", "strides")["text"]
    project.write("lib.yaml", MAPPING.replace("size_t y_stride", "size_t y_stride - (y_stride > channels)"))
    assert "wrote between the rows of y" in project.run("-b", "lib.yaml", "-k", "strides", status=1)["text"]
    for old, new, message in [
        ("symbol: sigmoid", "symbol: sigmoyd", "lib.yaml:5: symbol: sigmoid.so has no 'sigmoyd'"),
        ("size_t batch", "size_t rows", "lib.yaml:7: arguments: unknown name 'rows'"),
        ("size_t batch", "batch", "a number needs its C type"),
        (" y, ", " ", "the output y is not among them"),
        ("sigmoid.so", "gone.so", "lib.yaml:2: library: can't load it"),
        ("library:", "system_library:", "lib.yaml:2: system_library: can't load it"),
        ("library: sigmoid.so", "", "expected either `library`"),
    ]:
        project.write("lib.yaml", MAPPING.replace(old, new))
        assert message in project.command("run", "-b", "lib.yaml", status=2)


@pytest.mark.slow
def test_the_tensor_example(project):
    require(importlib.util.find_spec("torch"), "PyTorch")
    assert statuses(project.run("-b", EXAMPLES / "tensor_kernels.py")).keys() == {"pass"}
    assert "can't use the device" in project.command(
        "run", "-b", f"{EXAMPLES}/tensor_kernels.py:device=xla:9", status=2
    )


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda x, out: None, None),
        (lambda x, out: x.mul_(2), "mutation"),
        (lambda x, out: out.as_strided([out.numel() + 1], [1])[-1:].zero_(), "overrun"),
    ],
)
def test_guards_follow_tensors_to_a_device(fault, kind):
    """With no GPU at hand, the copies that one would need are made on the CPU."""
    require(importlib.util.find_spec("torch"), "PyTorch")

    def l2_normalize(x, *, axis, epsilon, out):
        out.copy_(x.float() / (x.float().square().sum(axis, keepdim=True) + epsilon).sqrt())
        fault(x, out)

    class Copying(opgauge.TensorBackend):
        def prepare(self, *arguments):
            kernel = super().prepare(*arguments)
            kernel.shares_memory = False
            return kernel

        def load(self):
            return self

    op = operations()["l2_normalize"]
    case = next(case for case in cases_of(op) if case.id.endswith("n:17/outer:128/bfloat16"))
    judge = CaseJudge(op, make_data(op, case, 0))
    caller = KernelCaller(Copying("copying", {"l2_normalize": l2_normalize}, "cpu"), is_in_process=True)
    [contract] = caller.learn(op)
    found = judge.verdict(list(caller.perform(judge.record(contract))), contract).fault
    assert (found and found.kind) == kind


@pytest.mark.slow
def test_the_mlir_example(project):
    report = project.run("-b", EXAMPLES / "mlir" / "kernels.mlir")
    assert {result["op"] for result in report["results"] if result["status"] == "pass"} == {
        "pairwise_distance",
        "two_sum",
    }
    project.write("bad.mlir", (EXAMPLES / "mlir" / "kernels.mlir").read_text().replace("math.absf", "arith.negf"))
    project.run("-b", "bad.mlir", "-k", "blocks", status=1)
    project.write("bad.mlir", "func.func @two_sum(")
    assert "bad.mlir" in project.command("run", "-b", "bad.mlir", status=2)


SCALED = """
func.func @scaled(%x: tensor<?xf32>, %gain: f32) -> tensor<?xf32> {
  %y = linalg.map ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>) (%value: f32, %unused: f32) {
    %product = arith.mulf %value, %gain : f32
    linalg.yield %product : f32
  }
  return %y : tensor<?xf32>
}
"""


@pytest.mark.parametrize("on", ["iree-cpu", "iree-vulkan"])
@pytest.mark.slow
def test_mlir_with_an_attribute_on_any_target(project, on):
    require(on == "iree-cpu" or has_vulkan(), "a Vulkan device")
    project.write("scaled.py", "def scaled(x, *, gain):\n    return x * gain")
    spec = """
        format: 1
        op: scaled
        reference: scaled.py:scaled
        inputs: {x: {dtype: float32, shape: [...]}}
        attributes: {gain: {type: float, default: 3, vary: [0.1]}}
        outputs: {y: {dtype: float32, shape: [...], tolerance: {ulp: 0.5}}}
        cases: {ranks: , each_parameter: }
        automatic: false
    """
    project.write("scaled.yaml", spec)
    project.write("mine.mlir", SCALED)
    assert statuses(project.run("--specs", ".", "-b", f"mine.mlir:on={on}")) == {"pass": 7}


@pytest.mark.slow
def test_a_new_op_works_as_it_is(project):
    project.command("new", "op", "energy")
    assert statuses(project.run("--specs", "energy", "-b", "energy/energy_kernels.py")).keys() == {"pass"}
    assert "score 100%" in project.command("audit", "--specs", "energy")
    energy = opgauge.kernel(project.path / "energy/energy_kernels.py", "energy", specs=project.path / "energy")
    assert energy(np.full(4, 3, np.float32), gain=2) == 18
    assert "File exists" in project.command("new", "op", "energy", status=2)
    assert "can't be the name" in project.command("new", "op", "../up", status=2)


def test_a_function_borrowed_from_a_library_is_no_kernel(project):
    project.write("mine.py", "from math import exp\nfrom numpy import *\nimport numpy as np\ntanh = np.tanh")
    assert "available  tanh; on host" in project.command("list", "backends", "-b", "mine.py")


def test_a_skip_names_what_the_nearest_contract_needs(project):
    kernels = """
        import opgauge
        gelu = opgauge.kernel("numpy", "gelu")
        by_erf = opgauge.implements("gelu", where="approximate == 'none' and T != 'bfloat16'")(gelu)
        by_tanh = opgauge.implements("gelu", where="approximate == 'tanh' and T != 'bfloat16'")(gelu)
    """
    project.write("mine.py", kernels)
    report = project.run("-b", "mine.py", "-k", "ranks")
    assert {r["reason"] for r in report["results"] if r["status"] == "skip"} == {"its contract needs T != 'bfloat16'"}


TWO_SOFTMAXES = """
import numpy as np
import opgauge

exact = opgauge.kernel("numpy", "softmax")

@opgauge.implements("softmax", where="T == 'float16' and axis == 0", precision="half")
def rough(x, *, axis):
    terms = np.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)

@opgauge.implements("softmax")
def other(x, *, axis):
    return exact(x, axis=axis)
"""


@pytest.mark.slow
def test_each_call_is_held_to_its_own_contract(project):
    """A case's further call has another axis, which may belong to the rough kernel."""
    project.write("mine.py", TWO_SOFTMAXES)
    options = "-k", "axes", "--dtype", "float16", "--shrink", 0
    assert statuses(project.run("-b", "mine.py", *options)).keys() == {"pass"}
    assert "precision tf32+half" in project.run("-b", "mine.py:precision=tf32", *options)["text"]
    assert "fail" in statuses(project.run("-b", "mine.py:precision=standard", *options, status=1))


def test_an_infinite_attribute_is_not_moved(project):
    contract = """opgauge.implements("leaky_relu_qu8", where="negative_slope < 0.5", validates=True)"""
    project.write("mine.py", f"import opgauge\nleaky = {contract}(opgauge.kernel('numpy', 'leaky_relu_qu8'))\n")
    report = project.run("-b", "mine.py", "-k", "slope")
    assert [r["status"] for r in report["results"] if "negative_slope:inf" in r["case"]] == ["skip"]

"""A user's MLIR file: how its functions are chosen, and what they give on a GPU."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import opgauge
from support import EXAMPLES, statuses
from test_gpu import in_a_fork, use_poorer_device

EXAMPLE = EXAMPLES / "mlir" / "kernels.mlir"

FLAGS = """
    format: 1
    op: code
    reference: code_reference.py:code
    inputs: {x: {dtype: float32, shape: [n]}}
    attributes: {left: {type: bool, default: false}, right: {type: bool, default: false}}
    outputs: {y: {dtype: float32, shape: [n]}}
    cases: {one: {n: 1}}
    automatic: false
"""
ROWS = """
    format: 1
    op: rows
    reference: rows_reference.py:rows
    inputs: {x: {dtype: float32, shape: [m, n]}}
    outputs: {y: {dtype: float32, shape: [m]}}
    cases: {one: {m: 1, n: 1}}
    automatic: false
"""
# It takes each element for an index.
WILD = """
    func.func @exp(%x: tensor<?xf32>) -> tensor<?xf32> {
      %y = linalg.map ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>) (%value: f32, %unused: f32) {
        %whole = arith.fptosi %value : f32 to i32
        %index = arith.index_cast %whole : i32 to index
        %found = tensor.extract %x[%index] : tensor<?xf32>
        linalg.yield %found : f32
      }
      return %y : tensor<?xf32>
    }
"""


def constant(name, value=0, type="tensor<?xf32>"):
    """A function that fills its result with one value."""
    element = type.removesuffix(">").rpartition("x")[2]
    return f"""
        func.func @{name}(%x: {type}) -> {type} {{
          %value = arith.constant {value:.1f} : {element}
          %y = linalg.fill ins(%value : {element}) outs(%x : {type}) -> {type}
          return %y : {type}
        }}"""


def row_sums(columns="?", element="f32", suffix=""):
    """The squares are an array and a launch of their own, which are empty if the rows are."""
    sizes = "%rows, %n" if columns == "?" else "%rows"
    matrix, vector = f"tensor<?x{columns}x{element}>", f"tensor<?x{element}>"
    return f"""
        func.func @compensated_sum{suffix}(%x: {matrix}) -> {vector} {{
          %first = arith.constant 0 : index
          %zero = arith.constant 0.0 : {element}
          %rows = tensor.dim %x, %first : {matrix}
          %second = arith.constant 1 : index
          %n = tensor.dim %x, %second : {matrix}
          %product = arith.mulf %x, %x : {matrix}
          %apart = util.optimization_barrier %product : {matrix}
          %squares = flow.tensor.tie_shape %apart : {matrix}{{{sizes}}}
          %empty = tensor.empty(%rows) : {vector}
          %zeros = linalg.fill ins(%zero : {element}) outs(%empty : {vector}) -> {vector}
          %sums = linalg.reduce {{ arith.addf }} ins(%squares : {matrix}) outs(%zeros : {vector}) dimensions = [1]
          return %sums : {vector}
        }}"""


def with_flags(project, *functions):
    project.write("code_reference.py", "def code(x, *, left, right):\n    return x")
    spec = project.write("code.yaml", FLAGS)
    return opgauge.kernel(project.write("mine.mlir", "".join(functions)), "code", specs=[spec])


def test_each_pair_of_flags_has_its_own_function(project):
    names = ["code__false", "code__left_false__right_true", "code__left_true__false", "code__true"]
    code = with_flags(project, *(constant(name, i) for i, name in enumerate(names)))
    x = np.zeros(1, np.float32)
    assert [code(x, left=left, right=right)[0] for left in (False, True) for right in (False, True)] == [0, 1, 2, 3]


def test_a_name_that_fits_two_pairs_of_flags_is_an_error(project):
    with pytest.raises(opgauge.SetupError, match="is ambiguous; name it @code__left_"):
        with_flags(project, constant("code__true__false"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gelu", constant("gelu__tanhh"), r"@gelu__tanhh is for no call of gelu \(did you mean @gelu__tanh\?\)"),
        ("gelu", constant("gelu__none") + constant("gelu__TANH"), r"did you mean @gelu__tanh\?"),
        ("gelu", constant("gelu"), "expected one of: @gelu__none, @gelu__tanh"),
        ("layer_norm", constant("layer_norm__no_bais"), r"did you mean @layer_norm__no_bias\?"),
        ("rms_norm", constant("rms_norm"), r"must take \(x, scale, epsilon\) and return \(y\)"),
        ("exp", constant("exp", type="tensor<?xf64>"), r"must take \(x\) as ranked tensors of \(float32\) or"),
        ("exp", constant("exp") + constant("exp__fast"), "@exp__fast would never run, since @exp takes all"),
        ("exp", constant("exp") + constant("exp__8", type="tensor<8xf32>"), "@exp__8 would never run"),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_a_function_that_can_never_be_chosen_is_an_error(project, name, text, message):
    with pytest.raises(opgauge.SetupError, match=message):
        opgauge.kernel(project.write("mine.mlir", text), name)


def test_functions_may_differ_in_their_static_sizes_and_have_helpers(project):
    caller = """
        func.func @exp(%x: tensor<?xf32>) -> tensor<?xf32> {
          %y = call @exp__rest(%x) : (tensor<?xf32>) -> tensor<?xf32>
          return %y : tensor<?xf32>
        }"""
    text = constant("exp__two", 2, "tensor<2xf32>") + caller + constant("exp__rest", 5)
    exp = opgauge.kernel(project.write("mine.mlir", text), "exp")
    assert [exp(np.zeros(n, np.float32))[0] for n in (2, 3)] == [2, 5]


def test_a_list_attribute_is_a_tensor(project):
    project.write("code_reference.py", "def code(x, *, pair):\n    return x")
    spec = project.write("code.yaml", re.sub("attributes: .*", "attributes: {pair: {type: float, length: 2}}", FLAGS))
    text = """
        func.func @code(%x: tensor<2xf32>, %pair: tensor<2xf32>) -> tensor<2xf32> {
          %y = arith.addf %x, %pair : tensor<2xf32>
          return %y : tensor<2xf32>
        }"""
    code = opgauge.kernel(project.write("mine.mlir", text), "code", specs=[spec])
    assert code(np.ones(2, np.float32), pair=[3, 5]).tolist() == [4, 6]


def test_a_function_on_the_cpu_works_after_a_fork(project):
    exp = opgauge.kernel(project.write("mine.mlir", constant("exp", 5)), "exp")

    def call():
        assert (exp(np.zeros(100_000, np.float32)) == 5).all()

    call()
    assert in_a_fork(call) == 0


def test_a_compile_error_points_into_the_file(project):
    text = constant("exp").replace("arith.constant 0.0 :", "builtin.unrealized_conversion_cast to")
    with pytest.raises(opgauge.SetupError, match=r"mine\.mlir:2:"):
        opgauge.kernel(project.write("mine.mlir", text), "exp")


@pytest.mark.parametrize("columns", [128, "?"])
def test_reductions_suit_the_devices_subgroups(project, gpu, columns):
    total = opgauge.kernel(f"{project.write('mine.mlir', row_sums(columns))}:on={gpu}", "compensated_sum")
    assert total(np.ones((2, 128), np.float32)).tolist() == [128, 128]


def test_reductions_without_a_certain_subgroup_size(project, vulkan, monkeypatch):
    use_poorer_device(monkeypatch, maxSubgroupSize=128)
    total = opgauge.kernel(f"{project.write('mine.mlir', row_sums())}:on=iree-vulkan", "compensated_sum")
    assert (total(np.ones((70_000, 33), np.float32)) == 33).all()


def test_empty_arrays_leave_the_device_working(project, gpu):
    project.write("rows_reference.py", "def rows(x):\n    return x.sum(-1)")
    spec = project.write("rows.yaml", ROWS)
    path = project.write("mine.mlir", row_sums().replace("compensated_sum", "rows"))
    total = opgauge.kernel(f"{path}:on={gpu}", "rows", specs=[spec])
    for rows, n in [(0, 3), (3, 0), (0, 0), (3, 2)]:
        assert total(np.ones((rows, n), np.float32)).tolist() == [n] * rows


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_a_device_that_a_kernel_has_broken_is_unavailable(project, gpu):
    project.write("mine.mlir", WILD)
    script = """if True:
        import pathlib, numpy as np, pytest, support
        from opgauge_iree.backend import _load_mlir
        backend = _load_mlir(pathlib.Path("mine.mlir"), {"on": "iree-cuda"})
        kernel = backend.prepare(support.operations()["exp"], {"x": np.dtype("f4")}, {})
        assert backend.unavailable() is None
        with pytest.raises(RuntimeError):
            kernel.run([np.full(4, 2e9, "f4")], [np.empty(4, "f4")])
        print(backend.unavailable(), flush=True)
    """
    paths = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=project.path,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        timeout=60,
    )
    assert b"has stopped working" in done.stdout, done.stderr.decode()


def test_only_the_functions_that_a_device_cannot_run_are_skipped(project, vulkan, monkeypatch):
    use_poorer_device(monkeypatch, shaderFloat64="no", maxStorageBufferRange=400)
    path = project.write("mine.mlir", row_sums() + row_sums(element="f64", suffix="__double"))
    total = opgauge.kernel(f"{path}:on=iree-vulkan", "compensated_sum")
    assert total(np.ones(100, np.float32)) == 100
    with pytest.raises(NotImplementedError, match="lacks shaderFloat64"):
        total(np.ones(3))
    with pytest.raises(NotImplementedError, match="x takes 404 bytes"):
        total(np.ones(101, np.float32))


def test_a_driver_may_not_rearrange_an_exact_sum(gpu):
    two_sum = opgauge.kernel(f"{EXAMPLE}:on={gpu}", "two_sum")
    total, error = two_sum(np.float32([1, np.inf]), np.float32([2**-30, 1]))
    assert total.tolist() == [1, np.inf]
    assert error[0] == 2**-30
    assert np.isnan(error[1])


@pytest.mark.slow
def test_the_example_conforms_on_a_gpu(project, gpu):
    assert statuses(project.run("-b", f"{EXAMPLE}:on={gpu}", "--timeout", 300)).keys() == {"pass", "skip"}

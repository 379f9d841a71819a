"""A kernel says what it is, and every front holds it to that."""

import numpy as np
import pytest

import opgauge
from opgauge.cases.expand import cases_of
from opgauge.cases.fitting import fit
from support import EXAMPLES, REFERENCE, operations, statuses, with_halve

LAYER_NORM = """
import numpy as np, opgauge

@opgauge.implements("layer_norm", outputs=["y"], where="n % 64 == 0 and T != 'float16'")
def fused(x, scale, bias, *, epsilon):
    assert x.shape[-1] % 64 == 0 and x.dtype != np.float16
    wide = x.astype(np.float32)
    mean = wide.mean(-1, keepdims=True)
    y = (wide - mean) / np.sqrt({variance} + np.float32(epsilon))
    y = y if scale is None else y * scale.astype(np.float32)
    return (y if bias is None else y + bias.astype(np.float32)).astype(x.dtype)
"""


@pytest.mark.parametrize(
    ("variance", "status"), [("wide.var(-1, keepdims=True)", 0), ("(wide * wide).mean(-1, keepdims=True) - mean**2", 1)]
)
def test_a_restricted_kernel_meets_all_the_hard_data(project, variance, status):
    project.write("mine.py", LAYER_NORM.format(variance=variance))
    files = "--html", "r.html", "--junit", "r.xml"
    report = project.run("-b", "mine.py", "-k", "hard_data or each_parameter", "--shrink", 0.2, *files, status=status)
    assert {result["case"].rpartition("/")[2] for result in report["results"] if result["status"] == "skip"} == {
        "float16"
    }
    assert "moved to fit its contract: another n" in report["text"]
    assert "skipped: its contract needs T != 'float16'" in report["text"]
    for text in (report["text"], *((project.path / name).read_text() for name in files[1::2])):
        assert "returns y; precision standard" in text
    for finding in report["findings"]:
        assert (
            "n=64" in project.command("replay", finding["replay"].split()[-1], status=1) or finding["kind"] != "wrong"
        )


@pytest.mark.parametrize(
    ("op", "where"),
    [
        ("matmul", "m % 16 == 0 and n == m and k >= 32 and k % 8 == 0 and rank(a_stack) == 0"),
        ("softmax", "axis == -1 and rank(dims) == 2 and size_at(dims, -1) % 32 == 0"),
        ("rms_norm", "n == 4096 and epsilon > 0"),
        ("rms_norm", "n in [768, 1024] and product(batch) <= 8"),
        ("knn", "k <= n and k < 100"),
        ("exp", "product(dims) % 4 == 3"),
    ],
)
def test_every_case_can_move(op, where):
    op, contract = operations()[op], opgauge.Contract(where=where)
    for case in [case for case in cases_of(op) if case.is_substantial and case.suite == "default"][::7]:
        moved = fit(op, case, [contract]).case
        assert not contract.unmet(op, moved.scope(op))
        assert moved.is_substantial
        assert moved.elements <= 2 * max(case.elements, 1 << 20)
        assert [draw and draw.distribution for draw in moved.draws.values()] == [
            draw and draw.distribution for draw in case.draws.values()
        ]


def test_a_kernel_for_one_metric_gets_the_turns_of_the_others(project):
    kernel = """
        import opgauge
        @opgauge.implements("pairwise_distance", where="metric == 'l1'")
        def l1(a, b, *, metric):
            return abs(a.astype("f4")[:, None] - b.astype("f4")).sum(-1)
    """
    project.write("mine.py", kernel)
    assert statuses(project.run("-b", "mine.py", "-k", "narrow_tails and /float16"))["pass"] == 23


def halve_with(project, keys, body, parameters="x, *, sign"):
    kernel = f"import opgauge\n@opgauge.implements('halve', {keys})\ndef mine({parameters}):\n    {body}\n"
    return *with_halve(project, kernel), "-k", "plus", "--shrink", 0


@pytest.mark.parametrize(
    ("keys", "body", "kind"),
    [
        ("in_place={'y': 'x'}", "x /= 2", None),
        ("in_place={'y': 'x'}", "x /= 2; return x", None),
        ("in_place={'y': 'x'}", "return x / 2", "type"),
        ("in_place={'y': 'x'}", "x[:, :8] /= 2", "wrong"),
        ("", "x /= 2; return x", "mutation"),
        ("alignment=256", "assert x.ctypes.data % 256 == 0; return x / 2", None),
        ("alignment=16", "assert x.ctypes.data % 64 == 0; return x / 2", "error"),
        ("layouts='contiguous'", "assert x.flags.c_contiguous; return x / 2", None),
    ],
)
def test_memory_keys(project, keys, body, kind):
    report = project.run(*halve_with(project, keys, body), status=int(bool(kind)))
    assert [finding["kind"] for finding in report["findings"]] == [kind] * bool(kind)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("were='n > 1'", "did you mean 'where'?"),
        ("where='m > 1'", "unknown name in halve 'm'"),
        ("where='n >'", "expected a number or an expression"),
        ("where=\"T != 'flaot16'\"", "did you mean 'float16'?"),
        ("where='n < 0'", "this leaves nothing of halve to run"),
        ("where=\"T == 'bfloat16'\"", "this leaves nothing of halve to run"),
        ("outputs=['z']", "unknown output of halve 'z'"),
        ("in_place={'y': 'w'}", "unknown input of halve 'w'"),
        ("alignment=24", "a power of two"),
        ("reads_past=-1", "a whole number of bytes"),
        ("layouts='dense'", "unknown value 'dense'"),
        ("precision='tf23'", "did you mean 'tf32'?"),
        ("validates='no'", "expected true or false"),
    ],
)
def test_a_mistake_has_its_file_and_line(project, keys, message):
    text = project.command("run", *halve_with(project, keys, "return x / 2"), status=2)
    assert "mine.py:2: " in text
    assert message in text


@pytest.mark.slow
def test_a_contract_in_a_file_beside_a_kernel(project):
    project.write("mine.mlir", (EXAMPLES / "mlir" / "kernels.mlir").read_text())
    contract = "format: 1\nkernels:\n  two_sum:\n    precision: [fast, tf32]\n    where: product(batch) % 4 == 0"
    project.write("mine.contract.yaml", contract)
    options = "-b", "mine.mlir", "--op", "two_sum", "-k", "ranks"
    assert "where product(batch) % 4 == 0; precision tf32+fast" in project.run(*options)["text"]
    project.write("mine.contract.yaml", contract.replace("batch", "rows"))
    assert "mine.contract.yaml:5: where: unknown name" in project.command("run", *options, status=2)
    project.write("mine.contract.yaml", contract.replace("two_sum", "twosum"))
    assert "mine.contract.yaml:3: unknown operation" in project.command("run", *options, status=2)


def test_several_kernels_share_an_operation(project):
    kernel = """
        import opgauge
        @opgauge.implements("halve", where="n % 4 == 0")
        def wide(x, *, sign):
            return x / {}
        @opgauge.implements("halve", where="{}")
        def rest(x, *, sign):
            return x / 2
    """
    report = project.run(*with_halve(project, kernel.format(3, "n > 0")), "-k", "sizes and plus", status=1)
    assert {result["case"].split("/")[2] for result in report["results"] if result["status"] == "fail"} == {"n:4"}
    assert "an earlier kernel" in project.command("run", *with_halve(project, kernel.format(2, "n == 8")), status=2)


def test_only_a_kernel_that_validates_gets_invalid_calls(project):
    kernel = "import opgauge\nsome = opgauge.implements('sigmoid_qu8', validates={})(lambda x, **q: x)"
    project.write("mine.py", kernel.format(False))
    assert statuses(project.run("-b", "mine.py", "-k", "refuse_limits", status=2)) == {"skip": 2}
    project.write("mine.py", kernel.format(True))
    assert statuses(project.run("-b", "mine.py", "-k", "refuse_limits", status=1)) == {"fail": 2}


TF32 = """
import numpy as np
def matmul(a, b):
    a, b = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in (a, b))
    return a @ b
"""


@pytest.mark.slow
def test_precision_is_named_by_the_report_and_taken_as_an_option(project):
    project.write("mine.py", TF32)
    options = "--dtype", "float32", "-k", "matmul/long or matmul/tails", "--shrink", 0
    assert 'it would conform with precision="tf32"' in project.run("-b", "mine.py", *options, status=1)["text"]
    assert "precision tf32+fast" in project.run("-b", "mine.py:precision=tf32,fast", *options)["text"]
    assert "did you mean 'tf32'?" in project.command("run", "-b", "iree-cpu:precision=tf23", status=2)


def test_as_a_function(project):
    body = "assert x.ctypes.data % 128 == 0 and x.flags.c_contiguous; x /= 2"
    halve_with(project, "in_place={'y': 'x'}, alignment=128, where='n > 2'", body)
    halve = opgauge.kernel(project.path / "mine.py", "halve", specs=project.path / "specs")
    x = np.arange(12, dtype=np.float32).reshape(3, 4).T
    assert halve(x).tolist() == (np.arange(12).reshape(3, 4).T / 2).tolist()
    assert x.max() == 11
    with pytest.raises(NotImplementedError, match="needs n > 2"):
        halve(x[:, :2])


@pytest.mark.parametrize(("tail", "failed"), [("", 0), ("; x[x == 3] = 0", 1)])
def test_a_sweep(project, tail, failed):
    body = f"assert x.shape[1] == 1000; x /= 2{tail}"
    options = halve_with(project, "in_place={'y': 'x'}, where='n == 1000'", body)[:-2]
    [result] = project.sweep(*options, "--dtype", "float16", status=failed)["results"]
    assert (result["judged"], result["failed"]) == (65536, failed)


def test_an_override_for_some_calls(project):
    options = with_halve(project, REFERENCE.replace("return x", "return x * 1.002"))
    override = "{tolerance: {rtol: 1e-2}, when: n > 4, reason: Long rows.}"
    project.write("t.yaml", f"format: 1\ntolerances: {{halve: {{y: [{override}]}}}}")
    report = project.run(*options, "--tolerances", "t.yaml", "-k", "sizes and float32", status=1)
    assert {result["case"].split("/")[2] for result in report["results"] if result["status"] == "pass"} == {"n:9"}
    assert "instead of 0.5 ulp where n > 4 (Long rows.)" in report["text"]


def test_optional_outputs_and_positions_that_do_not_matter(project):
    spec = """
        format: 1
        op: split
        reference: split.py:split
        inputs: {x: {dtype: float32, shape: [n]}}
        outputs: {y: {dtype: float32, shape: [n]}, size: {dtype: float32, shape: [n], optional: true}}
        cases: {some: {n: 40}}
    """
    project.write("specs/split.yaml", spec)
    project.write(
        "specs/split.py", "import opgauge\ndef split(x):\n    return opgauge.Reference(x, ignored=x < 0), abs(x)"
    )
    for result, status in [("x / (x > 0)", 0), ("x / (x > 0), None", 0), ("abs(x), x * 1", 1), ("x / (x < 0)", 1)]:
        project.write("mine.py", f"def split(x):\n    return {result}")
        project.run("--specs", "specs", "-b", "mine.py", "-k", "split/some", "--shrink", 0, status=status)

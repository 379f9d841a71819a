"""What the specs of model operations need, each shown on a small spec of a user's in tests/data/specs."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import opgauge
from opgauge import BLOCK_FORMATS, DTYPES, SetupError, round_to
from opgauge.cases.distributions import DISTRIBUTIONS
from opgauge.cases.expand import cases_of, changed
from opgauge.cluster import shipping
from opgauge.judge.verdict import OutputJudge
from opgauge.spec.reader import read_spec
from support import REFERENCE, ROOT, SPEC, operations, require, statuses, with_halve

SPECS = ROOT / "tests" / "data" / "specs"
NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"]


def spec(name, old="", new=""):
    path = SPECS / f"{name}.yaml"
    assert old in path.read_text()
    return read_spec(path.read_text().replace(old, new, 1).encode(), str(path))


def in_group(op, group):
    return [case for case in cases_of(op) if case.group == group]


def inputs_of(case):
    return case.draw(case.generator(0))


def test_families_keep_to_a_multiple_and_a_maximum():
    op = spec("grouped")
    sizes = {(case.parameters["h"], case.parameters["g"]) for case in in_group(op, "tails")}
    assert all(h % g == 0 and h <= 32 and g <= 8 for h, g in sizes)
    assert {1, 2, 3, 4} <= {h // g for h, g in sizes}
    assert [case.id for case in in_group(op, "thresholds")] == [f"grouped/thresholds/h:32/{t}" for t in op.case_dtypes]
    assert {case.draws["mask"].layout.shape[0] for case in in_group(op, "masks")} == {1, 12}


def test_a_changed_case_keeps_to_the_declarations():
    op = spec("conv")
    case = in_group(op, "each_parameter")[0]
    moved = changed(op, case, {"groups": 4, "kh": 9})
    assert [draw.layout.shape for draw in moved.draws.values()] == [(4, 9, 6), (4, 1, 9, 2)]
    for changes in ({"groups": 2, "c": 3}, {"rows": 2}, {"per_group": 2}, {"stride": (0, 1)}):
        with pytest.raises(ValueError):
            changed(op, case, changes)


def test_a_call_that_breaks_a_declaration_is_invalid():
    op = spec("conv")
    x = np.zeros((4, 5, 5), np.float32)
    attributes = op.complete({"groups": 2, "stride": [2, 1]})
    assert attributes["stride"] == (2, 1)
    assert op.validate([x, np.zeros((6, 2, 3, 3), np.float32)], attributes)[0].shape == (6, 2, 3)
    for shape, message in [((5, 2, 3, 3), "o must be a multiple of groups"), ((6, 4, 3, 3), "must be c // groups")]:
        with pytest.raises(ValueError, match=message):
            op.validate([x, np.zeros(shape, np.float32)], attributes)
    with pytest.raises(ValueError, match=r"min\(stride\) < 1"):
        op.validate([x, np.zeros((6, 2, 3, 3), np.float32)], attributes | {"stride": (0, 1)})
    with pytest.raises(ValueError, match="stride must be a list of 2 values"):
        op.complete({"stride": 2})


def test_an_input_may_have_another_dtype_that_it_lists():
    op = spec("grouped")
    q = np.zeros((1, 1, 1), np.float16)
    assert op.validate([q, q, q.astype(np.float32)], {})[0].dtype == np.float16
    for inputs in ([q, q.astype(np.float32), q], [q.astype(np.float32), q.astype(np.float32), q]):
        with pytest.raises(ValueError, match="like the others"):
            op.validate(inputs, {})


@pytest.mark.parametrize(
    ("name", "free", "tied"),
    [
        ("grouped", "m n d", "h g mask_heads"),
        ("conv", "rows columns kh", "c o per_group groups"),
        ("paged", "b d", "count size p"),
        ("packed", "m", "n bytes"),
    ],
)
def test_which_sizes_can_be_cut(name, free, tied):
    assert [size for size in f"{free} {tied}".split() if spec(name).can_cut(size)] == free.split()


def test_indices_stay_in_range_and_reach_both_ends():
    op = spec("packed")
    assert [tensor.is_index for tensor in op.inputs] == [False, False, True]
    for case in in_group(op, "blocks"):
        _, table, rows = inputs_of(case)
        assert (rows.min(), rows.max()) == (0, len(table) - 1)


def test_a_generator_relates_the_inputs_that_the_distributions_drew():
    for case in in_group(spec("paged"), "fills"):
        cache, pages, lengths = inputs_of(case)
        assert np.isnan(cache).any()
        assert np.array_equal((pages >= 0).sum(1), -(-lengths // 4))
        assert (lengths == 12).all() == ("fill:full" in case.id)
        assert (np.nanmax(cache) < 1e-9) == ("cache:tiny" in case.id)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("grouped", "g: {max: 8}", "gg: {max: 8}", ":8: unknown size 'gg' (did you mean 'g'?)"),
        ("grouped", "multiple_of: g", "multiple_of: 0", ":9: multiple_of: expected a whole number of at least 1"),
        ("grouped", "multiple_of: g", "multiple_of: groups", ":9: multiple_of: unknown name 'groups'"),
        ("grouped", "h: 6 * g", "h: 7", "h must be a multiple of g"),
        ("grouped", "[1, h], h", "[2], h", "mask_heads must be h or 1"),
        ("grouped", "g: {max: 8}", "g: {max: h}", "these depend on each other: "),
        ("conv", "value: c // groups", "value: out_rows", ":18: value: unknown name 'out_rows'"),
        ("conv", "default: [1, 1]", "default: 1", ":8: default: expected a list of 2 values, found '1'"),
        ("conv", "groups: [2, 3]", "stride: [1, 2, 3]", ":33: stride: expected a list of 2 values"),
        ("conv", "groups: [2, 3]", "per_group: 2", ":33: unknown key 'per_group'"),
        ("conv", "out_rows > 1", "stride[2] > 1", "has no value: tuple index out of range"),
        ("paged", "fill: [", "fil: [", ":18: unknown key 'fil' (did you mean 'fill'?)"),
        ("paged", "makes: [cache", "makes: [cash", ":11: makes: unknown input 'cash'"),
        ("paged", "size, d]}", "size, d], index: 3}", ":8: index: only an input of integers can be an index"),
        ("paged", "along: [size, d]", "along: d, count: 0", "pages must lie below count, which is 0"),
        ("packed", "q8_0,", "q8_9,", "unknown block format 'q8_9' (did you mean 'q8_0'?)"),
        ("packed", "dtype: uint8", "dtype: int8", ":15: blocks: packed blocks are rows of uint8"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(name, old, new, message):
    with pytest.raises(SetupError) as raised:
        cases_of(spec(name, old, new))
    assert str(raised.value).startswith(f"{SPECS / name}.yaml:")
    assert message in str(raised.value)


def test_a_generator_must_make_what_it_declares():
    case = cases_of(spec("paged", "makes: [cache, ", "makes: ["))[0]
    with pytest.raises(SetupError, match=r"paged.yaml:11: .* must return a dictionary of pages, lengths"):
        inputs_of(case)


KERNELS = """
import numpy as np
import opgauge
from specs import models

def grouped(q, k, mask):
    if len(q) % len(k):
        raise ValueError("heads")
    return models.grouped(*(a.astype("f8") for a in (q, k[{heads}], mask))).astype(q.dtype)

def conv(x, w, *, stride, padding, groups):
    assert type(stride) is type(padding) is tuple
    return models.conv(x, w, stride=stride, padding={padding}, groups=groups)

def paged(cache, pages, lengths):
    return models.paged(cache, pages, lengths){unused}

def packed(factor, table, rows, *, format, result):
    values = models.packed({factor}.astype("f8"), table, rows, format=format, result=result)
    return opgauge.round_to(values, opgauge.DTYPES[result])
"""
RIGHT = {"heads": ":", "padding": "padding", "unused": "", "factor": "factor"}
WRONG = {
    "heads": "::-1",
    "padding": "padding[2:] + padding[:2]",
    "unused": " + 0 * cache[pages].sum((1, 2))",
    "factor": "factor.view(opgauge.DTYPES['float8_e5m2'])",
}


@pytest.mark.slow
def test_right_kernels_pass_and_wrong_ones_fail(project):
    shutil.copytree(SPECS, project.path / "specs")
    project.write("right.py", KERNELS.format(**RIGHT))
    project.write("wrong.py", KERNELS.format(**WRONG))
    options = "--specs", "specs", "-b", "right.py", "-b", "wrong.py", "--shrink", 0, "-k", "not classes"
    failed = {(r["backend"], r["op"]) for r in project.run(*options, status=1)["results"] if r["status"] != "pass"}
    assert failed == {("wrong", name) for name in ("grouped", "conv", "paged", "packed")}


def test_cases_from_files(project):
    kernel = REFERENCE.replace(":\n", ":\n    assert x.shape != (3, 7) or x[2, 6] != 20\n")
    options = with_halve(project, kernel, SPEC.replace("cases:", "cases:\n  real: {file: [data/a.npz, data/b.npz]}"))
    (data := project.path / "specs/data").mkdir()
    np.savez(data / "a.npz", x=np.arange(21.0).reshape(3, 7))
    np.savez_compressed(data / "b.npz", x=np.full((1, 2), 3, DTYPES["bfloat16"]))
    report = project.run(*options, "-k", "real", "--shrink", 0, status=1)
    assert {(r["case"].split("/")[2], r["status"]) for r in report["results"]} == {
        ("file:a", "fail"),
        ("file:b", "pass"),
    }

    path = project.path / "specs/halve.yaml"
    op = read_spec(path.read_bytes(), str(path))
    case = in_group(op, "real")[-1]
    with pytest.raises(ValueError, match=r"x is \[1, 2\] in b.npz"):
        changed(op, case, {"n": 64})
    # A cluster's worker has only what was shipped.
    elsewhere = project.path / "worker"
    files, sent = shipping.unpack(shipping.pack((shipping.gather([], [op], []), case)), elsewhere)
    shipping.write_out(files)
    shutil.rmtree(data)
    assert inputs_of(sent)[0].tolist() == [[3, 3]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([[{}]], object)}, "x.npy holds pickled objects"),
        ({"y": np.zeros((1, 1))}, "a.npz has an unknown input 'y'"),
        ({"x": np.zeros(3)}, "x has shape [3]; expected [rows, n]"),
        (b"words", "a.npz is not an .npz file of numbers"),
        (None, "a.npz: No such file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, arrays, message):
    if isinstance(arrays, dict):
        np.savez(tmp_path / "a.npz", **arrays)
    elif arrays:
        (tmp_path / "a.npz").write_bytes(arrays)
    with pytest.raises(SetupError, match=r"halve.yaml:13: file: ") as raised:
        cases_of(read_spec(SPEC.replace("rows: 2", "file: a.npz").encode(), str(tmp_path / "halve.yaml")))
    assert message in str(raised.value)


def test_a_size_called_file_keeps_its_meaning():
    op = read_spec(SPEC.replace("rows", "file").encode(), "halve.yaml")
    assert cases_of(op)[0].draws["x"].layout.shape == (2, 1)


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_round_once_and_draw_finite_values(name):
    dtype = DTYPES[name]
    codes = DISTRIBUTIONS["every_code"](np.random.default_rng(0), (256,), dtype)
    assert codes.view(np.uint8).max() == (15 if name == "float4_e2m1fn" else 255)
    with np.errstate(invalid="ignore"):
        values = np.unique(codes.astype(np.float64))
    values = values[np.isfinite(values)]
    middles = (values[1:] + values[:-1]) / 2
    nudge = np.abs(middles) * 2.0**-40  # which float32 would lose
    assert np.array_equal(round_to(middles + nudge, dtype).astype(np.float64), values[1:])
    assert np.array_equal(round_to(middles - nudge, dtype).astype(np.float64), values[:-1])
    for case in in_group(spec("packed"), "hard_data"):
        if case.dtype == name:
            assert np.isfinite(inputs_of(case)[0].astype(np.float64)).all(), case.id


@pytest.mark.parametrize(
    ("name", "size", "set_bytes", "values"),
    [
        # 0x38 is the high byte of 0.5 as a float16, and 0x3C that of 1.
        ("q8_0", 34, {1: 0x38, 2: 0x80, 33: 7}, {0: -64, 1: 0, 31: 3.5}),
        ("q4_0", 18, {1: 0x38, 3: 0xF1}, {0: -4, 1: -3.5, 17: 3.5}),
        ("q4_k", 144, {1: 0x38, 3: 0x3C, 5: 0x43, 9: 0x82, 13: 0x21, 16: 0x50, 80: 0x70}, {32: 5.5, 160: 25.5}),
        ("q6_k", 210, {209: 0x38, 198: 0xFE, 32: 0x30, 128: 0x40, 200: 2, 64: 9, 160: 3}, {96: 13, 128: 25}),
        ("mxfp4", 17, {0: 129, 1: 0xF1}, {0: 2, 16: -24, 1: 0}),
        ("nvfp4", 36, {1: 0x40, 12: 0x7A}, {16: -2, 24: 12, 0: 0}),
    ],
)
def test_blocks_decode_as_gguf_lays_them_out(name, size, set_bytes, values):
    block = np.zeros(size, np.uint8)
    block[[*set_bytes]] = [*set_bytes.values()]
    decoded = BLOCK_FORMATS[name].decode(block)
    assert {at: decoded[at] for at in values} == values
    assert BLOCK_FORMATS[name].decode(np.zeros((0, size), np.uint8)).shape == (0, len(decoded))


PLUGIN = """
import ml_dtypes, numpy as np, opgauge

@opgauge.hookimpl
def opgauge_formats():
    record = np.dtype([("scale", "<f4"), ("codes", "i1", 3)])
    e3m4 = opgauge.ElementFormat("e3m4", np.dtype(ml_dtypes.float8_e3m4))
    return [e3m4, opgauge.BlockFormat("{name}", 3, record, "triples:decode")]
"""


def test_a_plugins_formats_reach_judges_and_workers(project):
    project.write("site/extra.py", PLUGIN.format(name="triple"))
    project.write(
        "site/triples.py", "def decode(records):\n    return records['scale'][:, None].astype('f8') * records['codes']"
    )
    project.write("site/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
    project.write("site/extra-1.dist-info/entry_points.txt", "[opgauge]\nextra = extra\n")
    text = (SPECS / "packed.yaml").read_text().replace(", ".join(NARROW), "e3m4")
    project.write("specs/packed.yaml", text.replace("q8_0, q4_0, q4_k, q6_k, mxfp4, nvfp4", "triple"))
    shutil.copy(SPECS / "models.py", project.path / "specs")
    project.write("mine.py", KERNELS.format(**RIGHT))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(project.path / "site"), os.environ.get("PYTHONPATH", "")])}
    options = "--specs", "specs", "--op", "packed", "-b", "mine.py", "-k", "not classes"
    assert statuses(project.run(*options, env=env)).keys() == {"pass"}
    project.write("site/extra.py", PLUGIN.format(name="q8_0"))
    assert "there is already a format called q8_0" in project.command("list", "backends", "-b", "numpy", env=env)


@pytest.mark.slow
def test_replays_keep_lists_and_narrow_floats(project):
    shutil.copytree(SPECS, project.path / "specs")
    project.write("mine.py", KERNELS.format(**WRONG))
    options = "--specs", "specs", "-b", "mine.py", "--op", "conv", "--op", "packed", "-k", "same or blocks or each_"
    findings = project.run(*options, "--shrink", 0.2, status=1)["findings"]
    replays = {finding["op"]: finding["replay"].split()[1:] for finding in findings if finding["replay"]}
    assert "FAIL" in project.command(*replays["packed"], status=1)
    project.write("mine.py", KERNELS.format(**RIGHT))
    assert ["PASS" in project.command(*replays[name]) for name in ("conv", "packed")] == [True, True]


def test_a_c_kernel_gets_a_list_whole_or_by_entry(project):
    require(shutil.which("cc"), "a C compiler")
    text = SPEC.replace("sign: {type: str, values: [plus, minus], default: plus}", "by: {type: int, length: 2}")
    with_halve(project, spec=text.replace("sign: plus", "by: [1, 1]").replace("rows: 2", "rows: 2\n    by: [3, 4]"))
    project.write("specs/halve_reference.py", "def halve(x, *, by):\n    return x * by[0] / by[1]")
    loop = "for (int i = 0; i < n; i++) y[i] = x[i] * first / by[1];"
    project.write("k.c", f"void halve(float *x, float *y, int n, int first, long *by) {{ {loop} }}")
    subprocess.run(["cc", "-shared", "-fPIC", "k.c", "-o", "k.so"], cwd=project.path, check=True)
    entry = "{symbol: halve, dtype: float32, arguments: [x, y, int rows * n, 'int by[0]', 'long[] by']}"
    project.write("k.yaml", f"format: 1\nlibrary: ./k.so\nkernels:\n  halve: {entry}")
    assert statuses(project.run("--specs", "specs", "-b", "k.yaml", "--dtype", "float32")) == {"pass": 3}


def test_a_default_follows_from_the_sizes():
    attention = opgauge.kernel("numpy", "attention")
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 5, 16), np.float32)
    assert np.array_equal(attention(q, k, v, None), attention(q, k, v, None, scale=0.25))
    assert not np.array_equal(attention(q, k, v, None), attention(q, k, v, None, scale=1))
    op = operations()["attention"]
    assert changed(op, in_group(op, "heads")[0], {"d": 64}).attributes["scale"] == 0.125
    with pytest.raises(ValueError, match=r"q has shape \[16\]"):
        attention(q[0, 0, 0], k, v, None)
    with pytest.raises(SetupError, match="unknown name 'sign'"):
        read_spec(SPEC.replace("attributes:", "attributes:\n  by: {type: int, default: n * sign}").encode(), "a.yaml")


@pytest.mark.slow
def test_leeway_is_added_to_the_bound_and_survives_the_noise(project):
    spec = SPEC.replace("{ulp: 0.5}", "{ulp: 0.5, slack: 1}").replace("[1, 4, 9]", "64")
    options = with_halve(project, "def halve(x, *, sign):\n    return x.sum(1, keepdims=True) + 0 * x + 0.25", spec)
    reference = "import opgauge\ndef halve(x, *, sign):\n    y = x.sum(1, keepdims=True) + 0 * x\n    return "
    for leeway, status in [(0.3, 0), (0.2, 1), (-1, 2)]:
        project.write("specs/halve_reference.py", reference + f"opgauge.Reference(y, 1e4, leeway={leeway})")
        project.command("run", *options, "--dtype", "float32", "--shrink", 0, status=status)


def test_an_encoder_is_judged_by_what_it_decodes_to():
    op = operations()["quantize_blocks"]
    [case] = [c for c in in_group(op, "gaussian") if c.id.endswith("format:q8_0/float32")]
    [x] = inputs_of(case)
    judge = OutputJudge(op, [x], case.attributes, case.gates)

    def encoded(largest_code):
        records = np.zeros(x.size // 32, BLOCK_FORMATS["q8_0"].record)
        records["scale"] = np.abs(x.reshape(-1, 32)).max(1) / largest_code
        records["codes"] = np.rint(x.reshape(-1, 32) / records["scale"][:, None])
        return records.view(np.uint8).reshape(len(x), -1)

    verdict = judge.judge([encoded(126)])
    error = BLOCK_FORMATS["q8_0"].decode(encoded(126)) - x
    assert not verdict.fault
    assert verdict.scores["blocks"].relative_l2 == pytest.approx(np.linalg.norm(error) / np.linalg.norm(x), 1e-4)
    assert "the gate allows 0.00551" in judge.judge([encoded(120)]).fault.reason
    spoilt = encoded(127)
    spoilt[5, 2 * 34 + 9] ^= 8
    assert judge.judge([spoilt]).fault.reason.startswith("block 2 of row 5,")


@pytest.mark.slow
def test_the_references_get_automatic_cases_only_when_named(project):
    def groups(*backends):
        report = project.run("--op", "two_sum", "-k", "/ranks/ or /layouts/", *backends)
        return {(result["backend"], result["case"].split("/")[1]) for result in report["results"]}

    assert groups() == {("numpy", "ranks"), ("iree-cpu", "ranks"), ("iree-cpu", "layouts")}
    assert groups("-b", "numpy") == {("numpy", "ranks"), ("numpy", "layouts")}

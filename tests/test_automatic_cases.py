"""The cases that every spec gets: size classes, models' shapes, layouts, mixed dtypes and the large suite."""

import itertools
import math

import pytest

from opgauge import SetupError
from opgauge.audit.mutants import mutants_of
from opgauge.cases.automatic.coverage import coverage
from opgauge.cases.expand import cases_of, changed, large_cases_of, study_of
from opgauge.cases.selection import choose_cases
from opgauge.plugins import find_backend
from opgauge.run import case_runner
from opgauge.run.catalog import Catalog
from opgauge.spec.reader import read_spec
from support import REFERENCE, ROOT, SPEC, operations, statuses, with_halve

FLOATS = ("float32", "float16", "bfloat16")
# A spec as it was written before there were automatic cases.
RELEASED = SPEC.replace("automatic: false\n", "").replace(", float16]", "]").replace("[plus, minus]", "[plus]")
FREE = RELEASED.replace("cases:", "cases:\n  tails: {along: [n, rows]}")


def load(text):
    return read_spec(text.encode(), "halve.yaml")


def shapes(op, dtype=None):
    """Of the first input, in the automatic cases."""
    cases = [case for case in cases_of(op) if case.is_automatic and dtype in (None, case.dtype)]
    return {next(iter(case.draws.values())).layout.shape for case in cases}


def class_of(size):
    """The classes once more, written apart from the code that picks their members."""
    if size >= 3072:
        return "wide" if size <= 16384 else None
    if size % 64 == 0:
        return "power" if size & (size - 1) == 0 else "tiles"
    return (
        "vectors" if size % 8 == 0 else "one" if size == 1 else "few" if size < 8 else "ragged" if size > 64 else None
    )


def test_the_default_suite_enters_nearly_every_combination():
    found = [coverage(study_of(op), study_of(op).forms[0].free, choose_cases([op])) for op in operations().values()]
    assert sum(len(each.entered) for each in found) >= 0.95 * sum(each.possible for each in found) > 3900


def test_every_combination_of_a_product_with_one_width_at_most():
    entered = {
        (case.dtype, *(class_of(case.parameters[size]) for size in "mkn")) for case in cases_of(operations()["matmul"])
    }
    classes = ("one", "few", "vectors", "ragged", "power", "tiles", "wide")
    assert entered >= {each for each in itertools.product(FLOATS, classes, classes, classes) if each.count("wide") < 2}


@pytest.mark.parametrize(
    ("name", "dtypes", "condition"),
    [
        ("matmul", FLOATS, lambda m, k, n, **_: k % 64 == n % 64 == 0 and m > 1),
        ("matmul", FLOATS, lambda m, k, n, **_: m == k == n > 64),
        ("matmul", FLOATS, lambda m, n, **_: min(m, n) > 128),
        ("matmul", FLOATS, lambda m, k, n, **_: k >= 32767 and min(m, n) >= 16),
        ("rms_norm", FLOATS, lambda n, **_: n == 768),
        ("rms_norm", FLOATS, lambda n, **_: n == 5120),
        ("rms_norm", ["bfloat16"], lambda n, batch, **_: n == 7168 and math.prod(batch) >= 512),
        ("softmax", FLOATS, lambda dims, axis, **_: dims[axis] > 100_000),
        ("softmax", FLOATS, lambda dims, **_: len(dims) == 3 and dims[1] % 64 == dims[2] % 64 == 0),
    ],
)
def test_the_paths_of_fast_kernels_are_entered(name, dtypes, condition):
    cases = [case for case in choose_cases([operations()[name]]) if case.is_substantial and case.is_plain]
    assert {case.dtype for case in cases if condition(**case.parameters)} >= {*dtypes}


def test_sizes_that_hide_in_dots_are_crossed():
    text = RELEASED.replace("[rows, n]", "[...dims]").split("cases:")[0]
    op = load(text + "defaults: {dims: [[4, 9]]}\ncases:\n  some: {dims: [[1, 131], [259, 1], [4, 9], [2, 2, 2]]}")
    assert {(192, 3072), (1, 1), (2, 7168)} <= shapes(op)


def test_every_triple_of_five_sizes():
    text = RELEASED.replace("[rows, n]", "[a, b, c, d, e]").split("cases:")[0]
    op = load(text + "sizes: {a: {max: 8}, b: {max: 8}, c: {max: 64}, d: {max: 8}, e: {max: 67}}\ncases: {one: }")
    rows = [tuple(map(class_of, shape)) for shape in shapes(op)]
    small = ["one", "few", "vectors"]
    classes = [small, small, [*small, "power"], small, [*small, "power", "ragged"]]
    for triple in itertools.combinations(range(5), 3):
        assert {tuple(row[i] for i in triple) for row in rows} >= {*itertools.product(*(classes[i] for i in triple))}
    assert len(rows) < 3 * 3 * 4 * 3 * 5 / 3


@pytest.mark.parametrize(
    ("listed", "allowed"),
    [("3", {3}), ("[32, 64, 256]", {*range(32, 257, 32)}), ("[2, 5, 100]", {*range(2, 101)})],
)
def test_sizes_stay_within_what_the_specs_cases_show(listed, allowed):
    op = load(RELEASED.replace("[1, 4, 9]", listed).replace("cases:", f"cases:\n  tails: {{along: rows, n: {listed}}}"))
    assert {n for _, n in shapes(op)} <= allowed
    assert {class_of(rows) for rows, n in shapes(op) if n == min(allowed)} >= {"one", "tiles", "wide"}
    assert len(allowed) == 1 or any(n == 64 for _, n in shapes(op))


def test_what_the_spec_refuses_is_left_out():
    op = load(FREE.replace("cases:", "refusals:\n  long: {unsupported: n > 4096}\ncases:"))
    assert max(n for _, n in shapes(op)) == 4096


def test_crossing_keeps_to_declared_sizes():
    path = ROOT / "tests/data/specs/grouped.yaml"
    cases = [case for case in cases_of(read_spec(path.read_bytes(), str(path))) if case.is_automatic]
    heads = {(case.parameters["h"], case.parameters["g"]) for case in cases}
    assert all(h % g == 0 and h <= 32 and g <= 8 for h, g in heads)
    assert {(class_of(h // g), class_of(g)) for h, g in heads} >= {
        *itertools.product(["one", "few"], ["one", "few", "vectors"])
    }


def test_automatic_cases_keep_the_data_that_the_spec_always_gives():
    op = load(RELEASED.replace("rows: 2", "rows: 2\n    x: {uniform: {low: 1, high: 2}}"))
    assert {case.draws["x"].distribution for case in cases_of(op) if case.is_automatic} == {"uniform"}


def test_a_spec_can_opt_out_or_keep_a_groups_name():
    def groups(text):
        return {case.group for case in cases_of(load(text))}

    assert groups(FREE + "automatic: false") == {"tails", "sizes"}
    assert groups(FREE) - groups(FREE + "automatic: {layouts: false}") == {"layouts"}
    assert groups(FREE.replace("  sizes:", "  classes:")) >= {"classes", "automatic_classes"}
    with pytest.raises(SetupError, match=r"halve.yaml:18: unknown key 'layout' \(did you mean 'layouts'\?\)"):
        groups(FREE + "automatic: {layout: false}")


def test_views_and_mixed_dtypes_may_be_declined():
    def offered(name):
        return [case for case in choose_cases([operations()[name]], dtypes=["float16"]) if case.may_decline]

    views = {(array, view.kind) for case in offered("matmul") for array, view in case.views.items()}
    assert views == {*itertools.product("ab", ["transposed", "permuted", "sliced", "stepped", "broadcast"])}
    mixes = {tuple(draw.layout.dtype.name for draw in case.draws.values()) for case in offered("layer_norm")}
    assert ("float16", "float32", "float32") in mixes


def test_a_view_outlasts_a_change_of_size():
    op = operations()["matmul"]
    case = next(case for case in cases_of(op) if case.id == "matmul/layouts/a:transposed/sizes:ragged/float32")
    moved = changed(op, case, {"m": 32})
    assert moved.views == case.views
    assert moved.parameters["a layout"] == "transposed"


@pytest.mark.slow
def test_the_large_suite_is_apart_and_says_what_it_needs():
    op = operations()["matmul"]
    large = choose_cases([op], "large")
    assert not {case.id for case in large} & {case.id for case in choose_cases([op], "all")}
    assert any(case.parameters["m"] == case.parameters["n"] == 2048 and case.parameters["k"] > 10_000 for case in large)
    offsets = set()
    for case in large:
        for name, view in case.views.items():
            shape = case.draws[name].layout.shape
            last = sum((size - 1) * stride for size, stride in zip(shape, view.strides(shape), strict=True))
            offsets.add(last.bit_length() - 1)
    assert offsets == {31, 32}
    assert all(0 < case.memory < 8 << 30 for each in operations().values() for case in large_cases_of(each))


def test_the_audit_asks_for_no_size_above_a_declared_maximum():
    def names(text):
        return {mutant.name for mutant in mutants_of(load(text))}

    assert {"rows_past_1024", "rows_past_65536"} <= names(FREE)
    limited = names(FREE + "sizes: {rows: {max: 128}}")
    assert not {"rows_past_1024", "rows_past_65536"} & limited
    assert {"rows_multiple_of_64", "n_past_65536"} <= limited


def test_a_kernel_that_is_wrong_on_one_path_fails(project):
    kernel = REFERENCE.replace(":\n", ":\n    x = x * (len(x) % 64 != 0 or x.shape[1] < 3072)\n")
    options = *with_halve(project, kernel, FREE), "--shrink", 0, "-k", "tails or sizes or classes"
    results = project.run(*options, status=1)["results"]
    assert {result["case"].split("/")[1] for result in results if result["status"] != "pass"} == {"classes"}


def test_what_the_reference_cannot_take_is_skipped(project):
    limited = REFERENCE.replace(":\n", ":\n    assert x.shape[1] < 200\n")
    options = with_halve(project, limited, FREE)
    project.write("specs/halve_reference.py", limited)
    report = project.run(*options, "-k", "not wide_batch")
    assert statuses(report).keys() == {"pass", "skip"}
    assert all("raised AssertionError" in r["reason"] for r in report["results"] if r["status"] == "skip")


@pytest.mark.slow
def test_a_hole_is_a_survivor(project):
    options = with_halve(project, spec=FREE + "automatic: false")[:2]
    assert "no case has these classes together" in project.command("audit", *options, "--sample", 1, status=1)


WRAPS = """
import numpy as np

def halve(x, *, sign):
    starts = (np.arange(len(x)) * (x.strides[0] // 4)).astype("{}")
    memory = np.lib.stride_tricks.as_strided(x, (len(x) * x.strides[0] // 4,), (4,))
    return memory[np.maximum(starts, 0)[:, None] + np.arange(x.shape[1])] / 2
"""


@pytest.mark.parametrize(("offset", "failing"), [("int32", {31, 32}), ("uint32", {32}), ("int64", set())])
def test_offsets_that_wrap_fail_the_large_suite(project, offset, failing):
    options = *with_halve(project, WRAPS.format(offset), FREE), "--suite", "large", "-k", "far_rows", "--shrink", 0
    results = project.run(*options, status=int(bool(failing)))["results"]
    assert [result["status"] for result in results] == ["fail" if bits in failing else "pass" for bits in (31, 32)]


def test_a_large_case_is_skipped_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(case_runner, "available_memory", lambda: 1 << 30)
    op = operations()["matmul"]
    case = max(large_cases_of(op), key=lambda case: case.memory)
    with case_runner.CaseRunner([op]) as runner:
        result = runner.run(case, find_backend("numpy", Catalog.load().plugins))
    assert result.status == "skip"
    assert result.reason == f"it needs {case.memory / 2**30:.1f} GiB of memory, and 1.0 GiB are available"

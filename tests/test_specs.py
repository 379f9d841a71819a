import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgauge import SetupError
from opgauge.cases.data import make_data
from opgauge.cases.expand import benchmarks_of, cases_of
from opgauge.cases.selection import keyword_filter
from opgauge.spec.document import Node, Place
from opgauge.spec.grammar import Expression, number
from opgauge.spec.reader import read_spec
from support import REFERENCE, SPEC, operations, statuses, with_halve


def load(text):
    op = read_spec(text if isinstance(text, bytes) else text.encode(), "halve.yaml")
    return [case.id for case in (*cases_of(op), *benchmarks_of(op))], [str(o.tolerance) for o in op.outputs]


@pytest.mark.parametrize(
    "saved",
    [
        SPEC.encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        SPEC.replace("\n", "\r\n"),
        SPEC.replace("float32", "Float32"),
        SPEC.replace("0.5", "5e-1"),
        SPEC.replace("0.5", "0x1p-1"),
        SPEC.replace("0.5", "'1 / 2'"),
        SPEC.replace("[1, 4, 9]", "[1.0, 4, 09]"),
        "---\n" + SPEC.replace("\n", "  \n") + "...\n",
        SPEC.replace("x: {dtype: T,", "x: &like {dtype: T,").replace(
            "y: {dtype: T, shape: [rows, n],", "y: {<<: *like,"
        ),
    ],
)
def test_a_spec_as_people_save_it_reads_the_same(saved):
    assert load(saved) == load(SPEC)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 8}]\n" for i in range(20))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 2", ":1: format: this opgauge reads format 1, not 2"),
        ("reference:", "referance:", ":3: unknown key 'referance' (did you mean 'reference'?)"),
        ("    rows: 2", "    rows: 2\n    rows: 3", ":14: duplicate key 'rows', first seen on line 13"),
        ("    rows: 2", "\trows: 2", ":13: a tab indents this line"),
        ("    rows: 2", "    rows: &a [*a]", ":13: the alias *a is inside its own anchor: a cycle"),
        ("op: halve", "op:\N{NO-BREAK SPACE}halve", "a no-break space"),
        ("    rows: 2", "    rows: -2", ":13: rows: expected a whole number of at least 0, found '-2'"),
        ("    rows: 2", "    row: 2", ":13: unknown key 'row' (did you mean 'rows'?)"),
        ("    rows: 2", "    x: normel", ":13: x: unknown distribution 'normel' (did you mean 'normal'?)"),
        ("    rows: 2", "    x: {normal: {sigma: 2}}", ":13: unknown key 'sigma'"),
        ("    rows: 2", "    x: absent", ":13: x: this input is not optional"),
        ("    rows: 2", "    sign: neither", "unknown sign 'neither'"),
        ("    rows: 2", "    use: tails", "the family 'tails' has nothing to vary"),
        ("    rows: 2", "    where: n > 100", "'where' leaves this group no case"),
        ("    rows: 2", "    gates: {y: {min_snr_bits: 9}}", "a gate needs 256 values"),
        ("    rows: 2", "    rows: __import__('os').getpid()", ":13: \"__import__('os').getpid()\" is not allowed"),
        ("    rows: 2", "    rows: 9**9**9", ":13: '9**9**9' has no value"),
        ("    rows: 2", "    rows: !!python/object/apply:os.getpid []", ":13: the YAML tag"),
        ("float16]", "float17]", ":4: T: unknown dtype 'float17' (did you mean 'float16'?)"),
        ("{ulp: 0.5}", "{ulp: {float32: 1}}", ":10: ulp: no value for float16"),
        ("{ulp: 0.5}", "{ulp: nan}", ":10: ulp: expected a finite number"),
        ("y: {dtype: T, shape: [rows, n]", "y: {dtype: T, shape: [rows, m]", ":10: shape: unknown name 'm'"),
        ("    rows: 2", "    rows: 1e12", "MiB of arrays; the limit is 1,024 MiB"),
        ("    rows: 2", "    rows: " + "[" * 40 + "]" * 40, ":13: nested deeper than the limit of 32"),
        ("    rows: 2", f"    rows: {[*range(20_000)]}", "the limit is 50,000"),
        ("cases:", BOMB + "cases:", "more than the limit of 200,000 values"),
        ("cases:", "#" * 2**20 + "\ncases:", "larger than the limit of 1 MiB"),
        (SPEC, "", ":1: the file is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_gets_its_line_and_cause(old, new, message):
    with pytest.raises(SetupError) as raised:
        load(SPEC.replace(old, new))
    assert str(raised.value).startswith("halve.yaml:")
    assert message in str(raised.value)


fragments = st.sampled_from(
    [
        *"[]{}:,&*!|>'\"#-\t\n 0x",
        "...",
        "~",
        "1e999",
        "nan",
        "-1",
        "2**70",
        "n",
        "T",
        "rows",
        "[]",
        "{}",
        "[[n]]",
        "\xff",
        "'a'*9",
    ]
)


@given(st.sampled_from(["layer_norm", "l2_normalize", "dequantize", "sigmoid_qu8"]), st.data())
def test_a_damaged_spec_loads_or_is_refused_clearly(name, data):
    text = operations()[name].source.decode()
    at = data.draw(st.integers(text.index("reference:"), len(text)))
    damaged = text[:at] + data.draw(fragments) + text[at + data.draw(st.integers(0, 12)) :]
    try:
        ids, _ = load(damaged)
    except SetupError as error:
        assert str(error).startswith("halve.yaml:")
    else:
        assert len(set(ids)) == len(ids) > 0


@given(st.floats(allow_nan=False))
def test_numbers_read_back(value):
    assert [number(Node(text, Place("", 1))) for text in (repr(value), value.hex())] == [value, value]


@given(st.text("n019+-*/%()<=>., andortifx'[]", max_size=14))
def test_expressions_raise_nothing_else(text):
    with contextlib.suppress(SetupError):
        assert isinstance(Expression(text, Place("", 1))({"n": 3}), int | float | str | tuple)


def test_inputs_depend_on_the_id_and_the_seed_alone():
    def first_input(text, seed):
        op = read_spec(text.encode(), "halve.yaml")
        case = next(case for case in cases_of(op) if case.id == "halve/sizes/n:9/sign:plus/float32")
        return make_data(op, case, seed).inputs[0]

    assert np.array_equal(first_input(SPEC, 0), first_input(SPEC.replace("[1, 4, 9]", "[9, 30]"), 0))
    assert not np.array_equal(first_input(SPEC, 0), first_input(SPEC, 1))


@pytest.mark.slow
def test_every_id_selects_its_own_case_alone(project):
    for op in operations().values():
        ids = [case.id.lower() for case in cases_of(op)]
        everything = "\n".join(ids)
        assert [id for id in ids if everything.count(id) > 1] == []
    id = "softmax/long/float32"  # which is a part of one of log_softmax
    assert project.command("list", "cases", "-k", id).split() == [id]
    assert [result["case"] for result in project.run("-b", "numpy", "-k", id)["results"]] == [id]
    assert keyword_filter("knn and not (l1 or L2)")("knn/tails/metric:lp/float32")
    assert not keyword_filter("knn and not (l1 or L2)")("knn/tails/metric:l2/float32")


def test_a_users_spec_runs_from_a_yml_file(project):
    options = with_halve(project)
    (project.path / "specs/halve.yaml").rename(project.path / "specs/halve.yml")
    assert statuses(project.run(*options)) == {"pass": 12}


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (
            "def halve(x, *, sign):\n    return 1 / 0\n",
            "raised ZeroDivisionError: division by zero (halve_reference.py:2)",
        ),
        ("def halve(x, *, sign):\n    return x[0]\n", "the spec says [2, "),
        ("def halve(x, *, sign):\n    x /= 2\n", "read-only"),
        ("def halve(x, *, sign):\n    pass\n", "returned NoneType for y"),
        ("def half(): ...\n", "can't load halve_reference.py:halve"),
    ],
)
def test_a_bad_reference_is_the_specs_fault(project, reference, message):
    options = with_halve(project)
    project.write("specs/halve_reference.py", reference)
    text = project.command("run", *options, "--backend", "numpy", "--op", "halve", status=2)
    assert "halve.yaml:3: " in text
    assert message in text


def test_the_default_tolerance_follows_the_conditioning(project):
    spec = SPEC.replace("shape: [rows, n], tolerance: {ulp: 0.5}", "shape: [rows]").replace("[1, 4, 9]", "[3, 500]")
    kernel = (
        "import numpy as np\ndef halve(x, *, sign):\n    return np.cumsum(x.astype({}), 1, 'f4')[:, -1].astype(x.dtype)"
    )
    options = with_halve(project, kernel.format("'f4'"), spec.replace("rows: 2", "rows: 200"))
    project.write("specs/halve_reference.py", REFERENCE.replace("x / (2 if sign == 'plus' else -2)", "x.sum(1)"))
    assert statuses(project.run(*options)) == {"pass": 8}
    project.write("mine.py", kernel.format("'f2'"))
    assert statuses(project.run(*options, "-k", "n:3/ and float32", status=1)) == {"fail": 2}


def test_your_own_spec_keeps_a_name_that_a_later_built_in_has(project):
    project.write("specs/halve_reference.py", REFERENCE)
    project.write("specs/mine.yaml", SPEC.replace("op: halve", "op: softmax"))
    report = project.run("--specs", "specs", "--op", "softmax", status=2)  # IREE's kernel is for another signature
    assert {(result["backend"], result["case"].split("/")[1]) for result in report["results"]} == {("numpy", "sizes")}
    assert report["notices"] == ["softmax is that of specs/mine.yaml, not the built-in one"]
    project.write("specs/other.yaml", SPEC.replace("op: halve", "op: softmax"))
    assert "already defined in specs/mine.yaml" in project.command("run", "--specs", "specs", status=2)


def test_adding_a_dtype_renames_no_case():
    def ids(dtypes):
        text = SPEC.replace("[float32, float16]", dtypes).replace("rows: 2", "rows: 2\n    turns: [T, sign]")
        return {case.id for case in cases_of(read_spec(text.encode(), "halve.yaml"))}

    assert ids("[float32, float16]") < ids("[bfloat16, float32, float16]")

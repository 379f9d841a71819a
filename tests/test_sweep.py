"""Sweeps, on kernels whose failing inputs are known."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opgauge
from opgauge.sweep import spans
from opgauge.sweep.inputs import count_of, positions_between, values_at
from support import REFERENCE, with_halve

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def tanh_with(project, line):
    source = f"""
    import ctypes, time
    import numpy as np

    def tanh(x):
        y = np.tanh(x.astype("f8")).astype(x.dtype)
        {line}
        return y
    """
    project.write("mine.py", source)
    return "--backend", "mine.py"


def ends(result):
    return [(span["first"]["value"], span["last"]["value"], span["failed"]) for span in result["failing_ranges"]]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "int16", "uint8", "int8", "bool"])
def test_every_input_comes_once_and_in_order(name):
    dtype = opgauge.DTYPES[name]
    count = count_of(dtype)
    values = np.concatenate([values_at(range(count)[i : i + 999], dtype) for i in range(0, count, 999)])
    assert sorted(values.view(f"u{dtype.itemsize}").tolist()) == list(range(count))
    numbers = [value for value in values.tolist() if value == value]
    assert numbers == sorted(numbers)


def test_the_ends_of_float32():
    dtype = np.dtype("f4")
    assert values_at(range(2**32)[-2:], dtype).view("u4").tolist() == [0x7FFFFFFE, 0x7FFFFFFF]
    assert values_at(positions_between((0, 0), dtype), dtype).view("u4").tolist() == [0x80000000, 0]
    assert len(positions_between((-np.inf, np.inf), dtype)) == 2**32 - 2 * (2**23 - 1)
    assert values_at(positions_between((0.1, 0.1), dtype), dtype) == [np.float32(0.1)]


@given(st.sets(st.integers(0, 400), min_size=1), st.integers(0, 400), st.integers(1, 5))
def test_spans_do_not_depend_on_how_the_work_was_cut(failing, cut, most):
    single = [spans.Span(at, at, 1, spans.Example(at, 0, 0, 0, at % 7)) for at in sorted(failing)]
    halves = spans.joined(single[:cut], most) + spans.joined(single[cut:], most)
    assert spans.joined(halves, most) == spans.joined(single, most)
    assert sum(span.failed for span in spans.joined(halves, most)) == len(failing)


@pytest.mark.slow
def test_our_kernels_pass_on_every_narrow_input(project):
    results = project.sweep("-k", "not float32")["results"]
    assert {(r["backend"], r["status"], r["judged"] == r["inputs"]) for r in results} == {("iree-cpu", "pass", True)}
    assert {r["op"] for r in results} == {"exp", "tanh", "sigmoid", "gelu", "silu", "sigmoid_qu8", "leaky_relu_qu8"}
    assert max(r["largest_error"]["ulp"] for r in results) < 0.51


def test_the_figures_are_those_of_one_pass(project):
    options = tanh_with(project, "y[(x >= 2) & (x <= 3)] = 1; y[x == np.inf] = np.nan; y[x == -0.25] = -0.125")
    report = project.sweep(*options, "--dtype", "float16", status=1)
    [result] = report["results"]
    assert ends(result) == [(-0.25, -0.25, 1), (2, 3, 513), (None, None, 1)]
    assert result["failing_ranges"][2]["first"] == {"value": None, "text": "inf", "bits": "0x7c00"}
    assert (result["kind"], result["failed"], result["judged"]) == ("wrong", 515, 65536)
    assert result["largest_error"]["input"]["value"] == -0.25
    assert result["largest_error"]["ulp"] == pytest.approx((np.tanh(0.25) - 0.125) * 2**13)
    assert "2 to 3: 513 of 513 fail; worst: tanh(2) is 1, expected 0.964028" in report["text"]

    stats = opgauge.DistortionStats()
    with np.errstate(invalid="ignore"):
        stats.update(np.tanh(HALVES.astype("f8")), opgauge.kernel(project.path / "mine.py", "tanh")(HALVES))
    for name in ("sum_l1", "snr_bits", "weighted_average_l1", "num_nonfinite_mismatch"):
        assert result["statistics"][name] == pytest.approx(getattr(stats, name), rel=1e-9)
    assert result["median_accuracy"] == 0


@pytest.mark.slow
def test_one_float32_among_millions_whatever_the_jobs(project):
    options = *tanh_with(project, "y[x == np.float32(3.3)] *= 1.001"), "--dtype", "float32", "--between", 1, 5
    one, two = (project.sweep(*options, "--jobs", jobs, status=1)["results"] for jobs in (1, 3))
    assert one == two
    assert ends(one[0]) == [(np.float32(3.3), np.float32(3.3), 1)]
    assert (one[0]["kind"], one[0]["judged"], one[0]["median_accuracy"]) == ("inexact", 2**24 + 2**21 + 1, 2**-14)


def test_a_compact_median_is_as_accurate_as_stated():
    rng, whole, merged = np.random.default_rng(0), opgauge.DistortionStats(), opgauge.DistortionStats()
    for scale in (1, 1e-30, 3):
        errors, part = scale * rng.lognormal(size=9999), opgauge.DistortionStats()
        for stats in (whole, part):
            stats.update(errors, 0 * errors)
        part.compact()
        merged.merge(part)
    assert merged.weighted_average_l1 != whole.weighted_average_l1
    assert merged.weighted_average_l1 == pytest.approx(whole.weighted_average_l1, rel=17 * merged.median_accuracy)


@pytest.mark.parametrize(
    ("line", "kind", "reason"),
    [
        ("(x == 7).any() and ctypes.string_at(0)", "crash", "SIGSEGV (mine.py:6), on the input 7"),
        ("assert not (x == -np.inf).any()", "error", "on the input -inf"),
        ("time.sleep(60)", "hang", "no answer within 2 s, on 65,536 inputs"),
        ("x[5] = 0", "mutation", "changed its input x"),
        ("y = y.astype('f8')", "type", "y is float64"),
    ],
)
@pytest.mark.slow
def test_a_misbehaving_kernel_fails_once(project, line, kind, reason):
    options = *tanh_with(project, line), "-b", "iree-cpu", "--op", "tanh", "--dtype", "float16", "--timeout", 2
    opgauge.kernel("iree-cpu", "tanh")(HALVES)  # compiles it
    mine, ours = project.sweep(*options, status=1)["results"]
    assert (mine["kind"], ours["status"]) == (kind, "pass")
    assert reason in mine["reason"]


@pytest.mark.slow
def test_a_crash_ends_a_float32_sweep(project):
    options = tanh_with(project, "np.isnan(x).any() and ctypes.string_at(0)")
    [result] = project.sweep(*options, "--dtype", "float32", status=1, timeout=60)["results"]
    assert (result["kind"], result["judged"]) == ("crash", 0)


@pytest.mark.slow
def test_skips_and_expected_failures(project):
    options = tanh_with(project, "if x.dtype != 'f2': raise NotImplementedError\n        y[x == 1] = 0")
    project.write("mine.expected.yaml", "format: 1\nfailures: [{reason: Known., cases: tanh/sweep/*}]")
    report = project.sweep(*options)
    assert [result["status"] for result in report["results"]] == ["skip", "xfail", "skip"]
    assert "nothing ran" in project.command("sweep", *options, "--dtype", "float32", status=2)


def test_flushing_is_counted_and_is_no_error(project):
    project.write("specs/log.py", "from numpy import log")
    tensor = "{dtype: bfloat16, shape: [...]}"
    arrays = f"inputs: {{x: {tensor}}}\noutputs: {{y: {tensor}}}\n"
    project.write("specs/log.yaml", f"format: 1\nop: log\nreference: log.py:log\n{arrays}cases:\n  ranks:")
    kernel = "import numpy as np\ndef log(x):\n    return np.log(x.astype('f4') * (abs(x) >= {})).astype(x.dtype)"
    options = "--specs", "specs", "-b", "mine.py", "--between", 0, 100
    project.write("mine.py", kernel.format("2**-126"))
    [result] = project.sweep(*options)["results"]
    assert (result["flushed"], result["largest_error"]["ulp"] <= 0.501) == (127, True)
    project.write("mine.py", kernel.format("2**-125"))
    assert project.sweep(*options, status=1)["results"][0]["failed"] == 128


def test_your_own_operation_and_its_attributes(project):
    options = with_halve(project, REFERENCE.replace("-2", "2"))
    results = project.sweep(*options, "--dtype", "float16", status=1)["results"]
    assert [(result["case"], result["status"]) for result in results] == [
        ("halve/sweep/sign:plus/float16", "pass"),
        ("halve/sweep/sign:minus/float16", "fail"),
    ]
    assert len(project.sweep(*options, "--dtype", "float16", "--set", "sign=plus")["results"]) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--op softmax", "softmax can't be swept"),
        ("--op matmul", "matmul can't be swept"),
        ("--op exp --dtype float64", "nothing to sweep"),
        ("--op exp --set axis=1", "unknown attribute for --set 'axis'"),
        ("--op gelu --set approximate=tan", "did you mean 'tanh'"),
        ("--op gelu --set approximate", "expected NAME=VALUE"),
        ("--op exp --between 2 1", "LOW ≤ HIGH"),
        ("--op exp --send x", "--send needs --scheduler"),
    ],
)
def test_bad_requests(project, words, message):
    assert message in project.command("sweep", *words.split(), status=2)


def test_an_interrupted_sweep_keeps_what_it_found_and_is_no_pass(project):
    options = tanh_with(project, "x[0] < -3e38 or x[0] != x[0] or open('begun', 'w').close()")
    words = [sys.executable, "-m", "opgauge", "sweep", *options, "--dtype", "float32", "-j", "1", "--json", "out.json"]
    with subprocess.Popen(words, cwd=project.path, stdout=subprocess.DEVNULL) as front:
        while not (project.path / "begun").exists():
            assert front.poll() is None
            time.sleep(0.05)
        children = psutil.Process(front.pid).children(recursive=True)
        front.send_signal(signal.SIGINT)
    assert front.returncode == 130
    report = json.loads((project.path / "out.json").read_text())
    assert (report["results"][0]["status"], report["environment"]["interrupted"]) == ("skip", True)
    assert 0 < report["results"][0]["judged"] < 2**32
    assert [p for p in psutil.wait_procs(children, 10)[1] if p.status() != psutil.STATUS_ZOMBIE] == []

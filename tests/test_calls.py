"""Every call that is made is judged, in memory that is guarded on every side."""

import importlib.util

import pytest

from support import REFERENCE, SPEC, build_library, require, statuses, with_halve

PLUS = "-k", "float32 and plus", "--shrink", 0
REMEMBERING = """
import numpy as np
seen = {{}}
def halve(x, *, sign):
    seen[x.shape] = calls = seen.get(x.shape, 0) + 1
    if calls == {call}:
        {action}
    return x / 2
"""


@pytest.mark.parametrize("call", [1, 2, 3, 4])
@pytest.mark.parametrize("action", ["return x * 0", "raise RuntimeError('no build')"])
def test_a_fault_in_any_one_call_fails(project, call, action):
    report = project.run(*with_halve(project, REMEMBERING.format(call=call, action=action)), *PLUS, status=1)
    assert statuses(report) == {"fail": 3}


def test_a_remembered_result_is_named(project):
    kernel = "last = {}\ndef halve(x, *, sign):\n    return last.setdefault(x.shape, x / 2).copy()"
    assert "returns the result of an earlier call" in project.run(*with_halve(project, kernel), *PLUS, status=1)["text"]


SCALED = """
format: 1
op: scaled
reference: scaled.py:scaled
inputs: {x: {dtype: float32, shape: [k]}, s: {dtype: float32, shape: [k // group]}}
attributes: {group: {type: int, default: 16, vary: [32]}, gain: {type: float, default: 1, vary: [2]}}
outputs: {y: {dtype: float32, shape: [k]}}
cases: {one: {k: 64}}
"""


@pytest.mark.parametrize(("gain", "status"), [("gain", 0), ("first.setdefault(x.shape, gain)", 1)])
def test_a_changed_attribute_is_valid_and_is_reported_with_its_own_value(project, gain, status):
    source = "first = {{}}\ndef scaled(x, s, *, group, gain):\n    return x * s.repeat(group) * {}"
    project.write("specs/scaled.yaml", SCALED)
    project.write("specs/scaled.py", source.format("gain"))
    project.write("mine.py", source.format(gain))
    report = project.run("--specs", "specs", "-b", "mine.py", "-k", "scaled/one", status=status)
    assert ("with other data and gain=2:" in report["results"][0]["reason"]) == bool(status)


STRAYS = """
#define _GNU_SOURCE
#include <fenv.h>
#include <stddef.h>
#define HALVE for (size_t i = 0; i < n; i++) y[i] = x[i] / 2;
#define KERNEL(name, body) void name(float *x, float *y, size_t n) { volatile float *in = x, *out = y; body }
KERNEL(reads_before, (void)in[-1]; HALVE)
KERNEL(reads_past, (void)in[n]; HALVE)
KERNEL(reads_two_past, (void)in[n + 1]; HALVE)
KERNEL(reads_past_output, HALVE (void)out[n];)
KERNEL(rewrites_past, HALVE out[n] = out[n];)
KERNEL(rewrites_before, HALVE in[-1] = in[-1];)
KERNEL(reads_past_and_is_wrong, HALVE (void)in[n]; y[n - 1] *= 2;)
KERNEL(reads_past_and_writes, HALVE (void)in[n]; out[n] = 0;)
KERNEL(traps, HALVE feenableexcept(FE_DIVBYZERO);)
KERNEL(rounds_upward, HALVE fesetround(FE_UPWARD);)
"""
WAIVER = "format: 1\nfailures: [{reason: Its callers pad., cases: '*', kinds: [overrun]}]"


@pytest.mark.parametrize(
    ("symbol", "keys", "is_waived", "reason"),
    [
        ("reads_before", "", False, "touches memory before the start"),
        ("reads_past", "", False, "touches memory past the end"),
        ("reads_past_output", "reads_past: 16,", False, "touches memory past the end"),
        ("reads_two_past", "reads_past: 4,", False, "touches memory past the end"),
        ("reads_past", "reads_past: 4,", False, None),
        ("reads_past", "", True, None),
        ("rewrites_past", "", True, "writes past the end of an array"),
        ("rewrites_before", "", True, "writes before the start of an array"),
        ("reads_past_and_is_wrong", "", True, "out of bounds"),
        ("reads_past_and_writes", "reads_past: 16,", True, "wrote up to 4 bytes past the end of y"),
        ("traps", "", False, "traps on floating-point exceptions"),
        ("rounds_upward", "", False, "left the floating-point mode changed"),
    ],
)
def test_memory_and_mode(project, symbol, keys, is_waived, reason):
    build_library(project, project.write("strays.c", STRAYS), "strays.so")
    kernel = f"{{symbol: {symbol}, {keys} dtype: float32, arguments: [x, y, size_t rows * n]}}"
    project.write("lib.yaml", f"format: 1\nlibrary: strays.so\nkernels: {{halve: {kernel}}}")
    if is_waived:
        project.write("lib.expected.yaml", WAIVER)
    options = *with_halve(project)[:2], "-b", "lib.yaml", "-k", "n:9/sign:plus/float32", "--shrink", 0
    [result] = project.run(*options, status=int(bool(reason)))["results"]
    assert (reason or "") in result["reason"]


@pytest.mark.parametrize(
    ("action", "entry", "status"),
    [
        ("os.abort()", "", 1),
        ("os.abort()", "kinds: [crash]", 0),
        ("x *= 2; return x / 4", "", 1),
        ("x *= 2; return x", "kinds: [mutation]", 1),
        ("return x * 0.501", "ceiling: {relative_l2: 0.003}", 0),
        ("return x * 0.51", "ceiling: {relative_l2: 0.003}", 1),
        ("return x * 0.501", "ceiling: {bound_used: 100}", 1),
        ("return x * 0", "ceiling: {wrong_share: 0.5}", 1),
    ],
)
def test_an_expected_failure_excuses_only_what_it_names(project, action, entry, status):
    options = with_halve(project, f"import os\ndef halve(x, *, sign):\n    {action}")
    project.write("mine.expected.yaml", f"format: 1\nfailures:\n- reason: Known.\n  cases: '*'\n  {entry}")
    project.run(*options, "-k", "n:9/sign:plus/float32", "--shrink", 0, status=status)


def test_writing_expected_failures_keeps_what_another_backend_needs(project):
    options = with_halve(project)
    entries = [
        f"- {{reason: For {name}., backend: '{name}', cases: halve/sizes/n:9/sign:plus/float32}}"
        for name in ("*", "other", "mine")
    ]
    known = project.write("known.yaml", "format: 1\nfailures:\n" + "\n".join(entries))
    project.command("run", *options, "--write-expected", "known.yaml")
    assert [f"For {name}." in known.read_text() for name in ("*", "other", "mine")] == [True, True, False]


def test_a_reason_that_is_not_text_is_written_so_that_it_loads(project):
    options = *with_halve(project, "def halve(x, *, sign):\n    raise OSError('caf\\udce9')"), *PLUS
    project.command("run", *options, "--write-expected", "known.yaml", status=1)
    assert statuses(project.run(*options, "--expected", "known.yaml")) == {"xfail": 3}


@pytest.mark.parametrize(
    ("result", "tolerance", "message"),
    [
        ("slack=4 * x", "{ulp: 0.5, slack: 1}", "a negative slack"),
        ("low=x * 0.49, high=x * 0.51", "interval", "a low that is above its high"),
    ],
)
def test_a_bound_that_is_inside_out_is_an_error(project, result, tolerance, message):
    options = with_halve(project, spec=SPEC.replace("{ulp: 0.5}", tolerance))
    reference = f"import opgauge\ndef halve(x, *, sign):\n    return opgauge.Reference(x / 2, {result})"
    project.write("specs/halve_reference.py", reference)
    assert message in project.command("run", *options, status=2)


def test_an_interval_beside_the_reference_admits_no_more_than_it_says(project):
    options = with_halve(
        project, "def halve(x, *, sign):\n    return x / 2 - 9", SPEC.replace("{ulp: 0.5}", "interval")
    )
    reference = (
        "import opgauge\ndef halve(x, *, sign):\n    return opgauge.Reference(x / 2, low=x / 2 + 1, high=x / 2 + 2)"
    )
    project.write("specs/halve_reference.py", reference)
    project.run(*options, *PLUS, status=1)


@pytest.mark.parametrize("floor", ["np.floor(x)", "np.vectorize(math.floor)(x).astype(float)"])
def test_the_default_bound_stays_tight_at_a_jump(project, floor):
    spec = SPEC.replace(", tolerance: {ulp: 0.5}", "").replace(
        "rows: 2", "rows: 2\n    x: {integers: {low: 1, high: 9}}"
    )
    options = with_halve(project, "import numpy as np\ndef halve(x, *, sign):\n    return np.ceil(x) - 1", spec)
    project.write("specs/halve_reference.py", f"import math, numpy as np\ndef halve(x, *, sign):\n    return {floor}")
    assert statuses(project.run(*options, *PLUS, status=1)) == {"fail": 3}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_reference_that_hangs_outside_python_is_stopped(project, command):
    options = with_halve(project)
    project.write("specs/halve_reference.py", "import ctypes\ndef halve(x, *, sign):\n    ctypes.PyDLL(None).pause()")
    assert "gave no answer within 15 s" in project.command(command, *options, "--timeout", 1, status=2)


def test_a_lost_device_costs_only_its_own_case(project):
    """The plugin acts as CUDA is documented to: after an illegal access, every later call fails."""
    plugin = """
        import opgauge
        lost = []
        def halve(x, *, sign):
            if lost or x.shape[1] == 4:
                lost.append(True)
                raise RuntimeError("illegal address")
            return x / 2
        class Device(opgauge.FunctionBackend):
            on_host = False
            def unavailable(self):
                return "its context is lost" if lost else None
        @opgauge.hookimpl
        def opgauge_backends():
            return [Device("device", {"halve": halve})]
    """
    env = project.install_plugin("device", plugin)
    report = project.run(*with_halve(project)[:2], "-b", "device", *PLUS, env=env, status=1)
    assert [result["status"] for result in report["results"]] == ["pass", "fail", "pass"]


def test_a_replay_of_subnormal_inputs_needs_no_reference(project):
    spec = SPEC.replace("rows: 2", "rows: 2\n    x: {normal: {subnormal: first}}")
    options = with_halve(project, REFERENCE.replace("return x", "return 1 + x"), spec)
    saved = project.run(*options, *PLUS, status=1)["findings"][0]["replay"].split()[-1]
    (project.path / "specs/halve_reference.py").unlink()
    assert "FAIL  wrong" in project.command("replay", saved, status=1)


@pytest.mark.slow
def test_a_compiled_kernel_never_falls_back(project):
    require(importlib.util.find_spec("torch"), "PyTorch")
    kernel = """
        import torch
        OPGAUGE_TORCH_DEVICE = "cpu"
        @torch.compile(backend=lambda graph, inputs: lambda *a: [y + 1 for y in graph(*a)], dynamic=False)
        def halve(x, *, sign):
            return x / 2
    """
    options = with_halve(project, kernel, SPEC.replace("[1, 4, 9]", str([*range(1, 13)])))
    assert statuses(project.run(*options, *PLUS, "--jobs", 1, status=1)) == {"fail": 12}


def test_the_audit_takes_no_slip_for_a_catch(project):
    """Both kernels have right values, so the suite has caught no fault of theirs unless the dtype is the fault."""
    options = *with_halve(project)[:2], "--no-mutants", "--wrong", "wrong.py"
    body = "(x, *, sign):\n    return (x / (2 if sign == 'plus' else -2)).astype('f4')\n"
    project.write("wrong.py", f"def halve__tail{body}def halve__wide_type{body}")
    text = project.command("audit", *options, status=1)
    assert "survivor  halve  wrong:variant=tail" in text
    assert "1 of 2 wrong kernels failed" in text
    assert "none.py has no kernel" in project.command(
        "audit", *options, "--wrong", project.write("none.py", ""), status=2
    )

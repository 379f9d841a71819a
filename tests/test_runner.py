"""Kernels and plugins that misbehave, and what the run does about them."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from opgauge.isolation import backend
from opgauge.run.case_runner import CaseRunner
from opgauge.run.plan import Request, RunPlan
from support import REFERENCE, SPEC, statuses, with_halve


def misbehaving(action, when="x.shape[1] == 4"):
    return f"""
import ctypes, os, signal, sys, time
import numpy as np

def halve(x, *, sign):
    y = x / (2 if sign == "plus" else -2)
    if {when}:
        {action}
    return y
"""


@pytest.mark.parametrize(
    ("action", "kind", "reason"),
    [
        ("ctypes.string_at(0)", "crash", "killed by SIGSEGV (mine.py:7)"),
        ("os.abort()", "crash", "killed by SIGABRT"),
        ("os._exit(3)", "crash", "exited with status 3"),
        ("sys.exit(0)", "crash", "SystemExit"),
        ("os.closerange(3, 100); time.sleep(60)", "crash", "SIGKILL"),
        ("ctypes.PyDLL(None).sleep(60)", "hang", "no answer within 3 s"),
        ("while True: print('x' * 1000)", "hang", "no answer within 3 s"),
        ("np.empty(2**60, np.uint8)", "memory", "MemoryError"),
        ("raise KeyError('oops')", "error", "raised KeyError: 'oops' (mine.py:7)"),
        ("raise ValueError('no')", "error", "on a valid call"),
        ("raise NotImplementedError", "refusal", "only a whole dtype or enumerated value"),
        ("input()", "error", "EOFError"),
        ("return None", "type", "returned None"),
        ("return y.tolist()", "type", "y is a list"),
        ("return y.astype('f8')", "type", "y is float64; expected float32"),
        ("return y.T", "type", "y has shape [4, 2]; expected [2, 4]"),
        ("return y, y", "type", "returned 2 values; expected y"),
        ("x[0, 0] += 1", "mutation", "changed its input x"),
        ("ctypes.memset(x.ctypes.data - 3, 0, 3)", "overrun", "3 bytes before the start of x"),
    ],
)
def test_a_fault_is_one_cases_verdict(project, action, kind, reason):
    options = with_halve(project, misbehaving(action))
    report = project.run(*options, "-k", "float32 and plus", "--timeout", 3, "--jobs", 1, "--shrink", 0, status=1)
    first, failed, last = report["results"]
    assert (first["status"], failed["status"], last["status"]) == ("pass", "fail", "pass")
    assert failed["kind"] == kind
    assert reason in failed["reason"]


@pytest.mark.slow
def test_a_kernel_that_keeps_hanging_gets_less_time(project):
    options = with_halve(project, misbehaving("time.sleep(60)", "True"))
    report = project.run(*options, "-k", "float32 and plus", "--timeout", 3, "--jobs", 1, status=1)
    assert [result["reason"][-3:] for result in report["results"]] == ["3 s", "3 s", "2 s"]


def test_a_kernel_that_eats_memory_is_stopped(project, monkeypatch):
    with_halve(project, misbehaving("kept = [(np.ones(2**22), time.sleep(0.01)) for _ in range(60)]"))
    monkeypatch.setattr(backend, "MEMORY_ALLOWANCE", 200 << 20)
    plan = RunPlan(Request([str(project.path / "mine.py")], keyword="float32 and plus", specs=[project.path / "specs"]))
    with CaseRunner(plan.ops) as runner:
        assert [task.perform(runner)[0].kind for task in plan.tasks] == [None, "memory", None]


def test_printing_stays_out_of_the_report(project):
    report = project.run(*with_halve(project, misbehaving("print('chatter' * 50_000); os.write(1, b'chatter')")))
    assert statuses(report) == {"pass": 12}
    assert "chatter" not in report["text"]


def test_the_judge_never_loads_a_kernel(project):
    options = with_halve(project, "import numpy\nnumpy.divide = numpy.abs = None\n" + REFERENCE)
    project.write(
        "specs/halve_reference.py", "import numpy\n" + REFERENCE.replace("return x", "return numpy.divide(x, 1)")
    )
    assert statuses(project.run(*options)) == {"pass": 12}


def test_a_reference_is_computed_once_for_all_backends(project):
    options = with_halve(project)
    project.write("other.py", REFERENCE)
    project.write(
        "specs/halve_reference.py", REFERENCE.replace("    return", "    open('calls', 'a').write('.')\n    return")
    )
    assert statuses(project.run(*options, "--backend", "other.py")) == {"pass": 24}
    assert (project.path / "calls").read_text() == "." * 24  # each case has two sets of data


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("x.dtype == np.float16", {"pass": 6, "skip": 6}),
        ("sign == 'minus'", {"pass": 6, "skip": 6}),
        ("sign == 'minus' and x.dtype == np.float16", {"pass": 9, "fail": 3}),
    ],
)
def test_only_a_whole_dtype_or_value_is_a_skip(project, when, expected):
    options = with_halve(project, misbehaving("raise NotImplementedError", when))
    assert statuses(project.run(*options, status=int("fail" in expected))) == expected


def test_an_empty_call_does_not_spoil_a_skip(project):
    kernel = misbehaving("raise NotImplementedError", "x.size and x.dtype == np.float16")
    options = with_halve(project, kernel, SPEC.replace("[1, 4, 9]", "[0, 4]"))
    assert statuses(project.run(*options)) == {"pass": 6, "skip": 2}


def test_a_selection_does_not_turn_a_refusal_into_a_skip(project):
    options = with_halve(project, misbehaving("raise NotImplementedError"))
    assert statuses(project.run(*options, "-k", "halve/sizes/n:4/sign:plus/float32", status=1)) == {"fail": 1}


@pytest.mark.parametrize(
    ("kernel", "words", "message"),
    [
        (misbehaving("raise NotImplementedError", "True"), [], "every case was skipped"),
        ("def halv(x): ...", [], "mine has no kernel for any of"),
        ("import missing_library", [], "No module named 'missing_library' (mine.py:1)"),
        ("def halve(:", [], "SyntaxError"),
        ("import os; os.abort()", [], "can't be loaded: killed by SIGABRT"),
        (REFERENCE, ["-k", "nothing"], "no case matches"),
        (REFERENCE, ["-k", "a and"], "expected words joined by"),
        (REFERENCE, ["--op", "halv"], "did you mean 'halve'?"),
        (REFERENCE, ["--backend", "iree-cpuu"], "did you mean 'iree-cpu'?"),
        (REFERENCE, ["--backend", "gone.py"], "gone.py: no such kernel file"),
        (REFERENCE, ["--suite", "extrem"], "did you mean 'extreme'?"),
        (REFERENCE, ["--timeout", "0"], "above 0"),
        ("open('ran', 'w')", ["--html", "no/folder.html"], "there is no folder no"),
        ("open('ran', 'w')", ["--json", "specs"], "it is a folder"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_call_exits_with_2(project, kernel, words, message):
    text = project.command("run", *with_halve(project, kernel), *words, status=2)
    assert message in text
    assert "Traceback" not in text
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_stops_the_workers_and_keeps_the_results(project, number):
    options = with_halve(project, misbehaving("open('hanging', 'w'); ctypes.PyDLL(None).sleep(600)"))
    command = [sys.executable, "-m", "opgauge", "run", *options, "-j1", "--timeout", "600", "--json", "r.json"]
    with subprocess.Popen(command, cwd=project.path, stdout=subprocess.DEVNULL) as run:
        while not (project.path / "hanging").exists():
            assert run.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
    deadline = time.monotonic() + 30
    while any(is_alive(worker) for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    if number != signal.SIGKILL:
        report = project.read_json("r.json")
        assert (run.returncode, statuses(report), report["environment"]["interrupted"]) == (130, {"pass": 4}, True)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


HOOK = "import opgauge\n@opgauge.hookimpl\ndef {}():\n    return {}\n"
PLUGINS = {
    "raises": ("raise RuntimeError('no licence')", "RuntimeError: no licence"),
    "crashes": ("import os; os.abort()", "killed by SIGABRT"),
    "misspelt": (HOOK.format("opgauge_backend", "[]"), "unknown hook 'opgauge_backend'"),
    "unmarked": ("def opgauge_backends(): ...", "is @opgauge.hookimpl missing?"),
    "mistyped": (HOOK.format("opgauge_backends", "[3]"), "not an opgauge.Backend"),
    "usurper": (HOOK.format("opgauge_backends", "[opgauge.FunctionBackend('numpy', {})]"), "already has a backend"),
    "bad_spec": (HOOK.format("opgauge_specs", "['site/bad']"), "bad.yaml:1: "),
    "fussy": (
        "import opgauge\nclass Fussy(opgauge.Backend):\n    name = 'fussy'\n"
        + "    def unavailable(self): return 'buy one'\n"
        + HOOK.format("opgauge_backends", "[Fussy()]"),
        "buy one",
    ),
}


@pytest.mark.slow
def test_a_broken_plugin_is_listed_and_stops_nothing(project):
    for name, (source, _) in PLUGINS.items():
        project.write(f"site/{name}.py", source)
    project.write("site/bad/bad.yaml", SPEC.replace("format: 1", "format: one"))
    project.write("site/broken-1.dist-info/METADATA", "Name: broken\nVersion: 1\n")
    project.write("site/broken-1.dist-info/entry_points.txt", "[opgauge]\n" + "".join(f"{n} = {n}\n" for n in PLUGINS))
    env = os.environ | {"PYTHONPATH": str(project.path / "site")}
    lines = project.command("list", "backends", "-b", "numpy", "-b", "fussy", env=env).splitlines()
    for name, (_, reason) in PLUGINS.items():
        assert any(name in line and reason in line for line in lines), name
    report = project.run("--op", "two_sum", "-k", "empty", env=env)
    assert statuses(report) == {"pass": 4}
    assert "the plugin raises is broken" in report["text"]
    assert "fussy is unavailable: buy one" in project.command("run", "-b", "fussy", env=env, status=2)


def test_progress_shows_on_a_terminal(project):
    main, terminal = os.openpty()
    command = [sys.executable, "-m", "opgauge", "run", *with_halve(project)]
    subprocess.run(
        command, cwd=project.path, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    )
    assert b"12/12" in os.read(main, 1 << 16)


@pytest.mark.slow
def test_listing(project):
    assert len(project.command("list", "cases", *with_halve(project)[:2], "--op", "halve").split()) == 12
    assert "float32, float16, bfloat16" in project.command("list", "operations")


def test_help_imports_nothing_heavy(project):
    imported = project.command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert [name for name in ("numpy", "iree", "rich", "yaml") if f" {name}\n" in imported] == []


@pytest.mark.slow
def test_only_the_kernels_run_in_the_kernel_python(project):
    options = with_halve(project, f"import sys\nassert 'other' in sys._xoptions\n{REFERENCE}")
    project.write("specs/halve_reference.py", f"import sys\nassert 'other' not in sys._xoptions\n{REFERENCE}")
    project.write("other", f'#!/bin/sh\nexec "{sys.executable}" -X other "$@"').chmod(0o755)

    def run(python, status):
        return project.command("run", *options, env=os.environ | {"OPGAUGE_KERNEL_PYTHON": python}, status=status)

    assert "12 passed, 0 failed" in run("./other", 0)
    assert "AssertionError" in run("", 2)
    assert "there is no such program" in run("./missing", 2)
    assert "must have opgauge installed" in run("false", 2)

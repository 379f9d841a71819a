"""The benchmark machinery. Speed itself belongs to the benchmarks: planted delays here are coarse sleeps."""

import importlib.util
import json
import os
import platform
import subprocess
import sys

import pytest

import opgauge
from opgauge.bench.comparison import Comparison
from opgauge.run.plan import Request, RunPlan
from support import REFERENCE, ROOT, SPEC, require, with_halve

QUICK = ("--rounds", 3, "--seconds", 0.01, "--retries", 0, "--json", "bench.json")
RECORDING = """
import os, zlib
def halve(x, *, sign):
    with open("calls", "a") as log:
        print(__name__.partition("_")[0], os.getpid(), zlib.crc32(x.tobytes()), len(os.sched_getaffinity(0)), file=log)
    return x / 2
"""


def timings(project, *words, status=0):
    text = project.command("bench", *words, *QUICK, status=status)
    return {timing["backend"]: timing for timing in project.read_json("bench.json")["timings"]}, text


def test_a_wrong_kernel_gets_no_time_unless_it_is_known(project):
    options = with_halve(project)
    for name in ("wrong", "known"):
        project.write(f"{name}.py", REFERENCE.replace("return x", "return 1 + x"))
    project.write("known.expected.yaml", "format: 1\nfailures: [{cases: '*', reason: Rough.}]")
    found, text = timings(project, *options, "-b", "wrong.py", "-b", "known.py", status=1)
    assert (found["wrong"]["median"], found["wrong"]["ratio"], found["known"]["status"]) == (None, None, "xfail")
    is_steady = not (found["mine"]["doubt"] or found["known"]["doubt"])
    assert found["mine"]["ratio"] == (found["known"]["median"] / found["mine"]["median"] if is_steady else None)
    assert found["mine"]["bytes_per_second"] == 2 * 64 * 64 * 4 / found["mine"]["median"]
    assert "known (known failure)" in text


def test_turns_alternate_on_equal_threads_and_fresh_inputs(project):
    options = with_halve(project, RECORDING)
    project.write("other.py", RECORDING)
    timings(project, *options, "-b", "other.py", "--threads", 1, "--as-called", "other")
    calls = [line.split() for line in (project.path / "calls").read_text().splitlines()]
    workers = {name: pid for name, pid, *_ in calls}  # the later worker of each is the timed one
    timed = [call for call in calls if call[1] == workers[call[0]]]
    turns = [name for i, (name, *_) in enumerate(timed) if not i or name != timed[i - 1][0]]
    assert turns == ["mine", "other"] * 5  # the first calls, three rounds, and the last call
    # Only the last call of each repeats another: it goes back to the first inputs, and isn't timed.
    assert len({(name, digest) for name, _, digest, _ in timed[:-2]}) == len(timed) - 2
    assert {threads for *_, threads in calls} == {"1"}


ERRATIC = """
import time
calls = 0
def halve(x, *, sign):
    global calls
    calls += 1
    time.sleep(0.3 * (calls > 4 and calls % 2))
    return x / 2
"""


def test_an_unsteady_workload_is_measured_again_and_then_gets_no_ratio(project):
    options = with_halve(project)
    project.write("erratic.py", ERRATIC)
    words = "-b", "erratic.py", "--rounds", 2, "--seconds", 0, "--retries", 1, "--json", "bench.json"
    assert "UNSTEADY" in project.command("bench", *options, *words)
    report = project.read_json("bench.json")
    for timing in report["timings"]:
        assert (timing["attempts"], len(timing["rounds"]), timing["ratio"]) == (2, 2, None)
        assert timing["no_ratio"]
        assert report["means"][timing["backend"]]["left_out"] == {"unsteady": [timing["case"]]}


ON_A_DEVICE = """
import opgauge
class Device(opgauge.FunctionBackend):
    on_host = False
@opgauge.hookimpl
def opgauge_backends():
    return [Device("device", {"halve": lambda x, *, sign: x / 2})]
"""


def test_a_device_is_not_held_to_the_limits_of_the_host(project):
    env = project.install_plugin("device", ON_A_DEVICE)
    text = project.command("bench", *with_halve(project)[:2], "-b", "device", *QUICK, env=env)
    [timing] = project.read_json("bench.json")["timings"]
    assert timing["bytes_per_second"] > 0
    assert timing["share_of_limit"] is None
    assert "no limit for device: it runs on a device" in text


def counting(body, parameters="x, *, sign", head=""):
    """A kernel that has the right answer in y, and knows the number of its call. The check makes fewer than ten."""
    start = f"import ctypes, os, time, zlib\nimport numpy as np\ncalls, seen = 0, {{}}\n{head}\n"
    return f"{start}def halve({parameters}):\n    global calls\n    calls += 1\n    y = x / 2\n    {body}\n"


WITH_OUT = "x, *, sign, out"
CHEATS = {
    "tired": (counting("if calls < 10: out[...] = y", WITH_OUT), "out of bounds"),
    "stale": (counting("if calls < 10: seen[0] = y\n    return seen[0].copy()"), "out of bounds"),
    "stale_once": (counting("if calls != 12: seen[0] = y\n    return seen[0].copy()"), "in call 12,"),
    "unwritten_once": (counting("if calls != 12: out[-1] = y[-1]\n    out[:-1] = y[:-1]", WITH_OUT), "y[63, "),
    "one_bit_once": (counting("y.view('u4')[40, 7] += calls == 12\n    return y"), "in call 12, y[40, 7]"),
    "by_sample": (counting("return seen.setdefault(x.flat[::997].tobytes(), y).copy() if calls > 9 else y"), "y["),
    "mutates": (counting("x[0, 0] += calls == 12\n    return y"), "changed its input x"),
    "mutates_an_edit": (
        counting("if calls == 12: x[x != seen[0]] = 0\n    seen[0] = x.copy()\n    return y"),
        "changed its input x",
    ),
    "raises": (counting("return y if calls != 12 else 1 / 0"), "raised ZeroDivisionError"),
    "narrows": (counting("return y if calls != 12 else y.astype('f2')"), "y is float16"),
}
MANY_CALLS = ("--rounds", 15, "--seconds", 0.001, "--retries", 0)  # A round has at least one, however short.


def many_calls(project, *words, status):
    project.command("bench", *words, *MANY_CALLS, "--json", "bench.json", status=status)
    return {timing["backend"]: timing for timing in project.read_json("bench.json")["timings"]}


@pytest.mark.parametrize("as_called", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_timed_call_is_judged(project, as_called):
    options = [*with_halve(project)]
    for name, (kernel, _) in CHEATS.items():
        project.write(f"{name}.py", kernel)
        options += ["-b", f"{name}.py", *["--as-called", name] * as_called]
    found = many_calls(project, *options, status=1)
    assert (found["mine"]["status"], found["mine"]["ratio"]) == ("pass", None)
    for name, (_, words) in CHEATS.items():
        assert (name, found[name]["status"], found[name]["median"]) == (name, "fail", None)
        assert found[name]["reason"].startswith("while being timed: ")
        assert words in found[name]["reason"]


def test_an_expected_failure_excuses_only_what_it_names(project):
    options = with_halve(project, counting("return y + 1 if calls < 12 else os.abort()"))
    project.write("mine.expected.yaml", "format: 1\nfailures: [{cases: '*', reason: Rough.}]")
    assert "SIGABRT" in many_calls(project, *options, status=1)["mine"]["reason"]
    project.write("mine.expected.yaml", "format: 1\nfailures: [{cases: '*', kinds: [wrong, crash], reason: Rough.}]")
    found = many_calls(project, *options, status=2)["mine"]
    assert (found["status"], found["median"]) == ("xfail", None)


def test_a_kernel_may_not_change_the_floating_point_mode(project):
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    kernel = counting(f"if calls == 12: ctypes.CDLL('libm.so.6').fesetround({upward})\n    return y")
    assert "floating-point mode" in many_calls(project, *with_halve(project, kernel), status=1)["mine"]["reason"]


def test_timing_has_a_memory_limit(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setattr("opgauge.isolation.backend.MEMORY_ALLOWANCE", 64 << 20)
    with_halve(project, counting("if calls == 12: seen[0] = np.ones(1 << 24); time.sleep(60)\n    return y"))
    plan = RunPlan(Request(backends=["mine.py"], specs=[project.path / "specs"], suite="benchmark", timeout=30))
    [[timing]] = Comparison(plan, rounds=15, seconds=0, as_called=()).run()
    assert timing.reason.startswith("while being timed: used more than")


@pytest.mark.slow
def test_a_reference_that_hangs_obeys_the_timeout(project):
    options = with_halve(project)
    project.write("specs/halve_reference.py", counting("time.sleep(600)"))
    assert "gave no answer within 15 s" in project.command("bench", *options, "--timeout", 1, status=2)


IN_PLACE = """
import opgauge
@opgauge.implements("halve", where="n % 48 == 0", in_place={"y": "x"}, alignment=256, reads_past=16)
def kernel(x, *, sign):
    assert x.ctypes.data % 256 == 0 and x.shape[1] == 48
    x /= 2
"""


def test_contracts_hold_while_timing_and_only_the_same_calls_get_ratios(project):
    options = with_halve(project)
    for name in ("moved", "twin"):
        project.write(f"{name}.py", IN_PLACE)
    found, text = timings(project, *options, "-b", "moved.py", "-b", "twin.py", "--as-called", "twin")
    assert {name: timing["rival"] for name, timing in found.items()} == {"mine": None, "moved": "twin", "twin": "moved"}
    assert found["moved"]["moved"] == {"n": 48}
    assert found["moved"]["bytes_per_second"] == 2 * 64 * 48 * 4 / found["moved"]["median"]
    assert "was moved to n=48" in text


def test_a_kernel_may_give_only_some_outputs(project):
    project.write(
        "only_y.py",
        """import opgauge
whole = opgauge.kernel("plain-numpy", "layer_norm")
@opgauge.implements("layer_norm", outputs=["y"])
def kernel(*inputs, **attributes):
    return whole(*inputs, **attributes)[0]
""",
    )
    found, _ = timings(project, "-b", "only_y.py", "--op", "layer_norm", "-k", "small")
    assert len(found["only_y"]["rounds"]) == 3


def test_garbage_where_anything_may_lie_hides_no_fault(project):
    body = "y[0] = 10.0 ** (calls % 30)\n    y.view('u4')[40, 7] += calls == 12\n    return y"
    options = with_halve(project, counting(body))
    reference = counting("return opgauge.Reference(y, ignored=np.arange(len(x))[:, None] == 0)", head="import opgauge")
    project.write("specs/halve_reference.py", reference)
    assert "in call 12, y[40, 7]" in many_calls(project, *options, status=1)["mine"]["reason"]


def test_a_named_backend_that_gets_no_time_is_an_error(project):
    options = with_halve(project)
    project.write("half.py", IN_PLACE.replace("n % 48 == 0", "T == 'float16'"))
    assert "nothing ran for the backend half" in timings(project, *options, "-b", "half.py", status=2)[1]


PERMUTE = """
format: 1
op: permute
reference: permute.py:permute
generator: {function: permute.py:order, makes: [order]}
inputs:
  order: {dtype: int32, shape: [n], index: n}
outputs:
  inverse: {dtype: int32, shape: [n]}
cases: {small: {n: 5}}
benchmarks: {large: {n: 500}}
"""
PERMUTE_CODE = """
import numpy as np
def order(rng, n):
    return {"order": rng.permutation(n)}
def permute(order):
    assert sorted(order) == [*range(len(order))]
    with open("calls", "a") as log:
        print(hash(tuple(order)), file=log)
    return np.argsort(order).astype("int32")
"""


def test_indices_are_drawn_anew_and_never_edited(project):
    project.write("specs/permute.yaml", PERMUTE)
    project.write("specs/permute.py", PERMUTE_CODE)
    project.write("mine.py", PERMUTE_CODE)
    found, _ = timings(project, "--specs", "specs", "-b", "mine.py")
    assert len(found["mine"]["rounds"]) == 3
    assert len({*(project.path / "calls").read_text().split()}) >= 3 * 3


def measure_as_asv(project, monkeypatch, kernel, method, samples=15):
    monkeypatch.chdir(project.path)
    with_halve(project, kernel)
    [suite] = opgauge.asv_suite([str(project.path / "mine.py")], ["halve"], [str(project.path / "specs")]).values()
    [backend] = suite.params[0]
    benchmark = getattr(suite(), method)
    for _ in range(samples):
        benchmark.setup(backend)
        benchmark(backend)
        benchmark.teardown(backend)


def test_asv_judges_the_calls_that_it_measures(project, monkeypatch):
    with pytest.raises(RuntimeError, match=r"in call 12, y\[40, 7\]"):
        measure_as_asv(project, monkeypatch, CHEATS["one_bit_once"][0], "time_call")


def test_asv_judges_the_call_whose_memory_it_measures(project, monkeypatch):
    kernel = counting(f"return y + (os.getpid() == {os.getpid()})")
    with pytest.raises(RuntimeError, match="in call 1, y"):
        measure_as_asv(project, monkeypatch, kernel, "peakmem_call", samples=1)


def test_asv_restores_inputs_and_skips_a_moved_workload(project, monkeypatch):
    measure_as_asv(project, monkeypatch, IN_PLACE.replace("48", "64"), "time_call", samples=3)
    with pytest.raises(NotImplementedError, match="doesn't take the sizes"):
        measure_as_asv(project, monkeypatch, IN_PLACE, "time_call")


def test_own_workloads_leave_expected_failures_alone(project):
    project.write("known.yaml", "format: 1\nfailures: [{reason: slow, cases: knn/many_queries/*}]")
    options = "--op", "knn", "--workload", "{queries: [3, 5], n: 9, k: 4, metric: l1}", "--expected", "known.yaml"
    assert "matches no case" not in project.command("bench", *options, *QUICK)


def test_own_workloads(project):
    found, _ = timings(project, "--op", "knn", "--workload", "{queries: [3, 5], n: 99, k: 4, metric: l1, T: float16}")
    assert [*found] == ["iree-cpu"]
    assert found["iree-cpu"]["flops"] == 2 * 3 * 5 * 99 / found["iree-cpu"]["median"]
    assert "--workload:1: unknown key 'rows'" in project.command(
        "bench", "--op", "knn", "--workload", "{rows: 3}", status=2
    )


class Repository:
    def __init__(self, project):
        require(importlib.util.find_spec("asv"), "asv")
        self.project = project
        self.env = os.environ | {"HOME": str(project.path)}  # where asv describes the machine
        self.git("init", "-q", "-b", "main")

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *words], cwd=self.project.path, text=True).strip()

    def commit(self, subject, kernel):
        self.project.write("mine.py", kernel)
        self.git("add", "mine.py", "specs")
        self.git("commit", "-q", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def asv(self, *words):
        done = subprocess.run(
            [sys.executable, "-m", "asv", *words], cwd=self.project.path, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def sleeper(seconds=0.01, factor=1):
    return f"import time\ndef halve(x, *, sign):\n    time.sleep({seconds})\n    return x / 2 * {factor}\n"


@pytest.mark.slow
def test_the_gate_names_the_commit_at_fault(project):
    repository = Repository(project)
    options = with_halve(project, spec=SPEC.replace("{ulp: 0.5}", "{rtol: 1e-3}"))
    first = repository.commit("first", sleeper())
    project.command("history", "init", *options)
    assert "exists already" in project.command("history", "init", *options, status=2)
    same = repository.commit("a comment", sleeper() + "# no change\n")
    assert "0 regressions in 4 measurements" in project.command("history", "gate", first, env=repository.env)

    repository.commit("twice the time", sleeper(0.02))
    repository.commit("fewer bits", sleeper(0.02, 1.0001))
    repository.commit("wrong", sleeper(0.02, 2).replace("x / 2 * 2", "x / 2 * 1.0001 + (x == x.max())"))
    repository.commit("removed", "")
    text = project.command("history", "gate", same, "--each", env=repository.env, status=1)
    blamed = [part.splitlines() for part in text.split("REGRESSION  ")[1:]]
    said = {
        (lines[0].partition(" ")[2], lines[1].partition("on mine.py ")[2].split(":")[0].split("x ")[-1])
        for lines in blamed
    }
    assert said == {
        ("twice the time", "slower"),
        ("fewer bits", "is less accurate"),
        ("wrong", "now fails"),
        ("wrong", "is less accurate"),
        ("removed", "is no longer covered"),
    }
    repository.asv("publish")
    assert len(json.loads((project.path / ".asv/html/index.json").read_text())["benchmarks"]) == 4


@pytest.mark.slow
def test_our_own_asv_suite_from_a_fresh_clone(project):
    subprocess.run(["git", "clone", "-q", ROOT, project.path], check=True)
    repository = Repository(project)
    repository.env |= {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))}  # noqa: PTH111
    repository.git("checkout", "-q", "-B", "main")
    repository.git("commit", "-q", "--allow-empty", "-m", "no change")
    repository.asv("machine", "--yes")
    repository.asv("run", "HEAD^!", "--bench", "layer_norm_small")
    assert "NOT SIGNIFICANTLY CHANGED" in repository.asv(
        "continuous", "HEAD^", "HEAD", "--bench", "layer_norm_small.*track"
    )
    repository.asv("publish")
    stored = [
        json.loads(path.read_text())["results"] for path in project.path.glob(".asv/results/*/*-virtualenv*.json")
    ]
    assert sorted(sum(row[0][0] > 0 for row in results.values()) for results in stored) == [2, 4]
    assert (project.path / ".asv/html/index.html").exists()

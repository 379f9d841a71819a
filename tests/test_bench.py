"""The benchmark machinery. Speed itself belongs to the benchmarks: planted delays here are coarse sleeps."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from support import REFERENCE, ROOT, SPEC, require, with_halve

QUICK = ("--rounds", 3, "--seconds", 0.01, "--json", "bench.json")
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
    assert found["mine"]["ratio"] == found["known"]["median"] / found["mine"]["median"]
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
    assert turns == ["mine", "other"] * 4
    assert len({(name, digest) for name, _, digest, _ in timed}) == len(timed)
    assert {threads for *_, threads in calls} == {"1"}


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

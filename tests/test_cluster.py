"""Runs and sweeps on a real Dask cluster, bound to 127.0.0.1."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from support import COSTLY_GROUPS, EXAMPLES, REFERENCE, SPEC, require, statuses, with_halve

pytestmark = pytest.mark.slow  # A cluster takes seconds to start, and to hand out each run.

LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
# Notes each call on a file that all workers share, and goes slowly enough for a test to step in.
SLOW = """
import os, time

def halve(x, *, sign):
    with open(os.environ["CALLS"], "a") as calls:
        print(os.environ["NAME"], file=calls)
    time.sleep(0.005)
    return x / (2 if sign == "plus" else -2)
"""
MANY = SPEC.replace("[1, 4, 9]", str(list(range(1, 61))))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Cluster:
    """A scheduler and its workers, as processes of this test."""

    def __init__(self, folder, *options):
        require(importlib.util.find_spec("distributed"), "Dask")
        self.folder, self.options, self.processes = folder, options, {}
        self.calls, announced = folder / "calls", folder / "scheduler.json"
        self._start("scheduler", "scheduler", "--port", "0", "--scheduler-file", announced)
        wait_until(lambda: announced.exists() and announced.read_text().endswith("}"))
        self.address = json.loads(announced.read_text())["address"]

    def _start(self, name, *words, **environment):
        (home := self.folder / name).mkdir()
        with (home / "log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "dask", *words, *LOCAL, *self.options],
                cwd=home,
                env=os.environ | {"NAME": name, "CALLS": str(self.calls), "TMPDIR": str(home)} | environment,
                stdout=log,
                stderr=log,
            )

    def add(self, name, **environment):
        self._start(name, "worker", self.address, "--name", name, "--nthreads", "1", "--no-nanny", **environment)
        wait_until(lambda: "Registered to" in (self.folder / name / "log").read_text())

    def has_called(self, name):
        return self.calls.exists() and name in self.calls.read_text()

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.add("alpha", HAS_DEVICE="1")
        cluster.add("beta")
        yield cluster


@pytest.fixture
def own(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


def verdicts(report):
    left_out = ("machine", "machines", "seconds")
    return [{key: value for key, value in result.items() if key not in left_out} for result in report["results"]]


def machines(report, backend=None):
    return {result["machine"].split()[0] for result in report["results"] if backend in (None, result["backend"])}


def start(project, cluster, *options):
    words = [sys.executable, "-m", "opgauge", "run", *options, "--scheduler", cluster.address, "--json", "out.json"]
    return subprocess.Popen(words, cwd=project.path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_same_verdicts_as_here(project, shared):
    options = "-b", EXAMPLES / "my_kernels.py", "-b", "iree-cpu", "--op", "layer_norm", "--seed", 3, "--shrink", 0
    options += "-k", f"not ({COSTLY_GROUPS})"
    there = project.run(*options, "--scheduler", shared.address, "--junit", "out.xml", status=1)
    assert verdicts(there) == verdicts(project.run(*options, status=1))
    assert machines(there) == {"alpha", "beta"}
    assert [facts["backends"].keys() for facts in there["environment"]["machines"].values()] == [
        {"my_kernels", "iree-cpu"}
    ] * 2
    assert "ran on alpha on " in there["text"]
    assert 'name="machine" value="beta on ' in (project.path / "out.xml").read_text()
    project.command(*there["findings"][0]["replay"].split()[1:], status=1)


def test_the_same_sweep_as_here(project, shared):
    project.write("mine.py", "import numpy as np\ndef tanh(x):\n    return np.tanh(np.minimum(x, 4.5))")
    options = "-b", "mine.py", "--dtype", "float32", "--between", 1, 9
    there = project.sweep(*options, "--scheduler", shared.address, status=1)
    assert verdicts(there) == verdicts(project.sweep(*options, status=1))
    assert len(there["results"][0]["machines"]) == 2


def test_files_reach_the_workers_and_no_others(project, shared):
    kernel = f"""
import os, pathlib
from helpers import divisor

def halve(x, *, sign):
    here = pathlib.Path(__file__).parent
    assert here != pathlib.Path({str(project.path)!r}) and not (here / "secret.py").exists()
    return x / divisor.of(sign) * float(open("data/factor").read())
"""
    options = with_halve(project, kernel, SPEC.replace("rows: 2", "rows: 2\n    x: fill.py:ones"))
    project.write("specs/fill.py", "def ones(rng, shape, dtype):\n    return 1.0")
    project.write("specs/halve_reference.py", "from deeper import halve")
    project.write("specs/deeper.py", REFERENCE)
    project.write("helpers/divisor.py", "def of(sign):\n    return 2 if sign == 'plus' else -2")
    project.write("data/factor", "1")
    project.write("secret.py", "")
    assert statuses(project.run(*options, "--scheduler", shared.address, "--send", "data")) == {"pass": 12}
    project.write("mine.expected.yaml", "format: 1\nfailures: [{reason: No data., cases: '*', kinds: [error]}]")
    assert statuses(project.run(*options, "--scheduler", shared.address)) == {"xfail": 12}
    wait_until(lambda: not list(shared.folder.rglob("opgauge-*")))
    wait_until(lambda: all(len(psutil.Process(p.pid).children()) <= 1 for p in shared.processes.values()))


def test_a_spec_named_by_its_full_path_uses_the_workers_copies(project, shared):
    kernel = REFERENCE.replace(":\n", ":\n    if x.itemsize == 2: raise NotImplementedError\n")
    with_halve(project, kernel, SPEC.replace("rows: 2", "rows: 2\n    x: fill.py:ones"))
    only_copies = f"import os\nassert 'CALLS' not in os.environ or not __file__.startswith({str(project.path)!r})\n"
    project.write("specs/fill.py", only_copies + "def ones(rng, shape, dtype):\n    return 1.0")
    options = "--specs", project.path / "specs", "-b", "mine.py", "--scheduler", shared.address
    assert statuses(project.run(*options)) == {"pass": 6, "skip": 6}
    project.write("specs/halve_reference.py", "def halve(x, *, sign):\n    return 1 / 0")
    assert f"error: {project.path}/specs/halve.yaml:3: " in project.command("run", *options, status=2)


def test_a_library_and_a_bundle_reach_the_workers(project, shared):
    require(shutil.which("gcc"), "a C compiler")
    shutil.copytree(EXAMPLES / "c", project.path / "c")
    build = ["gcc", "-shared", "-fPIC", "normalize.c", "-o", "libnormalize.so", "-lm"]
    subprocess.run(build, cwd=project.path / "c", check=True)
    chosen = "--op", "l2_normalize", "-k", "small_norms and float32"
    project.command("compile", "-b", "iree-cpu", "--op", "l2_normalize", "-o", "cpu.bundle")
    from_source = (project.path / "c/right.yaml").read_text()
    project.write("c/built.yaml", from_source.replace("source: normalize.c", "library: libnormalize.so"))
    backends = "-b", "c/right.yaml", "-b", "c/built.yaml", "-b", "iree-cpu:bundle=cpu.bundle"
    assert statuses(project.run(*backends, *chosen, "--scheduler", shared.address)) == {"pass": 6}


def test_a_case_goes_only_where_its_backend_is(project, shared):
    options = with_halve(project, spec=MANY)
    project.write("picky.py", "import os\nos.environ['HAS_DEVICE']\n" + REFERENCE)
    report = project.run(*options, "-b", "picky.py", "--scheduler", shared.address)
    assert statuses(report) == {"pass": 480}
    assert (machines(report, "picky"), "beta" in machines(report, "mine")) == ({"alpha"}, True)
    project.write("picky.py", "import a_missing_driver")
    text = project.command("run", *options, "-b", "picky.py", "--scheduler", shared.address, status=2)
    assert "no worker has it" in text
    assert f"{project.path}/picky.py can't be imported" in text


@pytest.mark.parametrize(("action", "kind"), [("ctypes.string_at(0)", "crash"), ("time.sleep(99)", "hang")])
def test_a_crash_or_a_hang_fails_once(project, shared, action, kind):
    log = project.path / "log"
    misbehave = f"    if x.shape[1] == 4:\n        print(1, file=open({str(log)!r}, 'a'), flush=True); {action}\n"
    options = with_halve(project, "import ctypes, time\n" + REFERENCE.replace(":\n", f":\n{misbehave}"))
    options += "-k", "float32 and plus", "--timeout", 3, "--shrink", 0
    here, calls = project.run(*options, status=1), log.read_text()
    there = project.run(*options, "--scheduler", shared.address, status=1)
    assert [result["kind"] for result in there["results"]] == [None, kind, None]
    assert (verdicts(there), log.read_text()) == (verdicts(here), 2 * calls)
    assert [process.poll() for process in shared.processes.values()] == [None] * 3


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_a_lost_worker_loses_and_doubles_nothing(project, own, how):
    own.add("alpha")
    own.add("beta")
    options = with_halve(project, SLOW, MANY)
    with start(project, own, *options) as front:
        wait_until(lambda: own.has_called("alpha"))
        getattr(own.processes["alpha"], how)()
        assert front.wait() == 0, front.stdout.read()
    cases = project.command("list", "cases", *options[:2], "--op", "halve").split()
    assert [(r["case"], r["status"]) for r in project.read_json("out.json")["results"]] == [(c, "pass") for c in cases]


def test_a_new_worker_takes_over_and_one_with_other_code_does_not(project, own):
    (older := own.folder / "older").mkdir()
    shutil.copytree(importlib.util.find_spec("opgauge").submodule_search_locations[0], older / "opgauge")
    (older / "opgauge" / "patch.py").write_text("LOOSER = True")
    own.add("alpha")
    own.add("stale", PYTHONPATH=str(older))
    with start(project, own, *with_halve(project, SLOW, MANY)) as front:
        wait_until(lambda: own.has_called("alpha"))
        own.processes["alpha"].kill()
        own.add("beta")
        assert front.wait() == 0, front.stdout.read()
    report = project.read_json("out.json")
    assert (statuses(report), own.has_called("stale")) == ({"pass": 240}, False)
    assert "is left out: its opgauge is missing, or differs" in report["notices"][0]


@pytest.mark.parametrize("lost", ["alpha", "scheduler"])
def test_a_lost_cluster_keeps_the_results_so_far(project, own, lost):
    own.add("alpha")
    with start(project, own, *with_halve(project, SLOW, MANY)) as front:
        wait_until(lambda: own.calls.exists() and own.calls.read_text().count("\n") > 350)
        own.processes[lost].kill()
        assert front.wait(90) == 2
        assert own.address in front.stdout.read().partition("error: ")[2]
    report = project.read_json("out.json")
    assert report["environment"]["interrupted"]
    assert 0 < statuses(report)["pass"] < 240


def test_tls(project, tmp_path_factory):
    require(shutil.which("openssl"), "openssl")
    folder = tmp_path_factory.mktemp("tls")
    key, cert = str(folder / "key.pem"), str(folder / "cert.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=cluster"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    flags = "--protocol", "tls", "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key
    settings = {"CA_FILE": cert, "CLIENT__CERT": cert, "CLIENT__KEY": key}
    environment = os.environ | {f"DASK_DISTRIBUTED__COMM__TLS__{name}": path for name, path in settings.items()}
    with contextlib.closing(Cluster(folder, *flags)) as cluster:
        cluster.add("alpha")
        options = *with_halve(project), "--scheduler", cluster.address
        assert cluster.address.startswith("tls://127.0.0.1:")
        assert statuses(project.run(*options, env=environment)) == {"pass": 12}
        assert "can't reach a Dask scheduler" in project.command("run", *options, status=2)


@pytest.mark.parametrize("address", ["", "127.0.0.1", "udp://127.0.0.1:1"])
def test_a_malformed_address(project, address):
    require(importlib.util.find_spec("distributed"), "Dask")
    [line] = project.command("run", "--scheduler", address, status=2).splitlines()
    assert "needs an address such as" in line

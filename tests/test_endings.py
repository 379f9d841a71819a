"""However a run ends, it ends at once and leaves nothing behind."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from opgauge.isolation.worker import Worker, WorkerLost
from support import REFERENCE, require, with_halve

ESCAPING = """
import os, subprocess, time
pids = [subprocess.Popen(["sleep", "60"], start_new_session=True).pid]
pids += [int(subprocess.check_output("setsid sleep 60 >/dev/null & echo $!", shell=True))]
with open("pids", "a") as file:
    print(*pids, file=file)
"""
SLOW = "import time\nopen('importing', 'w').close()\ntime.sleep(100)\n"


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def importing(project, *words, **options):
    """The command, once it has reached the slow import."""
    with subprocess.Popen([sys.executable, "-m", "opgauge", *words], cwd=project.path, **options) as front:
        try:
            wait_for((project.path / "importing").exists)
            yield front
        finally:
            front.kill()


def survivors(project):
    pids = [int(pid) for pid in (project.path / "pids").read_text().split()]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid)]


@pytest.mark.parametrize(("kernel", "status"), [(REFERENCE, 0), ("def halve(x, *, sign): os._exit(3)", 1)])
def test_a_kernels_children_end_with_the_run(project, kernel, status):
    project.run(*with_halve(project, ESCAPING + kernel), "-k", "n:4 and float32 and plus", status=status)
    assert not survivors(project)


def test_a_kernels_children_end_when_the_front_is_killed(project):
    with importing(project, "run", *with_halve(project, ESCAPING + SLOW)) as front:
        front.kill()
    wait_for(lambda: not survivors(project))


@pytest.mark.parametrize("command", ["run -b", "audit --op exp --wrong", "compile -o out -b"])
def test_ctrl_c_does_not_wait_for_a_kernel_file(project, command):
    project.write("slow.py", SLOW)
    with importing(project, *command.split(), "slow.py") as front:
        front.send_signal(signal.SIGINT)
        assert front.wait(30) == 130


def test_ctrl_c_does_not_wait_for_a_plugin(project):
    project.write("slow_plugin.py", SLOW)
    project.write("slow-1.dist-info/METADATA", "Name: slow\nVersion: 1\n")
    project.write("slow-1.dist-info/entry_points.txt", "[opgauge]\nslow = slow_plugin\n")
    with importing(project, "list") as front:
        front.send_signal(signal.SIGINT)
        assert front.wait(30) == 130


def test_a_killed_build_gives_up_its_lock_and_no_other(project):
    require(torch := importlib.util.find_spec("torch"), "PyTorch")
    baton = os.path.join(*torch.submodule_search_locations, "utils", "file_baton.py")  # noqa: PTH118
    for name in ("mine", "theirs"):
        (project.path / name).mkdir()
    other = project.write("unrelated/lock", "")
    build = f"""
import runpy, time
FileBaton = runpy.run_path({baton!r})["FileBaton"]  # It needs nothing else of PyTorch, whose import is slow.
assert FileBaton({str(project.path / "mine/lock")!r}).try_acquire()
unrelated = open({str(other)!r})
FileBaton({str(project.path / "theirs/lock")!r}).wait()
"""
    project.write("theirs/lock", "").chmod(0o755)
    worker = Worker(str)
    worker.timeout = 1
    with contextlib.closing(worker), pytest.raises(WorkerLost, match="no answer"):
        try:
            worker.call(execute, build)
        finally:
            assert (project.path / "mine/lock").exists()
    wait_for(lambda: not (project.path / "mine/lock").exists())
    assert (project.path / "theirs/lock").exists()
    assert other.exists()


def execute(_, code):
    exec(code, {})

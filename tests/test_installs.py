"""opgauge as users install it: from a wheel, from git, without the compiler, and with plugins."""

import os
import shutil
import subprocess
import sys

import pytest

from opgauge.cases.selection import choose_cases, keyword_filter
from support import EXAMPLES, ROOT, assert_all_conform, operations, require, statuses
from test_targets import DEFAULT_CASES, EMULATED, has_vulkan

pytestmark = pytest.mark.slow


def environment(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install(folder, *requirements)
    return folder


def install(folder, *requirements):
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *requirements], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def clean(tmp_path_factory, wheel):
    return environment(tmp_path_factory.mktemp("clean"), wheel, "pytest")


def test_the_main_job_from_a_wheel(project, clean):
    words = [clean / "bin/opgauge", "run", "--html", "r.html", "--json", "r.json"]
    done = subprocess.run(words, cwd=project.path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    own = [case for case in choose_cases(operations().values()) if not case.is_automatic and case.elements <= 8192]
    assert_all_conform(project.read_json("r.json"), DEFAULT_CASES + len(own))
    cold = os.environ | {"OPGAUGE_CACHE_DIR": str(project.path / "cold")}
    project.command("run", "--op", "softmax", "--dtype", "float32", python=clean / "bin/python", env=cold)
    assert "install opgauge with its extra [torch]" in project.command(
        "run", "-b", "torch", python=clean / "bin/python", status=2
    )


def test_plugins_as_packages_of_their_own(project, clean):
    python = clean / "bin/python"
    shutil.copytree(EXAMPLES / "plugin", project.path / "acme")
    project.command("new", "backend", "my-chip", python=python)
    install(clean, project.path / "acme", project.path / "my-chip")
    try:
        for name in ("acme", "my-chip"):
            count = statuses(project.run("-b", name, python=python))["pass"]
            tests = subprocess.run(
                [python, "-m", "pytest", "-q", name], cwd=project.path, capture_output=True, text=True
            )
            assert f"{count} passed in" in tests.stdout
        assert "score 100%" in project.command("audit", "--op", "row_max", python=python)
    finally:
        subprocess.run([python, "-m", "pip", "uninstall", "-qy", "acme-opgauge", "opgauge-my-chip"], check=True)


def test_bundles_run_from_a_git_install_without_the_compiler(project):
    requirements = subprocess.check_output([sys.executable, ROOT / "scripts/runtime_requirements.py"], text=True)
    bare = environment(project.path / "bare", *requirements.split())
    install(bare, "--no-deps", f"git+{ROOT.as_uri()}")
    python = bare / "bin/python"
    assert "name a bundle" in project.command("run", "-b", "iree-cpu", python=python, status=2)

    # A bundle of every operation runs in test_targets.py.
    names = "compensated_sum", "matmul", "quantized_matmul"
    options = [word for name in names for word in ("--op", name)]
    project.command("compile", "-b", "iree-cpu", *options, "-o", "cpu.bundle")
    chosen = [case.id for case in choose_cases([operations()[name] for name in names])]
    report = project.run("-b", "iree-cpu:bundle=cpu.bundle", *options, "-k", EMULATED, python=python)
    assert_all_conform(report, sum(map(keyword_filter(EMULATED), chosen)))
    project.run("-b", "iree-cpu:bundle=cpu.bundle,precision=int8", "--op", names[-1], "-k", "/tiles/", python=python)
    call = (
        "import opgauge, numpy; print(opgauge.kernel('iree-cpu:bundle=cpu.bundle', 'compensated_sum')(numpy.ones(9)))"
    )
    assert subprocess.check_output([python, "-c", call], cwd=project.path) == b"9.0\n"

    require(has_vulkan(), "a Vulkan device")
    project.command("compile", "-b", "iree-vulkan", "--op", "two_sum", "-o", "gpu.bundle")
    script = [ROOT / "scripts/check-gpu", "iree-vulkan", "gpu.bundle", "out", "--op", "two_sum"]
    subprocess.run(script, cwd=project.path, env=os.environ | {"PATH": f"{bare}/bin:{os.environ['PATH']}"}, check=True)
    assert all(timing["median"] for timing in project.read_json("out/timings.json")["timings"])

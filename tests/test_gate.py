"""The gate measures each commit's own code, and misses no new failure."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import opgauge
from support import REFERENCE, SPEC, require, with_halve

FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path, target=None):
        if name == "mylib":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("install", ["path", "finder", "links", "copy"])
def test_the_projects_modules_come_from_the_checkout(project, install):
    for root in ("tree", "tree/.asv/project"):
        project.write(f"{root}/src/mylib/__init__.py", "")
        project.write(f"{root}/src/mylib/core.py", f"WHO = {root!r}")
    project.write("tree/src/mylib/later.py", "")
    tree = project.path / "tree"
    packages = project.write("tree/env/site-packages/other.py", "WHO = 'installed'").parent
    if install == "path":
        project.write(packages / "e.pth", str(tree / "src"))
    elif install == "finder":
        project.write(packages / "e.pth", "import finder")
        project.write(packages / "finder.py", FINDER.format(str(tree / "src/mylib/__init__.py")))
    elif install == "links":
        (packages / "mylib").symlink_to(tree / "src/mylib")
    else:
        project.write(packages / "mylib/__init__.py", "")
        project.write(packages / "mylib/core.py", "WHO = 'copy'")
        project.write(packages / "mylib-1.dist-info/RECORD", "mylib/__init__.py,,\nmylib/core.py,,\n")
        project.write(
            packages / "mylib-1.dist-info/direct_url.json", json.dumps({"url": tree.as_uri(), "dir_info": {}})
        )
    startup = Path(opgauge.__file__).parent / "bench/asv_startup"
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [startup, packages])),
        "OPGAUGE_ASV_FOLDERS": json.dumps([str(tree / name) for name in (".", ".asv/project", "benchmarks")]),
    }
    script = f"import site; site.addsitedir({str(packages)!r}); import mylib.core, other\n"
    script += "print(mylib.core.WHO, other.WHO); import mylib.later"
    done = subprocess.run([sys.executable, "-P", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["tree/.asv/project", "installed"], done.stderr
    assert "No module named 'mylib.later'" in done.stderr


PLUGIN = """
import pathlib, opgauge, mylib

@opgauge.hookimpl
def opgauge_backends():
    return opgauge.FunctionBackend("plugged", vars(mylib))

@opgauge.hookimpl
def opgauge_specs():
    return pathlib.Path(__file__).parents[1] / "specs"
"""


class Repository:
    """A project in the src layout, which is on the path as under an editable install."""

    def __init__(self, project):
        require(importlib.util.find_spec("asv"), "asv")
        self.project = project
        path = filter(None, [str(project.path / "src"), os.environ.get("PYTHONPATH")])
        self.env = os.environ | {"HOME": str(project.path), "PYTHONPATH": os.pathsep.join(path)}
        self.git("init", "-q", "-b", "main")

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *words], cwd=self.project.path, check=True)

    def commit(self, library):
        self.project.write("src/mylib.py", library)
        self.git("add", "src", "specs", "mine.py")
        self.git("commit", "-q", "--allow-empty", "-m", "next")

    def history(self, *words, status=0):
        return self.project.command("history", *words, env=self.env, status=status)


@pytest.mark.slow
def test_a_skip_that_becomes_a_failure_is_a_regression(project):
    repository = Repository(project)
    options = with_halve(project, "from mylib import halve")
    repository.commit("def halve(x, *, sign): raise NotImplementedError")
    repository.history("init", *options)
    repository.commit("def halve(x, *, sign): return x")
    assert "on mine.py now fails" in repository.history("gate", "HEAD~1", "--bench", "bound", status=1)
    repository.commit(REFERENCE)
    assert "0 regressions in 1 measurements" in repository.history("gate", "HEAD~1", "--bench", "bound")
    assert "'typo'" in repository.history("gate", "HEAD", "--bench", "peakmem", "--bench", "typo", status=2)


@pytest.mark.slow
def test_a_plugin_comes_from_the_commit_even_with_a_new_operation(project):
    repository = Repository(project)
    with_halve(project)
    project.write("src/myplugin.py", PLUGIN)
    project.write("src/myplugin-1.dist-info/METADATA", "Name: myplugin\nVersion: 1\n")
    project.write("src/myplugin-1.dist-info/entry_points.txt", "[opgauge]\nmyplugin = myplugin\n")
    repository.commit(REFERENCE)
    project.write("specs/again.yaml", SPEC.replace("op: halve", "op: again"))
    repository.commit("def halve(x, *, sign): return x\nagain = halve")
    repository.history("init", "-b", "plugged")
    text = repository.history("gate", "HEAD~1", "--bench", "peakmem", status=1)
    failing = [line.split(".")[1].split("_")[0] for line in text.splitlines() if line.endswith("plugged now fails")]
    assert failing == ["again", "halve"], text

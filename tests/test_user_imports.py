"""The code that runs is the code beside the user's file, whatever else has its name."""

import os
import py_compile
import subprocess
import sys

import pytest

from opgauge.plugins import find_backend
from opgauge.user_files import code_files
from support import REFERENCE, SPEC, statuses, with_halve

LAZY = "def which():\n    {}\n    return WHO\n"
WAYS = {
    "module": "from helper import WHO\ndef which(): return WHO",
    "lazy": LAZY.format("from helper import WHO"),
    "package": LAZY.format("import pack.inner; WHO = pack.inner.WHO"),
    "alias": LAZY.format("import pack.inner as inner; WHO = inner.WHO"),
    "member": LAZY.format("from pack import inner; WHO = inner.WHO"),
    "namespace": LAZY.format("from plain import leaf; WHO = leaf.WHO"),
    "by_name": LAZY.format("import importlib.util; WHO = importlib.import_module('helper').WHO"),
    "through_a_sibling": LAZY.format("import middle; WHO = middle.which()"),
    "standard_name": LAZY.format("from colorsys import WHO"),
}


def write_folder(project, name):
    for module in ("helper", "pack/deep", "plain/leaf", "colorsys"):
        project.write(f"{name}/{module}.py", f"WHO = {name!r}")
    project.write(f"{name}/pack/__init__.py", "")
    project.write(f"{name}/pack/inner.py", "from . import deep\nfrom pack.deep import WHO\nassert deep.WHO == WHO")
    project.write(f"{name}/middle.py", WAYS["lazy"])
    for way, text in WAYS.items():
        project.write(f"{name}/k_{way}.py", text)


def ask(project, *files, first="", installed="site"):
    """What `which()` gives in each file, once one process has imported them all."""
    script = (
        f"{first}\nimport pathlib, sys\nfrom opgauge.user_imports import import_file\n"
        "modules = [import_file(pathlib.Path(file).absolute()) for file in sys.argv[1:]]\n"
        "print(*[module.which() for module in modules])"
    )
    path = os.pathsep.join(filter(None, [str(project.path / installed), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-c", script, *files]
    return subprocess.check_output(command, cwd=project.path, env=os.environ | {"PYTHONPATH": path}, text=True).split()


@pytest.mark.parametrize(("installed", "first"), [("none", ""), ("site", ""), ("site", "import helper, pack.inner")])
def test_each_folder_gets_its_own_modules(project, installed, first):
    for name in ("site", "a", "b"):
        write_folder(project, name)
    files = [f"{name}/k_{way}.py" for way in WAYS for name in "ab"]
    assert ask(project, *files, first=first, installed=installed) == ["a", "b"] * len(WAYS)


def test_a_folder_without_the_module_gets_the_installed_one(project):
    write_folder(project, "site")
    write_folder(project, "a")
    project.write("c/k.py", WAYS["lazy"])
    project.write("c/helper/notes.txt", "A folder of data is no module.")
    project.write("d/helper.py", WAYS["lazy"])  # It is named after the library that it wraps.
    assert ask(project, "a/k_lazy.py", "c/k.py", "d/helper.py") == ["a", "site", "site"]


def test_a_file_in_a_package_gets_that_package(project):
    write_folder(project, "site")
    write_folder(project, "a")
    project.write("a/pack/json.py", "raise RuntimeError")
    project.write("a/pack/k.py", "import json\n" + WAYS["package"])
    assert ask(project, "a/pack/k.py") == ["a"]
    sent = code_files([find_backend(str(project.path / "a/pack/k.py"), [])], [])  # to a cluster's workers
    assert {path.stem for path in sent} == {"k", "json", "__init__", "inner", "deep"}


def test_a_link_has_the_siblings_of_its_target(project):
    write_folder(project, "site")
    write_folder(project, "a")
    (project.path / "link.py").symlink_to("a/k_lazy.py")
    assert ask(project, "link.py") == ["a"]


def test_an_edit_is_not_hidden_by_bytecode(project):
    write_folder(project, "a")
    for module in ("helper", "pack/deep"):
        path = project.path / f"a/{module}.py"
        py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
        path.write_text("WHO = 'z'")
    assert ask(project, "a/k_module.py", "a/k_package.py") == ["z", "z"]


def test_siblings_named_like_libraries_break_nothing(project):
    with_halve(project)
    project.write("k/mine.py", "import numpy, math, os\nnumpy.zeros(1)\n" + REFERENCE)
    for name in ("numpy", "math", "os", "yaml", "rich", "json", "opgauge"):
        for folder in ("k", "specs"):
            project.write(f"{folder}/{name}.py", "raise RuntimeError")
    assert statuses(project.run("--specs", "specs", "-b", "k/mine.py")) == {"pass": 12}


def test_two_spec_folders_are_judged_by_their_own_helpers(project):
    for op, divisor in (("halve", 2), ("quarter", 4)):
        project.write(f"{op}/op.yaml", SPEC.replace("halve", op))
        project.write(f"{op}/{op}_reference.py", f"def {op}(x, *, sign):\n    from helper import D\n    return x / D")
        project.write(f"{op}/helper.py", f"D = {divisor}")
    project.write("mine.py", "def halve(x, *, sign): return x / 2\nquarter = halve")
    report = project.run("--specs", "halve", "--specs", "quarter", "-b", "mine.py", "--shrink", 0, status=1)
    assert {(r["op"], r["status"]) for r in report["results"]} == {("halve", "pass"), ("quarter", "fail")}


CALLABLES = """
import dataclasses, functools

def plain(x, *, sign, by=2):
    return x / (by if sign == "plus" else -by)

@dataclasses.dataclass
class Unhashable:
    def __call__(self, x, *, sign, out):
        out[...] = plain(x, sign=sign)

class Constructor:
    def __new__(cls, x, *, sign):
        return plain(x, sign=sign)

halve__unhashable = Unhashable()
halve__method = Unhashable().__call__
halve__partial = functools.partial(plain, by=2)
halve__class = Constructor
"""


def test_any_callable_is_a_kernel_or_a_reference(project):
    with_halve(project, CALLABLES)
    reference = "import dataclasses\n" + REFERENCE + "@dataclasses.dataclass\nclass C: __call__ = staticmethod(halve)\n"
    project.write("specs/halve_reference.py", reference + "halve = C()")
    backends = [f"--backend=mine.py:variant={name}" for name in ("unhashable", "method", "partial", "class")]
    assert statuses(project.run("--specs", "specs", *backends)) == {"pass": 48}


def test_annotations_may_name_what_only_a_type_checker_imports(project):
    kernel = REFERENCE.replace("(x,", "(x: Tensor,")
    options = with_halve(project, kernel, SPEC + "generator: {function: halve_reference.py:doubled, makes: [x]}\n")
    project.write("specs/halve_reference.py", kernel + "def doubled(rng, x: Tensor):\n    return {'x': 2 * x}\n")
    assert statuses(project.run(*options)) == {"pass": 12}


@pytest.mark.parametrize("choice", ["", "multiprocessing.set_start_method('fork')"])
def test_a_kernel_may_use_a_pool_of_processes(project, choice):
    kernel = f"""
        import multiprocessing
        {choice}

        def half(x):
            return x / 2

        def halve(x, *, sign):
            with multiprocessing.Pool(1) as pool:
                return pool.apply(half, [x if sign == "plus" else -x])
    """
    assert statuses(project.run(*with_halve(project, kernel), "-k", "n:9")) == {"pass": 4}

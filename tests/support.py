import collections
import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opgauge
from opgauge.run.catalog import Catalog
from opgauge_iree.gpu.discovery import find_device
from opgauge_iree.kernels import PLANNERS

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
WRONG, RIGHT = (ROOT / "tests" / "kernels" / name for name in ("wrong.py", "right.py"))
COSTLY_GROUPS = "/classes/ or /widths/ or /long_rows/ or /wide_batch/"  # of the automatic ones

# The layers of models have as many cases as all other operations together, and slower references. This leaves only
# some of their groups, which reach every compiled program. test_installs.py runs them all.
_LAYER_GROUPS = {
    "attention/": "together or hidden_rows or widest or many_tiles or speculative or /heads/ or /fills/",
    "conv2d": "together or /depthwise/ or /pointwise/ or /paths/ or /ties/",
    "quantized_matmul/": "/tiles/ or one_weight or one_nan",
    "scaled_matmul/": "/blocks/ or /codes/ or mixed_dtypes",
    "rope/": "/partial/ or /far/",
    "quantize_blocks/": "gaussian or /scales/",
    "swiglu/": "/tails/",
    "add_rms_norm/": "/tails/ or mixed_dtypes",
}
FEWER_LAYERS = " and ".join(f"(not {name} or {groups})" for name, groups in _LAYER_GROUPS.items())

# A whole spec in a few lines, for tests of everything that isn't about one operation.
SPEC = """\
format: 1
op: halve
reference: halve_reference.py:halve
dtypes: {T: [float32, float16]}
inputs:
  x: {dtype: T, shape: [rows, n]}
attributes:
  sign: {type: str, values: [plus, minus], default: plus}
outputs:
  y: {dtype: T, shape: [rows, n], tolerance: {ulp: 0.5}}
cases:
  sizes:
    rows: 2
    n: [1, 4, 9]
benchmarks:
  small: {x: [64, 64], T: float32, sign: plus}
automatic: false
"""
REFERENCE = "def halve(x, *, sign):\n    return x / (2 if sign == 'plus' else -2)\n"


def with_halve(project, kernel=REFERENCE, spec=SPEC):
    """Writes the spec and a kernel file. Gives the options that run them."""
    project.write("specs/halve.yaml", spec)
    project.write("specs/halve_reference.py", REFERENCE)
    project.write("mine.py", kernel)
    return "--specs", "specs", "--backend", "mine.py"


def require(present, what):
    """An optional part may be missing for a user, but never in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@functools.cache
def has_device(driver):
    try:
        return bool(find_device(driver, None))
    except opgauge.SetupError:
        return False


def build_library(project, source, library):
    require(shutil.which("cc"), "a C compiler")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], cwd=project.path, check=True)


def operations():
    return Catalog.load().operations


def iree_operations():
    """Those that our own kernels have."""
    return [op for op in operations().values() if op.name in PLANNERS]


def statuses(report):
    return dict(collections.Counter(result["status"] for result in report["results"]))


def conforms(case, status):
    """Where the terms cancel to less than their own rounding errors, float32 arithmetic can't keep the signal."""
    nearly_equal_vectors = "(data:offset|knn/classes/.*/d:1/.*)/metric:jensen_shannon"
    cancels = re.search(f"{nearly_equal_vectors}|ill_conditioned/n:(37|300)/x.bits:48/float32", case)
    return status == "pass" or (status == "inconclusive" and bool(cancels))


def assert_all_conform(report, count):
    assert [(r["case"], r["status"]) for r in report["results"] if not conforms(r["case"], r["status"])] == []
    assert len(report["results"]) == count


def vectors(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())


def array(stored):
    return stored and np.array(stored["data"], opgauge.DTYPES[stored["dtype"]]).reshape(stored["shape"])

"""Writes C kernels and their mappings, and judges them on a few cases without starting the command line."""

import shutil

import pytest
import yaml

from opgauge.cases.selection import choose_cases
from opgauge.plugins import find_backend
from opgauge.run.case_runner import CaseRunner
from support import operations, require

INCLUDES = "".join(f"#include <{name}.h>\n" for name in ("math", "stddef", "stdint", "stdio", "stdlib", "string"))
ROW = {"symbol": "f", "dtype": "float32", "arguments": ["x", "y", "size_t product(dims)"]}


@pytest.fixture(scope="session", autouse=True)
def c_compiler():
    require(shutil.which("cc"), "a C compiler")


def exp_of_row(before="", after=""):
    """The function that `ROW` describes, with statements before and after its work."""
    loop = "for (size_t i = 0; i < n; i++) y[i] = expf(x[i]);"
    return f"void f(float *x, float *y, size_t n) {{\n{before}\n{loop}\n{after}\n}}\n"


def write_mapping(project, code, entry, op="exp", **keys):
    project.write("kernel.c", INCLUDES + code)
    document = {"format": 1, "source": "kernel.c", **keys, "kernels": {op: entry}}
    return project.write("mine.yaml", yaml.safe_dump({key: value for key, value in document.items() if value}))


def judge(backend, op="exp", among="/tails/", most=4, timeout=60):
    """The results of the last few float32 cases that have `among` in their ids."""
    operation = operations()[op]
    cases = [case for case in choose_cases([operation], dtypes=["float32"]) if among in case.id][-most:]
    source = find_backend(str(backend), [])
    with CaseRunner([operation], timeout=timeout) as runner:
        runner.tries_levels = False
        return [runner.run(case, source) for case in cases]


def reasons(results):
    return "\n".join(f"{fault.kind}: {fault.reason}" for result in results for fault in result.faults)


def assert_pass(results):
    assert {result.status for result in results} == {"pass"}, reasons(results)

"""C functions as their authors wrote them: by value, with handles and scratch memory, and from source."""

import ctypes.util
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opgauge
from c_support import ROW, assert_pass, c_compiler, exp_of_row, judge, reasons, write_mapping  # noqa: F401
from opgauge.adapters.c.mapping import MappingFile
from support import EXAMPLES, build_library, require, statuses

SCALAR = {"symbol": "f", "arguments": ["float x"], "returns": "float y"}
X = np.linspace(-1, 1, 8, dtype=np.float32)


def test_a_scalar_function_of_the_c_library():
    assert_pass(judge(EXAMPLES / "c/libm.yaml"))


def test_the_users_function_is_judged_and_not_its_namesake_in_the_c_library(project):
    entry = SCALAR | {"symbol": "expf"}
    assert "wrong" in reasons(judge(write_mapping(project, "float expf(float x) { return 1 + x; }", entry)))
    through_another = "__attribute__((noinline)) float expf(float x) { return 1 + x; }\n" + exp_of_row()
    assert "wrong" in reasons(judge(write_mapping(project, through_another, ROW, flags=["-fno-builtin"])))
    with pytest.raises(opgauge.SetupError, match=r"kernel\.c has no 'expf'"):
        opgauge.kernel(write_mapping(project, "float my_exp(float x) { return expf(x); }", entry), "exp")


def test_each_lane_of_a_vector_is_judged(project):
    name = "__m128" if platform.machine() == "x86_64" else "float32x4_t"
    code = """typedef float four __attribute__((vector_size(16)));
              four f(four x) { return (four){expf(x[0]), expf(x[1]), expf(x[2]), expf(x[3])}; }"""
    entry = {"symbol": "f", "arguments": [f"{name} x"], "returns": f"{name} y"}
    assert_pass(judge(write_mapping(project, code, entry)))
    assert "wrong" in reasons(judge(write_mapping(project, code.replace("x[3]", "x[2]"), entry)))


def test_a_function_of_fixed_width_keeps_its_guards(project):
    code = "void f(const float *x, float *y) { for (int i = 0; i < 6; i++) y[i] = expf(x[i]); }"
    entry = {"symbol": "f", "dtype": "float32", "arguments": ["x", "y"], "lanes": 6}
    assert_pass(judge(write_mapping(project, code, entry)))
    assert "past the end of y" in reasons(judge(write_mapping(project, code.replace("< 6", "< 8"), entry), most=1))


def test_one_output_is_returned_and_another_goes_through_a_pointer(project):
    code = "float f(float a, float b, float *e) { float s = a + b, t = s - a; *e = (a - (s - t)) + (b - t); return s; }"
    entry = {"symbol": "f", "arguments": ["float a", "float b", "error"], "returns": "float sum"}
    assert_pass(judge(write_mapping(project, code, entry, op="two_sum"), "two_sum"))


def test_a_returned_value_is_the_whole_output(project):
    code = "float f(float *x, size_t n) { float s = 0; while (n--) s += x[n]; return s; }"
    entry = {"symbol": "f", "arguments": ["x", "size_t n"], "returns": "float total"}
    mapping = write_mapping(project, code.replace("float s", "long double s"), entry, op="compensated_sum")
    assert_pass(judge(mapping, "compensated_sum"))
    mapping = write_mapping(project, code, entry, op="compensated_sum")
    assert reasons(judge(mapping, "compensated_sum"))


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("work[i] = x[i]", ""),
        ("work[i] += x[i]", "wrong"),
        ("work[i] = work[i + 1] = x[i]", "wrote up to 4 bytes past the end of work"),
    ],
)
def test_scratch_memory_is_poisoned_and_guarded(project, statement, fault):
    code = f"""void f(float *x, float *y, size_t n, float *work) {{
                   if ((uintptr_t)work % 16) abort();
                   for (size_t i = 0; i < n; i++) {{ {statement}; y[i] = expf(work[i]); }} }}"""
    entry = ROW | {"arguments": [*ROW["arguments"], "work"], "scratch": {"work": "4 * product(dims)"}}
    found = reasons(judge(write_mapping(project, code, entry), most=1))
    assert fault in found
    assert bool(found) == bool(fault)


OPERATOR = """
static int started, alive;
int start(int key) { return started++ || key != 7; }
size_t *create(size_t n) { size_t *h = started && !alive && n != 3 ? malloc(8) : 0; if (h) *h = n, alive++; return h; }
int check(size_t *h) { return *h == 5 ? -2 : 0; }
void f(size_t *h, float *x, float *y) { for (size_t i = 0; i < *h; i++) y[i] = expf(x[i]); /* after */ }
void destroy(size_t *h) { free(h); alive--; }
"""
WITH_HANDLE = {
    "dtype": "float32",
    "create": [
        {"symbol": "create", "arguments": ["size_t product(dims)"], "returns": "handle"},
        {"symbol": "check", "arguments": ["handle"], "status": {-2: "unsupported"}},
    ],
    "symbol": "f",
    "arguments": ["handle", "x", "y"],
    "destroy": {"symbol": "destroy", "arguments": ["handle"]},
}
START = {"symbol": "start", "arguments": ["int 7"], "status": {0: "ok"}}


def test_init_runs_once_and_every_handle_is_destroyed(project):
    mapping = write_mapping(project, OPERATOR, WITH_HANDLE, init=START)
    opgauge.kernel(mapping, "exp")
    exp = opgauge.kernel(mapping, "exp")
    with pytest.raises(RuntimeError, match="create returned a null handle"):
        exp(X[:3])
    with pytest.raises(NotImplementedError, match="check returned -2"):
        exp(X[:5])
    for _ in range(2):
        np.testing.assert_allclose(exp(X), np.exp(X), rtol=1e-6)


def test_a_handle_that_works_only_once_fails(project):
    code = OPERATOR.replace("/* after */", "y[0] += *h == 0; *h = 0;")
    assert "state: differs between calls" in reasons(judge(write_mapping(project, code, WITH_HANDLE, init=START)))


def test_a_changed_header_or_static_library_is_noticed(project):
    def set_header(value):
        header = project.write("my headers/a.h", f"#define A {value}\n")
        os.utime(header, (0, 0))  # as an archive of sources would leave it

    def set_library(value):
        project.write("b.c", f"float b(void) {{ return {value}; }}")
        subprocess.run(["cc", "-fPIC", "-c", "b.c"], cwd=project.path, check=True)
        subprocess.run(["ar", "rcs", "libb.a", "b.o"], cwd=project.path, check=True)

    code = '#include "a.h"\nfloat b(void);\nfloat f(float x) { return A + b(); }'
    mapping = write_mapping(project, code, SCALAR, flags=["-Imy headers"], link_flags=["-L.", "-lb"])
    set_library(10)
    for change, value, total in [(set_header, 1, 11), (set_header, 2, 12), (set_library, 20, 22)]:
        change(value)
        assert opgauge.kernel(mapping, "exp")(X)[0] == total
    assert project.path / "my headers/a.h" in [*MappingFile(mapping).files()]


def test_two_libraries_with_one_signature_stay_apart(project):
    kernels = [
        opgauge.kernel(write_mapping(project, f"float f(float x) {{ return {i}; }}", SCALAR), "exp") for i in (1, 2)
    ]
    assert [kernel(X)[0] for kernel in kernels] == [1, 2]


def test_a_plain_call_into_a_built_library_needs_no_compiler(project):
    mapping = write_mapping(project, exp_of_row(), ROW, source=None, library="libk.so", compiler="absent")
    build_library(project, "kernel.c", "libk.so")
    np.testing.assert_allclose(opgauge.kernel(mapping, "exp")(X), np.exp(X), rtol=1e-6)


def test_a_library_for_another_processor_says_so(project):
    content = bytearray(Path(sys.executable).read_bytes())
    content[18:20] = (243).to_bytes(2, "little")  # the number of RISC-V in an ELF header
    project.write("libk.so", bytes(content))
    with pytest.raises(opgauge.SetupError, match=r"it is built for RISC-V \(64-bit\), and this machine is"):
        opgauge.kernel(write_mapping(project, "", ROW, source=None, library="libk.so"), "exp")


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({}, {"source": "gone.c"}, "source: there is no file"),
        ({}, {"source": None, "library": "libm.so.6"}, "name an installed library under `system_library`"),
        ({}, {"flags": ["-Dfloat=flaot"]}, r"can't compile kernel\.c:\n(.*\n)*.*flaot"),
        ({}, {"compiler": "cc -O3"}, "no program 'cc -O3'; write each argument as an item of a list"),
        ({}, {"init": {"symbol": "one", "status": {0: "ok"}}}, "one returned 1"),
        ({"symbol": 'f"); oops("'}, {}, "expected the name of a C function"),
        ({"arguments": ["double x"], "dtype": "float32"}, {}, "x is float32, which a double can't hold"),
        ({"arguments": ["__m128 x"]}, {}, "the same number of elements"),
        ({"arguments": ["svfloat32_t x"]}, {}, "unknown C type of elements"),
        ({"arguments": ["float x", "handle"]}, {}, "f has no handle to use"),
        ({"returns": "float z"}, {}, "unknown output 'z'"),
        ({"status": {1: "invalid"}}, {}, "can't return both a status and y"),
        ({"scratch": {"x": 4}}, {}, "this name is taken"),
        ({"scratch": {"work": "0 - 4"}}, {}, "which is no number of bytes"),
    ],
)
def test_mistakes_are_named(project, entry, keys, message):
    mapping = write_mapping(
        project, "float f(float x) { return x; }\nint one(void) { return 1; }", SCALAR | entry, **keys
    )
    with pytest.raises(opgauge.SetupError, match=rf"mine\.yaml:\d+: .*{message}"):
        opgauge.kernel(mapping, "exp")(X)


@pytest.mark.slow
def test_the_xnnpack_example(project):
    require(ctypes.util.find_library("XNNPACK"), "XNNPACK")
    report = project.run("-b", EXAMPLES / "c/xnnpack.yaml", "--dtype", "float32")
    assert statuses(report).keys() == {"pass"}

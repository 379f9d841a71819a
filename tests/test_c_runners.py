"""C kernels behind a runner: on other processors under QEMU, and on a stand-in for a board."""

import contextlib
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import opgauge
from c_support import ROW, assert_pass, c_compiler, exp_of_row, judge, reasons, write_mapping  # noqa: F401
from support import EXAMPLES, require, statuses
from test_c_signatures import OPERATOR, SCALAR, START, WITH_HANDLE, X

HERE = {"runner": ["env"]}  # which only starts its argument


def emulated(triple, qemu, *flags):
    require(shutil.which("clang-19") and shutil.which(qemu), f"Clang 19 and {qemu}")
    compiler = ["clang-19", f"--target={triple}", *flags]
    return {"compiler": compiler, "link_flags": ["-fuse-ld=lld"], "runner": [qemu, "-L", f"/usr/{triple}"]}


TARGETS = {
    "aarch64": ("aarch64-linux-gnu", "qemu-aarch64"),
    "arm": ("arm-linux-gnueabihf", "qemu-arm", "-march=armv7-a", "-mfpu=neon"),
    "riscv": ("riscv64-linux-gnu", "qemu-riscv64"),
}

# One program with a fault for each value of `attempt`, so that it is compiled once.
MISBEHAVIOURS = {
    'puts("noise on standard output"); getchar();': "",
    "y[n] = 0;": "overrun: wrote up to 4 bytes past the end of y",
    "y[-1] = 0;": "overrun: wrote up to 4 bytes before the start of y",
    "(void)((volatile float *)x)[n];": "overrun: touches memory past the end of an input",
    "(void)((volatile float *)x)[-1];": "overrun: touches memory before the start of an input",
    "x[0] = 7;": "mutation: changed its input x",
    "memset(y, 0, 4);": "wrong: y[0]",
    "abort();": "crash: killed by SIGABRT",
    "exit(0);": "crash: exited with status 0",
    "fesetround(FE_UPWARD);": "state: left the floating-point mode changed: the thread now doesn't round to nearest",
}


@pytest.mark.parametrize("target", ["here", *(pytest.param(name, marks=pytest.mark.slow) for name in TARGETS)])
def test_the_driver_sees_what_a_worker_would(project, target):
    keys = emulated(*TARGETS[target]) if target in TARGETS else HERE
    cases = "".join(f"case {i}: {statement} break;\n" for i, statement in enumerate(MISBEHAVIOURS))
    code = "#include <fenv.h>\n" + exp_of_row(after=f"switch (attempt) {{ {cases} }}").replace(
        "n)", "n, int attempt)", 1
    )
    mapping = write_mapping(project, code, ROW | {"arguments": [*ROW["arguments"], "int 1000"]}, **keys)
    text = mapping.read_text()
    for attempt, fault in enumerate(MISBEHAVIOURS.values()):
        mapping.write_text(text.replace("int 1000", f"int {attempt}"))
        results = judge(mapping, most=2)  # The second shows that the driver goes on after the first.
        assert [result.status for result in results] == ["fail" if fault else "pass"] * 2, reasons(results)
        assert all(fault in reasons([result]) for result in results), reasons(results)


def test_init_runs_again_after_a_crash(project):
    code = OPERATOR.replace("/* after */", "if (*h == 2) abort();")
    exp = opgauge.kernel(write_mapping(project, code, WITH_HANDLE, init=START, **HERE), "exp")
    with pytest.raises(Exception, match="killed by SIGABRT"):
        exp(X[:2])
    with pytest.raises(NotImplementedError, match="check returned -2"):
        exp(X[:5])
    np.testing.assert_allclose(exp(X), np.exp(X), rtol=1e-6)
    assert exp(X[:0]).shape == (0,)


def test_lists_strings_and_gaps_reach_the_driver(project):
    code = """void f(float *x, size_t gap, float *y, long *dims, int rank, const char *dtype) {
                  for (long i = 0; rank && i < dims[0]; i++)
                      y[i] = strcmp(dtype, "float32") ? 0 : x[i * gap]; }"""
    entry = {"symbol": "f", "arguments": ["x", "size_t x_stride", "y", "long[] dims", "int rank(dims)", "string T"]}
    column = X.reshape(4, 2)[:, :1]
    column.flags.writeable = False
    copy = opgauge.kernel(write_mapping(project, code, entry, **HERE), "exp")
    np.testing.assert_array_equal(copy(column), column)
    assert copy(X[0, ...]).shape == ()  # whose list of sizes is empty


# As ssh does, it prints a banner, joins its arguments into text for a shell, and starts in the board's home.
# The board has none of this machine's folders.
SHELL = """\
#!/bin/sh
board=$1; shift
case "$*" in /*) echo "sh: $*: not found" >&2; exit 127;; esac
echo "Welcome to the board"
cd "$board" && env -i /bin/sh -c "$*" || exit 255
"""
PUSH = '#!/bin/sh\necho copied >> "$2/../log"; cp -r "$1" "$2"\n'


@pytest.fixture
def board(project):
    (home := project.path / "the board").mkdir()
    for name, script in {"shell": SHELL, "push": PUSH}.items():
        project.write(name, script).chmod(0o755)
    return {"runner": ["./shell", str(home)], "copy": ["./push", "{folder}", str(home)], "copied_to": "."}


def test_a_library_is_copied_to_a_board_when_it_is_not_there(project, board):
    mapping = write_mapping(project, "", SCALAR, source=None, library="libk.so", **board)

    def build(value):
        project.write("k.c", f"float f(float x) {{ return {value}; }}")
        subprocess.run(["cc", "-shared", "-Wl,-soname,libk.so.1", "k.c", "-o", "libk.so"], cwd=project.path, check=True)

    def result_and_copies():
        return opgauge.kernel(mapping, "exp")(X)[0], (project.path / "log").read_text().count("copied")

    build(1)
    assert result_and_copies() == (1, 1)
    assert result_and_copies() == (1, 1)
    build(2)
    assert result_and_copies() == (2, 2)
    for folder in (project.path / "the board").iterdir():
        shutil.rmtree(folder)
    assert result_and_copies() == (2, 3)


def test_a_hung_kernel_ends_when_its_input_closes(project, board):
    """That is all that a board sees of a run that was killed."""
    leave_pid = 'FILE *file = fopen("../pid", "w"); fprintf(file, "%d", getpid()); fclose(file);'
    code = "#include <unistd.h>\n" + exp_of_row(f"{leave_pid} for (;;) pause();")
    mapping = write_mapping(project, code, ROW, **board)
    script = f"import opgauge, numpy; opgauge.kernel({str(mapping)!r}, 'exp')(numpy.ones(3, 'float32'))"
    pid = project.write("pid", "")
    with subprocess.Popen([sys.executable, "-c", script]) as owner:
        while not pid.read_text() and owner.poll() is None:
            time.sleep(0.02)
        kernel = psutil.Process(int(pid.read_text()))
        owner.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 60
        while kernel.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert "hang: no answer" in reasons(judge(mapping, most=1, timeout=0.3))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"runner": ["absent"]}, "runner: can't start 'absent'"),
        ({"runner": ["sh", "-c", "echo no route >&2; exit 255"]}, "ended with status 255\nno route"),
        ({"runner": ["sh", "-c", '"$0" < /dev/null']}, "the driver didn't start"),
        ({"runner": ["sh", "-c", "\"$0\" | stdbuf -o0 tr '\\n' '\\r'"]}, "it changes the bytes"),
        ({"runner": [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1])"]}, "must not use a terminal"),
        ({"runner": ["yes"]}, "it prints something other than the driver's answer"),
        ({**HERE, "copy": ["false", "{folder}"], "copied_to": "."}, "copy: false .* ended with status 1"),
        ({**HERE, "copy": ["cp"], "copied_to": "."}, "copy: write .{folder}., in quotes"),
        ({**HERE, "copy": ["cp", "{folder}"]}, "the key 'copied_to' is missing"),
        ({**HERE, "copy": ["cp", "{folder}"], "copied_to": "a; b"}, "copied_to: expected a path of letters"),
    ],
)
def test_mistakes_are_named(project, keys, message):
    with pytest.raises(opgauge.SetupError, match=message):
        opgauge.kernel(write_mapping(project, exp_of_row(), ROW, **keys), "exp")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64", "arm"])
def test_neon_vectors_by_value(project, target):
    code = """#include <arm_neon.h>
              float32x4_t f(float32x4_t x) { for (int i = 0; i < 4; i++) x[i] = expf(x[i]); return x; }"""
    entry = {"symbol": "f", "arguments": ["float32x4_t x"], "returns": "float32x4_t y"}
    assert_pass(judge(write_mapping(project, code, entry, **emulated(*TARGETS[target]))))


@pytest.mark.slow
def test_a_number_must_fit_the_targets_type(project):
    entry = ROW | {"arguments": ["x", "y", "size_t 2**32"]}
    exp = opgauge.kernel(write_mapping(project, exp_of_row(), entry, **emulated(*TARGETS["arm"])), "exp")
    with pytest.raises(NotImplementedError, match="doesn't fit in size_t"):
        exp(X)


@pytest.mark.slow
def test_the_riscv_example_and_a_fault_that_only_one_vector_length_shows(project):
    emulated(*TARGETS["riscv"])
    shutil.copytree(EXAMPLES / "c", project.path, dirs_exist_ok=True)
    short = project.path / "riscv.yaml"
    long = project.write("long.yaml", short.read_text().replace("vlen=128", "vlen=512"))
    assert statuses(project.run("-b", short, "-b", long, "--dtype", "float32", "-k", "not large")).keys() == {"pass"}
    source = project.path / "exp_rvv.c"
    source.write_text(source.read_text().replace("y += vl", "y += 8"))
    assert_pass(judge(short))
    assert "wrong" in reasons(judge(long))


@pytest.mark.slow
def test_every_command_works_behind_a_runner(project):
    keys = emulated(*TARGETS["aarch64"])
    write_mapping(project, exp_of_row(after="if (n > 16) y[n - 1] = 0;"), ROW, **keys)
    [finding] = project.run("-b", "mine.yaml", "-k", "tails", status=1)["findings"]
    replay = finding["replay"].split()[1:]
    assert "y[16] is 0" in project.command(*replay, status=1)
    assert "1 failed" in project.command("sweep", "-b", "mine.yaml", "--between", 1, 1.01, status=1)
    write_mapping(project, exp_of_row(), ROW, **keys)
    project.command(*replay)
    project.command("sweep", "-b", "mine.yaml", "--between", 1, 1.01)


@pytest.mark.slow
def test_a_benchmark_takes_the_targets_clock(project):
    """This one moves only while the kernel runs."""
    clock = """#include <time.h>
               static long ticks;
               int clock_gettime(clockid_t id, struct timespec *t) { *t = (struct timespec){0, ticks}; return 0; }\n"""
    write_mapping(project, clock + exp_of_row("ticks += 1234;"), ROW, **HERE)
    options = "--op", "exp", "--workload", "{x: [64], T: float32}", "--rounds", 2, "--seconds", 0.01
    [timing] = project.run("-b", "mine.yaml", *options, command="bench")["timings"]
    assert (timing["status"], timing["median"]) == ("pass", 1234e-9)


@pytest.mark.slow
def test_the_aarch64_example(project):
    """With the compiler that the other tests use, which saves installing another."""
    keys = emulated(*TARGETS["aarch64"])
    shutil.copytree(EXAMPLES / "c", project.path, dirs_exist_ok=True)
    mapping = project.path / "aarch64.yaml"
    clang = f"{keys['compiler']}\nlink_flags: {keys['link_flags']}"
    mapping.write_text(mapping.read_text().replace("[aarch64-linux-gnu-gcc]", clang))
    assert_pass(judge(mapping, "l2_normalize"))

"""The line at fault in a C kernel: from AddressSanitizer, and in gdb."""

import re
import shutil

import pytest

import opgauge
from c_support import INCLUDES, ROW, assert_pass, c_compiler, exp_of_row, judge, reasons, write_mapping  # noqa: F401
from support import build_library, require

pytestmark = pytest.mark.slow

LINE = INCLUDES.count("\n") + 4  # of the statements after the loop in `exp_of_row`
AT = f" at kernel.c:{LINE} in f"
READ_PAST = "volatile float next = x[n];"


def sanitized(project, after, entry=ROW, **keys):
    return judge(f"{write_mapping(project, exp_of_row(after=after), entry, **keys)}:sanitize=address", most=2)


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        (READ_PAST, "overrun: AddressSanitizer: a read of 4 bytes goes past the end of x"),
        ("y[-8] = 0;", "overrun: AddressSanitizer: a write of 4 bytes goes before the start of y"),
        ("memmove(y, y + 1, 4 * n);", "bytes goes past the end of y"),
        ("volatile float own[8]; own[n % 1 + 8 + (n == 0)] = 0;", "stack-buffer-overflow in a write of 4 bytes"),
        ("float *volatile p = malloc(4); free(p); y[0] = *p;", "crash: AddressSanitizer: heap-use-after-free"),
        ("*(volatile float *)n = 0;", "crash: killed by SIGSEGV"),
    ],
)
def test_the_line_is_named(project, statement, fault):
    for result in sanitized(project, statement):
        assert fault + AT in reasons([result])
        assert result.printed.splitlines()[-1].startswith("SUMMARY: AddressSanitizer")


def test_a_read_that_the_contract_allows_passes(project):
    assert_pass(sanitized(project, READ_PAST, ROW | {"reads_past": 4}))


def test_a_bad_read_hides_neither_wrong_values_nor_a_bad_write(project):
    found = reasons(sanitized(project, f"{READ_PAST} y[0] = -1;"))
    assert "a read of 4 bytes" in found
    assert "wrong: y[0] is -1" in found
    assert all(any(f.is_stray_write for f in result.faults) for result in sanitized(project, f"{READ_PAST} y[n] = 0;"))


def test_code_that_the_sanitizer_cannot_see_is_refused(project):
    mapping = write_mapping(project, exp_of_row(), ROW, source=None, library="libk.so")
    build_library(project, "kernel.c", "libk.so")
    with pytest.raises(opgauge.SetupError, match=r"can't see into libk\.so"):
        opgauge.kernel(f"{mapping}:sanitize=address", "exp")
    with pytest.raises(opgauge.SetupError, match="unknown sanitizer 'adress'"):
        opgauge.kernel(f"{mapping}:sanitize=adress", "exp")
    assert "needs a C mapping" in project.command("run", "-b", "numpy", "--sanitize", "address", status=2)


def test_gdb_stops_at_the_line(project):
    require(shutil.which("gdb"), "gdb")
    write_mapping(project, exp_of_row(after=READ_PAST), ROW)
    options = "-b", "mine.yaml", "-k", "tails/dims:17", "--dtype", "float32", "--shrink", 0
    [finding] = project.run(*options, "--sanitize", "address", status=1)["findings"]

    def stop(*options):
        """Where gdb's prompt finds itself."""
        text = project.command(*finding["replay"].split()[1:], "--gdb", *options, input="frame\n", status=1)
        return int(re.search(r"\(gdb\) #\d+ .*?\bf \(.*?kernel\.c:(\d+)", text, re.DOTALL)[1])

    assert stop() == LINE
    assert stop("-b", "mine.yaml") == LINE  # by the protected page alone
    write_mapping(project, exp_of_row(after="y[0] = -1;"), ROW)
    assert stop("-b", "mine.yaml") < LINE  # A wrong value has no line, so it stops at the start.

"""Cases for a machine with no operating system, and the verdict on what comes back."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import opgauge
from c_support import ROW, c_compiler, exp_of_row, write_mapping  # noqa: F401
from opgauge.adapters.c.mapping import MappingFile
from opgauge.cases.selection import choose_cases
from opgauge.export import folder
from opgauge.export.c_source import c_files
from opgauge.export.choice import Chooser, contracts_for
from opgauge.export.returned import read_returned
from opgauge.judge.bounds import Bound
from opgauge.judge.intervals import intervals_of
from opgauge.judge.reference import Reference
from opgauge.spec.model import Tolerance
from support import EXAMPLES, SPEC, operations, require, statuses, with_halve
from test_c_signatures import OPERATOR, START, WITH_HANDLE

MAIN = """
#include <stdio.h>
#include "opgauge_check.h"
static void print(const char *text) { fputs(text, stdout); fflush(stdout); }
int main(void) { return opgauge_check_all(print, true) != 0; }
"""


def within(low, high, values):
    return np.where(np.isnan(values), np.isnan(high), (low <= values) & ~(values > high))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "int8", "uint8"])
@pytest.mark.parametrize("constants", [{}, {"ulp": 0.5}, {"ulp": 2, "atol": 0.01, "rtol": 0.1}])
def test_intervals_allow_just_what_the_judge_does(name, constants):
    """On every value of a small type."""
    dtype = opgauge.DTYPES[name]
    floats = [0, -0.0, 1, -1.2345, 1e-7, 1e-39, 65500, -65600, 3.39e38, 1e300, np.inf, -np.inf, np.nan]
    centres = np.array(floats if "float" in name else [0, 1, 100, 127])
    tolerance = Tolerance({key: {name: value} for key, value in constants.items()})
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        for centre, alternative in zip(centres, np.where(centres == 1, 7, centres), strict=True):
            one = Bound(Reference(np.array([centre]), alternative=alternative), tolerance, dtype, name)
            many = Bound(Reference(np.full(every.size, centre), alternative=alternative), tolerance, dtype, name)
            found = intervals_of([one])
            spans = zip([*found.low, *found.other_low], [*found.high, *found.other_high], strict=True)
            allowed = np.logical_or.reduce([within(low, high, every) for low, high in spans])
            np.testing.assert_array_equal(allowed, many.shares(every) <= 1, err_msg=str(centre))


def exported(project, mapping, op, keep, budget=1 << 15):
    """As `opgauge export` does, into the folder `out`."""
    contracts = contracts_for([operations()[op]], file := MappingFile(mapping), None)
    cases = [case for case in choose_cases(contracts, dtypes=["float32"]) if re.search(keep, case.id)]
    chosen = Chooser(contracts, file, seed=0).choose(cases, budget, ram=1 << 20)
    export_id, files = folder.data_files(chosen, contracts, mapping, None, seed=0)
    for name, content in (files | c_files(chosen, file, export_id)).items():
        project.write(f"out/{name}", content.encode() if isinstance(content, str) else content)


def checked(project, source="kernel.c"):
    """Builds the export with a kernel and runs it here. Gives whether all passed, and the log."""
    project.write("main.c", MAIN)
    ours = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers", "-ffreestanding", "-c"]
    subprocess.run(["cc", *ours, "out/opgauge_cases.c", "out/opgauge_check.c"], cwd=project.path, check=True)
    objects = ["opgauge_cases.o", "opgauge_check.o"]
    subprocess.run(["cc", "-Iout", "main.c", source, *objects, "-lm", "-o", "firmware"], cwd=project.path, check=True)
    done = subprocess.run(["./firmware"], cwd=project.path, capture_output=True, text=True, check=False)
    project.write("log", done.stdout)
    return done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("after", "found"),
    [
        ("", None),
        ("y[n - 1] *= 1.00001f;", "outside its interval: element 16 of y"),
        ("y[0] = NAN;", "outside its interval: element 0 of y"),
        ("y[n] = 0;", "fault overrun: wrote past the end of y"),
        ("x[-1] = 0;", "fault overrun: wrote before the start of x"),
        ("x[3] = 0;", "fault mutation: changed its input x"),
        ("y[0] = fmaxf(y[0], x[n]);", "outside its interval: element 0 of y"),
        ("y[0] += x[n] * 0;", "outside its interval: element 0 of y"),
    ],
)
def test_the_checker_alone(project, after, found):
    exported(project, write_mapping(project, exp_of_row(after=after), ROW), "exp", "tails/dims:17/")
    passes, log = checked(project)
    assert passes == (not found)
    assert (found or "opgauge: pass") in log


def test_handles_and_statuses_are_exported(project):
    mapping = write_mapping(project, OPERATOR, WITH_HANDLE, init=START)
    exported(project, mapping, "exp", "tails/dims:[457]/")
    _, log = checked(project)
    assert re.findall("opgauge: (pass|fault.*)", log) == ["pass", "fault error: a function returned -2", "pass"]


def test_a_damaged_or_foreign_log_gets_no_verdict(project):
    exported(project, write_mapping(project, exp_of_row(after="y[n] = 0;"), ROW), "exp", "tails/dims:[457]/")
    _, log = checked(project)
    export = folder.load(project.path / "out")

    def read(text):
        return read_returned(export, [project.write("log", text.encode())])

    stamped = "booting\r\n" + "".join(f"[0.1] {line}\r\n" for line in log.splitlines())
    assert [seen.faults[0].kind for [seen] in read(stamped).values()] == ["overrun"] * 3
    assert read(log[:-30])[2][0].faults[0].kind == "crash"
    for text, message in [
        (re.sub(".*fault.*\n", "", log), "characters were lost or changed"),
        (log.replace(export.id, "0" * 12), "comes from another export"),
        ("booting\n", "has no output of any case"),
    ]:
        with pytest.raises(opgauge.SetupError, match=message):
            read(text)


def test_an_export_does_not_replace_the_data_of_a_spec(project):
    with_halve(project, spec=SPEC.replace("cases:", "cases:\n  real: {file: cases.npz}"))
    np.savez(data := project.path / "specs/cases.npz", x=np.ones((3, 7)))
    assert "would be lost" in project.command("export", "--specs", "specs", "--op", "halve", "-o", "specs", status=2)
    assert np.load(data).files == ["x"]


@pytest.mark.slow
def test_a_log_gets_the_full_diagnosis(project):
    write_mapping(project, exp_of_row(after="if (n > 16 && n % 8) y[n - 1] = 0;"), ROW)
    assert "bytes of RAM" in project.command("export", "-b", "mine.yaml", "-k", "tails", "-o", "out")
    _, log = checked(project)
    report = project.run("out", "log", command="judge", status=1)
    assert statuses(report) == {"pass": log.count("opgauge: pass"), "fail": log.count("opgauge: FAIL")}
    [finding] = report["findings"]
    assert "only where" in finding["pattern"]
    project.command(*finding["replay"].split()[1:], status=1)

    write_mapping(project, exp_of_row(), ROW)
    _, log = checked(project)
    project.command("judge", "out", "log")
    project.write("log", log[: log.index("opgauge: case 5 ")])
    assert "have no outputs; the first is 5" in project.command("judge", "out", "log", status=2)


@pytest.mark.slow
def test_arrays_go_out_and_come_back(project):
    """knn has no intervals, since one output depends on the other."""
    options = "--op", "layer_norm", "--op", "knn", "--dtype", "bfloat16", "-k", "tails", "--budget", "40k"
    assert "only `opgauge judge` can judge" in project.command("export", *options, "-o", "out")
    arrays = np.load(project.path / "out/cases.npz")
    outputs = {}
    for number, case in enumerate(project.read_json("out/cases.json")["cases"]):
        given = {
            name: arrays[f"{number}.{name}"].view(opgauge.DTYPES[a["dtype"]]) for name, a in case["inputs"].items()
        }
        inputs = [given.get(tensor.name) for tensor in operations()[case["op"]].inputs]
        results = opgauge.kernel("numpy", case["op"])(*inputs, **case["attributes"])
        outputs |= {f"{number}.{name}": result for name, result in zip(case["outputs"], results, strict=True)}
    np.savez(project.path / "back.npz", **outputs)
    assert statuses(project.run("out", "back.npz", command="judge")).keys() == {"pass"}
    outputs |= {name: array + 1 for name, array in outputs.items() if name.endswith(".indices")}
    outputs |= {name: array.astype(float) for name, array in outputs.items() if name.endswith(".mean")}
    np.savez(project.path / "back.npz", **outputs)
    findings = project.run("out", "back.npz", command="judge", status=1)["findings"]
    assert {(finding["op"], finding["kind"]) for finding in findings} == {("knn", "wrong"), ("layer_norm", "type")}
    assert "has no output of any case" in project.command("judge", "out", "out/cases.npz", status=2)


@pytest.mark.slow
def test_the_cortex_m_example_keeps_its_budget(project):
    require(shutil.which("clang-19") and shutil.which("qemu-system-arm"), "Clang 19 and qemu-system-arm")
    shutil.copytree(EXAMPLES / "c/cortex_m", project.path, dirs_exist_ok=True)
    project.command("export", "-b", "two_sum.yaml", "-o", "out", "--budget", "32k", "--ram", "2k")

    def run():
        done = subprocess.run(["./run.sh", "out"], cwd=project.path, capture_output=True, check=False, timeout=120)
        project.write("log", done.stdout)
        return done.returncode

    assert run() == 0
    assert statuses(project.run("out", "log", command="judge")).keys() == {"pass"}
    with (project.path / "out/firmware").open("rb") as file:
        sizes = {s.name: s["st_size"] for s in ELFFile(file).get_section_by_name(".symtab").iter_symbols()}
    assert 16 << 10 < sum(size for name, size in sizes.items() if re.match("table_|opgauge_cases", name)) <= 32 << 10
    assert sizes["opgauge_memory"] <= 2 << 10

    source = project.path / "two_sum.c"
    source.write_text(source.read_text().replace("__builtin_fabsf", ""))
    assert run() == 1
    project.command("judge", "out", "log", status=1)
    assert "nothing to export" in project.command("export", "-b", "two_sum.yaml", "-o", "out", "--budget", 99, status=2)


def test_outputs_are_judged_by_the_tolerances_of_their_export(project):
    specs = with_halve(project, spec=SPEC.replace("ulp: 0.5", "rtol: 0.1"))[:2]
    project.write("tight.yaml", "format: 1\ntolerances: {halve: {y: {tolerance: {ulp: 1}, reason: It is exact.}}}")
    for options, status in [((), 0), (("--tolerances", "tight.yaml"), 1)]:
        project.command("export", *specs, "--op", "halve", "-k", "plus/float32", "-o", "out", *options)
        inputs = np.load(project.path / "out/cases.npz")
        np.savez(project.path / "back.npz", **{f"{i}.y": inputs[f"{i}.x"] * np.float32(0.501) for i in range(3)})
        project.command("judge", "out", "back.npz", *specs, status=status)

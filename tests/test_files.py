"""No command loses a file of the user's, and a damaged file gets a plain error."""

import os
import stat
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest

from opgauge.cli.compare import compare
from opgauge.errors import SetupError
from opgauge.files import check_no_input, check_writable, write_atomically
from opgauge.run.plan import Request, RunPlan
from opgauge.user_files import plan_inputs
from opgauge_iree.bundle import Bundle
from support import REFERENCE, with_halve

KNOWN = "format: 1\nfailures: [{cases: ['*/n:1/*'], reason: Known.}]"
TOLERANCES = "format: 1\ntolerances: {halve: {y: {tolerance: {ulp: 2}, reason: Fast.}}}"


def test_every_input_is_refused_under_every_name(project, monkeypatch):
    monkeypatch.chdir(project.path)
    with_halve(project, "import helper\nWEIGHTS = 'weights.bin'\n" + REFERENCE)
    texts = {
        "helper.py": "",
        "weights.bin": "1",
        "known.yaml": KNOWN,
        "mine.expected.yaml": KNOWN,
        "t.yaml": TOLERANCES,
    }
    for name, text in texts.items():
        project.write(name, text)
    files = [path for path in project.path.rglob("*") if path.is_file()]
    here = project.path
    plan = RunPlan(
        Request(["mine.py"], specs=[here / "specs"], expected=[here / "known.yaml"], tolerances=here / "t.yaml")
    )
    inputs = list(plan_inputs(plan))
    for number, path in enumerate(files):
        (soft := here / f"soft{number}").symlink_to(path)
        (hard := here / f"hard{number}").hardlink_to(path)
        for name in (path, soft, hard):
            with pytest.raises(SetupError, match=f"reads .*{path.name}"):
                check_no_input([name], inputs)
    with pytest.raises(SetupError, match="it is code"):
        check_no_input([project.write("elsewhere/plugin.py", "")], inputs)
    check_no_input([project.write("earlier.json", "{}"), here / "new.json", None], inputs)
    check_no_input([here / "known.yaml", here / "mine.expected.yaml"], plan_inputs(plan, expected=False))


@pytest.mark.parametrize(
    "command",
    [
        "run --specs specs -b mine.py --html specs/halve.yaml",
        "sweep --specs specs -b mine.py --json specs/halve.yaml",
        "bench --specs specs -b mine.py --json specs/halve.yaml",
        "audit --specs specs --right mine.py --json mine.py",
        "compile -b iree-cpu:bundle=./a.npy -o a.npy",
        "compare a.npy a.npy --json a.npy",
    ],
)
def test_every_command_refuses(project, command):
    with_halve(project)
    np.save(project.path / "a.npy", np.ones(3))
    before = (target := project.path / command.split()[-1]).read_bytes()
    assert "which would be lost" in project.command(*command.split(), status=2)
    assert target.read_bytes() == before


@pytest.mark.parametrize("mode", ["a", "r+"])
@pytest.mark.parametrize("name", ["/dev/stdout", "/proc/self/fd/1", "link", "log"])
def test_a_log_behind_a_stream_is_added_to(project, name, mode):
    (project.path / "link").symlink_to("/dev/stdout")
    script = (
        f"import opgauge, pathlib; print('b'); opgauge.write_atomically(pathlib.Path({name!r}), 'c\\n'); print('d')"
    )
    with (log := project.write("log", "a\n")).open(mode) as stream:
        stream.seek(0, os.SEEK_END)
        subprocess.run([sys.executable, "-c", script], cwd=project.path, stdout=stream, check=True)
    assert log.read_text() == "a\nb\nc\nd\n"


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o750])
def test_a_file_keeps_its_mode_and_its_link(project, mode):
    (path := project.write("report", "old")).chmod(mode)
    (link := project.path / "link").symlink_to(path)
    write_atomically(link, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == ("new", mode, True)


def test_an_impossible_path_is_a_plain_error(project):
    (loop := project.path / "loop").symlink_to("loop")
    with project.write("input", "").open() as reading:
        for path in (loop, project.path / ("x" * 300), project.path / f"/dev/fd/{reading.fileno()}"):
            with pytest.raises(SetupError, match="can't write"):
                check_writable(path)


def test_two_reports_may_not_share_a_file(project):
    (link := project.path / "link").symlink_to("report")
    check_writable(link, None, project.path / "other")
    with pytest.raises(SetupError, match="named for two reports"):
        check_writable(link, None, project.path / "report")


def damaged(content):
    for position in range(len(content)):
        yield content[:position]
        for byte in (content[position] ^ 1, content[position] ^ 4, ord(" ")):
            yield content[:position] + bytes([byte]) + content[position + 1 :]


def test_a_damaged_array_is_a_plain_error(project, monkeypatch):
    monkeypatch.setattr("opgauge.report.terminal.table", lambda *_: None)
    np.save(good := project.path / "good.npy", np.arange(2.0))
    refused = 0
    for content in damaged(good.read_bytes()):
        try:
            with warnings.catch_warnings(action="ignore"):
                compare(good, project.write("bad.npy", content))
        except SetupError as error:
            refused += "bad.npy" in str(error)
    assert refused > len(good.read_bytes())


@pytest.mark.parametrize("dtype", ["U3", "complex64", "datetime64[s]", "i4,i4", "O"])
def test_an_array_of_no_real_numbers_is_a_plain_error(project, dtype):
    np.save(path := project.path / "a.npy", np.zeros(2, dtype))
    with pytest.raises(SetupError, match=r"a\.npy"):
        compare(path, path)


def test_a_damaged_bundle_is_a_plain_error(project):
    with zipfile.ZipFile(path := project.path / "good.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", '{"format": 0}')
    for content in damaged(path.read_bytes()):
        with pytest.raises(SetupError, match=r"bad\.zip.*(damaged|stale|Invalid argument)"):
            Bundle(project.write("bad.zip", content), "iree-cpu")

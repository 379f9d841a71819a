"""What a failing run says, and the files that it leaves."""

import html
import os
import re
import shlex
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from support import COSTLY_GROUPS, EXAMPLES, REFERENCE, ROOT, WRONG, require, statuses, with_halve

OFF_AT_9 = REFERENCE.replace("return x", "return (x + (x.shape[1] == 9))")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "said"),
    [
        (
            "tail_without_bias",
            ["only where n > 16 and n % 16 != 0", "in the last n % 16 columns of y", "batch=1, n=17"],
        ),
        ("bfloat16_chopped", ["only where dtype is bfloat16", "rounding is biased toward zero", ", allowed "]),
        ("clamp_hides_nan", ["NaN is lost", "x is normal(nan=…)"]),
        ("bias_needs_scale", ["only where scale is absent"]),
        ("one_pass_for_long_rows", ["x is normal(mean=…) and n > ", "batch=1, n=2049"]),
        ("centres_in_place", ["changed its input x", "dtype is float32"]),
        ("zero_log_zero", ["metric is jensen_shannon", "NaN where a number belongs", "m=1, d=1, n=1"]),
        ("sign_extension", ["dtype is int16 or int8", "n=2"]),
        ("ors_into_output", ["never written", "differs between calls"]),
        ("rows_padded_to_16", ["wrote between the rows of y", "layout is strided"]),
        ("subnormal_scale_refusal", ["only in refuse_scales", "must raise ValueError"]),
    ],
)
def test_one_fault_takes_one_screen_and_replays(project, variant, said):
    options = "--backend", f"{WRONG}:variant={variant}", "-k", f"not ({COSTLY_GROUPS})"
    report = project.run(*options, "--shrink", 20, status=1)
    assert [words for words in said if words not in report["text"]] == [], report["text"]
    assert len(report["text"].splitlines()) <= 24
    finding = report["findings"][0]
    assert f"FAIL  {finding['kind']}" in project.command(*shlex.split(finding["replay"])[1:], status=1)


def test_a_replay_needs_nothing_but_the_kernel(project):
    report = project.run(*with_halve(project, OFF_AT_9), status=1)
    saved = report["findings"][0]["replay"].split()[-1]
    shutil.rmtree(project.path / "specs")
    with np.load(project.path / saved, allow_pickle=False) as arrays:
        assert arrays["x"].shape == (1, 9)
        assert all(arrays[name].dtype != object for name in arrays)
    assert "y[0, " in project.command("replay", saved, status=1)
    project.write("mine.py", REFERENCE)
    assert "PASS" in project.command("replay", saved)

    project.write("mine.py", "def halve(x, *, sign):\n    breakpoint()\n" + REFERENCE.partition("\n")[2])
    assert "(1, 9)" in project.command("replay", saved, "--in-process", input="p x.shape\n" + "c\n" * 9)
    project.write("cut.npz", (project.path / saved).read_bytes()[:700])
    assert "damaged" in project.command("replay", "cut.npz", status=2)


def test_stored_files_of_format_1_still_open(project):
    stored = ROOT / "tests" / "data" / "format1"
    assert "FAIL  wrong" in project.command(
        "replay", stored / "knn.npz", "-b", f"{WRONG}:variant=padded_with_infinity", status=1
    )
    assert "PASS" in project.command("replay", stored / "knn.npz", "-b", "numpy")


def test_expected_failures(project):
    options = with_halve(project, OFF_AT_9)
    project.command("run", *options, "--write-expected", "known.yaml", status=1)
    assert statuses(project.run(*options, "--expected", "known.yaml")) == {"pass": 8, "xfail": 4}

    known = project.path / "known.yaml"
    known.write_text(re.sub(r"reason: .*", "reason: My own words.", known.read_text()))
    project.command("run", *options, "-k", "n:1", "--write-expected", "known.yaml")
    assert statuses(project.run(*options, "--expected", "known.yaml")) == {"pass": 8, "xfail": 4}
    assert "My own words." in known.read_text()

    project.write(
        "mine.py", "import os\n" + REFERENCE.replace("return x", "return os.abort() if x.shape[1] == 9 else x")
    )
    assert statuses(project.run(*options, "--expected", "known.yaml", status=1)) == {"pass": 8, "fail": 4}

    project.write("mine.py", REFERENCE)
    project.write("mine.expected.yaml", "format: 1\nfailures:\n- {cases: ['*/n:9/*', halve/gone/*], reason: Old.}")
    text = project.run(*options)["text"]
    assert (
        "mine.expected.yaml:3: expected to fail, but now passes on mine: halve/sizes/n:9/sign:plus/float32 and 3"
        in text
    )
    assert "'halve/gone/*' matches no case" in text


def test_every_report_says_that_a_tolerance_was_overridden(project):
    options = with_halve(project, REFERENCE.replace("return x", "return x * 1.002"))
    project.write("t.yaml", "format: 1\ntolerances:\n  halve:\n    y: {tolerance: {rtol: 1e-2}, reason: Fast mode.}")
    project.run(*options, status=1)
    report = project.run(*options, "--tolerances", "t.yaml", "--junit", "r.xml", "--html", "r.html")
    assert report["environment"]["tolerance_overrides"][0]["reason"] == "Fast mode."
    for text in (report["text"], *((project.path / name).read_text() for name in ("r.xml", "r.html"))):
        assert "tolerance overridden: halve y is held to 0.01 rtol instead of 0.5 ulp (Fast mode.)" in text


HOSTILE = "</code><script>document.title='owned'</script>[bold]]]>&amp;\x1b[2J\x00"


def test_users_text_stays_text(project):
    options = with_halve(project)[:2]
    project.write("<b>&[red].py", f"def halve(x, *, sign):\n    print({HOSTILE!r})\n    raise OSError({HOSTILE!r})")
    report = project.run(*options, "-b", "<b>&[red].py", "--junit", "r.xml", "--html", "r.html", status=1)
    shown = HOSTILE.replace("\x1b", r"\x1b").replace("\x00", r"\x00")
    assert shown in report["text"]
    assert "<b>&[red]" in report["text"]
    assert HOSTILE in report["results"][0]["reason"]
    suite = ElementTree.parse(project.path / "r.xml").find("testsuite")
    assert (suite.get("name"), suite.get("tests"), suite.get("failures")) == ("halve.<b>&[red]", "12", "12")
    assert shown in suite.find("testcase/failure").get("message")
    page = (project.path / "r.html").read_text()
    assert "<script" not in page
    assert "<b>" not in page
    assert shown in html.unescape(page)


@pytest.mark.slow
def test_the_page_in_a_browser(project):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    require(browser, "chromium")
    project.run(
        "-b", EXAMPLES / "my_kernels.py", "-b", "numpy", "-k", "_norm and /tails/", "--html", "r.html", status=1
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={project.path / 'profile'}"]
    flags += ["--no-sandbox"] * (sys.platform == "linux" and os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (project.path / "r.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    for part in ('class="matrix"', 'class="map"', 'class="histogram"', "opgauge replay .opgauge", "original.kurtosis"):
        assert part in dom
    assert dom.count('<td class="fail"><a') >= 1
    assert re.findall(r'(?:src|href)="[^#]|url\(|@import', dom) == []


def test_saved_results_are_drawn_again(project):
    first = project.run(*with_halve(project, OFF_AT_9), "--html", "first.html", "--junit", "first.xml", status=1)
    again = project.command("report", "results.json", "--html", "again.html", "--junit", "again.xml", status=1)
    assert again == first["text"]
    for suffix in ("html", "xml"):
        assert (project.path / f"again.{suffix}").read_text() == (project.path / f"first.{suffix}").read_text()
    stored = ROOT / "tests" / "data" / "format1" / "results.json"
    assert "1 passed, 1 failed" in project.command("report", stored, "--html", "old.html", status=1)
    assert "damaged" in project.command("report", project.write("cut.json", '{"format": 1}'), status=2)


@pytest.mark.slow
def test_a_diagnosis_states_only_what_an_experiment_confirms(project):
    """Most of the cases with a large mean happen to have an odd length."""
    report = project.run("-b", EXAMPLES / "my_kernels.py", "--dtype", "float32", "-k", "not classes", status=1)
    patterns = {
        op: [f["pattern"] for f in report["findings"] if f["op"] == op] for op in ("layer_norm", "l2_normalize")
    }
    assert not any("%" in pattern.partition(";")[0] for pattern in patterns["layer_norm"])
    assert patterns["l2_normalize"][0].startswith("only where n > 16 and n % 16 != 0;")

import re
import subprocess
import sys

from support import EXAMPLES, ROOT, statuses


def test_generated_parts_are_current():
    subprocess.run([sys.executable, ROOT / "scripts/update_docs.py", "--check"], check=True)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_first_check_finds_the_overflow(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / "check_softmax.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "AssertionError: quick_softmax differs from softmax" in done.stderr
    assert "these fail most: x_huge" in done.stderr


def test_the_first_contract_holds(project):
    report = project.run("-b", EXAMPLES / "narrow_norm.py", "-k", "one_nan")
    assert statuses(report).keys() == {"pass", "skip"}
    assert any(result["moved"] for result in report["results"])


def test_help_names_every_suite_of_the_manual(project):
    table = (ROOT / "docs/running.md").read_text().partition("| suite | holds |")[2].partition("\n\n")[0]
    suites = re.findall(r"^\| `(\w+)`", table, re.MULTILINE)
    [listed] = re.findall(r"--suite NAME +(.*?), or a spec", " ".join(project.command("run", "--help").split()))
    assert listed.split(", ") == suites

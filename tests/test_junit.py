"""JUnit XML as CI services read it."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from opgauge.report.junit import render_junit
from opgauge.report.summary import Summary
from opgauge.run.plan import Request, RunPlan
from opgauge.run.results import Finding, Outcome


@pytest.fixture(scope="module")
def run():
    plan = RunPlan(Request(["numpy"], ["exp"], "ranks"))
    return plan, list(plan.run(jobs=1))


def rendered(plan, results):
    is_cut = len(results) < plan.size
    outcome = Outcome(
        environment=plan.environment() | {"interrupted": is_cut},
        results=results,
        findings=[Finding("numpy", "exp", r.kind, [r.case], r.case) for r in results if r.status == "fail"],
        notices=["interrupted"] * is_cut,
        unjudged=[] if is_cut else plan.unjudged(results),
    )
    return ElementTree.fromstring(render_junit(Summary(outcome)))


def totals(root):
    """Those of the root, which must also be the sums of its suites'."""
    stated = [int(root.get(name)) for name in ("tests", "failures", "errors")]
    assert stated == [sum(int(suite.get(name)) for suite in root) for name in ("tests", "failures", "errors")]
    return stated


def test_a_complete_run_is_green(run):
    assert totals(rendered(*run)) == [len(run[1]), 0, 0]


@pytest.mark.parametrize("finished", [0, 1])
def test_an_interrupted_run_is_an_error(run, finished):
    plan, results = run
    root = rendered(plan, results[:finished])
    assert totals(root) == [finished + 1, 0, 1]
    assert "interrupted" in root.find("testsuite/testcase/error").get("message")


def test_a_run_that_skipped_everything_is_an_error(run):
    plan, results = run
    skipped = [replace(result, status="skip", reason="float32 is not supported: no") for result in results]
    assert totals(rendered(plan, skipped)) == [len(results) + 1, 0, 1]


def test_a_case_holds_only_what_jenkins_allows(run):
    plan, results = run
    results = [replace(result, machine="w1 on host") for result in results]
    results[0] = replace(results[0], status="fail", kind="wrong", reason="Off.", printed="Hello.")
    root = rendered(plan, results)
    assert totals(root) == [len(results), 1, 0]
    assert {child.tag for child in root.iterfind(".//testcase/*")} == {"failure", "system-out"}
    assert root.find(".//system-out").text == "machine: w1 on host\nHello."

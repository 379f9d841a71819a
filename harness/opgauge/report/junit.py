"""The results as JUnit XML, for CI services: a suite for each operation and backend.

It keeps to Jenkins's schema, junit-10.xsd, which allows no properties in a test case and no `skipped` on the root.
"""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from opgauge.cases.selection import pair_id
from opgauge.errors import printable
from opgauge.report.summary import Section, Summary
from opgauge.report.text import level_text
from opgauge.run.results import Result


def render_junit(summary: Summary) -> str:
    root = Element("testsuites", name="opgauge")
    for section in summary.sections:
        _add_suite(root, section, summary)
    if summary.exit_status not in (0, 1):  # The run gave no verdict, which a CI service must not show as green.
        why = summary.notices[-1]
        suite = _add(root, "testsuite", name="opgauge")
        _add(_add(suite, "testcase", classname="opgauge", name="complete"), "error", why, message=why)
    _count(root, tests="testcase", failures="failure", errors="error")
    for suite in root:
        _count(suite, tests="testcase", failures="failure", errors="error", skipped="skipped")
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _add_suite(root: Element, section: Section, summary: Summary) -> None:
    seconds = sum(result.seconds for result in section.results)
    suite = _add(root, "testsuite", name=f"{section.op}.{section.backend}", time=f"{seconds:.3f}")
    properties = _add(suite, "properties")
    _add(properties, "property", name="device", value=summary.devices[section.backend])
    _add(properties, "property", name="seed", value=summary.environment["seed"])
    for contract in section.contracts:
        _add(properties, "property", name="contract", value=contract)
    for machine in sorted({result.machine for result in section.results if result.machine}):
        _add(properties, "property", name="machine", value=machine)
    for notice in summary.notices:
        _add(properties, "property", name="notice", value=notice)
    for result in section.results:
        _add_case(suite, result, section)


def _add_case(suite: Element, result: Result, section: Section) -> None:
    name = pair_id(result.case, result.backend)
    case = _add(suite, "testcase", classname=suite.get("name"), name=name, time=f"{result.seconds:.4f}")
    output = [f"machine: {result.machine}"] if result.machine else []
    if result.status == "fail":
        finding = next(finding for finding in section.findings if finding.kind == (result.kind or ""))
        details = "\n".join(
            filter(None, [result.reason, finding.pattern, finding.level and level_text(finding.level), finding.replay])
        )
        _add(case, "failure", details, type=result.kind, message=result.reason)
        output += [result.printed] if result.printed else []
    elif result.status == "xfail":
        _add(case, "skipped", result.reason, type="xfail", message=f"expected failure: {result.expected}")
    elif result.status != "pass":
        _add(case, "skipped", message=result.reason)
    if output:
        _add(case, "system-out", "\n".join(output))


def _add(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    element = ElementTree.SubElement(parent, tag, {key: printable(str(value)) for key, value in attributes.items()})
    element.text = printable(text) or None
    return element


def _count(element: Element, **tags: str) -> None:
    """Some services read the totals and others count the elements, so the totals come from the elements."""
    for total, tag in tags.items():
        element.set(total, str(len(element.findall(f".//{tag}"))))

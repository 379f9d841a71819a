"""The results as JUnit XML, for CI services: a suite for each operation and backend."""

from xml.etree import ElementTree

from opgauge.cases.selection import pair_id
from opgauge.report.summary import Summary
from opgauge.report.text import printable


def render_junit(summary: Summary) -> str:
    def add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag, {k: printable(str(v)) for k, v in attributes.items()})
        element.text = printable(text) or None
        return element

    root = ElementTree.Element(
        "testsuites", name="opgauge", tests=str(len(summary.results)), failures=str(summary.counts["fail"])
    )
    for section in summary.sections:
        name, counts = f"{section.op}.{section.backend}", section.counts
        skipped, seconds = counts["skip"] + counts["xfail"], sum(result.seconds for result in section.results)
        suite = add(
            root,
            "testsuite",
            name=name,
            tests=len(section.results),
            failures=counts["fail"],
            errors=0,
            skipped=skipped,
            time=f"{seconds:.3f}",
        )
        properties = add(suite, "properties")
        add(properties, "property", name="device", value=summary.devices[section.backend])
        add(properties, "property", name="seed", value=summary.plan.request.seed)
        for notice in summary.notices:
            add(properties, "property", name="notice", value=notice)
        findings = {finding.kind: finding for finding in section.findings}
        for result in section.results:
            case = add(
                suite,
                "testcase",
                classname=name,
                name=pair_id(result.case, result.backend),
                time=f"{result.seconds:.4f}",
            )
            if result.machine:
                add(add(case, "properties"), "property", name="machine", value=result.machine)
            if result.status == "fail":
                finding = findings[result.kind or ""]
                details = "\n".join(filter(None, [result.reason, finding.pattern, finding.replay]))
                add(case, "failure", details, type=result.kind, message=result.reason)
                if result.printed:
                    add(case, "system-out", result.printed)
            elif result.status == "xfail":
                add(case, "skipped", result.reason, type="xfail", message=f"expected failure: {result.expected}")
            elif result.status == "skip":
                add(case, "skipped", message=result.reason)
    if summary.not_run:  # or a CI service would show a cut-off run as green
        suite = add(root, "testsuite", name="opgauge", tests=1, failures=0, errors=1, skipped=0)
        add(add(suite, "testcase", classname="opgauge", name="complete"), "error", message=summary.notices[-1])
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"

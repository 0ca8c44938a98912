"""An audit as JUnit XML: a suite for each property, a case for each check."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tightbox.audits.audit import Report
from tightbox.audits.reports import outline
from tightbox.audits.reports.outline import visible
from tightbox.audits.verdict import Outcome, Result

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_report(report: Report) -> str:
    root = Element("testsuites", name=visible(f"tightbox audit of {report.task.name}"))
    assumed, gaps = report.assumptions, [f"Not tested: {gap}" for gap in report.blind_spots]
    for section in outline.sections(report):
        suite = SubElement(root, "testsuite", name=visible(section.name))
        owner = visible(f"{report.task.name}.{section.name}")
        for result in section.results:
            case = SubElement(suite, "testcase", classname=owner, name=visible(result.id))
            _fill(case, result, report.reused.get(result.id))
        if section.is_unproven or section.verdict == outline.NOT_TESTED:
            case = SubElement(suite, "testcase", classname=owner, name=visible(section.name))
            if section.is_unproven:
                SubElement(case, "error", type=section.verdict, message=outline.NOTHING_HELD)
            else:
                SubElement(case, "skipped", message="This property was not required.")
        notes = (each.describe() for each in assumed if each.id.startswith(f"{section.name}."))
        lines = [f"Assumption: {note}" for note in notes] + gaps * (section.name in report.required)
        if lines:
            SubElement(suite, "system-out").text = _text(lines)
    return junit_document(root)


def junit_document(root: Element) -> str:
    """Counts the cases beneath `testsuites`, and gives the file's text."""
    for parent in (root, *root):
        for attribute, tag in _COUNTED.items():
            parent.set(attribute, str(len(list(parent.iter(tag)))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _fill(case: Element, result: Result, reused: str | None) -> None:
    waived = [f"{each.id}: {outline.terms(each)}" for each in result.findings if each.waiver]
    message = visible(result.detail)
    match result.verdict:
        case Outcome.BREACHED:
            lines = []
            for each in outline.open_findings(result):
                lines += [f"Evidence: {each.evidence}", f"Remedy: {each.remedy}"]
                lines += [f"Waiver id: {each.id}"] if each.id else []
            SubElement(case, "failure", type=result.verdict, message=message).text = _text(lines)
        case Outcome.INCONCLUSIVE:
            SubElement(case, "error", type=result.verdict, message=message).text = message
        case Outcome.WAIVED:
            SubElement(case, "skipped", message=visible(" ".join(waived)))
        case Outcome.NOT_APPLICABLE:
            SubElement(case, "skipped", message=f"Not applicable: {message}")
    notes = {"Claim": result.claim, "Sabotage": result.sabotage, "Control": result.control}
    notes["Reused from"] = reused
    lines = [f"{label}: {note}" for label, note in notes.items() if note]
    SubElement(case, "system-out").text = _text([*lines, *waived])


def _text(lines: list[str]) -> str:
    return "\n".join(map(visible, lines))

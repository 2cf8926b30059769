"""The report as JUnit XML: a suite for each server. Only what fails the run is a failure or an error."""

from xml.etree import ElementTree

from logparity_conformance.reports.symptoms import SYMPTOMS
from logparity_conformance.reports.wording import explanation
from logparity_conformance.results import Report, Result, Run
from logparity_conformance.verdicts import Verdict


def as_junit(report: Report) -> str:
    root = ElementTree.Element("testsuites", name="logparity check")
    for run in report.runs:
        suite = ElementTree.SubElement(root, "testsuite", name=run.url, tests=str(len(run.results)))
        suite.extend([_case(report, run, result) for result in run.results])
        for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _case(report: Report, run: Run, result: Result) -> ElementTree.Element:
    element = ElementTree.Element("testcase", name=result.case.id, classname=run.url)
    if result.verdict is Verdict.PASS:
        return element
    if report.fails(result) or run.problem:
        tag = "failure" if result.verdict is Verdict.WRONG else "error"
        message = f"{result.label}: {result.detail or SYMPTOMS[result.case.id]}"
    else:
        tag, message = "skipped", f"{result.label}: {report.excuse(result) or result.detail}"
    outcome = ElementTree.SubElement(element, tag, message=message)
    outcome.text = "\n".join(f"{heading}: {text}" for heading, text in explanation(result))
    return element

"""Sorts a run's failures for whoever has to repair them: by whose rule is broken, and then by likely cause."""

from dataclasses import dataclass

from logparity_conformance.cases.case import Basis
from logparity_conformance.reports.symptoms import FAMILIES, SYMPTOMS
from logparity_conformance.results import Result, Run
from logparity_conformance.verdicts import Verdict

_HEADINGS = {
    Basis.SPEC: ("Breaks OpenAI's specification", "OpenAI's API reference says otherwise."),
    Basis.OBSERVED: ("Unlike OpenAI's API", "The specification is silent, but OpenAI's API behaves otherwise."),
    Basis.CHOICE: ("Differs by design", "OpenAI sets no rule for these, so they need not be bugs."),
}


@dataclass(frozen=True, slots=True)
class Group:
    """Wrong results that probably have one cause. The first stands for them all."""

    first: Result
    others: list[Result]
    blocked: list[Result]  # could not be judged because of these

    @property
    def sentence(self) -> str:
        return SYMPTOMS[self.first.case.id]


@dataclass(frozen=True, slots=True)
class Section:
    basis: Basis
    title: str
    note: str
    groups: list[Group]


def sections(run: Run) -> list[Section]:
    """Those that have a finding. No group spans two, so that a choice is never reported as a breach."""
    wrong = {result.case.id: result for result in run.results if result.verdict is Verdict.WRONG}
    found = []
    for basis, (title, note) in _HEADINGS.items():
        groups = []
        for family in FAMILIES:
            if ids := [case for case in family if case in wrong and wrong[case].case.basis is basis]:
                blocked = [result for result in run.results if result.cause in ids]
                groups.append(Group(wrong[ids[0]], [wrong[case] for case in ids[1:]], blocked))
        if groups:
            found.append(Section(basis, title, note, groups))
    return found


def unexplained(run: Run) -> list[Result]:
    """Cases that could not run, though no wrong result stands in their way."""
    wrong = {result.case.id for result in run.results if result.verdict is Verdict.WRONG}
    return [result for result in run.results if result.verdict is Verdict.ERROR and result.cause not in wrong]

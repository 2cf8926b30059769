"""What a check found, and what that means for the exit status. All text here is safe to print."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from logparity_conformance.cases.case import Basis, Case
from logparity_conformance.noise import Noise
from logparity_conformance.same_model import Comparison
from logparity_conformance.verdicts import Verdict
from logparity_conformance.wire import Load

# A wrong result is named by whose rule it breaks.
_LABELS: dict[Verdict | Basis, str] = {
    Verdict.PASS: "pass",
    Basis.SPEC: "against the spec",
    Basis.OBSERVED: "unlike OpenAI",
    Basis.CHOICE: "differs by design",
    Verdict.REFUSED: "refused",
    Verdict.INCONCLUSIVE: "inconclusive",
    Verdict.ERROR: "could not run",
}


class Outcome(StrEnum):
    CONFORMANT = "conformant"
    NOT_CONFORMANT = "not_conformant"
    COULD_NOT_CHECK = "could_not_check"

    @property
    def label(self) -> str:
        return self.value.replace("_", " ")

    @property
    def exit_status(self) -> int:
        return list(Outcome).index(self)


@dataclass(frozen=True, slots=True)
class Result:
    case: Case
    verdict: Verdict
    detail: str = ""
    expected: str = ""
    actual: str = ""
    commands: tuple[str, ...] = ()
    cause: str | None = None

    @property
    def label(self) -> str:
        return _LABELS[self.case.basis if self.verdict is Verdict.WRONG else self.verdict]


@dataclass(frozen=True, slots=True)
class Run:
    url: str
    model: str | None
    results: list[Result]
    load: Load
    noise: Noise | None = None
    comparison: Comparison | None = None
    problem: str | None = None  # why no case could run

    @property
    def tally(self) -> str:
        counts = Counter(result.label for result in self.results)
        return ", ".join(f"{counts[label]} {label}" for label in _LABELS.values() if counts[label])


@dataclass(frozen=True, slots=True)
class Report:
    runs: list[Run]
    seed: int = 0
    strict: bool = False
    known: frozenset[str] = frozenset()  # the ids in the --expect file

    @property
    def rows(self) -> list[tuple[Result, ...]]:
        """For each case, every server's result."""
        return list(zip(*(run.results for run in self.runs), strict=True))

    def excuse(self, result: Result) -> str | None:
        """Why a failure does not count, if it does not."""
        if result.verdict not in (Verdict.WRONG, Verdict.ERROR):
            return None
        if result.case.id in self.known or result.cause in self.known:
            return "known failure"
        return "fails only with --strict" if result.case.basis is Basis.CHOICE and not self.strict else None

    def fails(self, result: Result) -> bool:
        return result.verdict in (Verdict.WRONG, Verdict.ERROR) and self.excuse(result) is None

    @property
    def now_passing(self) -> list[str]:
        """Known failures that now pass everywhere."""
        passing = [row[0].case.id for row in self.rows if all(result.verdict is Verdict.PASS for result in row)]
        return [case for case in passing if case in self.known]

    def outcome_of(self, run: Run) -> Outcome:
        failures = {result.verdict for result in run.results if self.fails(result)}
        if Verdict.WRONG in failures:
            return Outcome.NOT_CONFORMANT
        judged = any(result.verdict in (Verdict.PASS, Verdict.WRONG) for result in run.results)
        return Outcome.CONFORMANT if judged and not failures else Outcome.COULD_NOT_CHECK

    @property
    def outcome(self) -> Outcome:
        outcomes = {self.outcome_of(run) for run in self.runs}
        return next((worst for worst in list(Outcome)[1:] if worst in outcomes), Outcome.CONFORMANT)

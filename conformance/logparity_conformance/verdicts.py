"""The five verdicts, and the exceptions by which a case reaches the four that are not a pass."""

from enum import StrEnum
from typing import ClassVar, Protocol


class Verdict(StrEnum):
    PASS = "pass"
    WRONG = "wrong"
    REFUSED = "refused"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"


class Evidence(Protocol):
    @property
    def curl(self) -> str: ...


class Finding(Exception):
    verdict: ClassVar[Verdict]

    def __init__(self, detail: str, *evidence: Evidence, cause: str | None = None) -> None:
        """`cause` is the id of the case whose failure stands in this one's way."""
        super().__init__(detail)
        self.detail = f"{detail} See {cause}." if cause else detail
        self.cause = cause
        self.evidence = evidence


class Wrong(Finding):
    """The server answered, and the answer breaks the clause."""

    verdict = Verdict.WRONG

    def __init__(self, expected: str, actual: str, *evidence: Evidence) -> None:
        super().__init__("", *evidence)
        self.expected = expected
        self.actual = actual


class Refused(Finding):
    """The server said that it does not do this."""

    verdict = Verdict.REFUSED


class Inconclusive(Finding):
    """A fault could not have shown: noise would cover it, or the model never wrote what the case needs."""

    verdict = Verdict.INCONCLUSIVE


class CannotRun(Finding):
    verdict = Verdict.ERROR


class Malformed(CannotRun):
    """A reply that cannot be read. The cases on shape call that wrong; it merely stops the others."""


class UsageError(Exception):
    """A fault in the options or files that the user gave."""


def printable(text: str) -> str:
    """Escapes what could steer a terminal, reorder a line or break an XML file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object, limit: int = 160) -> str:
    """Something that a server sent, short and on one line."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "…"

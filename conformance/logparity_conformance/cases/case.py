"""A case is one claim about one clause. Its function returns if the claim holds, and raises a Finding if not."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum

from logparity_conformance.trial import Trial

Judge = Callable[[Trial], Awaitable[None]]

PROXY = "The proxy repairs this."
PROXY_OR_REFUSAL = "The proxy repairs this where the server gives it the means, and refuses the request elsewhere."
NO_REMEDY = "Neither the proxy nor a known flag repairs this; it is a fault in the server."


class Basis(StrEnum):
    """Where a claim comes from. A choice fails a run only under --strict."""

    SPEC = "spec"
    OBSERVED = "observed"
    CHOICE = "choice"


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    basis: Basis
    claim: str
    remedy: str
    judge: Judge

    @property
    def clause(self) -> str:
        return self.id.partition(".")[0]


def case(id: str, basis: Basis, claim: str, remedy: str = PROXY) -> Callable[[Judge], Case]:
    return lambda judge: Case(id, basis, claim, remedy, judge)

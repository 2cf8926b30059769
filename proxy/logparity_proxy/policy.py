"""What the operator has decided for every request."""

from dataclasses import dataclass

from logparity_contract.backend import Caller
from logparity_contract.influences import Mode


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    mode: Mode = "raw"
    marks_inexact: bool = False
    pins_sampling: bool = False  # whether sampling fields that are left out get OpenAI's defaults
    allows_scoring: bool = True
    max_calls: int = 20_000  # upstream, for one request
    max_tokens: int = 4_000_000

    def caller(self, authorization: str | None) -> Caller:
        return Caller(authorization, accepts_inexact=self.marks_inexact, call_budget=self.max_calls)

"""What the operator has decided for every request."""

from dataclasses import dataclass

from logparity_contract.influences import Mode


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    mode: Mode = "raw"
    marks_inexact: bool = False
    pins_sampling: bool = False  # whether sampling fields that are left out get OpenAI's defaults
    allows_scoring: bool = True

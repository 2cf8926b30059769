"""Where models come from, and who is told what becomes of them."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Protocol

from logparity_contract.backend import Backend, Model
from logparity_contract.caller import Caller
from logparity_proxy.config import Checks


class Cause(StrEnum):
    """Why a model is probed again."""

    RESTART = auto()
    MODEL_CHANGED = auto()
    UPSTREAM_DRIFT = auto()
    UPSTREAM_ERROR = auto()
    UPSTREAM_UNREACHABLE = auto()
    CANARY = auto()
    AUDIT = auto()


class Outcome(StrEnum):
    """Of a canary or an audit."""

    AGREED = auto()
    DIFFERED = auto()
    UNANSWERED = auto()


class Observer(Protocol):
    def reprobed(self, cause: Cause) -> None: ...

    def read_canary(self, outcome: Outcome) -> None: ...

    def audited(self, outcome: Outcome, difference: float | None = None) -> None: ...

    def served_unverified(self) -> None: ...

    def lacks_tokenizer(self, change: int) -> None:
        """One more model does, or one fewer."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    connect: Callable[[Caller], Awaitable[Backend]]
    default_model: str | None
    aliases: Mapping[str, str]
    probe_authorization: str | None
    checks: Checks
    on_probed: Callable[[str, Model], None]
    observer: Observer

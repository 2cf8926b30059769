"""One request's state, which every upstream call for it carries."""

import itertools
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from logparity_contract.clauses import Clause
from logparity_contract.errors import (
    ErrorCode,
    InvalidRequest,
    Unsupported,
    UpstreamFault,
    over_budget,
    upstream_restarted,
)
from logparity_contract.memory import Allowance
from logparity_contract.sampling import IDENTITY_FIELDS

_LONGEST_IDENTITY = 16_384


class Updates:
    """Counts the weight updates that have begun. This one sees none."""

    count = 0

    async def settled(self) -> int:
        """The count, once none is under way."""
        return self.count


_NO_UPDATES = Updates()


@dataclass(slots=True)
class Lifetime:
    """The time in which one model is known to answer. What was probed holds no longer than that."""

    is_over: bool = False
    # Set when the server may have been replaced. It returns once `is_over` says whether it was.
    settle: Callable[[], Awaitable[None]] | None = None
    # For a call that got through after the server had been away. It raises if another server has answered.
    confirm: Callable[[], Awaitable[None]] | None = None


@dataclass(slots=True)
class Caller:
    """On whose behalf a call is made. Every upstream call for one reply carries the same one (F6)."""

    authorization: str | None = None
    model: str = ""
    identity: Mapping[str, Any] = field(default_factory=dict)
    probing: bool = False
    insists: bool = False  # whether even its first call is made again, if that is turned away
    accepts_inexact: bool = False
    inexact: list[Clause] = field(default_factory=list)  # the clauses that the reply misses
    calls: int = 0
    call_budget: int | None = None
    spare_calls: int = 0  # of those, the ones that may be spent to save the server work
    request_id: str | None = None
    number: int = field(default_factory=itertools.count().__next__)  # unlike that id, no other request has it
    headers: Mapping[str, str] = field(default_factory=dict)  # the client's, passed on
    reply_headers: dict[bytes, list[bytes]] = field(default_factory=dict)  # the upstream's; of each name the latest
    lifetime: Lifetime | None = None
    memory: Allowance = field(default_factory=Allowance)
    weights: str | None = None  # their version, once the server has named it
    updates: Updates = _NO_UPDATES
    updates_before: int = 0
    sound_length: float = math.inf  # past it, an audit has shown the server's values to contradict each other

    def take_identity(self, fields: Mapping[str, Any]) -> None:
        """Every further call repeats these, and one request can make a thousand at once."""
        self.identity = {name: value for name, value in fields.items() if name in IDENTITY_FIELDS}
        for name, value in self.identity.items():
            if len(str(value)) > _LONGEST_IDENTITY:
                raise InvalidRequest(name, f"is longer than the limit of {_LONGEST_IDENTITY} characters")

    def check_same_upstream(self) -> None:
        if self.lifetime is not None and self.lifetime.is_over:
            raise upstream_restarted()

    def count_call(self) -> None:
        self.check_same_upstream()
        if self.call_budget is not None and self.calls >= self.call_budget:
            raise over_budget("calls", self.call_budget)
        self.calls += 1

    def miss(self, shortfall: Unsupported) -> None:
        """Refuse, or note the clause and go on with the best that can be had (F2)."""
        if not self.accepts_inexact:
            raise shortfall
        self.mark(shortfall.clause)

    def mark(self, clause: Clause) -> None:
        if clause not in self.inexact:
            self.inexact.append(clause)

    @property
    def has_inexact_entries(self) -> bool:
        """A reply that misses only C7 has right and complete ones."""
        return any(clause is not Clause.C7 for clause in self.inexact)

    def saw_weights(self, version: str | None) -> None:
        if version is None:
            return
        if self.weights not in (None, version):
            self.miss_one_model()
        self.weights = version

    async def wait_for_weights(self) -> None:
        """Before the first call whose values count."""
        self.updates_before = await self.updates.settled()

    def check_same_weights(self) -> None:
        """Before values leave."""
        if self.updates.count != self.updates_before:
            self.miss_one_model()

    def check_sound(self, length: float) -> None:
        """Before values leave, for a sequence of so many tokens."""
        if length > self.sound_length:
            where = f" past {self.sound_length} tokens" if self.sound_length else ""
            problem = f"An audit has shown that the backend's generated and scored values differ{where}"
            self.miss(Unsupported(Clause.V1, problem, "Fix the server, or use --on-inexact mark"))

    def miss_one_model(self) -> None:
        if not self.accepts_inexact:
            raise UpstreamFault(
                "The upstream's weights changed during this reply.",
                code=ErrorCode.WEIGHTS_CHANGED,
                clause=Clause.F6,
                remedy="Send the request again",
            )
        self.mark(Clause.F6)

"""vLLM makes every text a list of parts if the chat template loops over one anywhere. Elsewhere it may misread it."""

from collections.abc import Sequence
from dataclasses import dataclass

from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported

_FLAG = "--chat-template-content-format string"


@dataclass(frozen=True, slots=True)
class Garbled:
    roles: frozenset[str] = frozenset()  # whose text is printed as a Python list
    when_empty: bool = False  # whether an assistant's empty text counts as a text

    @property
    def limit(self) -> str | None:
        kinds = [*sorted(self.roles), *["empty assistant"] * self.when_empty]
        return f"{' or '.join(kinds)} messages, without {_FLAG}" if kinds else None

    def refusal(self, messages: Sequence[Json]) -> Unsupported | None:
        if not (self.roles and any(self._is_garbled(message) for message in messages if isinstance(message, dict))):
            return None
        problem = "The backend hands a message to the chat template as a list, which the template misreads"
        return Unsupported(Clause.C6, problem, f"Launch it with {_FLAG}", param="messages")

    def _is_garbled(self, message: Json) -> bool:
        role, content = str(message.get("role")).replace("developer", "system"), message.get("content")
        if role == "assistant" and not content:
            return content == "" and self.when_empty
        return role in self.roles

"""Reads the entries of a chat stream, which has every token's bytes as it goes, and the ids only at its end."""

import math
from collections.abc import Sequence

from logparity_adapters.common.next_tokens import entry_in
from logparity_adapters.common.openai_replies import finish_reason
from logparity_contract.backend import Job
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json, clean_value
from logparity_contract.errors import UpstreamFault
from logparity_contract.sampling import steers_picks
from logparity_contract.vocabulary import Vocabulary

ASK_FOR_IDS = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
_BROKEN = list("\ufffd".encode())


class StreamReader:
    """The newest token always waits, since the server says only in a later event that it was the last.

    So do all from one that its bytes do not identify.
    """

    def __init__(self, vocabulary: Vocabulary, job: Job) -> None:
        self._vocabulary = vocabulary
        self._alternatives = job.alternatives
        self._shows_chance = job.alternatives is not None and not steers_picks(job.fields)
        self._waiting: list[Json] = []
        self._sent: list[int] = []

    def read(self, _event: Json, choice: Json) -> Chunk:
        self._waiting += (choice.get("logprobs") or {}).get("content") or ()
        entries = []
        while len(self._waiting) > 1 and (token := self._picked(self._waiting[0])) is not None:
            entries.append(self._entry(token, self._waiting.pop(0)))
            self._sent.append(token)
        return Chunk(entries, message=choice["delta"], finish=finish_reason(choice))

    def rest(self, ids: Sequence[int]) -> list[Entry]:
        if list(ids[: len(self._sent)]) != self._sent or len(ids) != len(self._sent) + len(self._waiting):
            raise UpstreamFault("The upstream's stream listed other tokens than it generated.", clause=Clause.V5)
        return list(map(self._entry, ids[len(self._sent) :], self._waiting))

    def _entry(self, token: int, listed: Json) -> Entry:
        if self._alternatives is None or (value := clean_value(listed["logprob"])) is None:
            return Entry(token)
        row = [(self._identify(other), other["logprob"]) for other in listed["top_logprobs"]]
        return entry_in(row, token, self._alternatives, value)

    def _picked(self, listed: Json) -> int | None:
        token = self._identify(listed)
        chance = listed["logprob"] if self._shows_chance else -math.inf
        return None if token is None or self._vocabulary.may_be_its_twin(token, chance) else token

    def _identify(self, listed: Json) -> int | None:
        return None if listed["bytes"] == _BROKEN else self._vocabulary.find(bytes(listed["bytes"]))

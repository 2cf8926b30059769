"""Streams from `/v1/completions`, for a launch on which each event of `/generate` would repeat all before it.

That route gives the picked tokens' ids, but its alternatives only by their spelling. A list ends before one that its
spelling does not identify, and the position is then scored again.
"""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from logparity_adapters.common.next_tokens import entry_in
from logparity_adapters.common.openai_replies import finish_reason
from logparity_adapters.common.witness import TextWitness
from logparity_contract.backend import Job
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json, clean_value
from logparity_contract.errors import UpstreamFault
from logparity_contract.sampling import SAMPLING_FIELDS, steers_picks
from logparity_contract.vocabulary import Vocabulary

_SAME_NAMES = (*SAMPLING_FIELDS, "stop", "stop_token_ids", "ignore_eos", "logit_bias", "json_schema", "regex", "ebnf")
_SAMPLING_NAMES = dict(zip(_SAME_NAMES, _SAME_NAMES, strict=True)) | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
}
_OTHER_NAMES = frozenset({"rid", "cache_salt", "extra_key", "lora_path", "priority"})


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionRoute:
    longest: int  # prompt and reply together; this route has no way to ask for as many tokens as fit
    names_alternatives: bool  # whether it spells a token as the vocabulary does

    def body(self, native: Json, prompt_length: int, job: Job) -> Json | None:
        """The same as a body for `/generate` that has only the job's fields. None if this route cannot serve it."""
        sampling, others = native["sampling_params"], native.keys() - {"sampling_params"}
        is_carried = sampling.keys() <= _SAMPLING_NAMES.keys() and others <= _OTHER_NAMES
        gives_lists = not job.alternatives or (self.names_alternatives and job.takes_short_lists)
        if not (is_carried and gives_lists and job.prompt_alternatives is None):
            return None
        body = {_SAMPLING_NAMES[name]: value for name, value in sampling.items()}
        body |= {name: native[name] for name in others} | {"return_token_ids": True}
        body["max_tokens"] = body["max_tokens"] or max(1, self.longest - prompt_length)
        return body if job.alternatives is None else body | {"logprobs": job.alternatives}


class CompletionReader:
    """A busy server may list a token's id and its values in different events, so each waits for the other."""

    def __init__(self, vocabulary: Vocabulary, job: Job, prompt: list[int], witness: TextWitness) -> None:
        self.spells_alike = True  # whether each picked token so far was spelled as the vocabulary spells it
        self.last_token: int | None = None
        self._vocabulary = vocabulary
        self._alternatives = job.alternatives
        self._is_steered = steers_picks(job.fields)
        self._prompt: list[int] | None = prompt  # until the server has confirmed it
        self._witness = witness
        self._ids: deque[int] = deque()
        self._rows: deque[tuple[str, Any, Json]] = deque()

    def read(self, _event: Json, choice: Json) -> Chunk:
        finish, ids = finish_reason(choice), choice.pop("token_ids")
        if self._prompt is not None and choice.pop("prompt_token_ids") != self._prompt:
            raise UpstreamFault("The upstream read another prompt than it was given.", clause=Clause.C6)
        self._prompt, self.last_token = None, ids[-1] if ids else self.last_token
        self._witness.check(ids, choice["text"])
        if self._alternatives is None:
            return Chunk([Entry(token) for token in ids], finish=finish)
        self._ids += ids
        if listed := choice["logprobs"]:
            tops = listed["top_logprobs"] if self._alternatives else [{}] * len(listed["tokens"])
            self._rows += zip(listed["tokens"], listed["token_logprobs"], tops, strict=True)
        entries = [
            self._entry(self._ids.popleft(), *self._rows.popleft()) for _ in range(min(len(self._ids), len(self._rows)))
        ]
        if finish and (self._ids or self._rows):
            raise UpstreamFault("The upstream's stream listed other tokens than it generated.", clause=Clause.V5)
        return Chunk(entries, finish=finish)

    def _entry(self, token: int, spelled: str, logprob: float | None, top: Json) -> Entry:
        own = self._vocabulary.literal(token)
        self.spells_alike &= "\ufffd" in spelled or own in _readings(spelled)
        if (value := clean_value(logprob)) is None:
            return Entry(token)
        # Two tokens that are spelled alike share a key, which has the place of one and the value of the other.
        is_whole = self.spells_alike and len(top) == self._alternatives
        row = [(self._identify(*other), other[1]) for other in top.items()] if is_whole else []
        return entry_in(row, token, len(row), value)

    def _identify(self, spelled: str, logprob: float | None) -> int | None:
        found = [token for token in map(self._vocabulary.find, _readings(spelled)) if token is not None]
        if len(found) != 1 or "\ufffd" in spelled:
            return None
        chance = -math.inf if self._is_steered else logprob
        return None if self._vocabulary.may_be_its_twin(found[0], chance) else found[0]


def _readings(spelled: str) -> list[bytes]:
    """The server writes the piece of a character as Latin-1, so `é` may also be the byte 0xE9."""
    if spelled.isascii():
        return [spelled.encode()]
    readings = [spelled.encode()]
    with suppress(UnicodeEncodeError):
        piece = spelled.encode("latin-1")
        readings += [piece] if piece.decode(errors="ignore").encode() != piece else []
    return readings

"""Writes chunks in OpenAI's shapes. Streamed and whole replies share every step, so they cannot disagree (V5)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.profile import USUAL_ALTERNATIVES, Blanks
from logparity_contract.prompt import OffsetCounter, Prompt
from logparity_contract.requests import GenerationRequest
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.reading.transcript import text_bytes
from logparity_proxy.routes.completions.chat_entries import Form, openings_for, write_entries
from logparity_proxy.routes.meta_info import Rows
from logparity_proxy.web.pieces import array_of

_NOTHING: tuple[object, ...] = (None, "", [])
_IN_EVERY_EVENT = ("id", "system_fingerprint", "service_tier")
# How many entries of each shape are rendered at a time: a few milliseconds' work.
_MAPS_AT_ONCE, ENTRIES_AT_ONCE, _TOKENS_AT_ONCE = 128, 1024, 4096


class ChoiceRenderer(ABC):
    """Renders one choice: each of its chunks in order, or all of them merged as a whole."""

    def __init__(self, index: int, request: GenerationRequest, vocabulary: Vocabulary, escape_prefix: str) -> None:
        self._index = index
        self._request = request
        self._vocabulary = vocabulary
        self._spell: Callable[[int], str] = partial(vocabulary.spell, escape_prefix=escape_prefix)
        if request.return_tokens_as_token_ids:
            self._spell = "token_id:{}".format

    @abstractmethod
    def opening(self, first: Chunk) -> Json:
        """The choice's first event, given the reply's first chunk."""

    @abstractmethod
    def streamed(self, chunk: Chunk) -> Json | None:
        """None if the chunk has nothing to show."""

    @abstractmethod
    def whole(self, chunk: Chunk) -> Json: ...

    def reply_fields(self, chunk: Chunk) -> Json:
        """What the chunk adds to the top level of the reply or event."""
        return chunk.reply_fields

    def _choice(self, chunk: Chunk, content: Json, logprobs: Json | None) -> Json:
        own = {"index": self._index, **content, "logprobs": logprobs, "finish_reason": chunk.finish}
        choice = own | chunk.choice_fields
        if self._request.return_token_ids:
            choice["token_ids"] = [entry.id for entry in chunk.entries]
        if "meta_info" in choice and self._request.alternatives is not None:
            rows = Rows(self._spell).of_side("output", chunk.entries, has_alternatives=bool(self._request.listed))
            choice["meta_info"] = choice["meta_info"] | rows
        return choice

    def _prompt_fields(self, chunk: Chunk) -> Json:
        fields: Json = {}
        if self._request.return_token_ids and chunk.prompt_ids is not None:
            fields["prompt_token_ids"] = array_of(chunk.prompt_ids, list, _TOKENS_AT_ONCE)
        count = self._request.prompt_logprobs
        if count is not None and chunk.prompt_entries is not None:
            render = partial(self._prompt_map, count=count)
            fields["prompt_logprobs"] = _each(chunk.prompt_entries, render, at_once(_MAPS_AT_ONCE, count))
        return fields

    def _prompt_map(self, entry: Entry, count: int) -> Json | None:
        """C5."""
        if entry.logprob is None:
            return None
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)} | {entry.id: entry.known_rank}
        values = {entry.id: entry.logprob} | dict(entry.top[:count])
        return {
            str(token): {"logprob": value, "rank": ranks[token], "decoded_token": self._spell(token)}
            for token, value in values.items()
        }


class ChatRenderer(ChoiceRenderer):
    def __init__(self, index: int, request: GenerationRequest, vocabulary: Vocabulary, blanks: Blanks) -> None:
        super().__init__(index, request, vocabulary, "")
        self._blanks = blanks
        openings = openings_for(vocabulary, Form.CHAT, by_id=request.return_tokens_as_token_ids)
        self._write = None if request.alternatives is None else partial(write_entries, openings=openings)
        self._at_once = at_once(ENTRIES_AT_ONCE, request.listed)

    def opening(self, first: Chunk) -> Json:
        nulls = {name: None for name, value in {**self._blanks.message, **(first.message or {})}.items() if not value}
        delta = nulls | {"role": "assistant", "content": ""} | dict(self._blanks.opening)
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def streamed(self, chunk: Chunk) -> Json | None:
        if chunk.message is None:
            delta = {"content": chunk.text} if chunk.text else {}
        else:
            # The opening event has already given the role.
            delta = {key: value for key, value in chunk.message.items() if key != "role" and value not in _NOTHING}
        if not (delta or chunk.entries or chunk.finish or self._prompt_fields(chunk) or _has_news(chunk)):
            return None
        return self._choice(chunk, {"delta": delta}, self._logprobs(chunk.entries) if chunk.entries else None)

    def whole(self, chunk: Chunk) -> Json:
        message = {
            **self._blanks.message,
            **(chunk.message or {"role": "assistant", "content": chunk.text, "refusal": None}),
        }
        choice = self._choice(chunk, {"message": message}, self._logprobs(chunk.entries))
        if self._request.return_token_ids and (name := self._blanks.ids_field):
            choice |= {
                name: choice["token_ids"],
                "prompt_token_ids": self._prompt_fields(chunk).get("prompt_token_ids"),
            }
        return choice

    def reply_fields(self, chunk: Chunk) -> Json:
        has_prompt = chunk.prompt_ids is not None or chunk.prompt_entries is not None
        return chunk.reply_fields | self._prompt_fields(chunk) if has_prompt else chunk.reply_fields

    def _logprobs(self, entries: Sequence[Entry]) -> Json | None:
        if self._write is None:
            return None
        return {"content": array_of(entries, self._write, self._at_once), "refusal": None}


def _has_news(chunk: Chunk) -> bool:
    """Whether the server has said something in fields of its own."""
    said = (*chunk.choice_fields.items(), *chunk.reply_fields.items())
    return any(value is not None and name not in _IN_EVERY_EVENT for name, value in said)


def at_once(usual: int, alternatives: int | None) -> int:
    """How many entries take as long to render as so many usual ones."""
    return max(1, usual * USUAL_ALTERNATIVES // max(alternatives or 0, USUAL_ALTERNATIVES))


def _each(entries: Sequence[Entry], render: Callable[[Entry], object], step: int) -> Any:
    return array_of(entries, lambda run: list(map(render, run)), step)


class CompletionRenderer(ChoiceRenderer):
    def __init__(
        self, index: int, request: GenerationRequest, vocabulary: Vocabulary, prompt: Prompt, offsets: list[int]
    ) -> None:
        """`offsets` are those of the prompt's tokens, if they are shown."""
        super().__init__(index, request, vocabulary, "bytes:")
        self._prompt = prompt
        self._offsets = OffsetCounter(len(prompt.text), prompt.unfinished)
        self._echo_is_due = request.echo
        self._prompt_offsets = offsets

    def opening(self, first: Chunk) -> Json:
        logprobs = self._arrays([], []) if self._request.alternatives is not None else None
        return {"index": self._index, "text": "", "logprobs": logprobs, "finish_reason": None}

    def streamed(self, chunk: Chunk) -> Json | None:
        shows = self._echo_is_due or chunk.text or chunk.message or chunk.entries or chunk.finish
        return self.whole(chunk) if shows or self._prompt_fields(chunk) or _has_news(chunk) else None

    def whole(self, chunk: Chunk) -> Json:
        text = chunk.text if chunk.message is None else chunk.message.get("content") or ""
        entries = chunk.entries
        places: Sequence[int | Entry] = entries
        if self._echo_is_due:
            self._echo_is_due = False
            text = self._prompt.text + text
            entries = [*(chunk.prompt_entries or ()), *entries]
            places = [*self._prompt_offsets, *chunk.entries]
        logprobs = self._arrays(entries, places) if self._request.alternatives is not None else None
        return self._choice(chunk, {"text": text}, logprobs) | self._prompt_fields(chunk)

    def _place(self, places: Sequence[int | Entry]) -> list[int]:
        """A prompt's offsets are known. Those of generated tokens are counted, so these must come in order."""
        shows_special = not self._request.skip_special_tokens
        return [
            place
            if isinstance(place, int)
            else self._offsets.place(text_bytes(place.id, self._vocabulary, shows_special=shows_special))
            for place in places
        ]

    def _arrays(self, entries: Sequence[Entry], places: Sequence[int | Entry]) -> Json:
        return {
            "tokens": _each(entries, lambda entry: self._spell(entry.id), _TOKENS_AT_ONCE),
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": _each(entries, self._map, at_once(_MAPS_AT_ONCE, self._request.listed)),
            "text_offset": array_of(places, self._place, _TOKENS_AT_ONCE),
        }

    def _map(self, entry: Entry) -> dict[str, float] | None:
        if entry.logprob is None and not entry.top:
            return None
        values: dict[str, float] = {}
        # Most likely first, so where two tokens are spelled alike the higher value stands (T2).
        for token, value in (*entry.top[: self._request.listed], (entry.id, entry.logprob)):
            if value is not None:
                values.setdefault(self._spell(token), value)
        return values

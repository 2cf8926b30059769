"""Writes pieces in OpenAI's shapes. Streamed and whole replies share every step, so they cannot disagree (V5)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from logparity_contract.entries import Entry, Json, Piece
from logparity_contract.prompt import OffsetCounter, Prompt
from logparity_contract.requests import GenerationRequest
from logparity_contract.transcript import text_bytes
from logparity_contract.vocabulary import Vocabulary

_NOTHING: tuple[object, ...] = (None, "", [])


class ChoiceRenderer(ABC):
    """Renders one choice: each of its pieces in order as a chunk, or all of them merged as a whole."""

    def __init__(self, index: int, request: GenerationRequest, vocabulary: Vocabulary, escape_prefix: str) -> None:
        self._index = index
        self._request = request
        self._vocabulary = vocabulary
        self._spell: Callable[[int], str] = partial(vocabulary.spell, escape_prefix=escape_prefix)
        if request.return_tokens_as_token_ids:
            self._spell = "token_id:{}".format

    @abstractmethod
    def opening(self) -> Json:
        """The choice's first chunk, which needs nothing from the server."""

    @abstractmethod
    def chunk(self, piece: Piece) -> Json | None:
        """None if the piece has nothing to show."""

    @abstractmethod
    def whole(self, piece: Piece) -> Json: ...

    def reply_fields(self, piece: Piece) -> Json:
        """What the piece adds to the top level of the reply or chunk."""
        return piece.reply_fields

    def _choice(self, piece: Piece, content: Json, logprobs: Json | None) -> Json:
        choice = {"index": self._index, **content, "logprobs": logprobs, "finish_reason": piece.finish}
        if self._request.return_token_ids:
            choice["token_ids"] = [entry.id for entry in piece.entries]
        return choice | piece.choice_fields

    def _prompt_fields(self, piece: Piece) -> Json:
        fields: Json = {}
        if self._request.return_token_ids and piece.prompt_ids is not None:
            fields["prompt_token_ids"] = list(piece.prompt_ids)
        count = self._request.prompt_logprobs
        if count is not None and piece.prompt_entries is not None:
            fields["prompt_logprobs"] = [self._prompt_map(entry, count) for entry in piece.prompt_entries]
        return fields

    def _prompt_map(self, entry: Entry, count: int) -> Json | None:
        """C5. A rank is null where the server does not give it and the token is not among the alternatives."""
        if entry.logprob is None:
            return None
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)}
        values = {entry.id: entry.logprob} | dict(entry.top[:count])
        return {
            str(token): {"logprob": value, "rank": ranks.get(token, entry.rank), "decoded_token": self._spell(token)}
            for token, value in values.items()
        }


class ChatRenderer(ChoiceRenderer):
    def __init__(self, index: int, request: GenerationRequest, vocabulary: Vocabulary) -> None:
        super().__init__(index, request, vocabulary, "")

    def opening(self) -> Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def chunk(self, piece: Piece) -> Json | None:
        if piece.message is None:
            delta = {"content": piece.text} if piece.text else {}
        else:
            # The opening chunk has already given the role.
            delta = {key: value for key, value in piece.message.items() if key != "role" and value not in _NOTHING}
        if not (delta or piece.entries or piece.finish or self._prompt_fields(piece)):
            return None
        return self._choice(piece, {"delta": delta}, self._logprobs(piece.entries) if piece.entries else None)

    def whole(self, piece: Piece) -> Json:
        message = piece.message or {"role": "assistant", "content": piece.text, "refusal": None}
        return self._choice(piece, {"message": message}, self._logprobs(piece.entries))

    def reply_fields(self, piece: Piece) -> Json:
        return piece.reply_fields | self._prompt_fields(piece)

    def _logprobs(self, entries: Sequence[Entry]) -> Json | None:
        if self._request.alternatives is None:
            return None
        describe = self._describe_by_id if self._request.return_tokens_as_token_ids else self._vocabulary.describe
        content = []
        for entry in entries:
            top = [{"token": (seen := describe(t))[0], "logprob": value, "bytes": seen[1]} for t, value in entry.top]
            spelled, data = describe(entry.id)
            content.append({"token": spelled, "logprob": entry.logprob, "bytes": data, "top_logprobs": top})
        return {"content": content, "refusal": None}

    def _describe_by_id(self, token: int) -> tuple[str, list[int] | None]:
        return self._spell(token), self._vocabulary.describe(token)[1]


def message_as_delta(message: Json) -> Json:
    """A whole message, to be replayed as one chunk of a stream."""
    calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or ())]
    return message | {"tool_calls": calls}


class CompletionRenderer(ChoiceRenderer):
    def __init__(self, index: int, request: GenerationRequest, vocabulary: Vocabulary, prompt: Prompt) -> None:
        super().__init__(index, request, vocabulary, "bytes:")
        self._prompt = prompt
        self._offsets = OffsetCounter(len(prompt.text), prompt.unfinished)
        self._echo_is_due = request.echo
        self._prompt_offsets = prompt.offsets(vocabulary) if request.echo and request.alternatives is not None else []

    def opening(self) -> Json:
        logprobs = self._arrays([], []) if self._request.alternatives is not None else None
        return {"index": self._index, "text": "", "logprobs": logprobs, "finish_reason": None}

    def chunk(self, piece: Piece) -> Json | None:
        shows = self._echo_is_due or piece.text or piece.message or piece.entries or piece.finish
        return self.whole(piece) if shows or self._prompt_fields(piece) else None

    def whole(self, piece: Piece) -> Json:
        text = piece.text if piece.message is None else piece.message.get("content") or ""
        entries, offsets = piece.entries, self._place(piece)
        if self._echo_is_due:
            self._echo_is_due = False
            text = self._prompt.text + text
            entries = [*(piece.prompt_entries or ()), *entries]
            offsets = self._prompt_offsets + offsets
        logprobs = self._arrays(entries, offsets) if self._request.alternatives is not None else None
        return self._choice(piece, {"text": text}, logprobs) | self._prompt_fields(piece)

    def _place(self, piece: Piece) -> list[int]:
        shows_special = not self._request.skip_special_tokens
        return [
            self._offsets.place(text_bytes(entry.id, self._vocabulary, shows_special=shows_special))
            for entry in piece.entries
        ]

    def _arrays(self, entries: Sequence[Entry], offsets: list[int]) -> Json:
        return {
            "tokens": [self._spell(entry.id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [self._map(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _map(self, entry: Entry) -> dict[str, float] | None:
        if entry.logprob is None and not entry.top:
            return None
        values: dict[str, float] = {}
        # Most likely first, so where two tokens are spelled alike the higher value stands (T2).
        for token, value in (*entry.top[: self._request.alternatives], (entry.id, entry.logprob)):
            if value is not None:
                values.setdefault(self._spell(token), value)
        return values


def merge(pieces: Sequence[Piece]) -> Piece:
    """The pieces of one choice as a single piece. An unstreamed server message is whole in the last."""
    first, last = pieces[0], pieces[-1]
    return Piece(
        entries=[entry for piece in pieces for entry in piece.entries],
        text="".join(piece.text for piece in pieces),
        message=last.message,
        finish=last.finish,
        prompt_ids=first.prompt_ids,
        prompt_entries=first.prompt_entries,
        usage=last.usage,
        choice_fields={key: value for piece in pieces for key, value in piece.choice_fields.items()},
        reply_fields={key: value for piece in pieces for key, value in piece.reply_fields.items()},
    )

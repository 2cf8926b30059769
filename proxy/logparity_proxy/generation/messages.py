"""Makes a chat message of text that was generated on the token route, as the server's chat route would have."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from logparity_contract.backend import Caller, Model
from logparity_contract.entries import Chunk, Json, merge, message_as_delta
from logparity_contract.markup import Markup
from logparity_contract.prompt import Prompt

# The same choice from the server's chat route, without the tokens given. None if it went another way before their end.
Again = Callable[[Sequence[int]], Awaitable[Chunk | None]]


class MessageWriter:
    """Follows one choice. A tool call is held back with its entries, until a parser has read it."""

    def __init__(
        self,
        markup: Markup,
        prompt: Prompt,
        fields: Mapping[str, Any],
        model: Model,
        caller: Caller,
        *,
        streams: bool,
        again: Again,
    ) -> None:
        self._markup = markup
        self._fields = fields
        self._model = model
        self._caller = caller
        self._streams = streams
        self._again = again
        self._reader = model.driver.reader(markup, prompt, fields)
        self._text = ""
        self._sent: list[int] = []
        self._held: list[Chunk] = []
        self._unsent: Json = {}

    async def advance(self, chunk: Chunk) -> Chunk | None:
        text = chunk.text if chunk.message is None else chunk.message.get("content") or ""
        self._text += text
        for name, part in self._reader.feed(text, final=chunk.finish is not None).items():
            self._unsent[name] = self._unsent[name] + part if name in self._unsent else part
        self._held.append(chunk)
        if not chunk.finish and (self._reader.is_in_call or not self._streams):
            return None
        chunk, self._held = merge(self._held), []
        chunk.message, self._unsent = self._unsent, {}
        if self._reader.call_text:
            chunk = await self._with_calls(chunk)
        elif "tool_calls" in (chunk.message or ()):
            _end_with_calls(chunk)
        self._sent += [entry.id for entry in chunk.entries]
        return self._as_delta(chunk) if self._streams else self._as_whole(chunk)

    async def _with_calls(self, chunk: Chunk) -> Chunk:
        text, message = self._reader.call_text, chunk.message or {}
        calls = await self._model.driver.read_calls(self._fields, text, self._caller, is_whole=chunk.end_token)
        # The server's grammar would have barred one of these tokens, so its own run is the one that counts.
        if calls is None and (other := await self._again(self._sent)) is not None:
            calls = (other.message or {}).get("tool_calls")
            other.prompt_ids, other.prompt_entries = chunk.prompt_ids, chunk.prompt_entries
            other.message = message | {"tool_calls": calls} if self._streams else other.message
            return other if calls or not self._streams else self._as_text(chunk)
        if not calls:
            return self._as_text(chunk)
        chunk.message = message | {"tool_calls": calls}
        _end_with_calls(chunk)
        return chunk

    def _as_text(self, chunk: Chunk) -> Chunk:
        message = chunk.message or {}
        chunk.message = message | {"content": message.get("content", "") + self._reader.call_text}
        return chunk

    def _as_delta(self, chunk: Chunk) -> Chunk:
        chunk.message = message_as_delta(chunk.message or {})
        return chunk

    def _as_whole(self, chunk: Chunk) -> Chunk:
        lone_marks = self._text if self._markup.shows_lone_marks and not chunk.message else ""
        chunk.message = {"role": "assistant", "content": lone_marks} | (chunk.message or {})
        return chunk


def _end_with_calls(chunk: Chunk) -> None:
    chunk.finish = "tool_calls" if chunk.finish == "stop" else chunk.finish

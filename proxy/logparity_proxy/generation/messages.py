"""Makes a chat message of text that was generated on the token route, as the server's chat route would have."""

import secrets
import string
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Json, merge, message_as_delta
from logparity_contract.errors import UpstreamFault
from logparity_contract.formats import Call, MessageStyle
from logparity_contract.sampling import asks_for_tool_grammar
from logparity_proxy.reading.message import MessageText
from logparity_proxy.reading.spans import Piece, Reader, Span

_ID_LENGTH = 9  # some templates take no other id back

# The same choice from the server's chat route, without the tokens given. None if it went another way before their end.
Again = Callable[[Sequence[int]], Awaitable[Chunk | None]]


class MessageWriter:
    """Follows one choice. From a tool call on, everything is held back until the reply has ended."""

    def __init__(
        self,
        style: MessageStyle,
        reader: Reader,
        fields: Mapping[str, Any],
        model: Model,
        caller: Caller,
        *,
        streams: bool,
        again: Again,
    ) -> None:
        self._style = style
        self._reader = reader
        self._fields = fields
        self._model = model
        self._caller = caller
        self._streams = streams
        self._again = again
        self._text = MessageText(style, reader.start, shows_special=not fields.get("skip_special_tokens", True))
        self._sent: list[int] = []
        self._held: list[Chunk] = []
        self._from_first_call: list[Span] = []

    async def advance(self, chunk: Chunk) -> Chunk | None:
        if chunk.message is None:
            spans = self._reader.read_text(chunk)
        else:  # text without tokens
            chunk.text = chunk.message.get("content") or ""
            spans = self._reader.feed([Piece(chunk.text, [])], is_last=bool(chunk.finish), is_cut=True)
        for span in spans:
            if span.call or self._from_first_call:
                self._from_first_call.append(span)
            else:
                self._text.add(span)
        self._held.append(chunk)
        if not chunk.finish and (self._from_first_call or not self._streams):
            return None
        chunk, self._held = merge(self._held), []
        if chunk.finish:
            chunk = await self._finish(chunk)
        else:
            chunk.message = self._text.take()
        self._sent += [entry.id for entry in chunk.entries]
        if self._streams:
            chunk.message = message_as_delta(chunk.message or {})
        else:
            lone = chunk.text if self._style.shows_lone_delimiters and not chunk.message else ""
            chunk.message = {"role": "assistant", "content": lone} | (chunk.message or {})
        return chunk

    async def _finish(self, chunk: Chunk) -> Chunk:
        calls: list[Json] | None
        if not (self._from_first_call and self._style.server_reads_calls):
            calls = self._own_calls()
        else:
            text = "".join(span.text() for span in self._from_first_call)
            calls = await self._model.driver.read_calls(self._fields, text, self._caller, is_whole=chunk.end_token)
            # Where the server's grammar would have barred one of these tokens, its own run is the one that counts.
            is_barred = calls is None or (not calls and any(call.is_closed for call in self._reader.calls))
            if is_barred and (other := await self._again(self._sent)) is not None:
                calls = (other.message or {}).get("tool_calls")
                other.prompt_ids, other.prompt_entries = chunk.prompt_ids, chunk.prompt_entries
                if not self._streams:
                    return other
                chunk = other if calls else chunk
            for span in self._from_first_call if chunk.end_token and not calls else ():
                self._text.add(span)
        self._text.end(has_calls=bool(calls))
        chunk.message = self._text.take() | ({"tool_calls": calls} if calls else {})
        chunk.finish = "tool_calls" if calls and chunk.finish == "stop" else chunk.finish
        return chunk

    def _own_calls(self) -> list[Json]:
        """What cannot be read as a call is content."""
        texts = self._reader.calls
        if asks_for_tool_grammar(self._fields) and any(text.is_closed and not text.parsed for text in texts):
            raise UpstreamFault(
                "The model's parser cannot read a tool call that its grammar allowed.", clause=Clause.C3
            )
        calls = [_as_json(call) for text in texts for call in text.parsed]
        for span in self._from_first_call:
            if span.call and span.call.parsed:
                self._text.add_call()
            else:
                self._text.add(span)
        return calls


def _as_json(call: Call) -> Json:
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    return {"id": call_id, "type": "function", "function": call._asdict()}

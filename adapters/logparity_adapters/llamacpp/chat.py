"""llama.cpp's chat route: for replies that need its grammars, and as a parser of tool calls generated elsewhere."""

from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any

from logparity_adapters.client.reading import expected_shape, is_objection
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.openai_replies import finish_reason, message_chunks, whole_chunk
from logparity_adapters.llamacpp import parameters, replies
from logparity_adapters.llamacpp.launch import VERBOSE, Launch
from logparity_adapters.tokenizing.endings import ENDING_FLAGS, before_final_turn
from logparity_contract import paths
from logparity_contract.backend import Chunks
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import ApiError, Unsupported
from logparity_contract.vocabulary import Vocabulary

_TO_FINISH_A_CHARACTER = 3
_FORCE = 1000
_PARSER_ERRORS = ("Failed to parse input", "output that does not match the expected")


@dataclass(frozen=True, slots=True)
class ChatCalls:
    upstream: Upstream
    vocabulary: Vocabulary
    launch: Launch

    async def messages(self, body: Json, caller: Caller, *, stream: bool) -> Chunks:
        with _parser_may_fail():
            async with aclosing(message_chunks(self.upstream, paths.CHAT, body, caller, stream=stream)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def with_entries(self, body: Json, alternatives: int | None, caller: Caller) -> Chunk:
        """Unstreamed, since a stream lists no token that the parser swallows. `body` must have a seed."""
        chunk = await self._whole(body, alternatives, caller)
        with expected_shape():
            count = chunk.usage["completion_tokens"]
        if len(chunk.entries) < count and chunk.finish == "length":  # it ends inside a character
            further = await self._whole(body | {"max_tokens": count + _TO_FINISH_A_CHARACTER}, alternatives, caller)
            same = all(own.id == other.id for own, other in zip(chunk.entries, further.entries, strict=False))
            chunk.entries += further.entries[len(chunk.entries) : count] if same else []
        if len(chunk.entries) != count:
            caller.miss(Unsupported(Clause.C3, "The server's chat route left out tokens", "Ask for no logprobs"))
        return chunk

    async def _whole(self, body: Json, alternatives: int | None, caller: Caller) -> Chunk:
        def read(_reply: Json, choice: Json) -> Chunk:
            entries: list[Entry] = []
            for listed in (choice.get("logprobs") or {}).get("content", ()):
                entries += map(Entry, replies.skipped_tokens(listed, self.vocabulary, None) or ())
                entries.append(replies.read_entry(listed, alternatives))
            ended = bool(entries) and entries[-1].id in self.launch.end_tokens
            return Chunk(entries, message=choice["message"], finish=finish_reason(choice), end_token=ended)

        asked = {"model": caller.model, "logprobs": True, "top_logprobs": max(alternatives or 0, 1)}
        with _parser_may_fail():
            chunk = await whole_chunk(self.upstream, paths.CHAT, body | asked, caller, read)
        if isinstance(shown := chunk.reply_fields.get(VERBOSE), dict):
            chunk.reply_fields[VERBOSE] = replies.without_entries(shown)
        return chunk

    async def read_calls(
        self, fields: Mapping[str, Any], text: str, caller: Caller, *, is_whole: bool
    ) -> list[Json] | None:
        """The text is given as a message to continue, and the next token is forced to end it.

        Where a call is required, the server first feeds that text to its grammar, and objects if it does not fit.
        """
        body = {name: fields[name] for name in fields.keys() & parameters.TEMPLATE_FIELDS - set(ENDING_FLAGS)}
        body["messages"] = [*before_final_turn(fields["messages"]), {"role": "assistant", "content": text}]
        body["tool_choice"] = "required" if is_whole else "auto"
        ending = {"max_tokens": 1, "temperature": 0, "logit_bias": [[min(self.launch.end_tokens), _FORCE]]}
        continued = {"continue_final_message": True, "add_generation_prompt": False, "model": caller.model}
        continued["echo"] = True  # or newer builds would give only what follows the text
        body = self.launch.for_chat(parameters.chat_body(body) | parameters.EXACT | ending | continued)
        try:
            reply = await self.upstream.post(paths.CHAT, body, caller)
        except ApiError as error:
            if is_objection(error):
                return None if is_whole else []
            raise
        with expected_shape():
            choice = reply["choices"][0]
            return list(choice["message"].get("tool_calls") or ()) if choice["finish_reason"] != "length" else None


@contextmanager
def _parser_may_fail() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if not any(words in error.message for words in _PARSER_ERRORS):
            raise
        problem = "The backend's parser cannot read what the model wrote, as happens with bytes that are not UTF-8"
        raise Unsupported(Clause.F1, problem, "Send the request again, or lower the temperature") from None

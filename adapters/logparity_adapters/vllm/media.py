"""Has vLLM read given ids together with a conversation's media, which its completions route cannot do.

Its chat route takes only text. So the last message with media is left open, and goes on with the text of all the ids
that follow. Some ids are not those that their text splits into; the token route takes any, but is off by default.
Either way a reply counts only if the ids that the server read are the ids that were meant.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.tokenizing.template import END_MARK, with_more_text
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, Unsupported
from logparity_contract.prompt import shared_length
from logparity_contract.requests import has_media, media_in
from logparity_contract.sampling import TEMPLATE_FIELDS

_PROCESSING_FIELDS = frozenset({"mm_processor_kwargs", "media_io_kwargs"})  # which the token route lacks
_BESIDE_SAMPLING = frozenset({"model", "cache_salt", "priority", "return_token_ids"})
_ONLY_IN_OPENAI = frozenset({"return_tokens_as_token_ids", "extra_key", "lora_path"})
_UNSPELLED = "With media, vLLM's chat route can score only tokens that their own text splits into, and these are not"


class MediaPrompt:
    """For one request."""

    def __init__(self, fields: Mapping[str, Any], upstream: Upstream, tokenizer: Tokenizer) -> None:
        self._upstream = upstream
        self._tokenizer = tokenizer
        last = max(index for index, message in enumerate(fields["messages"]) if has_media([message]))
        self._messages = fields["messages"][: last + 1]
        self._fields = {name: fields[name] for name in fields.keys() & (TEMPLATE_FIELDS | {"documents"})}
        self._fields |= {"continue_final_message": True, "add_generation_prompt": False}
        if "tools" in fields:
            self._fields["tool_choice"] = "none"  # a grammar for calls would mask the values
        self._opening: list[int] | None = None

    async def complete(self, tokens: Sequence[int], body: Json, caller: Caller) -> Json:
        """As the choice of a completion of one token, for which `body` has the fields."""
        choice = await self._on_chat_route(tokens, body, caller)
        return choice or await self._on_token_route(tokens, body, caller)

    def _continued(self, text: str) -> Json:
        *earlier, last = self._messages
        return self._fields | {"messages": [*earlier, with_more_text(last, text)]}

    async def _marked_opening(self, body: Json, caller: Caller) -> list[int]:
        """The ids of the conversation up to where it is left open, and of a mark there."""
        if self._opening is None:
            named = {name: body[name] for name in body.keys() & _BESIDE_SAMPLING}
            asked = self._continued(END_MARK) | named | {"max_tokens": 1, "temperature": 0}
            reply = await self._upstream.post(paths.CHAT, asked, caller)
            with expected_shape():
                self._opening = token_ids(reply["prompt_token_ids"])
        return self._opening

    async def _on_chat_route(self, tokens: Sequence[int], body: Json, caller: Caller) -> Json | None:
        """None where no text gives these ids."""
        vocabulary = self._tokenizer.vocabulary
        opening = vocabulary.join(await self._marked_opening(body, caller)).removesuffix(END_MARK.encode())
        if not (whole := vocabulary.join(tokens)).startswith(opening):
            return None
        asked = self._continued(whole[len(opening) :].decode(errors="ignore")) | body
        if "logprobs" in body:
            asked |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        reply = await self._upstream.post(paths.CHAT, asked, caller)
        with expected_shape():
            if reply["prompt_token_ids"] != list(tokens):
                return None
            return _as_completion(reply, lambda listed: listed["token"])

    async def _on_token_route(self, tokens: Sequence[int], body: Json, caller: Caller) -> Json:
        """It takes one placeholder for each image, as the chat template writes it, and expands that itself."""
        if given := sorted(self._fields.keys() & _PROCESSING_FIELDS):
            remedy = f"Set {given[0]} when launching vLLM and not in the request, and add --enable-scale-out"
            raise Unsupported(Clause.V1, _UNSPELLED, remedy, param=given[0])
        expanded = await self._marked_opening(body, caller)
        written = list((await self._tokenizer.encode_chat(self._continued(END_MARK), caller)).ids)
        # Both end with the same text and mark, of which the tokens have only the text.
        shared = shared_length(expanded, list(tokens))
        asked = {name: body[name] for name in body.keys() & _BESIDE_SAMPLING} | {
            "token_ids": [*written[: len(written) - len(expanded) + shared], *tokens[shared:]],
            "content_parts": [_flat(part) for _, part in media_in(self._messages)],
            "sampling_params": {name: body[name] for name in body.keys() - _BESIDE_SAMPLING - _ONLY_IN_OPENAI},
        }
        try:
            reply = await self._upstream.post(paths.INFERENCE, asked, caller)
        except ApiError as error:
            if error.status in (403, 404):
                raise Unsupported(Clause.V1, _UNSPELLED, "Launch vLLM with --enable-scale-out") from None
            raise
        with expected_shape():
            if reply.get("prompt_token_ids") != list(tokens):
                problem = "vLLM read other tokens than those of this prompt with media"
                raise Unsupported(Clause.V1, problem, "Serve the model with its own chat template, or on the engine")
            return _as_completion(reply, lambda listed: f"token_id:{listed['token_id']}")


def _flat(part: Json) -> Json:
    given = part.get(part["type"])
    return {"type": part["type"], "url": given.get("url") if isinstance(given, dict) else given}


def _as_completion(reply: Json, name_of: Callable[[Json], str]) -> Json:
    entries = (reply["choices"][0].get("logprobs") or {}).get("content") or ()
    rows = [{name_of(listed): listed["logprob"] for listed in (entry, *entry["top_logprobs"])} for entry in entries]
    return {"prompt_logprobs": reply.get("prompt_logprobs"), "logprobs": {"top_logprobs": rows}}

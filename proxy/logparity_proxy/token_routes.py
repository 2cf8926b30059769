"""The tokenizer over HTTP, so that a caller needs none (B3)."""

import asyncio
import hashlib
from weakref import WeakKeyDictionary

import orjson

from logparity_contract.backend import Caller, Model
from logparity_contract.clauses import Clause
from logparity_contract.errors import InvalidRequest, Unsupported
from logparity_contract.requests import Conversation, Shape, parse_body
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy import refusals
from logparity_proxy.answers import Answer
from logparity_proxy.calls import Call
from logparity_proxy.catalog import Catalog

# A caller may tokenize a text in order to cut it, so the context is no limit here.
MAX_TEXT_CHARACTERS = 4_000_000


class _Tokenize(Shape):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _Detokenize(Shape):
    model: str | None = None
    tokens: list[int]


class TokenRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._listings: WeakKeyDictionary[Vocabulary, tuple[bytes, str]] = WeakKeyDictionary()

    async def tokenize(self, call: Call) -> Answer:
        document = parse_body(call.content)
        request = _Tokenize.from_json(document)
        if (request.prompt is None) == (document.get("messages") is None):
            raise InvalidRequest("prompt", "give either `prompt` or `messages`")
        model, caller = await self._model(request.model, call)
        if not model.profile.tokens.knows_prompts:
            raise refusals.unknown_split(Clause.B3, "prompt")
        if request.prompt is not None:
            _check_size(len(request.prompt), "prompt")
            prompt = await model.driver.encode(
                request.prompt, caller, add_special_tokens=request.add_special_tokens is not False
            )
        else:
            _check_size(len(call.content), "messages")
            conversation = Conversation.from_json(document)
            if conversation.has_media:
                raise Unsupported(Clause.B3, "Only text has tokens", "Leave out the other parts", param="messages")
            prompt = await model.driver.encode_chat(conversation.model_dump(exclude_unset=True), caller)
        spelled = [model.vocabulary.spell(token) for token in prompt.ids] if request.return_token_strs else None
        limit = model.profile.context_length
        return Answer.of(
            {"count": len(prompt.ids), "max_model_len": limit, "tokens": prompt.ids, "token_strs": spelled}
        )

    async def detokenize(self, call: Call) -> Answer:
        request = _Detokenize.from_json(parse_body(call.content))
        _check_size(len(request.tokens), "tokens")
        model, _ = await self._model(request.model, call)
        model.vocabulary.check(request.tokens, "tokens")
        return Answer.of({"prompt": model.vocabulary.join(request.tokens).decode(errors="replace")})

    async def tokenizer_info(self, call: Call) -> Answer:
        model, _ = await self._model(call.model_in_query, call)
        return Answer.of(model.tokenizer_info)

    async def vocabulary(self, call: Call) -> Answer:
        model, _ = await self._model(call.model_in_query, call)
        if model.vocabulary not in self._listings:
            self._listings[model.vocabulary] = await asyncio.to_thread(_listing, model.vocabulary)
        body, tag = self._listings[model.vocabulary]
        known = {part.strip().removeprefix("W/") for part in call.headers.get("if-none-match", "").split(",")}
        return Answer(b"", {"etag": tag}, 304) if known & {tag, "*"} else Answer(body, {"etag": tag})

    async def _model(self, name: str | None, call: Call) -> tuple[Model, Caller]:
        caller = call.caller
        return await self._catalog.model(name, caller), caller


def _check_size(size: int, param: str) -> None:
    if size > MAX_TEXT_CHARACTERS:
        raise InvalidRequest(param, f"is longer than the limit of {MAX_TEXT_CHARACTERS}")


def _listing(vocabulary: Vocabulary) -> tuple[bytes, str]:
    tokens = [
        {
            "id": token,
            "token": vocabulary.spell(token),
            "bytes": None if (data := vocabulary.own_bytes(token)) is None else list(data),
            "special": vocabulary.is_special(token),
        }
        for token in range(vocabulary.size)
    ]
    body = orjson.dumps({"size": vocabulary.size, "tokens": tokens})
    return body, f'"{hashlib.sha256(body).hexdigest()[:32]}"'

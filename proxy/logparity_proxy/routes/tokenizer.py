"""The tokenizer over HTTP, so that a caller needs none (B3)."""

import asyncio
import hashlib
from weakref import WeakKeyDictionary

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.backend import Model
from logparity_contract.clauses import Clause
from logparity_contract.errors import InvalidRequest, Unsupported
from logparity_contract.requests import Conversation, Shape, parse_body
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.planning import refusals
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import JsonResponse

# A caller may tokenize a text in order to cut it, so the context is no limit here.
MAX_TEXT_CHARACTERS = 4_000_000

# Each vocabulary's JSON with its ETag, kept because it takes long to write.
_LISTINGS: WeakKeyDictionary[Vocabulary, tuple[bytes, str]] = WeakKeyDictionary()


class _TokenizeRequest(Shape):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _DetokenizeRequest(Shape):
    model: str | None = None
    tokens: list[int]


async def tokenize(request: Request) -> Response:
    context = context_of(request)
    document, caller = parse_body(context.body), context.caller
    asked = _TokenizeRequest.from_json(document)
    if (asked.prompt is None) == (document.get("messages") is None):
        raise InvalidRequest("prompt", "give either `prompt` or `messages`")
    model = await context.models.model(asked.model, caller)
    if not model.profile.tokens.knows_prompts:
        raise refusals.unknown_split(Clause.B3, "prompt")

    if asked.prompt is not None:
        _check_size(len(asked.prompt), "prompt")
        prompt = await model.driver.encode(
            asked.prompt, caller, add_special_tokens=asked.add_special_tokens is not False
        )
    else:
        _check_size(len(context.body), "messages")
        conversation = Conversation.from_json(document)
        if conversation.has_media:
            raise Unsupported(Clause.B3, "Only text has tokens", "Leave out the other parts", param="messages")
        prompt = await model.driver.encode_chat(conversation.model_dump(exclude_unset=True), caller)

    spelled = [model.vocabulary.spell(token) for token in prompt.ids] if asked.return_token_strs else None
    limit = model.profile.context_length
    return JsonResponse({"count": len(prompt.ids), "max_model_len": limit, "tokens": prompt.ids, "token_strs": spelled})


async def detokenize(request: Request) -> Response:
    context = context_of(request)
    asked = _DetokenizeRequest.from_json(parse_body(context.body))
    _check_size(len(asked.tokens), "tokens")
    model = await context.models.model(asked.model, context.caller)
    model.vocabulary.check(asked.tokens, "tokens")
    return JsonResponse({"prompt": model.vocabulary.join(asked.tokens).decode(errors="replace")})


async def tokenizer_info(request: Request) -> Response:
    return JsonResponse((await _model_in_query(request)).tokenizer_info)


async def vocabulary(request: Request) -> Response:
    model = await _model_in_query(request)
    if model.vocabulary not in _LISTINGS:
        _LISTINGS[model.vocabulary] = await asyncio.to_thread(_listing, model.vocabulary)
    body, tag = _LISTINGS[model.vocabulary]
    known = {part.strip().removeprefix("W/") for part in request.headers.get("if-none-match", "").split(",")}
    return JsonResponse(b"", 304, {"etag": tag}) if known & {tag, "*"} else JsonResponse(body, headers={"etag": tag})


async def _model_in_query(request: Request) -> Model:
    context = context_of(request)
    return await context.models.model(request.query_params.get("model"), context.caller)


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

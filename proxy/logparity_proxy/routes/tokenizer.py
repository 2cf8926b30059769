"""The tokenizer over HTTP, so that a caller needs none (B3)."""

import hashlib
from weakref import WeakKeyDictionary

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.backend import Model
from logparity_contract.clauses import Clause
from logparity_contract.errors import InvalidRequest
from logparity_contract.offload import LARGE, offload
from logparity_contract.requests import Conversation, Shape, media_in
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.planning import refusals
from logparity_proxy.routes import passthrough
from logparity_proxy.routes.choices import literal
from logparity_proxy.routes.choices.request import TextsRequest
from logparity_proxy.web import pieces
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import JsonResponse, written_response

# A caller may tokenize a text in order to cut it, so the context is no limit here.
MAX_TEXT_CHARACTERS = 4_000_000
_TOKENS_AT_ONCE = 4096
_LLAMACPP_FIELDS = frozenset({"model", "content", "add_special", "parse_special", "with_pieces"})
_OWN_NAME_OF_TEXT = {"llamacpp": "content", "sglang": "text"}  # which these servers' own clients read
_ID_BYTES, _JOIN_BYTES, _TEXT_COPIES = 50, 90, 8  # of memory, for each token and each byte of text

# Each vocabulary's JSON with its ETag, kept because it takes long to write.
_LISTINGS: WeakKeyDictionary[Vocabulary, tuple[bytes, str]] = WeakKeyDictionary()


class TokenizeRequest(TextsRequest):
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Shape):
    model: str | None = None
    tokens: list[int]


async def tokenize(request: Request) -> Response:
    context = context_of(request)
    document, caller = await context.parse(dict), context.caller
    if "content" in document and document.keys().isdisjoint({"prompt", "messages"}):
        return await _as_llamacpp_asks(request)
    asked = await offload(4 * len(context.body), TokenizeRequest.from_json, document)
    if (asked.prompt is None) == (document.get("messages") is None):
        raise InvalidRequest("prompt", "give either `prompt` or `messages`")
    model = await context.models.model(asked.model, caller)
    if not model.profile.tokens.knows_prompts:
        raise refusals.unknown_split(Clause.B3, "prompt")

    _check_size(len(asked.prompt or ""), "prompt")
    if asked.literal:
        await offload(4 * len(context.body), asked.check_literal)
        await caller.memory.use(_TEXT_COPIES * len(context.body))
    texts = await literal.texts_of(asked, model, caller, len(context.body))

    if texts.prompt is not None:
        prompt = await model.driver.encode(
            texts.prompt, caller, add_special_tokens=asked.add_special_tokens is not False
        )
    else:
        document.pop("literal", None)
        document["messages"] = texts.messages
        conversation = await offload(4 * len(context.body), Conversation.from_json, document)
        _check_size(len(context.body) - _size_of_media(conversation), "messages")
        if conversation.has_media:
            refusals.check_takes_media(model.profile)
            if not model.profile.media.has_ids:
                raise refusals.no_ids_for_media()
        prompt = await model.driver.encode_chat(conversation.model_dump(exclude_unset=True), caller)

    await caller.memory.use(_ID_BYTES * len(prompt.ids) * (3 if texts.mark else 1))
    ids = await literal.Unmarker(texts.mark, model, caller).ids(prompt.ids) if texts.mark else prompt.ids
    spelled = pieces.array_of(ids, lambda run: list(map(model.vocabulary.spell, run)), _TOKENS_AT_ONCE)
    reply = {"count": len(ids), "max_model_len": model.profile.context_length, "tokens": ids}
    return written_response(pieces.write(reply | {"token_strs": spelled if asked.return_token_strs else None}))


def _size_of_media(conversation: Conversation) -> int:
    return sum(len(orjson.dumps(part)) for _, part in media_in(conversation.messages))


async def _as_llamacpp_asks(request: Request) -> Response:
    if request.app.state.forward is None:
        raise InvalidRequest("prompt", "give either `prompt` or `messages`")
    return await passthrough.with_known_fields(request, _LLAMACPP_FIELDS)


async def detokenize(request: Request) -> Response:
    context = context_of(request)
    asked = await context.parse(DetokenizeRequest.from_json)
    _check_size(len(asked.tokens), "tokens")
    model = await context.models.model(asked.model, context.caller)
    size, vocabulary = 8 * len(asked.tokens), model.vocabulary
    await offload(size, vocabulary.check, asked.tokens, "tokens")
    length = await offload(size, lambda: sum(len(vocabulary.literal(token)) for token in asked.tokens))
    names = {"prompt", _OWN_NAME_OF_TEXT.get(model.profile.backend, "prompt")}
    await context.caller.memory.use(_TEXT_COPIES * len(names) * length + _JOIN_BYTES * len(asked.tokens))
    text = await offload(size, lambda: vocabulary.join(asked.tokens).decode(errors="replace"))
    return written_response(orjson.dumps(dict.fromkeys(sorted(names), text)))


async def tokenizer_info(request: Request) -> Response:
    return JsonResponse((await _model_in_query(request)).tokenizer_info)


async def vocabulary(request: Request) -> Response:
    model = await _model_in_query(request)
    body, tag = _LISTINGS.get(model.vocabulary) or await offload(LARGE, _listing, model.vocabulary)
    known = {part.strip().removeprefix("W/") for part in request.headers.get("if-none-match", "").split(",")}
    return JsonResponse(b"", 304, {"etag": tag}) if known & {tag, "*"} else written_response(body, {"etag": tag})


async def _model_in_query(request: Request) -> Model:
    context = context_of(request)
    return await context.models.model(request.query_params.get("model"), context.caller)


def _check_size(size: int, param: str) -> None:
    if size > MAX_TEXT_CHARACTERS:
        raise InvalidRequest(param, f"is longer than the limit of {MAX_TEXT_CHARACTERS}")


def _listing(vocabulary: Vocabulary) -> tuple[bytes, str]:
    def describe(token: int) -> dict[str, object]:
        data, special = vocabulary.own_bytes(token), vocabulary.is_special(token)
        return {
            "id": token,
            "token": vocabulary.spell(token),
            "bytes": None if data is None else list(data),
            "special": special,
        }

    if vocabulary not in _LISTINGS:  # another request may have written it while this one waited
        tokens = pieces.array_of(range(vocabulary.size), lambda run: list(map(describe, run)), _TOKENS_AT_ONCE)
        written = pieces.write({"size": vocabulary.size, "tokens": tokens})
        body = written if isinstance(written, bytes) else b"".join(written)
        _LISTINGS[vocabulary] = body, f'"{hashlib.sha256(body).hexdigest()[:32]}"'
    return _LISTINGS[vocabulary]

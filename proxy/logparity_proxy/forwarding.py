"""Routes that are passed on as they are: embeddings, and the Responses API as long as it asks for no logprobs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson

from logparity_contract import paths
from logparity_contract.backend import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, InvalidRequest, Unsupported, UpstreamFault
from logparity_contract.events import encode_event
from logparity_contract.requests import Shape, parse_body
from logparity_proxy import refusals
from logparity_proxy.answers import REPAIRS_HEADER, Answer, EventStream
from logparity_proxy.calls import Call
from logparity_proxy.catalog import Catalog
from logparity_proxy.policy import Policy
from logparity_proxy.replies import inexact_field

_HEADERS = {REPAIRS_HEADER: "none"}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Embedding(Shape):
    model: str | None = None
    input: object


class _Response(Shape):
    stream: bool = False
    include: list[str] = []  # noqa: RUF012
    top_logprobs: int = 0


class _NamedEvents(EventStream):
    """The Responses API names each event, and has no `[DONE]`."""

    @staticmethod
    def encode(data: bytes) -> bytes:
        return b"event: %s\n%s" % (_type_of(data).encode(), encode_event(data))

    def ending(self, error: ApiError | None) -> bytes:
        return (
            b""
            if error is None
            else self.encode(orjson.dumps(error.body()["error"] | error.body() | {"type": "error"}))
        )


class Forwarding:
    def __init__(self, catalog: Catalog, policy: Policy) -> None:
        self._catalog = catalog
        self._policy = policy

    async def embeddings(self, call: Call) -> Answer:
        request = _Embedding.from_json(parse_body(call.content))
        caller = call.caller
        if request.input in ("", []) or (isinstance(request.input, list) and any(i in ("", []) for i in request.input)):
            raise InvalidRequest("input", "must not be empty")
        if ids := _ids_in(request.input):  # one outside the vocabulary ends some servers
            (await self._catalog.model(request.model, caller)).vocabulary.check(ids, "input")
        return Answer(await self._catalog.backend(caller).forward(paths.EMBEDDINGS, call.content, caller), _HEADERS)

    async def responses(self, call: Call) -> Answer:
        request = _Response.from_json(parse_body(call.content))
        caller = call.caller
        if request.top_logprobs or "message.output_text.logprobs" in request.include:
            param = "top_logprobs" if request.top_logprobs else "include"
            if not self._policy.allows_scoring:
                raise refusals.scoring_is_off(Clause.V1, param)
            problem = "Logprobs in the Responses API are the server's own, and cannot be vouched for"
            caller.miss(Unsupported(Clause.V1, problem, "Use /v1/chat/completions, or --on-inexact mark", param=param))
        backend = self._catalog.backend(caller)
        if request.stream:
            batches = backend.forward_stream(paths.RESPONSES, call.content, caller)
            return await _NamedEvents.open(_until_the_end(batches, caller), _HEADERS)
        return Answer(_marked(await backend.forward(paths.RESPONSES, call.content, caller), caller), _HEADERS)


def _ids_in(given: object) -> list[int]:
    items = given if isinstance(given, list) else []
    return [token for item in items for token in (item if isinstance(item, list) else [item]) if type(token) is int]


async def _until_the_end(
    batches: AsyncGenerator[list[bytes], None], caller: Caller
) -> AsyncGenerator[list[bytes], None]:
    async with aclosing(batches):
        async for batch in batches:
            if _type_of(batch[-1]) in _LAST_EVENTS:
                yield [*batch[:-1], _marked(batch[-1], caller)]
                return
            yield batch
    raise UpstreamFault("The upstream's stream ended before it was complete.")


def _marked(data: bytes, caller: Caller) -> bytes:
    return orjson.dumps(_document(data) | inexact_field(caller)) if caller.inexact else data


def _type_of(data: bytes) -> str:
    kind = _document(data).get("type")
    return kind if isinstance(kind, str) and kind.isprintable() else "message"


def _document(data: bytes) -> Json:
    try:
        return dict(orjson.loads(data))
    except (ValueError, TypeError):
        raise UpstreamFault("The upstream's reply is not a JSON object.") from None

"""A request that asks for no values is the server's business, unless the contract names a repair for it (F7)."""

import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import Any

import orjson
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.backend import Relay
from logparity_contract.caller import Caller
from logparity_contract.clauses import Repair
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, NoTokenizer, Unsupported
from logparity_contract.fields import field_for_values
from logparity_contract.offload import offload
from logparity_contract.requests import GenerationRequest
from logparity_contract.sampling import NEUTRAL_SAMPLING
from logparity_proxy.generation import prompts
from logparity_proxy.planning import refusals
from logparity_proxy.routes.passthrough import flagged
from logparity_proxy.web.context import RequestContext
from logparity_proxy.web.responses import Batches, EventStream, plan_headers, written_response

# An id outside the vocabulary ends some servers.
_ID_FIELDS = frozenset({"prompt", "input", "input_ids", "tokens", "stop_token_ids", "allowed_token_ids"})
_TEXTS = ("prompt", "input")
_ID = re.compile(r"\s*[-+]?\d{1,18}\s*")
_ONLY_OURS = frozenset({"logprobs_mode", "logprobs_timing"})

Validate = Callable[[Json], GenerationRequest]


async def relayed(path: str, document: Json, validate: Validate, context: RequestContext) -> Response | None:
    """The server's own reply, or None for a request that the proxy must answer."""
    relay, policy, caller = context.models.relay, context.policy, context.caller
    if relay is None or path not in relay.routes or not _is_plain(document, context):
        return None
    fields, mode = document, policy.mode
    if not (policy.allows_scoring and _ONLY_OURS.isdisjoint(document)):
        request = await offload(4 * len(context.body), validate, document)
        if not policy.allows_scoring:
            refusals.check_not_steering(request, request.job_fields())
        fields, mode = {name: document[name] for name in document.keys() - _ONLY_OURS}, request.logprobs_mode or mode
    if policy.pins_sampling:
        fields = fields | {name: value for name, value in NEUTRAL_SAMPLING.items() if fields.get(name) is None}
    if relay.ignores(path, fields):
        return None

    unlisted = await _name_model(fields, context)
    if relay.misses(path, fields) and not await _goes_as_it_is(path, fields, relay, context):
        return None
    repairs: tuple[Repair, ...] = ()
    if _has_bias_to_check(fields):
        model = await context.models.model(fields.get("model"), caller)
        if not model.profile.sampler.applies_bias:
            return None
        bias = {
            str(token): value for token, value in (await prompts.read_bias(fields["logit_bias"], model, caller)).items()
        }
        repairs = () if bias == fields["logit_bias"] else (Repair.REWRITE_BIAS,)
        fields = fields | {"logit_bias": bias}
    await check_ids(fields, context)

    if path != paths.GENERATE and caller.model:
        fields = fields | {"model": caller.model}
    fields = relay.defuse(path, fields)
    body = context.body if fields == document else orjson.dumps(fields)
    try:
        return await _send(path, body, relay, plan_headers(mode, repairs), caller, streams=bool(fields.get("stream")))
    except ApiError as error:
        raise unlisted if unlisted is not None and error.status == 404 else error from None


def _is_plain(document: Json, context: RequestContext) -> bool:
    policy, asks_for_ids = context.policy, document.get("return_token_ids")
    if (policy.returns_ids and asks_for_ids is None) or (policy.names_weights and asks_for_ids):
        return False
    is_readable = isinstance(document.get("stream"), bool | None) and isinstance(document.get("model"), str | None)
    return is_readable and field_for_values(document) is None


async def _name_model(fields: Json, context: RequestContext) -> ApiError | None:
    """A name that the server does not list is the server's to judge. Returns the error for one that it refuses."""
    name = fields.get("model")
    try:
        context.caller.model = (await context.models.info(name, context.caller)).name
    except ApiError as error:
        if error.code != ErrorCode.MODEL_NOT_FOUND or not name:
            raise
        context.caller.model = context.models.source.aliases.get(name, name)
        return error
    return None


async def _goes_as_it_is(path: str, fields: Json, relay: Relay, context: RequestContext) -> bool:
    """A request that the server may misread is repaired where the model can be probed, and otherwise flagged."""
    try:
        await context.models.model(fields.get("model"), context.caller)
    except ApiError as error:
        if not (isinstance(error, NoTokenizer | Unsupported) or error.code == ErrorCode.MODEL_NOT_FOUND):
            raise
        if clause := relay.misses(path, fields):
            context.caller.mark(clause)
        return True
    return relay.misses(path, fields) is None


def _has_bias_to_check(fields: Json) -> bool:
    """A list of pairs is llama.cpp's own form, which any other server refuses."""
    bias = fields.get("logit_bias")
    return bool(bias) and not (isinstance(bias, list) and isinstance(bias[0], list))


async def check_ids(fields: Json, context: RequestContext) -> None:
    relay = context.models.relay
    for name, value in _fields_with_ids(fields):
        if relay is not None and name not in relay.checked_ids and (ids := await offload(len(value), _ids_in, value)):
            model_name = fields.get("model")
            model = await context.models.model(model_name if isinstance(model_name, str) else None, context.caller)
            await offload(len(ids), model.vocabulary.check, ids, name)


def _fields_with_ids(fields: Json) -> Iterator[tuple[str, list[Any]]]:
    nested = fields.get("sampling_params")
    for holder in (fields, *(nested if isinstance(nested, list) else [nested])):
        for name in _ID_FIELDS.intersection(holder) if isinstance(holder, dict) else ():
            value = holder[name]
            if isinstance(value, list) and not (name in _TEXTS and all(isinstance(item, str) for item in value)):
                yield name, value


def _ids_in(items: list[Any]) -> list[int]:
    """Among ids, servers read 4.0 and "4" as 4 too."""
    flat = (item for listed in items for item in (listed if isinstance(listed, list) else [listed]))
    return [
        int(item) for item in flat if isinstance(item, int | float) or (isinstance(item, str) and _ID.fullmatch(item))
    ]


async def _send(
    path: str, body: bytes, relay: Relay, headers: dict[str, str], caller: Caller, *, streams: bool
) -> Response:
    caller.lifetime = None  # one call, which rests on no profile
    if not streams:
        return written_response(flagged(await relay.whole(path, body, caller), caller), headers)
    batches = relay.events(path, body, caller)
    return await EventStream.open(_each_marked(batches, caller) if caller.inexact else batches, headers)


async def _each_marked(batches: AsyncGenerator[list[bytes], None], caller: Caller) -> Batches:
    """Any of a server's events may turn out to be its last."""
    async with aclosing(batches):
        async for batch in batches:
            yield [bytes(flagged(data, caller)) for data in batch]

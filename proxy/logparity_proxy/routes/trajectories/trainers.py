"""A trainer's routes."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import orjson
from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.offload import SMALL, offload
from logparity_contract.requests import Shape
from logparity_proxy.config import History
from logparity_proxy.routes.trajectories.access import as_its_owner, key_of, store_of, takes_any_key
from logparity_proxy.trajectories import samples as sampled
from logparity_proxy.trajectories import verifying
from logparity_proxy.trajectories.records import Trajectory
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import JsonResponse, written_response

MAX_METADATA_BYTES = 2**16
_PAGE = 1000


class _Closed(Shape):
    """A misspelled `reward` must not pass as none."""

    model_config = ConfigDict(extra="forbid")


class StartRequest(_Closed):
    history: History | None = None


class FinishRequest(_Closed):
    reward: Annotated[float, Field(allow_inf_nan=False)] | None = None
    metadata: Json = Field(default_factory=dict)


class VerifyRequest(_Closed):
    max_tokens: Annotated[int, Field(ge=1)] | None = None


async def _fields(request: Request) -> Json:
    context = context_of(request)
    return await context.parse(dict) if context.body else {}


async def start(request: Request) -> Response:
    asked = StartRequest.from_json(await _fields(request))
    await as_its_owner(request, partial(store_of(request).announce, history=asked.history))
    return JsonResponse({"id": request.path_params["id"]})


async def finish(request: Request) -> Response:
    asked = FinishRequest.from_json(await _fields(request))
    if len(orjson.dumps(asked.metadata)) > MAX_METADATA_BYTES:
        raise InvalidRequest("metadata", f"is longer than the limit of {MAX_METADATA_BYTES} bytes")
    await as_its_owner(request, partial(store_of(request).finish, reward=asked.reward, metadata=asked.metadata))
    return JsonResponse({"id": request.path_params["id"], "finished": True, "reward": asked.reward})


async def samples(request: Request) -> Response:
    is_read = request.method == "GET"
    trajectory = await as_its_owner(request, partial(store_of(request).read, counts_as_read=is_read))
    summary = await offload(SMALL // 32 * len(trajectory.turns), sampled.summary, trajectory)
    return written_response(_in_pieces(summary, trajectory))


def _in_pieces(summary: Json, trajectory: Trajectory) -> Iterator[bytes]:
    yield orjson.dumps(summary)[:-1] + b',"samples":['
    for index, sample in enumerate(sampled.samples(trajectory)):
        yield b"," * bool(index) + orjson.dumps(sample)
    yield b"]}"


async def verify(request: Request) -> Response:
    asked = VerifyRequest.from_json(await _fields(request))
    trajectory = await as_its_owner(request, partial(store_of(request).read, counts_as_read=False))
    return JsonResponse(await verifying.verify(trajectory, asked.max_tokens, context_of(request)))


async def delete(request: Request) -> Response:
    await as_its_owner(request, store_of(request).delete)
    return JsonResponse({"id": request.path_params["id"], "deleted": True})


async def listing(request: Request) -> Response:
    context, store = context_of(request), store_of(request)
    key = None if context.is_trainer or await takes_any_key(context) else key_of(context)
    found = await store.listing(key, request.query_params.get("after", ""), _PAGE + 1)
    return JsonResponse({"data": found[:_PAGE], "has_more": len(found) > _PAGE})

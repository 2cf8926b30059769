"""Which trajectory a request names, and whether its key may see it (J7)."""

import re
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import Request

from logparity_contract.clauses import Clause
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest
from logparity_proxy.trajectories.store import Asker, OtherKey, Store
from logparity_proxy.web.context import RequestContext, context_of

T = TypeVar("T")

_ID = re.compile(r"\w[\w.:@=+-]{0,127}", re.ASCII)
_NOBODYS_KEY = f"Bearer {secrets.token_hex(16)}"


def store_of(request: Request) -> Store:
    store: Store | None = request.app.state.store
    if store is None:
        remedy = "Start it with `logparity serve --trajectories FILE`"
        problem = "This proxy keeps no trajectories"
        raise ApiError(404, problem, code=ErrorCode.UNKNOWN_ROUTE, clause=Clause.J1, remedy=remedy)
    return store


def key_of(context: RequestContext) -> str | None:
    """None for the trainer's. All agents have the same one where the proxy has its own."""
    if context.is_trainer:
        return None
    return "" if context.keys.own is not None else (context.caller.authorization or "").rpartition(" ")[2]


async def as_its_owner(request: Request, work: Callable[[Asker], Awaitable[T]]) -> T:
    context, name = context_of(request), request.path_params["id"]
    if not _ID.fullmatch(name):
        raise InvalidRequest("id", "must be 1 to 128 letters, digits or _.:@=+-, and begin with a letter or a digit")
    try:
        return await work(Asker(name, key_of(context)))
    except OtherKey:
        if not await takes_any_key(context):
            raise
    return await work(Asker(name, None))


async def takes_any_key(context: RequestContext) -> bool:
    """SDKs insist on a key, so users make one up. Where nothing checks it, it says nothing of who they are."""
    if context.keys.own is not None:
        return True
    try:
        await context.models.admit(_NOBODYS_KEY)
    except ApiError as error:
        if error.denied:
            return False
        raise
    return True

"""Reaches a model through a proxy: the one at its URL, or else one that is started in this process."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import httpx

from logparity._client.clients import read_reply
from logparity._files.reading import CommandError
from logparity._measuring.side import Side
from logparity._results import LogparityError
from logparity._server.proxy import Proxy
from logparity._server.settings import ServeSettings
from logparity_adapters.client.in_process import InProcessTransport
from logparity_adapters.client.sockets import base_url
from logparity_contract import paths
from logparity_contract.errors import ApiError, ErrorCode
from logparity_contract.headers import fits_header

_TIMEOUT = httpx.Timeout(3600, connect=10)  # a server that scores in steps takes long over a whole context
_FIRST_SECONDS = 120
_DENIED = (401, 403)
_NO_BUDGET = 10**9
# The proxy's messages name the flags of `serve`.
_OUR_FLAGS = {
    "--upstream-api-key": "--api-key",
    "Check --upstream": "Check the URL",
    "To stand in front of a server instead, pass --upstream URL.": "Or give a server's URL, with http://.",
}


@dataclass(frozen=True, kw_only=True)
class Address:
    source: str  # a URL, or a model for the engine
    is_url: bool
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    tokenizer: str | None = None
    device: str = "cpu"  # a GPU here may belong to a server that is being measured
    dtype: str = "float32"


@asynccontextmanager
async def connect(address: Address) -> AsyncIterator[Side]:
    key = (address.api_key or "").strip()
    if not fits_header(key):
        raise CommandError("The API key has characters that an HTTP header cannot hold.")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        name = str(base_url(address.source)).rstrip("/") if address.is_url else address.source
    except ApiError as error:
        raise CommandError(error.message) from None

    async with AsyncExitStack() as stack:
        try:
            http = None
            if address.is_url:
                http = httpx.AsyncClient(base_url=name, headers=headers, timeout=_TIMEOUT, trust_env=False)
                await stack.enter_async_context(http)
            if http is None or not await _is_proxy(http, name):
                proxy = Proxy(_settings(address, key or None))
                stack.push_async_callback(proxy.aclose)
                await proxy.start(once=True)
                transport = InProcessTransport(proxy.app)
                http = httpx.AsyncClient(base_url="http://localhost", headers=headers, transport=transport)
                await stack.enter_async_context(http)
            side = await Side.meet(name, http, address.model if address.is_url else None)
        except (ApiError, LogparityError) as error:
            message = error.message
            for theirs, ours in _OUR_FLAGS.items():
                message = message.replace(theirs, ours)
            raise CommandError(f"{name}: {message}") from None
        side.dtype = None if address.is_url else address.dtype
        yield side


async def _is_proxy(http: httpx.AsyncClient, name: str) -> bool:
    try:
        reply = await http.get(paths.CAPABILITIES, timeout=_FIRST_SECONDS)
        if (
            reply.status_code in _DENIED
            and (await http.get(paths.MODELS, timeout=_FIRST_SECONDS)).status_code in _DENIED
        ):
            raise CommandError(f"{name} wants a valid key (HTTP {reply.status_code}). Give it with --api-key.")
    except httpx.HTTPError as error:
        raise CommandError(f"{name} did not answer ({type(error).__name__}). Is it running?") from None
    try:
        return "models" in read_reply(reply)
    except LogparityError as error:
        return error.code in (ErrorCode.NOT_READY, ErrorCode.OVERLOADED, ErrorCode.UPSTREAM_UNREACHABLE)


def _settings(address: Address, key: str | None) -> ServeSettings:
    """No variable is read: those are for `serve`. The only caller is this command, so it needs no budget."""
    shared = {"tokenizer": address.tokenizer, "max_upstream_calls": _NO_BUDGET, "max_upstream_tokens": _NO_BUDGET}
    if address.is_url:
        own = {"upstream": address.source, "model": address.model, "upstream_api_key": key}
    else:
        own = {"model": address.source, "device": address.device, "dtype": address.dtype}
    return ServeSettings.model_validate(shared | own)

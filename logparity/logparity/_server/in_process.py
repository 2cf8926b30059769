"""A proxy without a socket of its own, for the library in front of a bare server or the engine."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx
from pydantic import ValidationError

from logparity._errors import LogparityError, misconfigured
from logparity._server.proxy import Proxy
from logparity._server.settings import ServeSettings, Settings
from logparity_adapters.client.in_process import InProcessTransport
from logparity_contract.errors import ApiError, SetupError

# The only caller is this program, so a request needs no budget.
_DEFAULTS = {"max_upstream_calls": 10**9, "max_upstream_tokens": 10**9}
_OWN_SETTINGS = Settings.model_fields.keys() - {"model", "api_key", "upstream_api_key"}
# By the setting at fault. The proxy's own remedies name the flags of `serve`.
_REMEDIES = {
    "upstream": "Check the URL",
    "upstream_api_key": "Give a valid one as api_key, or with --api-key",
    "backend": "Or give a server's URL, with http://",
    "model": "Check the model's name",
}


@asynccontextmanager
async def in_process(
    name: str, is_url: bool, model: str | None, authorization: str | None, given: Mapping[str, Any]
) -> AsyncIterator[httpx.AsyncBaseTransport]:
    """`name` is a server's URL or the engine's model. No variable is read: those are for `serve`."""
    own: dict[str, str | None] = {"model": name}
    if is_url:
        scheme, _, key = (authorization or "").partition(" ")
        own = {"upstream": name, "model": model, "upstream_api_key": key if scheme == "Bearer" else None}
    async with AsyncExitStack() as stack:
        try:
            proxy = Proxy(_settings(own, given))
            stack.push_async_callback(proxy.aclose)
            await proxy.start(once=True)
        except SetupError as error:
            remedy = _REMEDIES.get(error.param or "", error.remedy)
            raise misconfigured(f"{name}: {error.problem}" + (f" {remedy}." if remedy else ""), remedy) from None
        except ApiError as error:
            fields = {"code": error.code, "clause": error.clause, "remedy": error.remedy}
            raise LogparityError(f"{name}: {error.message}", status=error.status, **fields) from None
        yield await stack.enter_async_context(InProcessTransport(proxy.app))


def check_settings(given: Mapping[str, Any]) -> None:
    if unknown := given.keys() - _OWN_SETTINGS:
        raise TypeError(f"{min(unknown)!r} is not an argument, or an option of `logparity serve` that applies here")


def _settings(own: Mapping[str, Any], given: Mapping[str, Any]) -> ServeSettings:
    try:
        return ServeSettings.model_validate({**_DEFAULTS, **given, **own})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise SetupError(f"{first['loc'][0]}: {first['msg']}.") from None

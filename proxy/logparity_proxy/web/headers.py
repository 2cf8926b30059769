"""Gives a reply the upstream's headers, and leaves CORS to the upstream."""

import asyncio
from collections.abc import Awaitable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logparity_contract import paths
from logparity_contract.backend import Forward
from logparity_contract.caller import Caller
from logparity_contract.errors import ApiError
from logparity_contract.headers import ReplyHeaders
from logparity_proxy.config import Keys, without_key
from logparity_proxy.web.context import SCOPE_KEY, RequestContext

_ASKED_METHOD = "access-control-request-method"
_ALLOWING = (b"access-control-allow-origin", b"access-control-allow-credentials", b"vary")
_PREFLIGHT_SECONDS = 2


@dataclass(frozen=True, slots=True)
class PassHeaders:
    app: ASGIApp
    keys: Keys
    forward: Forward | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[SCOPE_KEY]

        def send_with_headers(message: Message) -> Awaitable[None]:
            return send_start(message) if message["type"] == "http.response.start" else send(message)

        async def send_start(message: Message) -> None:
            if passed := await self._passed(context, scope["method"]):
                own = [(name, value) for name, value in message["headers"] if name not in passed]
                given = [(name, self._safe(value)) for name, values in passed.items() for value in values]
                message = {**message, "headers": own + given}
            await send(message)

        is_preflight = scope["method"] == "OPTIONS" and _ASKED_METHOD in context.headers and context.route is not None
        if is_preflight and (answer := await self._preflight(context, {})):
            status, headers = answer
            context.caller.reply_headers = {name: said for name, said in headers.items() if b"content-" not in name}
            await Response(status_code=status)(scope, receive, send_with_headers)
        else:
            await self.app(scope, receive, send_with_headers)

    async def _passed(self, context: RequestContext, method: str) -> ReplyHeaders:
        passed, error = context.caller.reply_headers, context.error
        if error is not None:
            passed = {**passed, **error.headers}
        # A browser hides a reply that we gave alone, unless we say what the upstream would have said.
        is_ours = not context.caller.calls and context.is_guarded and (error is None or error.status != 503)
        if is_ours and "origin" in context.headers:
            _, headers = await self._preflight(context, {_ASKED_METHOD: method}) or (0, {})
            passed = {**passed, **{name: headers[name] for name in _ALLOWING if name in headers}}
        return passed

    async def _preflight(self, context: RequestContext, added: dict[str, str]) -> tuple[int, ReplyHeaders] | None:
        """It has no key, so it goes to one fixed path. Servers answer it alike for all, and lack some of ours."""
        if self.forward is None:
            return None
        caller = Caller(headers={**context.caller.headers, **added}, request_id=context.id)
        with suppress(ApiError, TimeoutError):
            async with (
                asyncio.timeout(_PREFLIGHT_SECONDS),
                aclosing(await self.forward("OPTIONS", paths.CHAT, b"", caller)) as reply,
            ):
                return reply.status, reply.headers
        return None

    def _safe(self, value: bytes) -> bytes:
        if self.keys.upstream is None:
            return value
        return without_key(value.decode("latin-1"), self.keys.upstream).encode("latin-1")

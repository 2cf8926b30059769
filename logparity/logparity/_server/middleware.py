"""The proxy as ASGI middleware."""

import asyncio
from contextlib import ExitStack
from functools import cache
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logparity_contract.errors import SetupError
from logparity_proxy.models.weights import updates_weights


class Middleware:
    """Serves logparity's routes around an OpenAI-style app, which is the upstream. Other routes go to the app.

    `settings` are the options of `logparity serve`, as in `on_inexact="mark"`, apart from `upstream` and those of the
    process, such as `port`. Those left out are read from their LOGPARITY_* variables. A bad one is a ValueError.
    """

    def __init__(self, app: ASGIApp, **settings: Any) -> None:
        # Imported here, so that a program that wants only the client does not load the proxy.
        from logparity._server.proxy import Proxy
        from logparity._server.settings import Settings
        from logparity_adapters.client.in_process import InProcessTransport

        self._app = app
        self._transport = InProcessTransport(app)
        self._starting: asyncio.Task[None] | None = None
        try:
            self._proxy = Proxy(Settings.load(**settings), transport=self._transport, is_embedded=True)
        except SetupError as error:
            raise ValueError(error.message) from None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._follow_lifespan(scope, receive, send)
        elif scope["type"] == "http" and scope["method"] != "OPTIONS" and self._proxy.has_route(scope):
            self._start(scope)  # where the server runs no lifespan
            await self._proxy.app(dict(scope), receive, send)  # Starlette would replace the outer app's entries
        elif scope["type"] == "http" and updates_weights(scope["method"], scope["path"]):
            await self._update_weights(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _update_weights(self, scope: Scope, receive: Receive, send: Send) -> None:
        """It counts once the app reads or accepts it. One that the app turns away at the door fails no reply."""
        with ExitStack() as stack:
            count = cache(lambda: stack.enter_context(self._proxy.updates.passing()))

            async def receiving() -> Message:
                message = await receive()
                if not message.get("more_body"):
                    count()
                return message

            async def sending(message: Message) -> None:
                if message["type"] == "http.response.start" and message["status"] < 400:
                    count()
                await send(message)

            await self._app(scope, receiving, sending)

    async def _follow_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receiving() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                if self._starting is not None:
                    self._starting.cancel()
                await self._proxy.aclose()
            return message

        async def sending(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._start(scope)
            await send(message)

        await self._app(scope, receiving, sending)

    def _start(self, scope: Scope) -> None:
        if self._starting is None:
            self._transport.inherit(scope)
            # The process is not ours to end, so a fault in the settings shows in the log and on /readyz.
            self._starting = asyncio.create_task(self._proxy.start(keep_trying=True))

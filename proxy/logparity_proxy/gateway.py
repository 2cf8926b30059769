"""The ASGI app. Every request passes here in this order: route, key, room, body, slot, handler, record."""

import hmac
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from logparity_contract.asgi import Receive, Scope, Send
from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault, quoted
from logparity_proxy.admission import Slots
from logparity_proxy.answers import Answer
from logparity_proxy.calls import Call, fits_header
from logparity_proxy.catalog import Catalog
from logparity_proxy.exchange import Exchange
from logparity_proxy.observing import Observer
from logparity_proxy.policy import Keys, Limits, Policy

_log = logging.getLogger("logparity")


@dataclass(frozen=True, slots=True)
class Route:
    """A path that ends with a slash stands for all below it."""

    method: str
    handler: Callable[[Call], Awaitable[Answer]]
    is_open: bool = False  # needs no key and no slot, and is not recorded: probes must answer under overload


class Gateway:
    def __init__(
        self,
        routes: Mapping[str, Route],
        catalog: Catalog,
        policy: Policy,
        limits: Limits,
        keys: Keys,
        observer: Observer,
    ) -> None:
        self._routes = routes
        self._catalog = catalog
        self._policy = policy
        self._limits = limits
        self._keys = keys
        self._observer = observer
        self._slots = Slots(limits)
        self._present: set[Exchange] = set()

    def route_of(self, scope: Scope) -> str | None:
        path = _path(scope)
        if path in self._routes:
            return path
        return next((known for known in self._routes if known.endswith("/") and path.startswith(known)), None)

    def interrupt_all(self) -> None:
        for exchange in self._present:
            exchange.interrupt(
                ApiError(503, "The proxy is shutting down. Send it again.", code=ErrorCode.SHUTTING_DOWN)
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, call, name = time.perf_counter(), Call(scope, _path(scope), self._policy), self.route_of(scope)
        exchange, route = Exchange(call.id, receive, send), self._routes.get(name or "")

        async def work() -> None:
            if route is None or route.method != scope["method"].replace("HEAD", "GET"):
                problem = f"There is no route {scope['method']} {quoted(call.path)}."
                raise ApiError(405 if route else 404, problem, code=ErrorCode.UNKNOWN_ROUTE)
            if route.is_open:
                await exchange.deliver(await route.handler(call))
            else:
                await self._serve(route, call, exchange)

        try:
            await exchange.run(work, lambda error: self._explain(error, call))
        finally:
            if route is None or not route.is_open:
                self._observer.record(name or "other", call, exchange, time.perf_counter() - started)

    async def _serve(self, route: Route, call: Call, exchange: Exchange) -> None:
        self._check_key(call)
        self._slots.check_room(len(self._present))
        self._present.add(exchange)
        gauge = self._observer.queued
        gauge.inc()
        try:
            await call.read(exchange.receive, self._limits)
            exchange.watch_client()
            await self._slots.take()
            gauge.dec()
            gauge = self._observer.in_flight
            gauge.inc()
            try:
                await self._catalog.admit(call.caller)
                await exchange.deliver(await route.handler(call))
            finally:
                self._slots.give_back()
        finally:
            gauge.dec()
            self._present.discard(exchange)

    def _check_key(self, call: Call) -> None:
        """Without a key of our own, the upstream judges the caller's, in `Catalog.admit`."""
        given, keys = call.caller.authorization or "", self._keys
        scheme, _, key = given.partition(" ")
        is_ours = keys.own is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), keys.own.encode())
        )
        if not (is_ours and fits_header(given)):
            raise ApiError(401, "The API key is missing or wrong.", code=ErrorCode.INVALID_API_KEY)
        if keys.own is not None:
            call.caller.authorization = keys.upstream_authorization

    def _explain(self, error: Exception, call: Call) -> ApiError:
        if not isinstance(error, ApiError):
            _log.error("A request failed inside the proxy.", exc_info=error, extra={"fields": {"request_id": call.id}})
            return ApiError(
                500, "The request failed inside the proxy; its log has the cause.", code=ErrorCode.INTERNAL_ERROR
            )
        if error.is_suspicious:
            self._catalog.doubt(error.code or ErrorCode.UPSTREAM_ERROR)
        # The caller's key was right, and the upstream's words may quote ours.
        if error.denied and self._keys.own is not None and error.code != ErrorCode.INVALID_API_KEY:
            return UpstreamFault("The upstream refused the key in --upstream-api-key.")
        return error


def _path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "").rstrip("/"))

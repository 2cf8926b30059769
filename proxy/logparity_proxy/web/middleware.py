"""The middleware, in the order in which a request meets it.

Each is pure ASGI: one `BaseHTTPMiddleware` would cost more than all the rest of a relayed request.
"""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault, quoted
from logparity_contract.headers import fits_header
from logparity_contract.memory import Allowance, cost_of_parsing
from logparity_contract.offload import offload
from logparity_proxy.config import Config, Keys, Limits, without_key
from logparity_proxy.models.audit import Auditor
from logparity_proxy.models.readiness import Readiness
from logparity_proxy.models.weights import WeightUpdates, updates_weights
from logparity_proxy.web.admission import Admission
from logparity_proxy.web.cancellation import Cancellation, client_left
from logparity_proxy.web.context import SCOPE_KEY, ForeignRoute, RequestContext, TrainerRoute
from logparity_proxy.web.memory import Share
from logparity_proxy.web.metrics import Metrics
from logparity_proxy.web.passing import PassedRoute
from logparity_proxy.web.responses import REPAIRS_HEADER, error_response

_REPAIRS_HEADER = REPAIRS_HEADER.encode()
# Of memory: what any request takes, and the body that a small one may have within that.
_REQUEST_BYTES, _SMALL_BODY = 2**17, 2**10
_CREDIT = 2**15  # spares a small request further visits to the budget
_CONTROL_BODY = 2**16  # enough for a list of a model's tensors
_log = logging.getLogger("logparity")


@dataclass(frozen=True, slots=True)
class Observe:
    """Gives a request its context and its id, and records how it ended."""

    app: ASGIApp
    config: Config
    updates: WeightUpdates
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await scope["app"].router(scope, receive, send)  # the other middleware is for requests alone
            return
        started = time.perf_counter()
        context = scope[SCOPE_KEY] = RequestContext(scope, self.config, self.updates)

        def send_observed(message: Message) -> Awaitable[None]:
            return send_start(message) if message["type"] == "http.response.start" else send(message)

        async def send_start(message: Message) -> None:
            headers = message["headers"]
            await send({**message, "headers": [*headers, (b"x-request-id", context.id.encode())]})
            context.status = message["status"]
            context.repairs = dict(headers).get(_REPAIRS_HEADER, b"").decode()

        try:
            await self.app(scope, receive, send_observed)
        finally:
            if not context.is_open:
                self.metrics.record(context, time.perf_counter() - started)


@dataclass(frozen=True, slots=True)
class ReportErrors:
    """Whatever stops a request, its client is told: by a status, or by the stream's last event (F4)."""

    app: ASGIApp
    keys: Keys
    readiness: Readiness

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[SCOPE_KEY]
        try:
            await self.app(scope, receive, send)
            return
        except HTTPException as raised:  # the router's 404 and 405
            problem = f"There is no route {scope['method']} {quoted(scope['path'])}."
            error = context.error = ApiError(raised.status_code, problem, code=ErrorCode.UNKNOWN_ROUTE)
        except Exception as raised:
            error = context.error = self._explain(raised, context)
            # The frames hold the request's data, and would keep it in a cycle long after its memory is given back.
            raised.__traceback__ = raised.__context__ = raised.__cause__ = None

        if error.code == ErrorCode.CLIENT_LEFT:
            return
        if context.status is None:
            as_response = context.route.as_response if isinstance(context.route, ForeignRoute) else error_response
            await as_response(error)(scope, receive, send)
        elif context.encode_error is not None:
            await send({"type": "http.response.body", "body": context.encode_error(error)})

    def _explain(self, error: Exception, context: RequestContext) -> ApiError:
        if not isinstance(error, ApiError):
            fields = {"request_id": context.id}
            _log.error("A request failed inside the proxy.", exc_info=error, extra={"fields": fields})
            problem = "The request failed inside the proxy; its log has the cause."
            return ApiError(500, problem, code=ErrorCode.INTERNAL_ERROR)
        if error.is_suspicious:
            self.readiness.suspect(error, context.caller)
        # The caller's key was right, and the upstream's words may quote ours.
        if (
            error.denied
            and (self.keys.own is not None or context.is_trainer)
            and error.code != ErrorCode.INVALID_API_KEY
        ):
            return UpstreamFault("The upstream refused the key in --upstream-api-key.")
        if self.keys.upstream is not None:
            error.message = without_key(error.message, self.keys.upstream)
            error.stated = {
                name: without_key(said, self.keys.upstream) if isinstance(said, str) else said
                for name, said in error.stated.items()
            }
            error.param = error.param and without_key(error.param, self.keys.upstream)
        return error


@dataclass(frozen=True, slots=True)
class Authenticate:
    """Checks our own key. Without one, the upstream judges the caller's on admission."""

    app: ASGIApp
    keys: Keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[SCOPE_KEY]
        if context.is_guarded:
            self._check(context, scope)
            if context.is_trainer or self.keys.own is not None:
                context.caller.authorization = self.keys.upstream_authorization
        await self.app(scope, receive, send)

    def _check(self, context: RequestContext, scope: Scope) -> None:
        keys, shown = self.keys, context.caller.authorization or ""
        context.is_trainer = keys.trainer is not None and _has_key(shown, keys.trainer)
        if context.is_trainer:
            return
        if not fits_header(shown) or (keys.own is not None and not _has_key(shown, keys.own)):
            raise ApiError(401, "The API key is missing or wrong.", code=ErrorCode.INVALID_API_KEY)
        if keys.trainer is None:
            return
        if isinstance(context.route, TrainerRoute) or updates_weights(scope["method"], scope["path"]):
            raise ApiError(403, "This route needs the key in --trainer-key.", code=ErrorCode.INVALID_API_KEY)


def _has_key(authorization: str, key: str) -> bool:
    scheme, _, shown = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(shown.encode(), key.encode())


@dataclass(frozen=True, slots=True)
class Admit:
    """A handler runs once there is room, the upstream takes the key, the body has come and a slot is free."""

    app: ASGIApp
    limits: Limits
    admission: Admission
    readiness: Readiness
    auditor: Auditor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[SCOPE_KEY]
        if not context.is_guarded:
            await self.app(scope, receive, send)
            return
        if isinstance(context.route, PassedRoute) and _is_small(context.headers):
            await self._serve_at_once(scope, receive, send)
            return
        started = time.monotonic()
        with Cancellation(send) as cancellation:
            self.admission.enter(cancellation)
            memory = context.caller.memory = Share(self.admission.memory)
            try:
                self._check_headers(context.headers)
                await self.readiness.admit(context.caller)  # first, so that no upload is held without a key
                await memory.reserve(_REQUEST_BYTES + _CREDIT)
                await memory.use(_REQUEST_BYTES)
                context.body = await self._read_body(receive, memory, cancellation)
                _watch_client(scope, receive, cancellation)
                await self.admission.take_slot(cancellation)
                if len(context.body) > _SMALL_BODY:
                    await memory.use(await offload(len(context.body) // 8, cost_of_parsing, context.body))
                context.models, context.sample = await self.readiness.admit(context.caller), self.auditor.draw()
                await self.app(scope, receive, cancellation.send)
            finally:
                context.body = b""
                memory.close()
                self.admission.leave(cancellation)
        self.auditor.count_time(started)
        if context.sample is not None:
            self.auditor.start(context.sample, context.caller)

    async def _serve_at_once(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Requests to a paused server may hold every slot, and the one that resumes it must not wait for them."""
        context: RequestContext = scope[SCOPE_KEY]
        with Cancellation(send) as cancellation:
            context.models = await self.readiness.admit(context.caller)
            context.body = await self._read_body(receive, context.caller.memory, cancellation)
            _watch_client(scope, receive, cancellation)
            await self.app(scope, receive, cancellation.send)

    def _check_headers(self, headers: Mapping[str, str]) -> None:
        if headers.get("content-encoding") not in (None, "", "identity"):
            raise ApiError(415, "The body must not be compressed.", code=ErrorCode.UNSUPPORTED_ENCODING)
        declared = headers.get("content-length", "")
        self._check_size(int(declared[:20]) if declared.isdecimal() else 0)

    async def _read_body(self, receive: Receive, memory: Allowance, cancellation: Cancellation) -> bytes:
        """It is charged as it arrives, so a length that is only declared takes nothing from others."""
        body = bytearray()
        deadline = asyncio.get_running_loop().call_later(self.limits.upload_seconds, _end_upload, cancellation)
        try:
            while (message := await receive())["type"] == "http.request":
                part = message.get("body", b"")
                self._check_size(len(body) + len(part))
                await memory.use(2 * len(part))
                body += part
                if not message.get("more_body"):
                    return bytes(body)
        finally:
            deadline.cancel()
        raise client_left()

    def _check_size(self, size: int) -> None:
        """Starlette's own limit would answer in plain text."""
        if size > self.limits.body_bytes:
            problem = f"The body is larger than --max-body-bytes ({self.limits.body_bytes})."
            raise ApiError(413, problem, code=ErrorCode.BODY_TOO_LARGE)


def _is_small(headers: Mapping[str, str]) -> bool:
    declared = headers.get("content-length", "0")
    return "transfer-encoding" not in headers and declared.isdecimal() and int(declared[:20]) <= _CONTROL_BODY


def _watch_client(scope: Scope, receive: Receive, cancellation: Cancellation) -> None:
    """A server goes on with a weight update whose client has left, and we must see its end."""
    if not updates_weights(scope["method"], scope["path"]):
        cancellation.watch_client(receive)


def _end_upload(cancellation: Cancellation) -> None:
    cancellation.cancel(ApiError(408, "The body took longer than --upload-timeout.", code=ErrorCode.UPLOAD_TIMEOUT))

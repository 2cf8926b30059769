"""One request as handlers see it, and what of its headers may travel on."""

import asyncio
import os
import re
from urllib.parse import parse_qsl

from logparity_contract.asgi import Receive, Scope
from logparity_contract.backend import Caller
from logparity_contract.errors import ApiError, ErrorCode
from logparity_proxy.policy import Limits, Policy

# Besides the key and the request id, no other header crosses the proxy, in either direction.
_TRACE_HEADERS = frozenset(
    {"traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-amzn-trace-id", "x-cloud-trace-context"}
    | {"x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags"}
)
_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)


class ClientLeft(Exception):
    pass


class Call:
    def __init__(self, scope: Scope, path: str, policy: Policy) -> None:
        self.path = path
        self.content = b""
        self.headers = headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        given_id = headers.get("x-request-id", "")
        self.id = given_id if _REQUEST_ID.fullmatch(given_id) else os.urandom(12).hex()
        self.caller = Caller(
            headers.get("authorization"),
            accepts_inexact=policy.marks_inexact,
            call_budget=policy.max_calls,
            request_id=self.id,
            trace={name: headers[name] for name in _TRACE_HEADERS.intersection(headers) if fits_header(headers[name])},
        )
        self._query: bytes = scope["query_string"]

    @property
    def model_in_query(self) -> str | None:
        return dict(parse_qsl(self._query.decode("latin-1"))).get("model")

    async def read(self, receive: Receive, limits: Limits) -> None:
        if (encoding := self.headers.get("content-encoding")) and encoding != "identity":
            raise ApiError(415, "The body must not be compressed.", code=ErrorCode.UNSUPPORTED_ENCODING)
        declared = self.headers.get("content-length", "")
        _check_size(int(declared[:20]) if declared.isdecimal() else 0, limits)
        content = bytearray()
        try:
            async with asyncio.timeout(limits.upload_seconds):
                while (message := await receive())["type"] == "http.request":
                    content += message.get("body", b"")
                    _check_size(len(content), limits)
                    if not message.get("more_body"):
                        self.content = bytes(content)
                        return
        except TimeoutError:
            raise ApiError(408, "The body took longer than --upload-timeout.", code=ErrorCode.UPLOAD_TIMEOUT) from None
        raise ClientLeft


def fits_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        raise ApiError(
            413, f"The body is larger than --max-body-bytes ({limits.body_bytes}).", code=ErrorCode.BODY_TOO_LARGE
        )

"""Sends requests to one server, within a fixed allowance, and keeps each exchange as evidence."""

import asyncio
import json
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

import httpx

from logparity_conformance.verdicts import CannotRun, UsageError, quoted

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
KEY_VARIABLE = "LOGPARITY_CHECK_API_KEY"

_LARGEST_REPLY = 64 << 20  # a whole vocabulary fits
_SHORTEST_SECRET = 8  # blanking a placeholder such as "x" would garble every reply
_BUSY = (429, 503)
_PAUSES = (1.0, 4.0)
_LOST_AFTER = 3


@dataclass(frozen=True, slots=True)
class Target:
    url: str  # the server's root, without /v1
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 60.0

    @classmethod
    def at(cls, url: str, model: str | None = None, api_key: str | None = None, timeout: float = 60.0) -> "Target":
        try:
            parsed = httpx.URL(url.strip())
        except httpx.InvalidURL as error:
            raise UsageError(f"A server's address is not a URL: {error}") from None
        if parsed.userinfo or parsed.query or parsed.fragment:
            raise UsageError("Give the URL without a password or query, as reports repeat it. A key goes in --api-key.")
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) not in range(65536):
            raise UsageError(f"{quoted(url)} is not a URL like http://localhost:8000.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError("The API key has characters that an HTTP header cannot hold.")
        root = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", str(parsed), count=1)
        return cls(root, model, key or None, timeout)


@dataclass(frozen=True, slots=True)
class Load:
    requests: int = 0
    tokens: int = 0  # the most that the requests let the server generate

    def __add__(self, other: "Load") -> "Load":
        return Load(self.requests + other.requests, self.tokens + other.tokens)


@dataclass(frozen=True, slots=True)
class Exchange:
    target: Target
    path: str
    body: Json | None
    status: int
    text: str

    @property
    def curl(self) -> str:
        words = ["curl", "-sSg", shlex.quote(self.target.url + self.path)]
        if self.target.api_key:
            words += ["-H", f'"Authorization: Bearer ${KEY_VARIABLE}"']
        if self.body is not None:
            words += ["-H", "'Content-Type: application/json'", "-d", shlex.quote(json.dumps(self.body))]
        return " ".join(words)


class Wire:
    def __init__(self, target: Target, http: httpx.AsyncClient, allowance: Load) -> None:
        self.target = target
        self.spent = Load()
        self._http = http
        self._allowance = allowance
        self._failures: list[str] = []  # since the last reply

    async def send(self, path: str, body: Json | None = None) -> Exchange:
        exchange = await self._send_once(path, body)
        for pause in _PAUSES:
            if exchange.status not in _BUSY:
                break
            await asyncio.sleep(pause)
            exchange = await self._send_once(path, body)
        return exchange

    async def _send_once(self, path: str, body: Json | None) -> Exchange:
        if len(self._failures) >= _LOST_AFTER:
            raise CannotRun(f"Not sent, as the server has stopped answering: {self._failures[-1]}")
        spent = self.spent + Load(1, _most_tokens(body or {}))
        if spent.requests > self._allowance.requests or spent.tokens > self._allowance.tokens:
            raise CannotRun("Not sent, as the run has used up its stated number of requests or tokens.")
        self.spent = spent
        try:
            async with asyncio.timeout(self.target.timeout):
                status, text = await self._fetch(path, body)
        except (TimeoutError, httpx.HTTPError) as error:
            late = isinstance(error, TimeoutError)
            self._failures.append(f"no reply within {self.target.timeout:g} s (--timeout)" if late else quoted(error))
            raise CannotRun(f"{path}: {self._failures[-1]}", Exchange(self.target, path, body, 0, "")) from None
        self._failures.clear()
        if (key := self.target.api_key) and len(key) >= _SHORTEST_SECRET:
            text = text.replace(key, "[key]")
        return Exchange(self.target, path, body, status, text)

    async def _fetch(self, path: str, body: Json | None) -> tuple[int, str]:
        # Some servers close an idle connection just as it is reused, which would read as their failure.
        headers = {"connection": "close"}
        if self.target.api_key:
            headers["authorization"] = f"Bearer {self.target.api_key}"
        # The standard encoder can write the lone surrogates that a server's own text may bring back here.
        content = None if body is None else json.dumps(body)
        if content is not None:
            headers["content-type"] = "application/json"
        method, url = "GET" if body is None else "POST", self.target.url + path
        async with self._http.stream(method, url, content=content, headers=headers, timeout=None) as response:
            data = bytearray()
            async for part in response.aiter_bytes():
                data += part
                if len(data) > _LARGEST_REPLY:
                    raise CannotRun(f"{path}: the reply is over {_LARGEST_REPLY >> 20} MB.")
        return response.status_code, data.decode(errors="replace")


def _most_tokens(body: Json) -> int:
    prompt = body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
    return int(body.get("max_tokens", body.get("max_output_tokens", 0)) * body.get("n", 1) * prompts)

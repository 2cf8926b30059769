"""A small client of the proxy, with and without `async`."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import httpx

from logparity._results import Choices, LogparityError, Score, read_choices, read_score
from logparity_contract import paths

DEFAULT_URL = "http://127.0.0.1:8080"
IDLE_SECONDS = 2  # below the five after which a server that holds the middleware drops an idle connection

Messages = Sequence[Mapping[str, Any]]
Spans = Mapping[str, Sequence[tuple[int, int]]]
Normalize = Literal["none", "tokens", "bytes", "unconditional"]


def address_of(url: str | None, api_key: str | None) -> tuple[str, dict[str, str]]:
    """The proxy's root, and the headers that it needs."""
    url = url or os.environ.get("LOGPARITY_URL") or DEFAULT_URL
    api_key = api_key or os.environ.get("LOGPARITY_API_KEY")
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"the URL must look like {DEFAULT_URL}")
    return url.rstrip("/").removesuffix("/v1"), {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}


def _connection(url: str | None, api_key: str | None, timeout: float | None) -> dict[str, Any]:
    root, headers = address_of(url, api_key)
    return {
        "base_url": root,
        "headers": headers,
        "timeout": httpx.Timeout(timeout, connect=10),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=IDLE_SECONDS),
    }


def _about(prompt: str | Messages, model: str | None, **fields: Any) -> dict[str, Any]:
    given = {"prompt": prompt} if isinstance(prompt, str) else {"messages": [dict(message) for message in prompt]}
    return {name: value for name, value in {"model": model, **given, **fields}.items() if value is not None}


def _choosing(
    prompt: str | Messages,
    model: str | None,
    options: Sequence[str],
    terminator: str | None,
    normalize: Normalize | None,
    baseline_prompt: str | None,
    tools: Sequence[Mapping[str, Any]] | None,
    chat_template_kwargs: Mapping[str, Any] | None,
    literal: Spans | None,
) -> dict[str, Any]:
    if isinstance(options, str):
        raise TypeError("options must be a sequence of strings, not one string")
    if isinstance(options, Mapping):
        raise TypeError("options must be a sequence of strings, not a mapping: pass the texts that are to be scored")
    scoring = {"terminator": terminator, "normalize": normalize, "baseline_prompt": baseline_prompt}
    template = {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
    return _about(prompt, model, options=list(options), literal=literal, **scoring, **template)


def _echo(text: str, model: str | None) -> dict[str, Any]:
    return _about(text, model, echo=True, logprobs=0, max_tokens=0)


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise unreachable(error) from error


def unreachable(cause: Exception) -> LogparityError:
    return LogparityError(f"The proxy did not answer ({type(cause).__name__}). Is it running?")


def read_reply(response: httpx.Response) -> dict[str, Any]:
    return parse_reply(response.status_code, response.content)


def parse_reply(status: int, content: bytes) -> dict[str, Any]:
    try:
        reply = dict(json.loads(content))
        if httpx.codes.is_success(status):
            return reply
        error = {name: reply["error"][name] for name in ("message", "code", "param")}
    except (ValueError, TypeError, KeyError):
        error = {"message": f"The reply (HTTP {status}) is not logparity's. Is the URL the proxy's?"}
    raise LogparityError(**error, status=status)


class Client:
    """`url` and `api_key` default to `LOGPARITY_URL` and `LOGPARITY_API_KEY`, and `model` to the proxy's default."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        model: str | None = None,
        timeout: float | None = 600,
    ) -> None:
        self._http = httpx.Client(**_connection(url, api_key, timeout))
        self._model = model

    def choose(
        self,
        prompt: str | Messages,
        options: Sequence[str],
        *,
        terminator: str | None = None,
        normalize: Normalize | None = None,
        baseline_prompt: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        literal: Spans | None = None,
    ) -> Choices:
        """The distribution over `options` after a text, or as the answer to chat messages."""
        body = _choosing(
            prompt, self._model, options, terminator, normalize, baseline_prompt, tools, chat_template_kwargs, literal
        )
        return read_choices(self._post(paths.CHOICES, body))

    def score(self, text: str) -> Score:
        """Each token's logprob given the ones before it, and the text's perplexity."""
        return read_score(self._post(paths.COMPLETIONS, _echo(text, self._model)), self.tokenize(text))

    def tokenize(self, prompt: str | Messages, *, add_special_tokens: bool | None = None) -> list[int]:
        """The ids that the model reads for a text, or for chat messages."""
        return list(
            self._post(paths.TOKENIZE, _about(prompt, self._model, add_special_tokens=add_special_tokens))["tokens"]
        )

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with _reaching():
            return read_reply(self._http.post(path, json=body))


class AsyncClient:
    """The same as `Client`, with `await`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        model: str | None = None,
        timeout: float | None = 600,
    ) -> None:
        self._http = httpx.AsyncClient(**_connection(url, api_key, timeout))
        self._model = model

    async def choose(
        self,
        prompt: str | Messages,
        options: Sequence[str],
        *,
        terminator: str | None = None,
        normalize: Normalize | None = None,
        baseline_prompt: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        literal: Spans | None = None,
    ) -> Choices:
        body = _choosing(
            prompt, self._model, options, terminator, normalize, baseline_prompt, tools, chat_template_kwargs, literal
        )
        return read_choices(await self._post(paths.CHOICES, body))

    async def score(self, text: str) -> Score:
        return read_score(await self._post(paths.COMPLETIONS, _echo(text, self._model)), await self.tokenize(text))

    async def tokenize(self, prompt: str | Messages, *, add_special_tokens: bool | None = None) -> list[int]:
        body = _about(prompt, self._model, add_special_tokens=add_special_tokens)
        return list((await self._post(paths.TOKENIZE, body))["tokens"])

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with _reaching():
            return read_reply(await self._http.post(path, json=body))

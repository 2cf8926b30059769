"""Where a model is. An address can be sent to another process."""

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from yarl import URL

DEFAULT_URL = "http://127.0.0.1:8080"
DEFAULT_TIMEOUT = 600


@dataclass(frozen=True, kw_only=True)
class Address:
    name: str  # a server's root without credentials, or a model for the engine
    is_url: bool
    model: str | None = None  # for requests
    authorization: str | None = field(default=None, repr=False)
    timeout: float | None = DEFAULT_TIMEOUT
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)  # of a proxy in this process

    @classmethod
    def of_server(
        cls,
        url: str | None,
        api_key: str | None,
        model: str | None,
        timeout: float | None = DEFAULT_TIMEOUT,
        settings: Mapping[str, Any] | None = None,
    ) -> Self:
        parsed = _parsed(url or os.environ.get("LOGPARITY_URL") or DEFAULT_URL)
        key = (os.environ.get("LOGPARITY_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key must be one line of ASCII")
        authorization = f"Bearer {key}" if key else None
        if parsed.user or parsed.password:
            credentials = f"{parsed.user or ''}:{parsed.password or ''}"
            authorization = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        root = str(parsed.with_user(None)).rstrip("/").removesuffix("/v1")
        return cls(
            name=root, is_url=True, model=model, authorization=authorization, timeout=timeout, settings=settings or {}
        )


def _parsed(url: str) -> URL:
    try:
        parsed = URL(url.strip())
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.fragment:
        shown = "the URL" if "@" in url or "?" in url else f"the URL {url!r}"  # those may hold a secret
        raise ValueError(f"{shown} must look like {DEFAULT_URL}")
    return parsed

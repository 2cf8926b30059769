"""Which adapter serves which server. A new backend is one module and one row here."""

import importlib
import importlib.util
from dataclasses import dataclass

from logparity_adapters.server import ServerBackend
from logparity_adapters.upstream import Upstream, expected_shape
from logparity_contract.backend import Backend, Caller
from logparity_contract.errors import ApiError, SetupError

AUTO = "auto"
ENGINE = "engine"


@dataclass(frozen=True, slots=True)
class _Row:
    adapter: str
    owner: str  # `owned_by` in the server's model list


_SERVERS = {
    "vllm": _Row("vllm.backend:Vllm", "vllm"),
    "sglang": _Row("sglang.backend:Sglang", "sglang"),
}
BACKEND_NAMES = (AUTO, ENGINE, *_SERVERS)


async def connect(upstream: Upstream, name: str, tokenizer: str | None, caller: Caller) -> Backend:
    row = await _recognise(upstream, caller) if name == AUTO else _SERVERS[name]
    module, _, attribute = row.adapter.partition(":")
    adapter: type[ServerBackend] = getattr(importlib.import_module(f"logparity_adapters.{module}"), attribute)
    return adapter(upstream, tokenizer)


async def _recognise(upstream: Upstream, caller: Caller) -> _Row:
    listed = await upstream.find("/v1/models", caller)
    if listed is None:
        raise SetupError(f"{upstream.url} has no /v1/models. Check --upstream.")
    with expected_shape():
        owners = {card.get("owned_by") for card in listed["data"]}
    if not owners:
        raise ApiError(503, "The upstream lists no model yet.")
    for row in _SERVERS.values():
        if row.owner in owners:
            return row
    raise SetupError(f"The server at {upstream.url} was not recognised. Pass --backend: {', '.join(_SERVERS)}.")


def require_engine() -> None:
    if not all(importlib.util.find_spec(package) for package in ("torch", "transformers")):
        raise SetupError(
            'The bundled engine needs the `engine` extra: run pip install ".[engine]" in a logparity checkout. '
            "To stand in front of a server instead, pass --upstream URL."
        )


def load_engine(model: str, tokenizer: str | None) -> Backend:
    """Slow, because it imports torch."""
    from logparity_adapters.local import Local

    return Local(model, tokenizer)

"""Which adapter serves which server. A new backend is one module and one row here."""

import importlib
import importlib.util
from dataclasses import dataclass

from logparity_adapters.client.reading import expected_shape, is_objection
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.server import ServerBackend
from logparity_adapters.generic.backend import Generic
from logparity_adapters.options import EngineOptions, ServerOptions
from logparity_contract import paths
from logparity_contract.backend import Backend
from logparity_contract.caller import Caller
from logparity_contract.errors import ApiError, SetupError

AUTO = "auto"
ENGINE = "engine"


@dataclass(frozen=True, slots=True)
class _Row:
    adapter: str
    owner: str | None = None  # `owned_by` in the server's model list
    sign: tuple[str, str] | None = None  # or a route that only it has, and a key of that route's reply


_SERVERS = {
    "vllm": _Row("vllm.backend:Vllm", owner="vllm"),
    "sglang": _Row("sglang.backend:Sglang", owner="sglang"),
    "llamacpp": _Row("llamacpp.backend:Llamacpp", owner="llamacpp"),
    "tgi": _Row("tgi.backend:Tgi", sign=("/info", "max_best_of")),
    "ollama": _Row("ollama.backend:Ollama", sign=("/api/version", "version")),
    "openai": _Row("generic.backend:Generic"),
}
BACKEND_NAMES = (AUTO, ENGINE, *_SERVERS)
# Another logparity lists its upstream's models under that server's name, and has none of its routes.
_LOGPARITY_SIGN = (paths.CAPABILITIES, "models")


async def connect(upstream: Upstream, name: str, options: ServerOptions, caller: Caller) -> Backend:
    row = await _recognise(upstream, caller) if name == AUTO else _SERVERS[name]
    if isinstance(row, str):
        return Generic(upstream, options, fallback=row)
    module, _, attribute = row.adapter.partition(":")
    adapter: type[ServerBackend] = getattr(importlib.import_module(f"logparity_adapters.{module}"), attribute)
    backend = adapter(upstream, options)
    obstacle = await backend.obstacle(caller)
    return backend if obstacle is None else Generic(upstream, options, fallback=obstacle)


async def _recognise(upstream: Upstream, caller: Caller) -> _Row | str:
    """The server's row, or why it has none."""
    listed = await upstream.find(paths.MODELS, caller)
    with expected_shape():
        owners = {listing.get("owned_by") for listing in (listed or {}).get("data") or ()}
    if await _shows(_LOGPARITY_SIGN, upstream, caller):
        return "The upstream is logparity itself. Use it directly, or give --upstream the server behind it."
    for row in _SERVERS.values():
        if (row.owner and row.owner in owners) or (row.sign and await _shows(row.sign, upstream, caller)):
            return row
    if listed is None:
        raise SetupError("The upstream has no /v1/models.", "Check --upstream", setting="upstream")
    if not owners:
        raise ApiError(503, "The upstream lists no model yet.")
    return "The upstream has no adapter of its own, or a router hides it."


async def _shows(sign: tuple[str, str], upstream: Upstream, caller: Caller) -> bool:
    try:
        reply = await upstream.get(sign[0], caller)
    except ApiError as error:
        if is_objection(error) or error.denied:
            return False
        raise
    return isinstance(reply, dict) and sign[1] in reply


def require_engine() -> None:
    if not all(importlib.util.find_spec(package) for package in ("torch", "transformers")):
        raise SetupError(
            'The bundled engine needs the `engine` extra: run pip install ".[engine]" in a logparity checkout.',
            "To stand in front of a server instead, pass --upstream URL",
            setting="backend",
        )


def load_engine(model: str, tokenizer: str | None, options: EngineOptions) -> Backend:
    """Slow, because it imports torch."""
    from logparity_adapters.local.backend import Local

    return Local(model, tokenizer, options)

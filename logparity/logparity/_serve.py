"""`logparity serve`."""

import asyncio
import logging
import socket
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal

import typer
import uvicorn

from logparity._banner import banner
from logparity._settings import DEFAULT_ENGINE_MODEL, Proxy, Settings
from logparity_adapters.registry import AUTO, BACKEND_NAMES, EngineOptions
from logparity_contract.errors import SetupError
from logparity_contract.influences import Mode
from logparity_proxy.policy import Policy

_DRAIN_SECONDS = 30
_BACKLOG = 2048
_DEFAULTS = Policy()
_log = logging.getLogger("logparity")


def _option(name: str, description: str, **details: Any) -> Any:
    return typer.Option(envvar=f"LOGPARITY_{name}", help=description, **details)


def serve(
    upstream: Annotated[
        str | None, _option("UPSTREAM", "The server's URL. Without one, the bundled engine serves.", metavar="URL")
    ] = None,
    backend: Annotated[str, _option("BACKEND", f"One of: {', '.join(BACKEND_NAMES)}.", metavar="NAME")] = AUTO,
    model: Annotated[
        str | None,
        _option(
            "MODEL",
            f"The upstream's default model, or the one that the engine loads ({DEFAULT_ENGINE_MODEL}).",
            metavar="NAME",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, _option("TOKENIZER", "Where the model's name does not lead to one.", metavar="NAME_OR_PATH")
    ] = None,
    upstream_api_key: Annotated[
        str | None, _option("UPSTREAM_API_KEY", "For probes. Requests carry their caller's key.", metavar="KEY")
    ] = None,
    scorer: Annotated[
        str | None, _option("SCORER", "Score on the bundled engine, or on another server.", metavar="local|URL")
    ] = None,
    scorer_model: Annotated[
        str | None,
        _option("SCORER_MODEL", "The scorer's model, if the served name does not lead to it.", metavar="NAME"),
    ] = None,
    allow_logprob_token_ids: Annotated[
        bool, _option("ALLOW_LOGPROB_TOKEN_IDS", "Faster choices on vLLM. Its V1 runner then corrupts other requests.")
    ] = False,
    logprobs_mode: Annotated[Mode, _option("LOGPROBS_MODE", "For requests that set no logprobs_mode.")] = "raw",
    on_inexact: Annotated[
        Literal["refuse", "mark"], _option("ON_INEXACT", "Refuse a reply that misses a clause, or send it marked.")
    ] = "refuse",
    sampling_defaults: Annotated[
        Literal["server", "openai"], _option("SAMPLING_DEFAULTS", "Whose defaults apply to fields left out.")
    ] = "server",
    scoring: Annotated[bool, _option("SCORING", "Give values for tokens that a caller chooses or forces.")] = True,
    max_upstream_calls: Annotated[
        int, _option("MAX_UPSTREAM_CALLS", "The budget of one request.", min=1)
    ] = _DEFAULTS.max_calls,
    max_upstream_tokens: Annotated[
        int, _option("MAX_UPSTREAM_TOKENS", "The budget of one request.", min=1)
    ] = _DEFAULTS.max_tokens,
    device: Annotated[str, _option("DEVICE", "The engine's: auto, cpu, cuda or cuda:N.", metavar="NAME")] = "auto",
    dtype: Annotated[str, _option("DTYPE", "The engine's: float32, bfloat16 or float16.", metavar="NAME")] = "float32",
    cache_tokens: Annotated[
        int | None, _option("CACHE_TOKENS", "The size of the engine's cache. Left out, memory decides.", min=2)
    ] = None,
    host: Annotated[str, _option("HOST", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("PORT", "The port to listen on; 0 takes a free one.", min=0, max=65535)] = 8080,
) -> None:
    """Serve the OpenAI API with exact logprobs, in front of a server or from the bundled engine."""
    logging.basicConfig(format="%(message)s")
    _log.setLevel(logging.INFO)
    try:
        settings = Settings(
            upstream=upstream,
            backend=backend,
            model=model,
            tokenizer=tokenizer,
            upstream_api_key=upstream_api_key,
            scorer=scorer,
            scorer_model=scorer_model,
            allow_logprob_token_ids=allow_logprob_token_ids,
            policy=Policy(
                mode=logprobs_mode,
                marks_inexact=on_inexact == "mark",
                pins_sampling=sampling_defaults == "openai",
                allows_scoring=scoring,
                max_calls=max_upstream_calls,
                max_tokens=max_upstream_tokens,
            ),
            engine=EngineOptions(device=device, dtype=dtype, cache_tokens=cache_tokens),
        )
        proxy = Proxy(settings, on_probed=lambda name, found: _log.info("%s", banner(name, found, settings.policy)))
        _run(proxy, _listen(host, port))
    except SetupError as error:
        typer.echo(f"logparity: {error.message}", err=True)
        raise typer.Exit(2) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host} port {port}: {error.strerror}. Check --host and --port.") from None


def _run(proxy: Proxy, listener: socket.socket) -> None:
    config = uvicorn.Config(
        proxy.app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=_DRAIN_SECONDS
    )
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def get_ready() -> None:
        try:
            await proxy.start()
        except Exception:
            server.should_exit = True
            raise
        _log.info("Ready: base_url is %s/v1", url)

    async def main() -> None:
        async with aclosing(proxy):
            _log.info("Listening on %s", url)
            starting = asyncio.create_task(get_ready())
            await server.serve([listener])
            starting.cancel()
            with suppress(asyncio.CancelledError):
                await starting

    with suppress(KeyboardInterrupt), asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(main())

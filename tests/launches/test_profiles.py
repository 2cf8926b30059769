"""A profile says what a launch does, so neither chance nor the weights' precision may change it."""

import asyncio
import subprocess

import httpx
import pytest

from logparity._server.settings import ServeSettings
from logparity_adapters import registry
from logparity_adapters.client.sockets import SocketTransport
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.options import ServerOptions
from logparity_contract.caller import Caller
from tests.live.targets import launched
from tests.support.serving import SERVERS
from tests.zoo.servers import MODELS, Setup, model_folder

PROBES = 10
_DTYPES = ("float32", "bfloat16")
EVERY_MODEL = ["SmolLM2", *MODELS]


def profiles_of(server, model, *flags, **variables):
    async def probe(url):
        root = httpx.URL(url)
        transport = SocketTransport(root, connect_seconds=5, on_restart=lambda: None, tls=None)
        upstream = Upstream(root, transport, ServeSettings(upstream=url).call_limits)
        try:
            backend = await registry.connect(upstream, registry.AUTO, ServerOptions(), Caller(probing=True))
            info, *_ = await backend.list_models(Caller())
            return (await backend.probe(info, Caller(model=info.name, probing=True))).profile
        finally:
            await upstream.aclose()

    own = launched(server, flags, variables=variables) if model == "SmolLM2" else None
    with own or Setup(server, model).upstream(*flags, **variables) as url:
        return [asyncio.run(probe(url)) for _ in range(PROBES)]


def assert_alike(profiles):
    for profile in profiles:
        assert profile == profiles[0]
    assert not profiles[0].logprobs.views[0].unsure
    assert profiles[0].scoring is not None


@pytest.mark.server("vllm")
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("model", EVERY_MODEL)
def test_in_bfloat16(model, mode):
    full, half = (profiles_of("vllm", model, "--logprobs-mode", mode, "--dtype", dtype) for dtype in _DTYPES)
    assert_alike(full + half)


@pytest.mark.server("llamacpp")
@pytest.mark.parametrize("model", EVERY_MODEL)
def test_in_four_bits(model, tmp_path):
    full, flags = profiles_of("llamacpp", model), ()
    if model in MODELS:
        flags = ("-m", tmp_path / "model.gguf")
        command = [SERVERS / "llamacpp/bin/llama-quantize", model_folder(model) / "model.gguf", flags[1], "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)
    assert_alike(full + profiles_of("llamacpp", model, *flags, QUANT="Q4_0"))

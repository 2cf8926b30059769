"""What the live suite runs on."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from logparity._server.settings import flag_of
from tests.live.refusals import REFUSALS
from tests.support.oracle import GPT2, SMOL
from tests.support.serving import ROOT, SERVERS, free_port, in_process

_SGLANG_TOOLS = ("--tool-call-parser", "qwen")
_OLLAMA = {"tolerance": 2e-2}  # its KV cache is float16
_PINNED = {"sampling_defaults": "openai"}  # otherwise a server's own repeat penalty moves the greedy pick
_GENERIC = {"backend": "openai"}
_READY_PATHS = {"ollama": "/api/version", "sglang-router": "/readiness", "llama-cpp-python": "/v1/models"}


@contextmanager
def _logged(name, command, url, ready_path, variables=None):
    log_path = Path(tempfile.gettempdir()) / f"logparity-{name}-{url.rpartition(':')[2]}.log"
    print(f"Starting {name}; its log is {log_path}")
    options = {"cwd": ROOT, "env": os.environ | (variables or {})}
    with log_path.open("wb") as log, in_process(command, url + ready_path, stdout=log, stderr=log, **options):
        yield url


def launched(server, flags=(), *, variables=None, port=None):
    """Runs a real server until the block ends, and yields its URL."""
    port = port or free_port()
    command = [ROOT / "scripts/servers/serve", server, port, *flags]
    prefix = flags[flags.index("--api-prefix") + 1] if "--api-prefix" in flags else ""
    ready_path = _READY_PATHS.get(server, f"{prefix}/health")
    return _logged(server, command, f"http://127.0.0.1:{port}", ready_path, variables)


def ollama_stand_in(name, *flags):
    port = free_port()
    command = [sys.executable, "-m", "tests.support.ollama", "--port", port, "--name", name, *flags]
    return _logged("ollama-stand-in", command, f"http://127.0.0.1:{port}", "/api/version")


@contextmanager
def ollama_on_llama_server(name=SMOL, gguf=SERVERS / "gguf-F32/model.gguf", *flags):
    """The stand-in for Ollama from 0.30, over a llama-server that is launched as Ollama launches it."""
    with (
        launched("llamacpp", ("-m", gguf, "-c", "2048", "-np", "1", "--context-shift", "--keep", "4")) as runner,
        ollama_stand_in(name, "--llama-server", runner, gguf, *flags) as url,
    ):
        yield url


@dataclass(frozen=True)
class Target:
    name: str
    launcher: tuple = ()  # the name and flags for scripts/servers/serve; empty for the engine
    model: str = SMOL
    settings: dict = field(default_factory=dict)  # for the proxy
    has_template: bool = True
    tolerance: float = 1e-3
    simulated: tuple = ()  # the flags of the TGI simulator, which then stands in for a server
    stand_in: Callable | None = None  # starts one for a release of Ollama that cannot be installed
    key: str | None = None  # for a server that holds the proxy as middleware, and is called directly

    @property
    def options(self):
        """The settings as flags."""
        return [flag_of(name) + ("" if value is True else f"={value}") for name, value in self.settings.items()]

    @property
    def refusals(self):
        return REFUSALS[self.name]

    @property
    def scores(self):
        return "echo no alternatives" not in self.refusals

    def runs(self, case):
        """The simulator has no tools and no JSON grammars."""
        return (self.has_template or not case.needs_template) and not (self.simulated and case.has_grammar)

    @contextmanager
    def upstream(self):
        """Yields the server's URL, or None for the engine."""
        if self.simulated:
            port = free_port()
            command = [sys.executable, "-m", "tests.support.tgi", "--port", port, *self.simulated]
            with _logged(self.name, command, f"http://127.0.0.1:{port}", "/health") as url:
                yield url
        elif self.stand_in:
            with self.stand_in() as url:
                yield url
        elif self.launcher:
            with launched(self.launcher[0], self.launcher[1:]) as url:
                yield url
        else:
            yield None


TARGETS = {
    target.name: target
    for target in (
        Target("engine", settings={"model": SMOL}),
        Target("engine-gpt2", model=GPT2, settings={"model": GPT2}, has_template=False),
        Target("vllm", ("vllm",)),
        Target("vllm-chosen-ids", ("vllm",), settings={"allow_logprob_token_ids": True}),
        Target("vllm-middleware", ("vllm-middleware", "--api-key", "k"), key="k"),
        Target("vllm-processed", ("vllm", "--logprobs-mode", "processed_logprobs")),
        Target("vllm-long-lists", ("vllm", "--max-logprobs", "100")),
        Target("vllm-logits", ("vllm", "--logprobs-mode", "raw_logits", "--max-logprobs", "-1")),
        Target("vllm-logits-capped", ("vllm", "--logprobs-mode", "raw_logits")),
        Target("sglang", ("sglang", *_SGLANG_TOOLS)),
        Target("sglang-plain", ("sglang",)),  # a tool parser hides that streams drop entries
        Target("sglang-0.5.20", ("sglang-0.5.20", *_SGLANG_TOOLS)),
        Target("sglang-0.3.0", ("sglang-0.3.0",)),
        Target("llamacpp", ("llamacpp",)),
        Target("llamacpp-newest", ("llamacpp-newest",)),
        Target("ollama", ("ollama",), settings=_PINNED, **_OLLAMA),
        Target("ollama-scorer", ("ollama",), settings=_PINNED | {"scorer": "local"}, **_OLLAMA),
        Target("ollama-0.33", stand_in=ollama_on_llama_server),
        Target("ollama-0.33-scorer", stand_in=ollama_on_llama_server, settings={"scorer": "local"}),
        Target("ollama-mlx", stand_in=lambda: ollama_stand_in(SMOL), settings={"tokenizer": SMOL}),
        Target("tgi-2.0.4", simulated=("--version", "2.0.4")),
        Target("tgi-3.3.7", simulated=("--version", "3.3.7", "--max-top-n-tokens", "20", "--enable-prefill-logprobs")),
        Target(
            "tgi-long-lists", simulated=("--version", "3.3.7", "--max-top-n-tokens", "100", "--enable-prefill-logprobs")
        ),
        Target("vllm-as-openai", ("vllm",), settings=_GENERIC),
        Target("sglang-as-openai", ("sglang", *_SGLANG_TOOLS), settings=_GENERIC),
        Target("llama-cpp-python", ("llama-cpp-python",), settings=_PINNED),
        Target("mlx-lm", ("mlx-lm",)),
        Target("mlx-lm-scorer", ("mlx-lm",), settings={"scorer": "local"}),
    )
}
WITHOUT_A_SERVER = ("engine", "engine-gpt2")
# Their whole suites are kept as captures, and replayed by scripts/test.
REPLAYED = ("ollama", "ollama-0.33", "vllm-as-openai", "sglang-as-openai", "llama-cpp-python", "mlx-lm")

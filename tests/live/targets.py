"""What the live suite runs on, and what each target may refuse."""

import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.oracle import GPT2, SMOL
from tests.support.serving import ROOT, free_port, in_process

_SGLANG_TOOLS = ("--tool-call-parser", "qwen")
_PINNED = ("--sampling-defaults", "openai")  # otherwise its repeat penalty moves the greedy pick
_OLLAMA = {"tolerance": 2e-2, "ready_path": "/api/version"}  # its KV cache is float16
_OLLAMA_LACKS = frozenset({"ids", "fragments", "tools", "sampled bias", "tempered", "sampling"})
# The simulator has no tools and no JSON grammars.
_TGI_LACKS = frozenset({"tools", "grammar", "sampled bias", "echoed fragments", "tempered+top_p"})
_GENERIC_LACKS = frozenset({"fragments", "twenty", "tempered", "sampling"})


@dataclass(frozen=True)
class Target:
    name: str
    launcher: tuple = ()  # the name and flags for scripts/servers/serve; empty for the engine
    model: str = SMOL
    options: tuple = ()  # for the proxy
    lacks: frozenset = field(default_factory=frozenset)  # cases that need one of these may be refused
    tolerance: float = 1e-3
    ready_path: str = "/health"
    simulated: tuple = ()  # the flags of the TGI simulator, which then stands in for a server
    key: str | None = None  # for a server that holds the proxy as middleware, and is called directly

    @contextmanager
    def upstream(self):
        """Yields the server's URL, or None for the engine."""
        if not (self.launcher or self.simulated):
            yield None
            return
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        if self.simulated:
            command = [sys.executable, "-m", "tests.support.tgi", "--port", port, *self.simulated]
        else:
            command = [ROOT / "scripts/servers/serve", self.launcher[0], port, *self.launcher[1:]]
        log_path = Path(tempfile.gettempdir()) / f"logparity-{self.name}.log"
        print(f"Starting {self.name}; its log is {log_path}")
        with log_path.open("wb") as log, in_process(command, url + self.ready_path, cwd=ROOT, stdout=log, stderr=log):
            yield url


def _lacks(*features):
    return frozenset(features)


TARGETS = {
    target.name: target
    for target in (
        Target("engine", options=("--model", SMOL), lacks=_lacks("tools")),
        Target("engine-gpt2", model=GPT2, options=("--model", GPT2), lacks=_lacks("chat")),
        Target("vllm", ("vllm",), lacks=_lacks("tempered", "sampling")),
        Target(
            "vllm-chosen-ids", ("vllm",), options=("--allow-logprob-token-ids",), lacks=_lacks("tempered", "sampling")
        ),
        Target("vllm-middleware", ("vllm-middleware", "--api-key", "k"), lacks=_lacks("tempered", "sampling"), key="k"),
        Target("vllm-processed", ("vllm", "--logprobs-mode", "processed_logprobs"), lacks=_lacks("tempered")),
        Target(
            "vllm-logits",
            ("vllm", "--logprobs-mode", "raw_logits", "--max-logprobs", "-1"),
            lacks=_lacks("tempered", "sampling"),
        ),
        Target("vllm-logits-capped", ("vllm", "--logprobs-mode", "raw_logits"), lacks=_lacks("values")),
        Target("sglang", ("sglang", *_SGLANG_TOOLS), lacks=_lacks("sampling")),
        # A tool parser hides that streams drop entries.
        Target("sglang-plain", ("sglang",), lacks=_lacks("tools", "sampling")),
        Target("sglang-0.5.20", ("sglang-0.5.20", *_SGLANG_TOOLS), lacks=_lacks("sampling")),
        Target(
            "sglang-0.3.0", ("sglang-0.3.0",), lacks=_lacks("tools", "grammar", "sampled bias", "tempered", "sampling")
        ),
        Target("llamacpp", ("llamacpp",), lacks=_lacks("tools", "tempered", "sampling")),
        Target("ollama", ("ollama",), options=_PINNED, lacks=_OLLAMA_LACKS | {"scores", "force"}, **_OLLAMA),
        Target("ollama-scorer", ("ollama",), options=(*_PINNED, "--scorer", "local"), lacks=_OLLAMA_LACKS, **_OLLAMA),
        Target("tgi-2.0.4", simulated=("--version", "2.0.4"), lacks=_TGI_LACKS | {"twenty", "after the start token"}),
        Target(
            "tgi-3.3.7",
            simulated=("--version", "3.3.7", "--max-top-n-tokens", "20", "--enable-prefill-logprobs"),
            lacks=_TGI_LACKS,
        ),
        Target("vllm-as-openai", ("vllm",), options=("--backend", "openai"), lacks=_GENERIC_LACKS),
        Target(
            "sglang-as-openai",
            ("sglang", *_SGLANG_TOOLS),
            options=("--backend", "openai"),
            lacks=_GENERIC_LACKS | {"a sampled fragment"},  # its seed draws one, which only an id would identify
        ),
    )
}
WITHOUT_A_SERVER = ("engine", "engine-gpt2")

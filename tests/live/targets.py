"""What the live suite runs on, and what each target may refuse."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.oracle import GPT2, SMOL
from tests.support.serving import ROOT, free_port, in_process

_SGLANG_TOOLS = ("--tool-call-parser", "qwen")


@dataclass(frozen=True)
class Target:
    name: str
    launcher: tuple = ()  # the name and flags for scripts/servers/serve; empty for the engine
    model: str = SMOL
    options: tuple = ()  # for the proxy
    lacks: frozenset = field(default_factory=frozenset)  # cases that need one of these may be refused
    tolerance: float = 1e-3
    ready_path: str = "/health"

    @contextmanager
    def upstream(self):
        """Yields the server's URL, or None for the engine."""
        if not self.launcher:
            yield None
            return
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        command = [ROOT / "scripts/servers/serve", self.launcher[0], port, *self.launcher[1:]]
        log_path = Path(tempfile.gettempdir()) / f"logparity-{self.name}.log"
        print(f"Starting {self.name}; its log is {log_path}")
        with log_path.open("wb") as log, in_process(command, url + self.ready_path, stdout=log, stderr=log):
            yield url


def _lacks(*features):
    return frozenset(features)


TARGETS = {
    target.name: target
    for target in (
        Target("engine", options=("--model", SMOL), lacks=_lacks("tools", "grammar")),
        Target("engine-gpt2", model=GPT2, options=("--model", GPT2), lacks=_lacks("chat")),
        Target("vllm", ("vllm",), lacks=_lacks("tempered", "sampling")),
        Target("vllm-processed", ("vllm", "--logprobs-mode", "processed_logprobs"), lacks=_lacks("tempered+top_p")),
        Target(
            "vllm-logits",
            ("vllm", "--logprobs-mode", "raw_logits", "--max-logprobs", "-1"),
            lacks=_lacks("tempered", "sampling"),
        ),
        Target("vllm-logits-capped", ("vllm", "--logprobs-mode", "raw_logits"), lacks=_lacks("values")),
        Target("sglang", ("sglang", *_SGLANG_TOOLS), lacks=_lacks("sampling")),
        Target("sglang-0.5.20", ("sglang-0.5.20", *_SGLANG_TOOLS), lacks=_lacks("sampling")),
        Target("sglang-0.3.0", ("sglang-0.3.0",), lacks=_lacks("tools", "grammar", "bias", "tempered", "sampling")),
    )
}
WITHOUT_A_SERVER = ("engine", "engine-gpt2")

"""Trains the zoo's models once, and launches each server on one of them as its users would."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from tests.live.targets import launched, ollama_on_llama_server
from tests.support.serving import ROOT, SERVERS, client_for, proxy_in_process
from tests.zoo.judge import Habits
from tests.zoo.oracle import ZooOracle

MODELS = ("thinker", "pieces")
SERVER_NAMES = ("vllm", "sglang", "sglang-0.5.20", "llamacpp", "llamacpp-newest", "ollama", "ollama-0.33", "engine")


def model_folder(name, suite="zoo"):
    folder = SERVERS / suite / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            built = Path(unfinished) / name
            subprocess.run([sys.executable, "-m", f"tests.{suite}.training", name, built], check=True, cwd=ROOT)
            built.rename(folder)
    return folder


@dataclass(frozen=True)
class Setup:
    server: str
    model: str

    @property
    def family(self):
        return self.server.partition("-")[0]

    @property
    def folder(self):
        return model_folder(self.model)

    @property
    def served_name(self):
        return str(self.folder) if self.server == "engine" else self.model

    @property
    def tolerance(self):
        return 2e-2 if self.server == "ollama" else 1e-3  # its KV cache is float16

    @property
    def options(self):
        """For the proxy. Ollama's hidden repeat penalty would move greedy picks."""
        if self.server == "engine":
            return ["--model", self.folder]
        return ["--sampling-defaults", "openai"] if self.server == "ollama" else []

    def oracle(self):
        return ZooOracle(self.folder, spaces_after_specials=self.family in ("llamacpp", "ollama"))

    def habits(self, oracle):
        modelfile_stops = oracle.spelled.get("<|im_start|>", set()) if self.server == "ollama" else set()
        return Habits(
            end_tokens=frozenset(oracle.end_tokens | modelfile_stops),
            bans_ignored_ends=self.family == "llamacpp",
            cuts_before_tempering=self.family == "ollama",
            chat_stops=("[INST]", "[/INST]") if (self.family, self.model) == ("ollama", "pieces") else (),
            parses_thoughts=self.model == "thinker",
        )

    def flags(self):
        if self.family == "llamacpp":
            return ["-m", self.folder / "model.gguf", "-a", self.model, "--jinja"]
        named = ["--served-model-name", self.model, *self.parser_flags()]
        if self.family == "vllm":
            return ["--model", self.folder, *named, "--kv-cache-memory-bytes", "50000000"]
        return ["--model-path", self.folder, *named]

    def parser_flags(self):
        if self.model != "thinker":
            return []
        return ["--reasoning-parser", "qwen3", *(["--tool-call-parser", "qwen"] if self.family == "sglang" else [])]

    @contextmanager
    def upstream(self, *flags, **variables):
        """Yields the server's URL, if any. Ollama takes no flags, so there they are further lines of the Modelfile."""
        if self.server == "engine":
            yield None
            return
        if self.server == "ollama-0.33":
            lines = "\n".join([(self.folder / "Modelfile").read_text(), *flags])
            with ollama_on_llama_server(self.model, self.folder / "model.gguf", "--modelfile", lines) as url:
                yield url
            return
        if self.server != "ollama":
            with launched(self.server, [*self.flags(), *flags], variables={"OVERLAP": "1"} | variables) as url:
                yield url
            return
        with (
            tempfile.TemporaryDirectory() as home,
            launched("ollama", variables={"OLLAMA_HOME": home} | variables) as url,
        ):
            own = (self.folder / "Modelfile").read_text().replace("FROM ./", f"FROM {self.folder}/")
            Path(home, "Modelfile").write_text(own + "".join(f"{line}\n" for line in flags))
            command = [SERVERS / "ollama/bin/ollama", "create", self.model, "-f", "Modelfile"]
            environment = os.environ | {"HOME": home, "OLLAMA_HOST": url}
            subprocess.run(command, cwd=home, env=environment, check=True, capture_output=True)
            yield url

    @contextmanager
    def clients(self):
        """Yields a client of the proxy, and one of the bare server if there is one."""
        with (
            self.upstream() as upstream,
            proxy_in_process(
                "--no-access-log", *(("--upstream", upstream) if upstream else ()), *self.options, seconds=60
            ) as url,
            client_for(url) as proxy,
            client_for(upstream) if upstream else nullcontext() as server,
        ):
            yield proxy, server

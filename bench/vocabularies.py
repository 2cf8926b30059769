"""`python -m bench.vocabularies`: the memory of a proxy that is ready, for the tokenizers of GPT-2, Qwen2 and Gemma 4.

They come from llama.cpp's source archive, and are saved as `tokenizer.json`. The server is a mock of vLLM.
"""

import tempfile
import time

from bench.memory import megabytes
from logparity_adapters.tokenizing import gguf
from logparity_adapters.tokenizing.gguf_file import read_metadata
from tests.support.archive import published
from tests.support.mock_vllm import MockVllm
from tests.support.serving import client_for, free_port, in_process, in_thread, serve_command
from tests.support.wire import LEGACY


class _WithVocabulary(MockVllm):
    def __init__(self, codec):
        super().__init__(remembers=False)
        self.pieces = [codec.vocabulary.literal(token) for token in range(codec.vocabulary.size)]
        self._codec = codec

    def _prompt(self, body):
        return self._codec.ids(body["prompt"]) if isinstance(body.get("prompt"), str) else super()._prompt(body)


def main() -> None:
    for name in ("gpt-2", "qwen2", "gemma-4"):
        codec = gguf.likeliest_codec(gguf.tokenizer_part(read_metadata(published() / f"ggml-vocab-{name}.gguf")))
        with tempfile.TemporaryDirectory() as folder, in_thread(_WithVocabulary(codec)) as upstream:
            codec._tokenizer.save(f"{folder}/tokenizer.json")
            url = f"http://127.0.0.1:{(port := free_port())}"
            command = serve_command(port, "--upstream", upstream, "--tokenizer", folder)
            with in_process(command, f"{url}/readyz") as process, client_for(url) as proxy:
                asked = {"prompt": "Hello", "logprobs": 5, "logit_bias": {"a": 1}}  # builds the tables that are lazy
                proxy.post(LEGACY, json=asked).raise_for_status()
                time.sleep(1)
                kept, peak = megabytes("VmRSS", process.pid), megabytes("VmHWM", process.pid)
        print(f"{name}, {codec.vocabulary.size} tokens: {kept:.0f} MB, after a peak of {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()

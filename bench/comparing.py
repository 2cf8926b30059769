"""`python -m bench.comparing`: the peak memory of `logparity compare` by prompts, on two bare mocks of vLLM."""

import json
import sys
import tempfile
from pathlib import Path

from bench.memory import peak_of
from tests.support.mock_vllm import MockVllm, save_tokenizer
from tests.support.serving import in_thread


def main() -> None:
    other = MockVllm(remembers=False)
    other.steepness = 0.6
    with tempfile.TemporaryDirectory() as folder, in_thread(MockVllm(remembers=False)) as a, in_thread(other) as b:
        source, target = Path(folder, "prompts.jsonl"), Path(folder, "result.json")
        options = ["--prompts", source, "--tokenizer", save_tokenizer(folder), "--json", target]
        for prompts in (1000, 10_000):
            with source.open("w") as file:
                rows = ({"prompt": f"Prompt {row:05}", "note": "x" * 4000} for row in range(prompts))
                file.writelines(json.dumps(row) + "\n" for row in rows)
            peak, seconds = peak_of([sys.executable, "-m", "logparity", "compare", a, b, *options])
            tokens = json.loads(target.read_text())["tokens"]
            print(f"{prompts:>6} prompts, {tokens} tokens: peak {peak:.1f} MB, {seconds:.1f} s")


if __name__ == "__main__":
    main()

"""The order in which Ollama's own engine merges. `tests/launches/test_ollama.py` holds it against the real server."""

import asyncio

import pytest

from logparity_adapters.ollama.merging import HeapOrderCodec, merging_like_the_server
from logparity_adapters.tokenizing.gguf import candidate_codecs, tokenizer_part
from logparity_adapters.tokenizing.gguf_file import read_metadata
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from tests.support.archive import published

pytestmark = pytest.mark.heavy
PLAIN = "It's 1234 naïve foxes' dens,\nx = y[0] 你好 🦙 \U00013000"
RUNS = " ".join(character * length for character in "=}a " for length in range(3, 24))


@pytest.mark.parametrize("name", ["qwen2", "gemma-4"])
def test_only_runs_are_split_otherwise_and_only_if_the_server_counts_so(name):
    metadata = tokenizer_part(read_metadata(published() / f"ggml-vocab-{name}.gguf"))
    usual = next(candidate_codecs(metadata))
    own = HeapOrderCodec(usual, metadata)
    assert (own.ids(PLAIN), own.ids(RUNS) != usual.ids(RUNS)) == (usual.ids(PLAIN), True)
    assert own.vocabulary.join(own.ids(RUNS)).decode() == RUNS

    for server in (usual, own):

        async def count(text, server=server):
            return 1 + len(server.ids(text))

        tokenizer = asyncio.run(merging_like_the_server(Tokenizer(usual, {}, name), metadata, count))
        assert tokenizer.codec.ids(RUNS) == server.ids(RUNS)

"""Tokenizers built from GGUF metadata, against the ones that the metadata was made from."""

import asyncio
import json
import os
import struct
import subprocess
import sys

import gguf
import pytest
import sentencepiece

from logparity_adapters.tokenizing.gguf import candidate_codecs, likeliest_codec, tokenizer_part
from logparity_adapters.tokenizing.gguf_file import read_metadata
from logparity_adapters.tokenizing.splits import SPLITS
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.caller import Caller
from logparity_contract.errors import NoTokenizer
from tests.support.archive import published
from tests.support.tiny import mistral_tokenizer_file
from tests.support.tokenizer_files import save_gguf, vectors_of

TEXT = "  It's 1234567 naïve FOXES' dens,\n\n\tx = y[0] 你好 🦙 fine"


def test_byte_level(oracle):
    model = json.loads(oracle.tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if token in oracle.special else 1 for token in range(len(tokens))]
    merges = [" ".join(pair) for pair in model["merges"]]
    codec = next(
        candidate_codecs({"model": "gpt2", "pre": "smollm", "tokens": tokens, "token_type": types, "merges": merges})
    )
    assert codec.ids(f"<|im_start|>{TEXT}") == oracle.encode(f"<|im_start|>{TEXT}")
    assert [codec.vocabulary.literal(token) for token in range(len(tokens))] == oracle.pieces


def test_sentencepiece():
    source = sentencepiece.SentencePieceProcessor(model_file=str(mistral_tokenizer_file()))
    ids = range(source.vocab_size())
    types = [2 if source.is_unknown(i) else 3 if source.is_control(i) else 6 if source.is_byte(i) else 1 for i in ids]
    metadata = {"tokens": [*map(source.id_to_piece, ids)], "scores": [*map(source.get_score, ids)], "token_type": types}
    codec = next(candidate_codecs(metadata | {"model": "llama"}))
    assert codec.ids(TEXT) == source.encode(TEXT)
    assert codec.vocabulary.join(codec.ids(TEXT)).decode() == TEXT


def test_the_tekken_pattern_is_mistrals():
    path = mistral_tokenizer_file("tekken_240911.json")
    assert SPLITS["tekken"].patterns == [json.loads(path.read_text())["config"]["pattern"]]


def metadata_of(name):
    return tokenizer_part(read_metadata(published() / f"ggml-vocab-{name}.gguf"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "starcoder", "refact", "command-r"],
)
def test_llamacpps_vectors(name):
    codec, vectors = likeliest_codec(metadata_of(name)), vectors_of(name)
    assert vectors
    assert [(text, codec.ids(text)) for text, _ in vectors] == vectors


@pytest.mark.heavy
@pytest.mark.anyio
async def test_a_guessed_split_must_count_marks_as_the_server_does():
    metadata = metadata_of("qwen35")
    servers = likeliest_codec(metadata)

    async def count(text):
        return len(servers.ids(text))

    guess = next(
        codec
        for name, codec in zip(SPLITS, candidate_codecs(metadata | {"pre": "new"}), strict=True)
        if name == "qwen2"
    )
    assert not await Tokenizer(guess, {}, "").match_counts(count)


WORDS = {
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2, "1": 3, "11": 4}, "merges": [["a", "b"], ["1", "1"]]},
    "added_tokens": [{"id": 5, "content": "<end>"}],
}


def test_the_metadata_is_what_the_gguf_package_reads(tmp_path):
    path = save_gguf(tmp_path / "model.gguf", WORDS, padding=2, template="héllo")
    theirs = {
        key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if not key.startswith("GGUF.")
    }
    assert read_metadata(path) == theirs


@pytest.mark.anyio
async def test_a_file_gives_its_own_settings_and_not_its_neighbours(tmp_path):
    save_gguf(tmp_path / "model.gguf", WORDS, padding=2, template="{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "mmproj.gguf").write_bytes(b"GGUF")
    (tmp_path / "config.json").write_text('{"vocab_size": 99, "eos_token_id": 1}')
    tokenizer, files = await Tokenizer.load([str(tmp_path)])
    assert (await tokenizer.encode_chat({"messages": [{"role": "user", "content": "ab"}]}, Caller())).ids == [2, 5]
    assert (files.model_config()["vocab_size"], tokenizer.end_tokens(files)) == (8, {5})
    assert tokenizer.vocabulary.spell(7) == "token_id:7"


@pytest.mark.anyio
@pytest.mark.parametrize(("split", "asks"), [("gpt-2", False), ("new", True)])
async def test_the_server_splits_every_text_if_the_pattern_is_unknown(tmp_path, split, asks):
    tokenizer, _ = await Tokenizer.load([str(save_gguf(tmp_path / "model.gguf", WORDS, split=split))])
    own, asked = likeliest_codec(tokenizer_part(read_metadata(tmp_path / "model.gguf"))), []

    async def encode(text, _caller):
        asked.append(text)
        return own.ids(text)

    await tokenizer.match(encode, Caller())
    await tokenizer.encode("ab11", Caller())
    assert ("ab11" in asked) == asks


@pytest.mark.anyio
async def test_it_is_asked_for_many_texts_at_once(tmp_path):
    tokenizer, _ = await Tokenizer.load([str(save_gguf(tmp_path / "model.gguf", WORDS, split="new"))])
    open_calls, most = set(), 0

    async def encode(text, _caller):
        nonlocal most
        open_calls.add(text)
        await asyncio.sleep(0)
        most = max(most, len(open_calls))
        open_calls.remove(text)
        return tokenizer.codec.ids(text)

    await tokenizer.match(encode, Caller())
    texts = ["ab" * count for count in range(40)]
    assert (await tokenizer.split_all(texts, Caller()), most) == (list(map(tokenizer.codec.ids, texts)), 16)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "damage", [lambda data: data[:200], lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:]]
)
async def test_a_damaged_file_is_named(tmp_path, damage):
    path = save_gguf(tmp_path / "model.gguf", WORDS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(NoTokenizer, match=r"model\.gguf: its metadata is cut short or damaged"):
        await Tokenizer.load([str(path)])


LOAD = """
import asyncio, resource, sys
from logparity_adapters.tokenizing.tokenizer import Tokenizer
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
print(asyncio.run(Tokenizer.load([sys.argv[1]]))[0].vocabulary.size)
"""


def test_the_weights_are_never_read(tmp_path):
    path = save_gguf(tmp_path / "model.gguf", WORDS)
    os.truncate(path, 2**36)
    result = subprocess.run([sys.executable, "-c", LOAD, path], capture_output=True, text=True, timeout=60)
    assert result.stdout == "6\n", result.stderr

"""tiktoken files in the shape of Kimi K2's repository, against tiktoken itself, on Qwen's vocabulary."""

import asyncio

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from logparity_adapters.tokenizing.gguf_file import read_metadata
from logparity_adapters.tokenizing.splits import KIMI
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.caller import Caller
from logparity_contract.errors import NoTokenizer
from logparity_contract.vocabulary import byte_level_bytes
from tests.support.archive import published
from tests.support.tokenizer_files import save_tiktoken, vectors_of

BYTES = {bytes([byte]): byte for byte in range(256)}
WORDS = [
    *(
        "the",
        " quick",
        "Brown",
        "HTTP",
        "naïve",
        " ",
        "   ",
        "\n",
        "\r\n",
        "\t",
        "1234",
        "🦙",
        "'s",
        "'LL",
        "/",
        "*",
        "==",
    ),
    *("你好", "中文", "。", "です", "々", "ся", "İ", "e\u0301", "สวัสดี", "aaa", "<|im_end|>", "<think>", "<|reserved"),
]


def split(tokenizer, text):
    return asyncio.run(tokenizer.encode(text, Caller())).ids


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    metadata = read_metadata(published() / "ggml-vocab-qwen2.gguf")
    listed = zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True)
    ranked = {byte_level_bytes(piece): rank for rank, (piece, kind) in enumerate(listed) if kind == 1}
    size, folder = len(ranked), tmp_path_factory.mktemp("kimi")
    added = {size: ("[BOS]", True), size + 2: ("<|im_end|>", True), size + 9: ("<think>", False)}
    ours, _ = asyncio.run(Tokenizer.load([save_tiktoken(folder, ranked, added, bos_token="[BOS]")]))
    assert not (folder / "was-run").exists()
    names = {added.get(token, (f"<|reserved_token_{token}|>",))[0]: token for token in range(size, size + 256)}
    return ours, tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranked, special_tokens=names)


@pytest.mark.heavy
def test_every_token_has_its_bytes(both):
    ours, theirs = both
    vocabulary, tokens = ours.vocabulary, range(theirs.n_vocab)
    assert vocabulary.size == theirs.n_vocab
    assert list(map(vocabulary.literal, tokens)) == list(map(theirs.decode_single_token_bytes, tokens))
    assert vocabulary.special == set(tokens[-256:]) - {theirs.encode_single_token("<think>")}
    assert ours.special_token("bos_token") == tokens[-256]


@pytest.mark.heavy
@settings(max_examples=1000)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join))
def test_text_is_split_alike(both, text):
    ours, theirs = both
    assert split(ours, text) == theirs.encode(text, allowed_special="all")


@pytest.mark.heavy
def test_llamacpps_texts_are_split_alike(both):
    ours, theirs = both
    texts = [text for text, _ in vectors_of("qwen35")]
    assert [split(ours, text) for text in texts] == list(map(theirs.encode, texts))


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("module", "name", "normalises", "asks"),
    [
        ("tokenization_kimi", "tiktoken.model", False, False),
        ("tokenization_kimi", "tiktoken.model", True, True),
        ("tokenization_other", "tokenizer.model", False, True),
        ("tokenization_other", "other.tiktoken", False, True),
    ],
)
async def test_only_kimis_pattern_is_trusted_and_only_if_the_server_agrees(tmp_path, module, name, normalises, asks):
    tokenizer, _ = await Tokenizer.load(
        [save_tiktoken(tmp_path, BYTES, {256: ("[BOS]", True)}, module=module, name=name)]
    )
    names = {"[BOS]": 256} | {f"<|reserved_token_{token}|>": token for token in range(257, 512)}
    server, asked = tiktoken.Encoding("server", pat_str=KIMI, mergeable_ranks=BYTES, special_tokens=names), []

    async def encode(text, _caller):
        asked.append(text)
        return server.encode(text.replace("e\u0301", "é") if normalises else text, allowed_special="all")

    await tokenizer.match(encode, Caller())
    await tokenizer.encode("Hello", Caller())
    assert ("Hello" in asked) == asks


@pytest.mark.anyio
@pytest.mark.parametrize(("added", "problem"), [({}, "added_tokens_decoder"), ({9000: ("[BOS]", True)}, "cut short")])
async def test_a_file_is_refused_without_the_names_of_its_special_tokens(tmp_path, added, problem):
    with pytest.raises(NoTokenizer, match=problem):
        await Tokenizer.load([save_tiktoken(tmp_path, BYTES, added)])

"""Mistral's vocabulary: a dummy space, byte fallback, an added start token, and here a padded output layer."""

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from logparity_adapters.tokenizing.codecs import read_codec
from logparity_contract.prompt import Prompt
from tests.support.oracle import Oracle
from tests.support.serving import proxy_in_thread
from tests.support.tiny import mistral_tokenizer_file
from tests.support.wire import CHAT, LEGACY

SIZE = 32000


@pytest.fixture(scope="module")
def proxy(tiny_sentencepiece):
    with proxy_in_thread(model=tiny_sentencepiece) as client:
        yield client


@pytest.fixture(scope="module")
def codec():
    return read_codec(mistral_tokenizer_file())


def echo(proxy, prompt):
    return proxy.post(LEGACY, json={"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 0}).json()["choices"][
        0
    ]


def test_both_file_formats_give_the_same_bytes(codec, proxy):
    listed = proxy.get("/vocabulary").json()["tokens"]
    own = [codec.vocabulary.own_bytes(token) for token in range(SIZE)]
    assert [token["bytes"] for token in listed[:SIZE]] == [data and list(data) for data in own]


@given(st.text(st.sampled_from("ab é\n🦙你1"), min_size=1, max_size=12))
def test_tokens_spell_their_text_and_start_where_sentencepiece_says(codec, text):
    processor = sentencepiece.SentencePieceProcessor(model_file=str(mistral_tokenizer_file()))
    ids = processor.encode(text)
    assert codec.vocabulary.join(ids).decode() == text
    starts = [start for start, _ in processor.encode(text, return_type="offset_mapping")["offsets"]]
    assert Prompt(ids, text).offsets(codec.vocabulary) == starts


def test_control_tokens_are_special():
    vocabulary = read_codec(mistral_tokenizer_file("mistral_instruct_tokenizer_240323.model.v3")).vocabulary
    assert (vocabulary.spell(3), vocabulary.own_bytes(3)) == ("[INST]", None)


def test_the_start_token_and_dummy_space_take_no_room(proxy, tiny_sentencepiece):
    choice = echo(proxy, "Hi 🦙!")
    assert choice["text"] == "Hi 🦙!"
    fragments = ["bytes:\\xf0", "bytes:\\x9f", "bytes:\\xa6", "bytes:\\x99"]
    assert choice["logprobs"]["tokens"] == ["<s>", " Hi", " ", *fragments, "!"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 2, 3, 3, 3, 3, 4]
    oracle = Oracle(tiny_sentencepiece)
    ids = oracle.encode("Hi 🦙!")
    truth = [float(row[token]) for row, token in zip(oracle.logprobs(ids), ids[1:], strict=False)]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(truth, abs=1e-4)


def test_the_start_token_is_never_added_twice_nor_to_ids(proxy):
    assert echo(proxy, "<s> Hi")["logprobs"]["tokens"] == ["<s>", " Hi"]
    assert echo(proxy, [15359])["logprobs"]["tokens"] == [" Hi"]
    assert (
        proxy.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()["tokens"].count(1) == 1
    )


def forced(proxy, key):
    request = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {key: 100}, "max_tokens": 1}
    return proxy.post(CHAT, json=request | {"logprobs": True, "return_token_ids": True})


def test_a_text_key_means_the_ordinary_token_before_its_byte_fallback(proxy, codec):
    assert codec.vocabulary.own_bytes(3 + ord("a")) == b"a"
    assert forced(proxy, "a").json()["choices"][0]["token_ids"] == [28708]


def test_the_output_layer_sets_the_size(proxy):
    assert proxy.get("/vocabulary").json()["size"] == SIZE + 64
    (entry,) = forced(proxy, str(SIZE + 63)).json()["choices"][0]["logprobs"]["content"]
    assert (entry["token"], entry["bytes"]) == (f"token_id:{SIZE + 63}", None)
    assert str(SIZE + 64) in forced(proxy, str(SIZE + 64)).json()["error"]["message"]

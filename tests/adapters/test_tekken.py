"""`tekken.json` alone, against Mistral's own library."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from logparity_adapters.tokenizing.codecs import read_codec
from tests.support.tiny import mistral_tokenizer_file

pytestmark = pytest.mark.model

WORDS = ["the", " quick", "Brown", "naïve", " ", "  ", "\n", "\r\n", "1234", "🦙", "你好", "'s", "/*", "ся", "İ"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    path = tmp_path_factory.mktemp("tekken") / "tekken.json"
    path.write_bytes(mistral_tokenizer_file("tekken_240911.json").read_bytes())
    return read_codec(path), Tekkenizer.from_file(path)


def test_every_token_has_its_bytes(both):
    codec, theirs = both
    tokens = range(theirs.n_words)
    assert codec.vocabulary.size == theirs.n_words
    assert list(map(codec.vocabulary.is_special, tokens)) == list(map(theirs.is_special, tokens))
    spelled = [theirs.id_to_byte_piece(token, SpecialTokenPolicy.KEEP) for token in tokens]
    assert list(map(codec.vocabulary.literal, tokens)) == spelled


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join))
def test_text_is_split_alike(both, text):
    codec, theirs = both
    assert codec.ids(text) == theirs.encode(text, bos=False, eos=False)

"""Tokenizers built from GGUF metadata, against the ones that the metadata was made from."""

import json

import sentencepiece

from logparity_adapters.tokenizing.gguf import _SPLITS, candidate_codecs
from tests.support.tiny import mistral_tokenizer_file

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
    assert _SPLITS["tekken"][0] == [json.loads(path.read_text())["config"]["pattern"]]

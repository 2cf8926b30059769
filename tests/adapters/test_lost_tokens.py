"""Finding the tokens that llama.cpp leaves out and that Ollama garbles."""

import asyncio
from types import SimpleNamespace

import pytest

from logparity_adapters.llamacpp.replies import skipped_tokens
from logparity_adapters.ollama.driver import OllamaDriver
from logparity_adapters.ollama.replies import cut_at_stop, greedy_end_token, picked_tokens
from logparity_contract.backend import Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.vocabulary import Vocabulary

PIECES = [
    b"<a>",
    b"<b>",
    b"x",
    b"\xf0",
    b"\x9f",
    b"\xa6",
    b"\x99",
    b"\xf0\x9f",
    b"\x9f\xa6",
    b" \xf0\x9f",
    "\ufffd".encode(),
]
VOCABULARY = Vocabulary(PIECES, [0, 1])


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [("🦙", 3, [3, 4, 5]), (" 🦙", 2, [9, 5]), (" 🦙", None, [9, 5]), ("🦙", 2, None), ("🦙", 1, None)],
)
def test_skipped_tokens_are_given_only_if_one_reading_fits(text, count, expected):
    assert skipped_tokens({"id": 6, "bytes": list(text.encode())}, VOCABULARY, count) == expected


@pytest.mark.parametrize(
    ("spelled", "text", "expected"),
    [
        (["\ufffd\ufffd", "\ufffd", "\ufffd"], "🦙", [7, 5, 6]),
        (["\ufffd", "\ufffd\ufffd", "\ufffd"], "🦙", [3, 8, 6]),
        (["x", "\ufffd"], "x\ufffd", [2, 10]),
        (["x"], "xx", None),
        (["x", "\ufffd"], "x", None),
    ],
)
def test_the_text_gives_fragments_their_bytes(spelled, text, expected):
    assert picked_tokens([{"token": token} for token in spelled], text, VOCABULARY) == expected


def test_a_missed_stop_string_ends_the_message():
    message = {"thinking": "Hm.", "content": "one, two<b>"}
    assert not cut_at_stop(message, ["<a>"])
    assert (cut_at_stop(message, ["<b>", "o<"]), message) == (True, {"thinking": "Hm.", "content": "one, tw"})


def test_an_unnamed_end_token_does_not_stand_in_as_an_ordinary_one():
    driver, job = SimpleNamespace(end_tokens={7}), Job(fields={}, detail=Detail.TOKENS)
    assert [entry.id for entry in asyncio.run(OllamaDriver._end_entry(driver, [], {}, job, Caller()))] == [7]


def test_an_end_token_is_named_only_if_no_other_can_have_won():
    row = [(0, -0.5), (1, -1.0), (2, -2.0)]
    assert greedy_end_token(row, [], VOCABULARY) == 0
    assert greedy_end_token(row, [0], VOCABULARY) is None
    assert greedy_end_token([(2, -0.5), (1, -1.0)], [2], VOCABULARY) == 1

"""What SGLang's replies do only when the server is busy, or under a grammar."""

import pytest

from logparity_adapters.sglang.chat_stream import StreamReader
from logparity_adapters.sglang.replies import OutputReader, has_own_scores
from logparity_contract.backend import Job
from logparity_contract.vocabulary import Vocabulary


def test_rows_beyond_an_events_own_length_wait_for_their_event():
    rows = [[-0.1, 5, None], [-0.2, 6, None], [-0.3, 7, None]]
    meta = {"output_token_logprobs": rows, "output_top_logprobs": [[row] for row in rows], "finish_reason": None}
    reader = OutputReader(1, lambda *_: False, shows_aborts=False)
    chunks = [reader.read(meta | {"output_token_logprobs_length": length}) for length in (1, 3)]
    assert [[(entry.id, *entry.top.ids) for entry in chunk.entries] for chunk in chunks] == [[(5, 5)], [(6, 6), (7, 7)]]


def test_of_cumulative_events_that_come_at_once_the_streams_first_and_the_newest_are_read():
    reader = OutputReader(0, lambda *_: False, shows_aborts=False)
    assert reader.worth_parsing([b"1"]) == [b"1"]
    assert reader.worth_parsing([b"1", b"2", b"3"]) == [b"1", b"3"]
    reader.read({"output_token_logprobs": [[-0.1, 5, None]], "finish_reason": None})
    assert reader.worth_parsing([b"4", b"5"]) == [b"5"]


@pytest.mark.parametrize(
    ("fields", "alternatives"),
    [({}, None), ({"tool_choice": "required"}, 2), ({"regex": "b.*"}, 2), ({"logit_bias": {"0": 100}}, 2)],
)
def test_a_token_that_may_be_a_byte_fallback_waits_for_the_ids(fields, alternatives):
    vocabulary = Vocabulary([b"a", b"a", b"bc"], (), byte_fallbacks=[0]).resized(50_000)
    reader = StreamReader(vocabulary, Job(fields=fields, alternatives=alternatives))
    listed = [{"bytes": list(piece), "logprob": 0.0, "top_logprobs": []} for piece in (b"bc", b"a", b"bc")]
    sent = reader.read({}, {"delta": {}, "logprobs": {"content": listed}, "finish_reason": None}).entries
    assert [entry.id for entry in sent + reader.rest([2, 0, 2])] == [2, 0, 2]


@pytest.mark.parametrize(("values", "is_own"), [([-1.0, -3.0], True), ([-3.0, -7.0], False), ([-4.0], False)])
def test_scores_that_miss_their_stated_mean_are_another_prompts(values, is_own):
    meta = {"input_token_logprobs": [[value, 5, None] for value in (None, *values)], "prompt_tokens": 3}
    assert has_own_scores(meta | {"normalized_prompt_logprob": -2.0}) == is_own

"""The stream of SGLang's completions route, which spells its alternatives. The live suite runs it on the server."""

import pytest

from logparity_adapters.common.witness import TextWitness
from logparity_adapters.sglang.completion_stream import CompletionReader, CompletionRoute
from logparity_adapters.sglang.parameters import generate_body
from logparity_contract.backend import Job
from logparity_contract.errors import UpstreamFault
from logparity_contract.vocabulary import Vocabulary

PIECES = [b"a", b"b", "é".encode(), b"\xe9", b"\xf0\x9f", b" .", b".", "ü".encode(), b"c", b"c"]
VOCABULARY = Vocabulary(PIECES, (), byte_fallbacks=[9], size=50_000)
PROMPT = [1, 0]
ROUTE = CompletionRoute(longest=100, names_alternatives=True)


def reader_for(alternatives, **fields):
    witness = TextWitness(VOCABULARY, PROMPT, is_telling=False)
    return CompletionReader(VOCABULARY, Job(fields=fields, alternatives=alternatives), PROMPT, witness)


def event(ids, *tops, finish=None, prompt=PROMPT):
    """In each list the first token is the pick."""
    picks = [next(iter(top.items())) for top in tops]
    listed = {"tokens": [p[0] for p in picks], "token_logprobs": [p[1] for p in picks], "top_logprobs": list(tops)}
    choice = {"text": "", "logprobs": listed if tops else None, "finish_reason": finish}
    return {}, choice | {"token_ids": ids, "prompt_token_ids": prompt}


@pytest.mark.parametrize(
    ("spelled", "logprob", "ids"),
    [
        ("ü", -2.0, [0, 7, 1]),
        ("\xf0\x9f", -2.0, [0, 4, 1]),
        ("é", -2.0, [0]),  # the character, or the byte 0xE9
        ("\ufffd", -2.0, [0]),
        ("", -2.0, [0]),  # padding
        ("c", -2.0, [0, 8, 1]),
        ("c", -12.0, [0]),  # so unlikely that it may be the byte fallback
    ],
)
def test_a_list_ends_before_a_token_that_its_spelling_does_not_identify(spelled, logprob, ids):
    (entry,) = reader_for(3).read(*event([0], {"a": -1.0, spelled: logprob, "b": -20.0})).entries
    assert (entry.id, entry.logprob, list(entry.top.ids)) == (0, -1.0, ids)


def test_under_a_bias_no_value_rules_out_a_byte_fallback():
    (entry,) = reader_for(2, logit_bias={"9": 50}).read(*event([0], {"a": -1.0, "c": -2.0})).entries
    assert list(entry.top.ids) == [0]


def test_a_list_in_which_two_tokens_share_a_key_is_not_used():
    (entry,) = reader_for(3).read(*event([0], {"a": -1.0, "b": -3.0})).entries
    assert (entry.logprob, len(entry.top)) == (-1.0, 0)


def test_once_a_pick_is_spelled_otherwise_no_list_is_used():
    reader = reader_for(2)
    entries = reader.read(*event([5, 0], {".": -1.0, "b": -3.0}, {"a": -1.0, ".": -3.0})).entries
    assert [(entry.id, len(entry.top)) for entry in entries] == [(5, 0), (0, 0)]


def test_ids_and_values_wait_for_each_other():
    reader = reader_for(1)
    sent = [event([0, 1], {"a": -1.0}), event([], {"b": -2.0}, {"a": -3.0}), event([0], finish="length")]
    chunks = [[(entry.id, entry.logprob) for entry in reader.read(*each).entries] for each in sent]
    assert chunks == [[(0, -1.0)], [(1, -2.0)], [(0, -3.0)]]


@pytest.mark.parametrize("wrong", [event([0, 1], {"a": -1.0}, finish="length"), event([0], {"a": -1.0}, prompt=[1])])
def test_a_missing_value_or_another_prompt_is_a_fault(wrong):
    with pytest.raises(UpstreamFault):
        reader_for(1).read(*wrong)


def body_for(fields, route=ROUTE, **options):
    return route.body(generate_body(fields, seeds=True), 30, Job(fields=fields, **options))


def test_the_body_has_the_routes_own_names_and_a_limit():
    fields = {"seed": 3, "min_tokens": 2, "cache_salt": "s", "response_format": {"type": "json_object"}}
    assert body_for(fields, alternatives=0) == {
        "seed": 3,
        "min_tokens": 2,
        "cache_salt": "s",
        "json_schema": '{"type":"object"}',
        "max_tokens": 70,
        "logprobs": 0,
        "return_token_ids": True,
    }


@pytest.mark.parametrize("fields", [{"return_meta_info": True}, {"structural_tag": "{}"}, {"not_yet_invented": 1}])
def test_a_field_that_the_route_might_drop_keeps_a_stream_on_generate(fields):
    assert body_for(fields) is None


def test_so_do_lists_that_could_not_be_completed():
    assert body_for({}, alternatives=2, takes_short_lists=True)
    assert body_for({}, alternatives=2) is None
    unnamed = CompletionRoute(longest=100, names_alternatives=False)
    assert body_for({}, unnamed, alternatives=2, takes_short_lists=True) is None

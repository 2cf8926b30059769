"""A server's message against its entries: the same, mended where it was cut short, or an error."""

import pytest
from tokenizers.decoders import ByteFallback

from logparity_contract.accounting import Accountant
from logparity_contract.entries import Chunk, Entry
from logparity_contract.errors import UpstreamFault
from logparity_contract.transcript import Transcript
from logparity_contract.vocabulary import Vocabulary

PIECES = [b"<end>", b"Yes", b" it", b" is", b".", b"\xf0\x9f", b"<think>", b"</think>", b"<call>", b'{"a', b"\n"]
PIECES += [b"\xc3", b"\xa9", b"\xf0"]
VOCABULARY = Vocabulary(PIECES, [0])
TOOLS = {"tools": [{}]}


def entries(*pieces):
    return [Entry(PIECES.index(piece)) for piece in pieces]


def follow(chunks, fields=None, **options):
    transcript = Transcript(VOCABULARY, fields or {}, every_token=False, **options)
    accountant = Accountant(VOCABULARY, fields or {})
    for given in chunks:
        chunk = transcript.advance(given)
        accountant.advance(chunk, is_cut=transcript.cut_short)
        yield chunk


def whole(pieces, message, fields=None, **options):
    (chunk,) = follow([Chunk(entries(*pieces), message=message, finish="length")], fields, **options)
    return chunk


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([b"Yes", b"."], {"content": "Yes."}),
        ([b"<think>", b"\n", b"Yes", b"</think>", b"\n", b"."], {"reasoning": "Yes", "content": "."}),
        ([b"<call>", b'{"a'], {"content": None, "tool_calls": [{"id": "1"}]}),
    ],
)
def test_a_message_that_fits_is_unchanged(pieces, message):
    assert whole(pieces, dict(message), TOOLS).message == message


@pytest.mark.parametrize("content", ["No.", "Yes it.", "Yes", " is.", "Yes it is. Really"])
def test_a_message_that_does_not_fit_is_an_error(content):
    with pytest.raises(UpstreamFault, match="clause C2"):
        whole([b"Yes", b" it", b" is", b"."], {"content": content})


def test_half_a_character_is_added():
    assert whole([b"Yes", b"\xf0\x9f"], {"content": "Yes"}).message == {"content": "Yes\ufffd"}


def test_a_character_that_a_bad_byte_spoiled_is_restored():
    spoiled = ByteFallback().decode(["<0xC3>", "<0xA9>", "<0xF0>", " it"])
    assert spoiled == "\ufffd\ufffd\ufffd it"
    assert whole([b"\xc3", b"\xa9", b"\xf0", b" it"], {"content": spoiled}).message == {"content": "é\ufffd it"}


def test_half_a_call_is_added():
    chunk = whole([b"<think>", b"Yes", b"</think>", b"<call>", b'{"a'], {"reasoning": "Yes", "content": None}, TOOLS)
    assert chunk.message == {"reasoning": "Yes", "content": '<call>{"a'}


@pytest.mark.parametrize(
    ("thought", "given", "mended"),
    [
        ([b" it"], {"reasoning": " it", "content": ""}, {"reasoning": "Yes it", "content": ""}),
        ([], {"content": ""}, {"reasoning_content": "Yes", "content": ""}),
        ([b" it"], {"reasoning": " it", "content": "Yes"}, {"reasoning": " it", "content": "Yes"}),
    ],
)
def test_words_before_a_thought_are_not_lost(thought, given, mended):
    assert whole([b"Yes", b"<think>", *thought], given).message == mended


def test_the_rest_of_a_call_is_added_where_the_server_leaked_its_start():
    assert whole([b"<call>", b'{"a'], {"content": "<ca"}, TOOLS).message == {"content": '<call>{"a'}


def test_a_delta_waits_for_its_entries():
    early = Chunk(entries(b"Yes"), message={"content": "Yes it"})
    late = Chunk(entries(b" it"), message={}, finish="length")
    assert [chunk.message for chunk in follow([early, late])] == [{"content": ""}, {"content": "Yes it"}]


def test_a_special_token_may_be_written_out_across_deltas():
    chunks = [
        Chunk(entries(b"Yes", b"<end>"), message={"content": "Yes<e"}),
        Chunk(entries(b" it"), message={"content": "nd"}),
        Chunk(entries(b"."), message={"content": "> it."}, finish="length"),
    ]
    assert "".join(chunk.message["content"] for chunk in follow(chunks)) == "Yes it."


def test_text_may_be_held_back_behind_a_broken_character():
    chunks = [
        Chunk(entries(b"Yes", b"\xf0\x9f", b" it"), message={"content": "Yes\ufffd\ufffd"}),
        Chunk(entries(b" is"), message={"content": " "}),
        Chunk(entries(b"."), message={"content": "it is."}, finish="length"),
    ]
    assert "".join(chunk.message["content"] for chunk in follow(chunks)) == "Yes\ufffd it is."


def test_a_stop_waits_for_min_tokens_and_cuts_the_servers_message():
    fields = {"stop": [" i"], "min_tokens": 2}
    chunk = whole([b"Yes", b" it", b" is", b"."], {"content": "Yes it is."}, fields, knows_no_stops=True)
    assert (chunk.message["content"], chunk.finish, len(chunk.entries)) == ("Yes it", "stop", 2)


def test_a_mark_that_the_server_left_in_the_content_stays_there_when_a_stop_cuts_it():
    pieces, fields = [b"Yes", b"<think>", b" it", b" is", b"."], {"stop": [" is"]}
    chunk = whole(pieces, {"content": "Yes<think> it is."}, fields, knows_no_stops=True)
    assert chunk.message == {"content": "Yes<think> it"}


def test_a_stop_token_ends_the_message_and_has_no_entry():
    chunk = whole([b"Yes", b" it", b" is"], {"content": "Yes it is"}, {"stop_token_ids": [2]}, knows_no_stops=True)
    assert (chunk.message["content"], chunk.finish, len(chunk.entries)) == ("Yes", "stop", 1)

"""A server's message against its entries: the same, mended where it was cut short, or an error."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from logparity_contract.entries import Chunk, Entry
from logparity_contract.errors import UpstreamFault
from logparity_contract.vocabulary import Vocabulary, sentencepiece_bytes
from logparity_proxy.reading.accounting import Accountant
from logparity_proxy.reading.transcript import Transcript

PIECES = [b"<end>", b"Yes", b" it", b" is", b".", b"\xf0\x9f", b"<think>", b"</think>", b"<call>", b'{"a', b"\n"]
PIECES += [b"\xc3", b"\xa9", b"\xf0"]
VOCABULARY = Vocabulary(PIECES, [0])
TOOLS = {"tools": [{}]}


def entries(*pieces):
    return [Entry(PIECES.index(piece)) for piece in pieces]


def follow(chunks, fields=None, vocabulary=VOCABULARY, **options):
    transcript = Transcript(vocabulary, fields or {}, every_token=False, **options)
    accountant = Accountant(vocabulary, fields or {})
    for sent in chunks:
        chunk = transcript.advance(sent)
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
        ([b"<think>", b"Yes", b"</think>", b".", b"</think>", b"Yes"], {"reasoning": "Yes", "content": ".Yes"}),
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
    spoiled = decoders.ByteFallback().decode(["<0xC3>", "<0xA9>", "<0xF0>", " it"])
    assert spoiled == "\ufffd\ufffd\ufffd it"
    assert whole([b"\xc3", b"\xa9", b"\xf0", b" it"], {"content": spoiled}).message == {"content": "é\ufffd it"}


def test_half_a_call_is_added():
    chunk = whole([b"<think>", b"Yes", b"</think>", b"<call>", b'{"a'], {"reasoning": "Yes", "content": None}, TOOLS)
    assert chunk.message == {"reasoning": "Yes", "content": '<call>{"a'}


@pytest.mark.parametrize(
    ("thought", "message", "mended"),
    [
        ([b" it"], {"reasoning": " it", "content": ""}, {"reasoning": "Yes it", "content": ""}),
        ([], {"content": ""}, {"reasoning_content": "Yes", "content": ""}),
        ([b" it"], {"reasoning": " it", "content": "Yes"}, {"reasoning": " it", "content": "Yes"}),
    ],
)
def test_words_before_a_thought_are_not_lost(thought, message, mended):
    assert whole([b"Yes", b"<think>", *thought], message).message == mended


def test_the_rest_of_a_call_is_added_where_the_server_leaked_its_start():
    assert whole([b"<call>", b'{"a'], {"content": "<ca"}, TOOLS).message == {"content": '<call>{"a'}


def test_the_start_of_a_call_is_added_where_the_parser_gave_up_on_it():
    chunks = [
        Chunk(entries(b"<call>", b'{"a', b" is", b" it"), message={}),
        Chunk(entries(b" is"), message={"content": " is"}),
        Chunk(entries(b"."), message={"content": "."}, finish="length"),
    ]
    assert "".join(chunk.message.get("content", "") for chunk in follow(chunks, TOOLS)) == '<call>{"a is it is.'


@pytest.mark.parametrize(("piece", "content"), [(b" is", " is"), (b"\xf0", "\ufffd")])
def test_a_call_that_was_parsed_stays_out_of_the_words_after_it(piece, content):
    message = {"content": f"Yes{content}", "tool_calls": [{"id": "1"}]}
    assert whole([b"<call>", b'{"a', b"Yes", piece], dict(message), TOOLS).message == message


@pytest.mark.parametrize(("pieces", "written"), [([], "<e"), ([b"Yes"], "Yes<e")])
def test_a_stop_string_inside_the_end_tokens_spelling_leaves_nothing_of_it(pieces, written):
    last = Chunk(entries(*pieces, b"<end>"), message={"content": written}, finish="stop", end_token=True)
    (chunk,) = follow([last], TOOLS | {"stop": ["nd"]})
    assert chunk.message == {"content": b"".join(pieces).decode()}


def test_a_delta_waits_for_its_entries():
    early = Chunk(entries(b"Yes"), message={"content": "Yes it"})
    late = Chunk(entries(b" it"), message={}, finish="length")
    assert [chunk.message for chunk in follow([early, late])] == [{"content": ""}, {"content": "Yes it"}]


def test_a_space_waits_for_its_entry_too():
    chunks = [
        Chunk(entries(b"Yes"), message={"content": "Yes"}),
        Chunk([], message={"content": "\n"}),
        Chunk(entries(b"\n", b"\xf0"), message={"content": "\ufffd"}, finish="length"),
    ]
    assert "".join(chunk.message["content"] for chunk in follow(chunks)) == "Yes\n\ufffd"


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


@pytest.mark.parametrize("written", ["<end>", "[PAD20]"])
def test_what_a_server_writes_for_padding_is_taken_out(written):
    last = Chunk([Entry(1), Entry(20), Entry(2)], message={"content": f"Yes{written} it"}, finish="length")
    (chunk,) = follow([last], vocabulary=VOCABULARY.resized(32))
    assert chunk.message == {"content": "Yes it"}


def test_a_stop_waits_for_min_tokens_and_cuts_the_servers_message():
    fields = {"stop": [" i"], "min_tokens": 2}
    chunk = whole([b"Yes", b" it", b" is", b"."], {"content": "Yes it is."}, fields, knows_no_stops=True)
    assert (chunk.message["content"], chunk.finish, len(chunk.entries)) == ("Yes it", "stop", 2)


def test_a_stop_that_came_before_min_tokens_does_not_cut_what_is_added():
    fields = TOOLS | {"stop": ["."], "min_tokens": 3}
    chunk = whole([b"<call>", b".", b'{"a'], {"content": None}, fields, knows_no_stops=True)
    assert chunk.message == {"content": '<call>.{"a'}


def test_a_stop_that_a_bad_byte_hid_from_the_server_still_ends_the_reply():
    pieces = [b"Yes", b"\xf0", b"\xc3", b"\xa9", b" it"]
    chunk = whole(pieces, {"content": "Yes\ufffd\ufffd\ufffd it"}, {"stop": ["é"]}, may_miss_stops=True)
    assert (chunk.message, chunk.finish) == ({"content": "Yes\ufffd"}, "stop")


def test_a_mark_that_the_server_left_in_the_content_stays_there_when_a_stop_cuts_it():
    pieces, fields = [b"Yes", b"<think>", b" it", b" is", b"."], {"stop": [" is"]}
    chunk = whole(pieces, {"content": "Yes<think> it is."}, fields, knows_no_stops=True)
    assert chunk.message == {"content": "Yes<think> it"}


def test_a_stop_token_ends_the_message_and_has_no_entry():
    chunk = whole([b"Yes", b" it", b" is"], {"content": "Yes it is"}, {"stop_token_ids": [2]}, knows_no_stops=True)
    assert (chunk.message["content"], chunk.finish, len(chunk.entries)) == ("Yes", "stop", 1)


NAMES = ["▁Yes", "▁it", "no", ".", "▁", "<0xC3>", "<0xA9>", "<0xF0>", "<0x0A>"]
WITH_FALLBACKS = Vocabulary(list(map(sentencepiece_bytes, NAMES)), [])
TOKENIZER = Tokenizer(models.BPE({name: token for token, name in enumerate(NAMES)}, []))
TOKENIZER.decoder = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)


def texts_as_vllm_decodes(ids):
    """The text after each token. Where a bad byte spoils what was sent, vLLM starts anew and loses what it held."""
    stream, text = decoders.DecodeStream(), ""
    for token in ids:
        try:
            text += stream.step(TOKENIZER, token) or ""
        except Exception:  # the library has no narrower one
            stream = decoders.DecodeStream()
            text += stream.step(TOKENIZER, token) or ""
        yield text


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from([*([name] for name in NAMES), ["<0xC3>", "<0xA9>"]]), max_size=10),
    st.integers(0, 5),
    st.sampled_from([1, 2, 3, 100]),
)
@example([["<0xC3>", "<0xA9>"], ["<0xF0>"], ["▁it"], ["▁Yes"]], 0, 100)
def test_broken_characters_are_mended_however_the_deltas_are_cut(groups, held_back, tokens_per_chunk):
    ids = [NAMES.index(name) for group in [["no"], *groups] for name in group]
    texts, chunks, sent = list(texts_as_vllm_decodes(ids)), [], 0
    for start in range(0, len(ids), tokens_per_chunk):
        part = ids[start : start + tokens_per_chunk]
        text, is_last = texts[start + len(part) - 1], start + len(part) == len(ids)
        delta = text[sent : len(text) if is_last else max(0, len(text) - held_back)]
        chunks.append(Chunk(list(map(Entry, part)), message={"content": delta}, finish="length" if is_last else None))
        sent += len(delta)
    content = "".join(chunk.message["content"] for chunk in follow(chunks, vocabulary=WITH_FALLBACKS))
    assert content == WITH_FALLBACKS.join(ids).decode(errors="replace")

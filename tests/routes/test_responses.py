"""The same tokens as a chat and as a response, cut anywhere: the entries are the same, and travel with their text."""

from types import SimpleNamespace

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logparity_contract.entries import merge
from logparity_contract.errors import InvalidRequest
from logparity_contract.profile import Blanks
from logparity_proxy.routes.completions.rendering import ChatRenderer
from logparity_proxy.routes.responses.rendering import ResponseRenderer
from logparity_proxy.routes.responses.request import ResponsesRequest
from logparity_proxy.web import pieces
from tests.reading.test_comparison import CHANNELS, FINAL, QWEN, SAMPLES, TOOLS
from tests.support.responses import LOGPROBS, entries_in, response_of, said_in
from tests.support.scripted import END, VOCABULARY, follow, spelled, streamed, tokens_of, whole

PIECES = [b"a", b"b", b" a", b"ab.", b" ", b"\n", "é".encode(), b"\xf0\x9f", b"\xa6\x99", b"\x99 \xf0\x9f\xa6", b"t"]

tokens = st.lists(st.sampled_from(tokens_of(*PIECES, "<pad>")), min_size=1, max_size=12)
cuts = st.sets(st.integers(1, 26))


def generated(ids, cut_at, template=None, **fields):
    ends = [*sorted(at for at in cut_at if at < len(ids)), len(ids)]
    return follow(streamed([ids[a:b] for a, b in zip([0, *ends], ends, strict=False)]), template, **fields).chunks


def as_sent(document):
    return orjson.loads(pieces.write(document))


def as_response(chunks, *, stream):
    asked = {"input": "Hi", "top_logprobs": 1, "stream": stream}
    request = ResponsesRequest.from_json(asked)
    renderer = ResponseRenderer(request, request.as_chat(), VOCABULARY, "m")
    for chunk in chunks:
        renderer.advance(chunk)
    renderer.finish(chunk, {})
    text = "".join(f"event: {e['type']}\ndata: {pieces.write(e).decode()}\n\n" for e in renderer.take_events())
    return response_of(asked, SimpleNamespace(status_code=200, text=text, json=lambda: as_sent(renderer.response())))


def as_chat(chunks):
    request = ResponsesRequest.from_json({"input": "Hi", "top_logprobs": 1}).as_chat()
    return as_sent(ChatRenderer(0, request, VOCABULARY, Blanks()).whole(merge(list(chunks))))


@settings(max_examples=500)
@given(tokens, cuts, st.sampled_from([(), ("ab. z",), ("b. a", "é\n")]))
def test_each_chunks_entries_spell_its_text(ids, cut_at, stops):
    whole, chunks = merge(generated(ids, (), stop=list(stops))), generated(ids, cut_at, stop=list(stops), stream=True)
    assert (merge(chunks).text, merge(chunks).entries) == (whole.text, whole.entries)
    assert [chunk.finish for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish]
    for chunk in chunks:
        is_cut = chunk is chunks[-1] and whole.finish == "stop"
        assert spelled(chunk.entries) == chunk.text or (is_cut and spelled(chunk.entries).startswith(chunk.text))


@settings(max_examples=150)
@given(tokens, cuts, st.booleans())
def test_a_response_has_chats_entries(ids, cut_at, stream):
    chat, response = as_chat(generated(ids, ())), as_response(generated(ids, cut_at, stream=True), stream=stream)
    assert entries_in(response) == chat["logprobs"]["content"]
    assert said_in(response) == ("", chat["message"]["content"], [])


@settings(max_examples=300)
@given(tokens, tokens, cuts, st.booleans())
def test_a_thought_and_an_answer_each_have_their_own_entries(thought, answer, cut_at, stream):
    ids = tokens_of("<think>", *thought, "</think>", *answer)
    response = as_response(generated(ids, cut_at, QWEN, stream=True), stream=stream)
    texts = [spelled(whole(own)[0].entries) for own in (thought, answer)]
    assert said_in(response)[:2] == (texts[0].strip(), texts[1].lstrip())
    for part in (item["content"][0] for item in response["output"]):
        own = b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode(errors="replace")
        assert own.strip() == part["text"].strip()
    chats = iter(as_chat(generated(ids, ()))["logprobs"]["content"])
    assert all(entry in chats for entry in entries_in(response))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("answer", ["a", "s", "in", "Yes indeed"])
def test_an_answers_first_entry_is_its_first_token_and_no_headers(answer, stream):
    chunks = whole(tokens_of(FINAL + answer, END), {"reasoning": "Hm, so.", "content": answer})
    response = as_response(follow(chunks, CHANNELS, in_slices=True).chunks, stream=stream)
    listed = ["".join(entry["token"] for entry in item["content"][0]["logprobs"]) for item in response["output"]]
    assert listed == ["Hm, so.", answer]


def test_a_call_has_its_own_entries_and_none_of_the_thoughts():
    sample = SAMPLES["addressed"]
    reply = sample.follow(whole(tokens_of(sample.text, END), sample.message()), in_slices=True)
    call = as_response(reply.chunks, stream=False)["output"][-1]
    assert "".join(entry["token"] for entry in call["logprobs"]) == sample.calls


def test_a_response_in_an_unknown_format_has_every_entry():
    text = "<muse>a</muse>b"
    reply = follow(whole(tokens_of(text, END), {"reasoning": "a", "content": "b"}), tools=TOOLS, in_slices=True)
    assert "".join(entry["token"] for entry in entries_in(as_response(reply.chunks, stream=False))) == text


def test_a_conversation_becomes_the_messages_that_chat_would_have():
    call = {"name": "f", "arguments": "{}"}
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": "u"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": name, **call} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ]
    asked = {"input": items, "instructions": "First.", "max_output_tokens": 3, "reasoning": {"effort": "low"}}
    asked |= {
        "tools": [{"type": "function", "name": "f", "strict": None}],
        "tool_choice": {"type": "function", "name": "f"},
    }
    function = {"type": "function", "function": {"name": "f"}}
    calls = [{"id": name, "type": "function", "function": call} for name in "ab"]
    assert ResponsesRequest.from_json(asked | LOGPROBS | {"seed": 1, "store": False}).as_chat().job_fields() == {
        "messages": [
            {"role": "system", "content": "First."},
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "u"}}],
            },
            {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "1"},
        ],
        **{"max_tokens": 3, "reasoning_effort": "low", "seed": 1, "tools": [function], "tool_choice": function},
    }


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        *(({name: "x"}, name) for name in ("previous_response_id", "conversation", "prompt")),
        *(({name: True}, name) for name in ("store", "background")),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0]"),
        ({"input": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "x"}]}]}, "input[0]"),
        ({"store": False}, None),
    ],
)
def test_what_needs_a_store_is_named(fields, named):
    assert ResponsesRequest.from_json({"input": "Hi"} | fields).needs_server == named


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "judge", "content": "a"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0].text"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_field_is_named(fields, param):
    with pytest.raises(InvalidRequest) as raised:
        ResponsesRequest.from_json({"input": "Hi"} | fields).as_chat()
    assert raised.value.param == param

"""Streamed against unstreamed rendering, and both against a plain model of the contract."""

import orjson
from hypothesis import given, settings
from hypothesis import strategies as st

from logparity_contract.entries import Alternatives, Chunk, Entry, measured, merge
from logparity_contract.profile import Blanks
from logparity_contract.prompt import Prompt
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.reading.transcript import Transcript
from logparity_proxy.routes.completions.chat_entries import Form, openings_for, write_entries
from logparity_proxy.routes.completions.rendering import ChatRenderer, CompletionRenderer
from tests.support.wire import fold

PIECES = [b"<end>", b"<pad>", b"a", b"b", b"ab", b" a", b"ba b", b"\xf0\x9f", b"\xa6", b"\x99", b"\x99a", b"a"]
VOCABULARY = Vocabulary(PIECES, [0, 1])
PROMPT = Prompt.from_ids([2, 7, 8, 9], VOCABULARY)


def entry(token):
    return measured(token, -1.0 - token, [(2, -3.0), (3, -4.0)], 2)


@st.composite
def scenes(draw):
    tokens = draw(st.lists(st.integers(1, len(PIECES) - 1), min_size=1, max_size=10)) + draw(st.sampled_from([[], [0]]))
    fields = {
        "stop": draw(st.lists(st.sampled_from(["ab", "b a", "aab", "🦙", "a🦙"]), max_size=2)),
        "return_token_ids": draw(st.booleans()),
    }
    if draw(st.booleans()):
        request = ChatRequest.from_json(fields | {"messages": [{"role": "user", "content": ""}], "logprobs": True})
    else:
        request = CompletionRequest.from_json(fields | {"prompt": "x", "logprobs": 2, "echo": draw(st.booleans())})
    return request, tokens, sorted(draw(st.lists(st.integers(0, len(tokens) - 1), max_size=10)))


def transcribed(request, tokens, cuts):
    chunks = [Chunk(list(map(entry, tokens[a:b]))) for a, b in zip([0, *cuts], [*cuts, len(tokens)], strict=True)]
    chunks[0].prompt_entries = [Entry(PROMPT.ids[0]), *map(entry, PROMPT.ids[1:])]
    chunks[-1].end_token = tokens[-1] == 0
    chunks[-1].finish = "stop" if tokens[-1] == 0 else "length"
    every_token = isinstance(request, CompletionRequest) or request.return_token_ids
    transcript = Transcript(VOCABULARY, request.job_fields(), every_token=every_token)
    for chunk in map(transcript.advance, chunks):
        yield chunk
        if chunk.finish:
            return


def renderer(request):
    chat = isinstance(request, ChatRequest)
    return (
        ChatRenderer(0, request, VOCABULARY, Blanks())
        if chat
        else CompletionRenderer(0, request, VOCABULARY, PROMPT, PROMPT.offsets(VOCABULARY))
    )


def as_sent(choice):
    return orjson.loads(orjson.dumps(choice))


def essence(choice):
    logprobs = choice["logprobs"] or {}
    text = choice["text"] if "text" in choice else choice["message"]["content"]
    return text, choice["finish_reason"], choice.get("token_ids"), {name: v for name, v in logprobs.items() if v}


@settings(max_examples=500)
@given(scenes())
def test_a_stream_cut_anywhere_joins_to_the_whole_reply(scene):
    request, tokens, cuts = scene
    whole = as_sent(renderer(request).whole(merge(list(transcribed(request, tokens, [])))))
    streaming = renderer(request)
    chunks = [streaming.opening(Chunk()), *filter(None, map(streaming.streamed, transcribed(request, tokens, cuts)))]
    assert essence(fold([{"choices": [as_sent(chunk)]} for chunk in chunks])["choices"][0]) == essence(whole)


@settings(max_examples=500)
@given(scenes())
def test_the_text_ends_at_the_first_stop_string_to_be_completed(scene):
    request, tokens, cuts = scene
    text, count = b"", 0
    for token in tokens:
        text, count = text + (PIECES[token] if token > 1 else b""), count + 1
        if starts := [text.index(stop.encode()) for stop in request.stop if stop.encode() in text]:
            text = text[: min(starts)]
            break
    chunk = merge(list(transcribed(request, tokens, cuts)))
    assert chunk.text == text.decode(errors="replace")
    if isinstance(request, CompletionRequest):
        assert [entry.id for entry in chunk.entries] == tokens[:count]


def test_of_two_tokens_spelled_alike_the_higher_value_stands():
    request = CompletionRequest.from_json({"prompt": "x", "logprobs": 2})
    choice = renderer(request).whole(Chunk([measured(11, -5.0, [(2, -1.0), (8, -2.0)], 2)], finish="length"))
    assert choice["logprobs"]["top_logprobs"] == [{"a": -1.0, "bytes:\\xa6": -2.0}]
    assert choice["logprobs"]["token_logprobs"] == [-5.0]


def test_a_token_inside_a_character_has_that_characters_offset():
    assert PROMPT.offsets(VOCABULARY) == [0, 1, 1, 1]


def test_a_tokens_text_stays_text_in_its_json_fragment():
    pieces = [b"%b", b'"\\%', b"\n\x00,", b"\xff"]
    vocabulary = Vocabulary(pieces, ())
    entries = [Entry(token, -1e-7, Alternatives.of([(o, -o - 0.5) for o in range(token)])) for token in range(4)]
    listed = [{"token": vocabulary.spell(token), "bytes": list(piece)} for token, piece in enumerate(pieces)]
    assert as_sent(write_entries(entries, openings_for(vocabulary, Form.CHAT, by_id=False))) == [
        listed[token] | {"logprob": -1e-7, "top_logprobs": [listed[o] | {"logprob": -o - 0.5} for o in range(token)]}
        for token in range(4)
    ]

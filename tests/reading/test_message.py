"""The message that the proxy writes on the token route, however the tokens are cut into chunks."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.reading.test_comparison import CHANNELS, FINAL, QWEN, SAMPLES, TAGGED, TOOLS
from tests.support.scripted import END, follow, streamed, tokens_of, whole

KEEPS_SOME_SPACE = {"before_thought": "\n?", "trims_thought": False}
PARTS = ["<think>", "</think>", "<tool_call>", TAGGED, "<", "</thi", "\n", " ", "a", "<pad>", b"\xf0\x9f", b"\xa6\x99"]


def said(reply):
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.calls]
    return reply.field("reasoning_content"), reply.field("content"), calls


@pytest.mark.parametrize(
    "name",
    [name for name in SAMPLES if not any(word in name for word in ("pars", "left in", "fence", "forced", "as co"))],
)
def test_each_format_is_read(name):
    sample = SAMPLES[name]
    reply = sample.follow(whole(tokens_of(sample.text, END)), style={"trims_before_calls": True})
    calls = [("pay", {"to": "Ann", "n": 12})] * sample.calls.count("Ann")
    assert (said(reply), reply.is_flagged) == ((sample.reasoning, sample.content, calls), False)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>\n a \n</think>\n\nb ", {}, ("a", "b ")),
        ("<think>\n a \n</think>\n\nb ", {"style": KEEPS_SOME_SPACE}, (" a \n", "b ")),
        ("\n a</think>", {"style": KEEPS_SOME_SPACE, "prompt": "<think>\n"}, ("\n a", "")),
        ("a</think>", {"style": {"before_thought": ""}, "prompt": "<think>\n"}, ("\na", "")),
        ("<think>\na </thi", {}, ("a </thi", "")),
        (" b <think>a", {}, ("", " b <think>a")),
        (" b", {"style": {"drops_leading_space": True}}, ("", "b")),
        ("<think>b", {"prompt": "<think>\n\n</think>\n\n"}, ("", "<think>b")),
        ("a</think>b", {"prompt": "user: Is <think> a tag?\nassistant:"}, ("", "a</think>b")),
        (f"<think>a{TAGGED}</think>b<tool", {"tools": TOOLS}, (f"a{TAGGED}", "b<tool")),
        (f"b{TAGGED}", {}, ("", f"b{TAGGED}")),
        ("<think>", {"style": {"shows_lone_delimiters": True}}, ("", "<think>")),
    ],
)
def test_white_space_and_stray_delimiters(text, options, expected):
    reply = follow(whole(tokens_of(text)), QWEN, **options)
    assert (said(reply)[:2], reply.is_flagged) == (expected, False)


def test_a_header_that_is_cut_is_no_text():
    tokens = tokens_of(FINAL)
    for count in (1, 2, *range(len(tokens) - 5, len(tokens))):
        reply = follow(whole(tokens[:count]), CHANNELS)
        assert (said(reply), len(reply.entries)) == (("Hm, so." * (count > 2), "", []), count)


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(PARTS), min_size=1, max_size=10), st.sampled_from([{}, KEEPS_SOME_SPACE]), st.booleans()
)
def test_a_stream_reads_as_the_whole_does_and_is_never_flagged(parts, style, has_ended):
    tokens = tokens_of(*parts, *[END] * has_ended)
    one = follow(whole(tokens), QWEN, style=style, tools=TOOLS)
    other = follow(streamed([[token] for token in tokens]), QWEN, style=style, tools=TOOLS, stream=True)
    assert (said(one), one.entries) == (said(other), other.entries)
    # After an empty thought, such an answer reads like that of a server without a parser.
    assume(not one.field("content").startswith("<think>"))
    assert (one.is_flagged, other.is_flagged) == (False, False)


def test_a_thought_is_not_held_back():
    reply = follow(streamed([[token] for token in tokens_of("<think>\nFirst, then", END)]), QWEN, stream=True)
    assert [chunk.text for chunk in reply.chunks if chunk.text] == ["First", ",", " then"]

"""Reading reasoning and calls out of a reply's text, however that is cut into chunks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logparity_contract.markup import ANY_SPACE, Markup, MessageReader, ReasoningBlock

BLOCK = ReasoningBlock(
    opening="<think>", closing="</think>", field="thought", after_opening="\n?", after_closing=ANY_SPACE, trims_end=True
)
MARKUP = Markup(reasoning=BLOCK, call="<call>")
PARTS = ["<think>", "</think>", "<call>", "<", "</thi", "\n", " ", "a", "b"]


def read(chunks, **options):
    reader = MessageReader(MARKUP, **options)
    deltas = [*map(reader.feed, chunks), reader.feed("", final=True)]
    return *("".join(delta.get(name, "") for delta in deltas) for name in ("thought", "content")), reader.call_text


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>\n a \n</think>\n\nb ", {}, (" a", "b ", "")),
        ("<think>\na </thi", {}, ("a </thi", "", "")),
        ("b <think>a", {}, ("", "b <think>a", "")),
        ("a</think>b", {"prompt": "assistant\n<think>\n"}, ("a", "b", "")),
        ("<think>b", {"prompt": "<think>\n\n</think>\n\n"}, ("", "<think>b", "")),
        (" a</think>b", {"prompt": "<think>so", "continues": True}, (" a", "b", "")),
        ("<think>a</think>b<call>{}", {"reads_calls": True}, ("a", "b", "<call>{}")),
        ("<think>a<call></think>b<ca", {"reads_calls": True}, ("a<call>", "b<ca", "")),
        ("b<call>{}", {}, ("", "b<call>{}", "")),
    ],
)
def test_the_parts_of_a_text(text, options, expected):
    assert read([text], **options) == expected


@given(st.lists(st.sampled_from(PARTS), max_size=10).map("".join))
def test_a_stream_reads_as_the_whole_does(text):
    assert read(text, reads_calls=True) == read([text], reads_calls=True)


def test_a_thought_is_not_held_back():
    assert MessageReader(MARKUP).feed("<think>\nFirst, </") == {"thought": "First,"}

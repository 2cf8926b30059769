"""Whether a reply's last token ended it, or was generated as any other."""

from types import SimpleNamespace

import pytest

from logparity_adapters.generic.driver import GenericDriver
from logparity_contract.backend import Job
from logparity_contract.vocabulary import Vocabulary

VOCABULARY = Vocabulary([b"<end>", b"a", b"b"], [0])


def is_ended(last, finish, fields):
    tokenizer = SimpleNamespace(vocabulary=VOCABULARY)
    facts = dict.fromkeys(("takes_ids", "takes_extensions", "renders_like_us", "continues"), True)
    driver = GenericDriver(upstream=None, tokenizer=tokenizer, end_tokens=frozenset({0}), **facts)
    content = [
        {"token": name, "bytes": list(name.encode()), "logprob": -1.0, "top_logprobs": []} for name in ("a", last)
    ]
    choice = {
        "message": {"content": None, "tool_calls": [{}]},
        "logprobs": {"content": content},
        "finish_reason": finish,
    }
    return driver._read_choice(choice, Job(fields=fields, alternatives=0)).end_token


@pytest.mark.parametrize(
    ("last", "finish", "fields", "expected"),
    [
        ("<end>", "stop", {}, True),
        ("<end>", "length", {"max_tokens": 2}, True),
        ("b", "tool_calls", {"max_tokens": 2}, False),
        ("b", "stop", {"stop_token_ids": [2], "ignore_eos": True}, True),
        ("<end>", "tool_calls", {"ignore_eos": True, "max_tokens": 9}, True),  # a grammar ended it
        ("<end>", "tool_calls", {"ignore_eos": True, "max_tokens": 2}, False),
        ("<end>", "length", {"ignore_eos": True}, False),
    ],
)
def test_an_end_token_ends_a_reply_unless_it_is_ignored_and_the_limit_is_met(last, finish, fields, expected):
    assert is_ended(last, finish, fields) is expected

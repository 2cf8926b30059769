"""The typed decoder must give what the plain parser gives, whatever reply came before."""

import msgspec
import orjson
import pytest

from logparity_adapters.vllm.chat_parser import ChatLogprobs, ChatParser
from logparity_contract.errors import ApiError
from tests.support.replaying import BY_ID, LONG_REQUEST, reply_to


def reply():
    return orjson.loads(reply_to(LONG_REQUEST | BY_ID | {"max_tokens": 3}))


def with_choice(**fields):
    return reply() | {"choices": [reply()["choices"][0] | fields]}


def parser_after(document):
    parser = ChatParser()
    parser.parse(orjson.dumps(document))
    return parser


def typed(document):
    choices = [
        choice | {"logprobs": msgspec.convert(choice["logprobs"], ChatLogprobs | None)}
        for choice in document["choices"]
    ]
    return document | {"choices": choices}


@pytest.mark.parametrize(
    "document",
    [
        reply(),
        reply() | {"a new-field": {"nested": [1, 2.5, None]}},
        {name: value for name, value in reply().items() if name != "usage"},
        with_choice(routed_experts=[[1, 2]]),
        with_choice(logprobs=None),
    ],
)
def test_no_field_is_lost_or_made_up_and_a_repeated_shape_is_decoded_typed(document):
    parser = parser_after(reply())
    assert typed(parser.parse(orjson.dumps(document))) == typed(document)
    assert parser.parse(orjson.dumps(document)) == typed(document)


def test_an_integer_beyond_64_bits_can_be_written_again():
    data = orjson.dumps(reply() | {"big": 0}).replace(b'"big":0', b'"big":1' + b"0" * 30)
    assert orjson.dumps(parser_after(reply() | {"big": 0}).parse(data)["big"]) == orjson.dumps(1e30)


def test_an_error_stated_in_a_known_field_is_raised():
    with pytest.raises(ApiError, match="out of memory"):
        parser_after(reply() | {"error": None}).parse(orjson.dumps(reply() | {"error": "out of memory"}))


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[" * 5000])
def test_a_damaged_reply_is_the_upstreams_fault(damage):
    data = orjson.dumps(reply()).replace(b'"bytes":[', b'"bytes":' + damage, 1)
    with pytest.raises(ApiError, match="not JSON"):
        parser_after(reply()).parse(data)

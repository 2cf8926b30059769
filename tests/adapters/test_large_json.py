"""JSON is the same whether it is parsed row by row or whole, and whether it is written in pieces or whole."""

import asyncio
import json

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logparity_adapters.client import large
from logparity_contract.caller import Caller
from logparity_contract.errors import ApiError, UpstreamFault
from logparity_proxy.web import bodies, pieces

_TEXTS = st.sampled_from(["", "]", "}},{", '"', "\\", '"top_logprobs":[', "\0", "\U0001f999"])
_KEYS = _TEXTS | st.sampled_from(["prompt_logprobs", "top_logprobs", "logprobs", "content"])
_VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | _TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner),
    max_leaves=20,
)


def parsed(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large, "LARGE", 0)
        patch.setattr(large, "_LONG", 0)
        return asyncio.run(large.parse_any_size(data, Caller()))


@given(st.lists(_VALUES), _VALUES, st.sampled_from([None, 1]))
def test_rows_read_as_their_list(rows, other, indent):
    document = {"choices": [{"prompt_logprobs": rows, "other": other}]}
    assert orjson.loads(orjson.dumps(parsed(json.dumps(document, indent=indent).encode()), list)) == document


def test_a_long_array_is_left_unparsed():
    rows = parsed(b'{"prompt_logprobs": [null, {"1": {"logprob": -1}}, {"2": {}}]}')["prompt_logprobs"]
    assert (type(rows), len(rows), rows[-1], list(rows[:2])) == (
        large.Rows,
        3,
        {"2": {}},
        [None, {"1": {"logprob": -1}}],
    )


@pytest.mark.parametrize(("count", "kind"), [(100_000, list), (300_000, large.Rows)])
def test_only_a_very_long_reply_pays_for_being_divided(count, kind):
    data = orjson.dumps({"prompt_logprobs": [{"1": -1}] * count})
    rows = asyncio.run(large.read_any_size(data, Caller(), lambda reply: reply["prompt_logprobs"]))
    assert (type(rows), len(rows), rows[-1]) == (kind, count, {"1": -1})


def test_a_reply_that_is_cut_among_its_rows_is_an_error():
    with pytest.raises(UpstreamFault):
        parsed(b'{"prompt_logprobs": [null, {"1": {"logprob": -1}}, {"2"')


@given(st.lists(st.lists(_VALUES, max_size=4), max_size=5), st.integers(1, 3))
def test_pieces_join_to_the_document(rows, step):
    nested = pieces.array_of(rows, lambda run: [pieces.array_of(row, list, step) for row in run], step)
    written = pieces.write({"rows": nested, "text": "\0"})
    assert (written if isinstance(written, bytes) else b"".join(written)) == orjson.dumps({"rows": rows, "text": "\0"})


@given(st.dictionaries(_KEYS, _VALUES | st.lists(st.lists(st.integers(0, 99)))), st.sampled_from([None, 1]), st.data())
def test_a_body_in_parts_is_the_same_body_or_the_same_error(document, indent, data):
    body = b" " + json.dumps(document, indent=indent).encode()
    cut = data.draw(st.integers(0, len(body)))

    def outcomes():
        for given_body in (body, body[:cut] + body[cut + 1 :]):
            try:
                yield bodies.parse_body(given_body)
            except ApiError as error:
                yield error.code

    whole = list(outcomes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_PART", 2)
        assert list(outcomes()) == whole

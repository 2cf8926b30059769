"""Tests of thinking first (S9) and of a schema's fields (C8), for the zoo's and the families' benches."""

import json
import math
import re
from dataclasses import dataclass

import pytest

from tests.support.decisions import askings, probabilities_of
from tests.support.wire import CHAT, reply_of

SNOW = [{"role": "user", "content": "Is snow cold?"}]
_LISTED = 20
_LOST_HEADER = b" json"  # vLLM's grammar allows it after `final`, and its parser then drops the answer
_ONLY_ENTRIES = {"field_probabilities": False, "stream": False}


@dataclass(frozen=True)
class Spelling:
    """Of a thought, as the model's template has it."""

    opening: str
    closing: str
    space: str = ""  # before the closing
    then: str = ""  # up to the answer


def _shares(logprobs):
    weights = [math.exp(value - max(logprobs)) for value in logprobs]
    return [weight / sum(weights) for weight in weights]


def _split(oracle, text):
    return oracle.tokenizer.encode(text, add_special_tokens=False)


def _text(oracle, ids):
    return b"".join(oracle.pieces[token] for token in ids).decode(errors="replace")


def _logprob(oracle, context, tokens):
    rows = oracle.logprobs([*context, *tokens])[len(context) - 1 : -1]
    return sum(float(row[token]) for row, token in zip(rows, tokens, strict=True))


def _opened(bench, spelling, request):
    prompt = bench.proxy.post("/tokenize", json=request).raise_for_status().json()["tokens"]
    is_open = _text(bench.oracle, prompt).rstrip().endswith(spelling.opening)
    return prompt if is_open else prompt + _split(bench.oracle, spelling.opening)


def after_thought(oracle, spelling, prompt, thought, options, begun=""):
    """The options' logprobs."""
    ids, closing = prompt + thought["token_ids"], ""
    if thought["cut"]:
        closing = ("" if _text(oracle, ids)[-1].isspace() else spelling.space) + spelling.closing
    context = ids + _split(oracle, closing + spelling.then + begun)
    return [_logprob(oracle, context, _split(oracle, option)) for option in options]


def _greedy(oracle, spelling, prompt, most):
    ids = []
    while len(ids) < most and not _text(oracle, ids).endswith(spelling.closing):
        if (token := int(oracle.logits(prompt + ids)[-1].argmax())) in oracle.end_tokens:
            break
        ids.append(token)
    return {"token_ids": ids, "cut": not _text(oracle, ids).endswith(spelling.closing)}


THOUGHTS = {
    "whole": {"think": {"max_tokens": 60}},
    "cut": {"think": {"max_tokens": 2}},
    "several": {"think": {"max_tokens": 40, "temperature": 1.3, "samples": 3, "seed": 1}},
    "with an effort": {"think": {"max_tokens": 60}, "reasoning_effort": "high"},
}


def check_thinking(bench, spelling, name, switches):
    """`switches` are the template's variables that turn thinking on."""
    asked, oracle, options = THOUGHTS[name], bench.oracle, ["Yes", "No"]
    response = bench.proxy.post("/v1/choices", json={"messages": SNOW, "options": options} | asked)
    assert response.status_code == 200, response.text
    reply, think = response.json(), asked["think"]
    effort = {"reasoning_effort": asked["reasoning_effort"]} if "reasoning_effort" in asked else switches
    prompt, thoughts = _opened(bench, spelling, {"messages": SNOW} | effort), reply["thoughts"]
    assert (len(thoughts), reply["usage"]["prompt_tokens"]) == (think.get("samples", 1), len(prompt))
    if "temperature" not in think:
        assert thoughts[0].items() >= _greedy(oracle, spelling, prompt, think["max_tokens"]).items()
        assert reply["reasoning_cut"] == (name == "cut")
    assert reply["reasoning"] == _text(oracle, thoughts[0]["token_ids"]).removesuffix(spelling.closing).strip()
    truth = [after_thought(oracle, spelling, prompt, thought, options) for thought in thoughts]
    given = [chance for thought in thoughts for chance in thought["probabilities"]]
    true = [chance for row in truth for chance in _shares(row)]
    assert given == pytest.approx(true, abs=1e-3)
    for index, option in enumerate(reply["options"]):
        mean = sum(math.exp(row[index]) for row in truth) / len(truth)
        assert option["logprob"] == pytest.approx(math.log(mean), abs=bench.setup.tolerance)
        assert option["probability"] == pytest.approx(sum(true[index::2]) / len(truth), abs=1e-3)
    print(f"\nthink, {name}: largest difference {max(map(abs, map(float.__sub__, given, true))):.1e}")


def check_deciding_after_a_thought(bench, spelling, switches):
    question = {"type": "choice", "instructions": "Is snow cold?", "choices": [{"value": "Yes"}, {"value": "No"}]}
    response = bench.proxy.post(
        "/v1/decisions", json={"input": "Hi", "questions": [question], "think": {"max_tokens": 6}}
    )
    assert response.status_code == 200, response.text
    rows = []
    for content, markers, order in askings("Hi", question):
        prompt = _opened(bench, spelling, {"messages": [{"role": "user", "content": content}]} | switches)
        values = after_thought(bench.oracle, spelling, prompt, _greedy(bench.oracle, spelling, prompt, 6), markers)
        rows.append([values[order.index(index)] for index in range(2)])
    (answer,) = response.json()["answers"]
    assert probabilities_of(answer) == pytest.approx(_shares([sum(c) / 2 for c in zip(*rows, strict=True)]), abs=1e-3)
    assert response.json()["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


CITIES = ["Paris", "Rome", "Paris Nord", "東京"]
_CITY = {"type": "string", "enum": CITIES}


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_NESTED = _object(city=_CITY, more=_object(cold={"type": "boolean"}, size={"$ref": "#/$defs/size"}))
_NESTED["$defs"] = {"size": {"enum": ["big", "small"]}}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": _NESTED, "strict": True}}
_TOOL = {"name": "get_weather", "description": "Weather now", "parameters": _object(city=_CITY)}
_WEATHER = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}]}
_WEATHER["tools"] = [{"type": "function", "function": _TOOL}]
_ALLOWED = {"/city": CITIES, "/more/cold": [True, False], "/more/size": ["big", "small"]}
FIELDS = {
    "a schema": {"messages": [{"role": "user", "content": "Hello"}], "response_format": _FORMAT},
    "a call": _WEATHER,
    "a forced call": _WEATHER
    | {
        "tools": [{"type": "function", "function": _TOOL | {"strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
    },
}


def true_field(oracle, prompt, ids, start, spellings):
    """The logprob of each spelling at byte `start` of the reply. A closing quote counts as S7 says."""
    ends = [len(b"".join(oracle.pieces[token] for token in ids[:count])) for count in range(len(ids) + 1)]
    kept, values = max(count for count, end in enumerate(ends) if end < start), []
    lead = _text(oracle, ids[kept:]).encode()[: start - ends[kept]].decode()
    rests = [_split(oracle, lead + text) for text in spellings]
    while (led := _split(oracle, lead)) and {rest[0] for rest in rests} == {led[0]} and led[0] == ids[kept]:
        kept, lead, rests = kept + 1, _text(oracle, led[1:]), [rest[1:] for rest in rests]
    for text, rest in zip(spellings, rests, strict=True):
        context = [*prompt, *ids[:kept]]
        if not text.endswith('"'):
            values.append(_logprob(oracle, context, rest))
            continue
        row = oracle.logprobs(context + rest[:-1])[-1]
        listed = {rest[-1], *row.topk(_LISTED).indices.tolist()}
        closing = sum(
            math.exp(row[token]) for token in listed if oracle.pieces[token].startswith(oracle.pieces[rest[-1]])
        )
        values.append(_logprob(oracle, context, rest[:-1]) + math.log(closing))
    return values


def check_fields(bench, name, stream, against_space):
    oracle = bench.oracle
    asked = FIELDS[name] | {"field_probabilities": True, "return_token_ids": True, "temperature": 0, "max_tokens": 120}
    asked |= {"stream": stream}
    if (
        name == "a schema"
    ):  # a tiny model fills one that it has not learnt with white space, as far as a grammar lets it
        unwanted = (token for token, piece in enumerate(oracle.pieces) if piece.isspace() or piece == _LOST_HEADER)
        asked["logit_bias"] = dict.fromkeys(map(str, unwanted), against_space)
    response = bench.proxy.post(CHAT, json=asked)
    assert response.status_code == 200, (response.text, bench.proxy.post(CHAT, json=asked | _ONLY_ENTRIES).text)
    reply = reply_of(asked, response.text)
    (choice,) = reply["choices"]
    last = (
        [json.loads(line[6:]) for line in response.text.splitlines() if '"field_probabilities"' in line]
        if stream
        else [reply]
    )
    (fields,) = [event["choices"][0]["field_probabilities"] for event in last]
    pointers = list(_ALLOWED) if name == "a schema" else ["/city"]
    assert sorted(field["pointer"] for field in fields) == pointers, (fields, choice["message"])
    data, gap = b"".join(oracle.pieces[token] for token in choice["token_ids"]), 0
    for field in fields:
        allowed, key = _ALLOWED[field["pointer"]], field["pointer"].rpartition("/")[2]
        found = list(re.finditer(rf'"{key}"\s*:\s*'.encode(), data))[-1]
        spellings = [json.dumps(value, ensure_ascii=False) for value in allowed]
        assert data[found.end() :].startswith(json.dumps(field["value"], ensure_ascii=False).encode())
        true = true_field(oracle, reply["prompt_token_ids"], choice["token_ids"], found.end(), spellings)
        assert field.get("tool_call") == (None if name == "a schema" else 0)
        assert [listed["value"] for listed in field["probabilities"]] == allowed
        given = [listed["probability"] for listed in field["probabilities"]]
        assert given == pytest.approx(_shares(true), abs=1e-3)
        assert field["mass"] == pytest.approx(sum(map(math.exp, true)), rel=10 * bench.setup.tolerance)
        gap = max(gap, *map(abs, map(float.__sub__, given, _shares(true))))
    print(f"\nfields, {name}: largest difference {gap:.1e}; it wrote {data!r}")

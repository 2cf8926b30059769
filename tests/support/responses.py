"""Holds a response, and the events of one, against the openai SDK's own types and OpenAI's order."""

import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.wire import events

RESPONSES = "/v1/responses"
LOGPROBS = {"include": ["message.output_text.logprobs"]}

_EVENT = TypeAdapter(ResponseStreamEvent)
_ORDER = re.compile(
    r"created in_progress "
    r"(output_item.added (content_part.added (\w+_text).delta (\3.delta )*\3.done content_part.done "
    r"|content_part.added output_text.done content_part.done "
    r"|function_call_arguments.delta function_call_arguments.done )output_item.done )+(completed|incomplete)"
)


def as_response_request(chat):
    """The request that means what a chat request does."""
    renamed = {"messages": "input", "max_tokens": "max_output_tokens", "max_completion_tokens": "max_output_tokens"}
    body = {
        renamed.get(name, name): value for name, value in chat.items() if name not in ("logprobs", "stream_options")
    }
    if "tools" in body:
        body["tools"] = [{"type": "function", **tool["function"]} for tool in body["tools"]]
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function", **body["tool_choice"]["function"]}
    if "response_format" in body:
        body["text"] = {"format": {"type": "json_schema", **body.pop("response_format")["json_schema"]}}
    return body | LOGPROBS


def response_of(request, reply):
    """The response, once all that was sent has been validated."""
    assert reply.status_code == 200, reply.text
    response = _folded(reply.text) if request.get("stream") else reply.json()
    Response.model_validate(response)
    return response


def _folded(text):
    sent = events(text)
    assert re.findall("^event: (.*)", text, re.MULTILINE) == [event["type"] for event in sent]
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    assert _ORDER.fullmatch(" ".join(event["type"].removeprefix("response.") for event in sent)), sent[-1]
    for event in sent:
        _EVENT.validate_python(event)

    response = sent[-1]["response"]
    assert [event["item"] for event in sent if event["type"] == "response.output_item.done"] == response["output"]
    for index, item in enumerate(response["output"]):
        deltas = [event for event in sent if event["type"].endswith(".delta") and event["output_index"] == index]
        assert {event["item_id"] for event in deltas} <= {item["id"]}
        whole = item["content"][0]["text"] if "content" in item else item["arguments"]
        assert "".join(event["delta"] for event in deltas) == whole
        if "content" in item:
            listed = [entry for event in deltas for entry in event["logprobs"]]
            assert listed == item["content"][0]["logprobs"]
    return response


def said_in(response):
    """The reasoning, the content and the calls, as in a chat message."""
    texts = {
        kind: "".join(item["content"][0]["text"] for item in response["output"] if item["type"] == kind)
        for kind in ("reasoning", "message")
    }
    calls = [(item["name"], item["arguments"]) for item in response["output"] if item["type"] == "function_call"]
    return texts["reasoning"], texts["message"], calls


def entries_in(response):
    """Those of all items, in chat's form."""
    holders = [item["content"][0] if "content" in item else item for item in response["output"]]
    return [_as_in_chat(entry) for holder in holders for entry in holder.get("logprobs", ())]


def _as_in_chat(entry):
    others = {"top_logprobs": list(map(_as_in_chat, entry["top_logprobs"]))} if "top_logprobs" in entry else {}
    return entry | {"bytes": entry["bytes"] or None} | others

"""Text that knows which of its parts came from a row. The proxy reads those without control tokens."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson

from logparity._datasets.fields import BadRow, Misfit, is_empty
from logparity._measuring.conversations import conversation_of
from logparity_contract.entries import Json
from logparity_contract.requests import text_of

Span = tuple[int, int]


class Filled(str):
    spans: list[Span]


def from_row(text: str) -> Filled:
    filled = Filled(text)
    filled.spans = [(0, len(text))]
    return filled


def joined(parts: Iterable[str]) -> Filled:
    """A plain string among them is the author's."""
    texts, spans, start = [], [], 0
    for part in parts:
        texts.append(part)
        if isinstance(part, Filled):
            spans += [(start + first, start + end) for first, end in part.spans if first < end]
        start += len(part)
    filled = Filled("".join(texts))
    filled.spans = spans
    return filled


def from_json_text(value: Any) -> Any:
    """A list or an object, as a CSV's cell holds it."""
    with suppress(ValueError):
        return orjson.loads(value) if isinstance(value, str) else value
    return value


def rows_messages(value: Any) -> list[Json]:
    if is_empty(value) or value == []:
        raise BadRow("it has no messages")
    value = from_json_text(value)
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        raise Misfit("its messages are not a JSON list of objects with `role` and `content`")
    try:
        conversation_of({"messages": value})
    except ValueError as error:
        raise Misfit(str(error)) from None
    # Parquet gives every message each key that any has.
    messages = [{key: item for key, item in message.items() if item is not None} for message in value]
    return [message | {"content": from_row(text_of(message)) if "content" in message else None} for message in messages]


def with_literal(body: Json) -> Json:
    texts = {name: body.get(name) for name in ("prompt", "baseline_prompt")}
    for at, message in enumerate(body.get("messages", ())):
        content = message["content"]
        texts[f"messages[{at}]"] = content[-1]["text"] if isinstance(content, list) else content
    texts |= {f"options[{at}]": option for at, option in enumerate(body.get("options", ()))}
    literal = {name: text.spans for name, text in texts.items() if isinstance(text, Filled) and text.spans}
    return body | {"literal": literal} if literal else body

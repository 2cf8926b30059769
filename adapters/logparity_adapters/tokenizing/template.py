"""Renders a chat template as transformers does, in a sandbox, for backends that cannot do it for us."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.requests import has_media

# Appended to a final message to find its end, wherever the template puts it.
END_MARK = "\ue000logparity\ue001"
# What a template raises when a message or a tool has a shape that it does not expect.
_TEMPLATE_FAULTS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
)


class _GenerationBlock(Extension):
    """`{% generation %}` marks text for training masks, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = ImmutableSandboxedEnvironment(extensions=[loopcontrols, _GenerationBlock])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], *, trims: bool = True) -> None:
        self._template = _ENVIRONMENT.overlay(trim_blocks=trims, lstrip_blocks=trims).from_string(source)
        self._source = source
        self._special_tokens = special_tokens

    def untrimmed(self) -> "ChatTemplate":
        """As rendered by servers that keep the white space around tags."""
        return ChatTemplate(self._source, self._special_tokens, trims=False)

    def with_source(self, source: str) -> "ChatTemplate":
        """Another template of the same tokenizer."""
        return ChatTemplate(source, self._special_tokens)

    def render(self, fields: Mapping[str, Any]) -> str:
        shaped = _with_typed_parts if has_media(fields["messages"]) else _with_text_content
        messages = [shaped(message) for message in fields["messages"]]
        if continues := fields.get("continue_final_message", False):
            messages[-1] = with_more_text(messages[-1], END_MARK)
        variables = {
            **self._special_tokens,
            **fields.get("chat_template_kwargs", {}),
            "messages": messages,
            "tools": fields.get("tools"),
            "add_generation_prompt": not continues and fields.get("add_generation_prompt", True),
        }
        try:
            text = self._template.render(variables)
        except _TEMPLATE_FAULTS as error:
            raise InvalidRequest("messages", f"the model's chat template refused them: {error}") from None
        return up_to_end_mark(text) if continues else text


def with_end_mark(messages: list[Json]) -> list[Json]:
    return [*messages[:-1], with_more_text(_with_text_content(messages[-1]), END_MARK)]


def with_more_text(message: Json, text: str) -> Json:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": content + text}
    if content[-1]["type"] != "text":
        return message | {"content": [*content, {"type": "text", "text": text}]}
    return message | {"content": [*content[:-1], content[-1] | {"text": content[-1]["text"] + text}]}


def up_to_end_mark(text: str) -> str:
    if END_MARK not in text:
        raise InvalidRequest("continue_final_message", "the model's chat template drops the final message")
    return text[: text.rindex(END_MARK)]


def _with_typed_parts(message: Json) -> Json:
    """A template writes a placeholder for each part of the type `image`, where OpenAI has `image_url`."""
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [part | {"type": part["type"].removesuffix("_url")} for part in parts]}


def _with_text_content(message: Json) -> Json:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return message | {"content": "\n".join(part["text"] for part in content)}

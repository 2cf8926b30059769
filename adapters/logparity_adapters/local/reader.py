"""Makes a message of a reply's text, with transformers' streaming parser. A whole reply takes the same steps.

One parser takes the thought off the front. Another reads what is left as far as the first call, and keeps the rest.
"""

import re
import secrets
import string
from collections import defaultdict

from transformers.utils.chat_parsing import ResponseParser

from logparity_adapters.local.calls import Call, response_template
from logparity_adapters.local.outline import Calls, Outline
from logparity_adapters.local.rules import SPACES
from logparity_contract.entries import Json
from logparity_contract.errors import UpstreamFault
from logparity_contract.markup import REASONING_FIELDS

THOUGHT_FIELD = REASONING_FIELDS[0]
_ID_LENGTH = 9  # Mistral's templates take no other id back


class ReplyReader:
    call_text = ""  # it parses the calls itself

    def __init__(self, outline: Outline) -> None:
        self._calls = outline.calls
        self._front = _thought_parser(outline)
        self._rest = _answer_parser(outline.calls)
        self._added: defaultdict[str, str] = defaultdict(str)
        self._space = ""  # held back, since white space beside a mark is dropped
        self._is_after_mark = outline.follows_mark
        self.is_in_call = False

    def feed(self, text: str, *, final: bool = False) -> Json:
        answer = ""
        for event in _events(self._front, text, final):
            if event["field"] == "content":
                answer += event.get("text", "")
            elif event["type"] == "region_chunk":
                self._write(THOUGHT_FIELD, event["text"])
            else:
                self._space, self._is_after_mark = "", True
        calls: list[Call] = []
        for event in _events(self._rest, answer, final):
            if event["field"] == "content":
                self._write("content", event.get("text", ""))
            elif event["type"] == "region_close":
                calls = self._read_calls(event["value"]["mark"] + event["value"]["rest"])
            else:
                self.is_in_call = True
        if final and not calls:
            self._added["content"] += self._space
        added: Json = {name: part for name, part in self._added.items() if part}
        self._added.clear()
        return added | {"tool_calls": list(map(_as_json, calls))} if calls else added

    def _write(self, field: str, text: str) -> None:
        text = text.lstrip() if self._is_after_mark else self._space + text
        self._is_after_mark = self._is_after_mark and not text
        said = text.rstrip() if field == THOUGHT_FIELD or self._calls else text
        self._added[field] += said
        self._space = text[len(said) :]

    def _read_calls(self, text: str) -> list[Call]:
        """What is no call, or a call that was cut short, is added to the content (C3)."""
        assert self._calls is not None
        calls: list[Call] = []
        parameters = {function.name: function.parameters for function in self._calls.use.functions}
        for stretch in self._calls.format.parser.read(text, parameters):
            if stretch.is_garbled and self._calls.is_bound and not self._calls.format.stands_alone:
                raise UpstreamFault("The model's parser cannot read a tool call that its grammar allowed (clause C3).")
            calls += stretch.calls
            if not stretch.calls and (stretch.text.strip() or not calls):
                self._write("content", stretch.text)
        return calls


def _thought_parser(outline: Outline) -> ResponseParser:
    """A thought opens a reply. Later on its marks are text, as they may be in a JSON string."""
    fields: Json = {"content": {}}
    if (thought := outline.thought) is not None:
        fields[THOUGHT_FIELD] = {"open_pattern": rf"\A{SPACES}{re.escape(thought.opening)}", "close": thought.closing}
    # The parser takes a mark for certain only once something follows it.
    prefix = f"{thought.opening}\n" if thought and outline.is_thinking else ""
    return ResponseParser(response_template(fields), prefix=prefix)


def _answer_parser(calls: Calls | None) -> ResponseParser:
    fields: Json = {"content": {}}
    if calls is not None:
        # Under a grammar only the mark that brings it into force may open a call.
        mark = re.escape(calls.format.mark) if calls.is_bound else calls.format.parser.opening.pattern
        fields["calls"] = {
            "open_pattern": rf"(?P<mark>\A{SPACES}(?:{mark}))" if calls.stand_alone else f"(?P<mark>{mark})",
            "content_args": {"strip": False},
            "transform": {"mark": "{mark}", "rest": "{content}"},
        }
    return ResponseParser(response_template(fields), prefix="")


def _events(parser: ResponseParser, text: str, final: bool) -> list[Json]:
    events = parser.feed(text)
    return events + parser.finalize()[1] if final else events


def _as_json(call: Call) -> Json:
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

"""Joins the deltas of a choice into its message."""

from collections import defaultdict

from logparity_contract.entries import Chunk, Json
from logparity_contract.formats import REASONING_FIELDS


class JoinedMessage:
    """A whole message counts as one delta."""

    def __init__(self) -> None:
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: dict[str, Json] = {}

    @property
    def is_plain(self) -> bool:
        return not self._calls and self._texts.keys() <= {"content"}

    @property
    def calls(self) -> list[Json]:
        return list(self._calls.values())

    def add(self, chunk: Chunk) -> None:
        delta: Json = {"content": chunk.text} if chunk.message is None else chunk.message
        for name in (*REASONING_FIELDS, "content"):
            if (text := delta.get(name)) and isinstance(text, str):
                self._texts[name].append(text)
        for place, part in enumerate(delta.get("tool_calls") or ()):
            empty = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            call = self._calls.setdefault(str(part.get("index", place)), empty)
            call["id"] = call["id"] or str(part.get("id") or "")
            function = given if isinstance(given := part.get("function"), dict) else {}
            for name in call["function"]:
                call["function"][name] += str(function.get(name) or "")

    def whole(self) -> Json:
        texts = {name: "".join(parts) for name, parts in self._texts.items()}
        return {"role": "assistant", "content": "", **texts} | ({"tool_calls": self.calls} if self._calls else {})

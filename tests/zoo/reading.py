"""A reference reading of a reply's text into spans, and clause C7 by that reading. It shares nothing with the product.

A reply is *irregular* if a delimiter stands where the model's format has none, as sampling may put it. Parsers
differ on those, and no reading is the right one.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import regex

_NEVER = "(?!)"
_FENCED = re.compile(r"(\s*`{1,3}(?:json|jso|js|j)?)(.*?)(`{0,3}\s*)", re.DOTALL)  # `max_tokens` may cut a fence


@dataclass(frozen=True)
class Asked:
    """What the request, and the way in which the reply ended, mean for reading it."""

    prompt: str
    may_call: bool = False
    must_call: bool = False
    named: str | None = None
    wants_json: bool = False
    is_cut: bool = False  # by `max_tokens` or by a stop string
    closes_call: bool = False  # a call that lacks only its closing delimiters counts as whole


@dataclass
class Reading:
    """The spans, joined, are the reply. Their kinds are reasoning, content, delimiter, call and cut (call)."""

    spans: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    is_regular: bool = True

    def add(self, kind, text):
        if text:
            self.spans.append((kind, text))

    def has(self, *kinds):
        return any(kind in kinds for kind, _ in self.spans)

    def unparsed(self, *, with_thought):
        """As a server has it whose parser has not found the calls, or nothing at all."""
        kinds = ("call", "reasoning") if with_thought else ("call",)
        spans = [("content" if kind in kinds else kind, text) for kind, text in self.spans]
        return Reading(spans, [], self.is_regular)

    def add_answer(self, text, asked):
        """Under a forced call, a server's grammar may have the model write bare JSON in place of its own format."""
        if asked.must_call and text.lstrip().startswith(("{", "[")):
            self.add_calls(text, _bare_calls(text, asked.named), asked)
        elif asked.wants_json and (fenced := _FENCED.fullmatch(text)):
            for kind, part in zip(("delimiter", "content", "delimiter"), fenced.groups(), strict=True):
                self.add(kind, part)
        else:
            self.add("content", text)

    def add_calls(self, text, calls, asked):
        """For calls that only the end token closes. `calls` is None if they cannot be read."""
        if calls is None or (asked.is_cut and not asked.closes_call):
            self.add("cut", text)
            self.is_regular &= asked.is_cut
        else:
            self.add("call", text)
            self.calls += calls


def _bare_calls(text, named):
    value = parsed(text)
    if isinstance(value, dict) and named and "name" not in value:
        return [(named, value)]
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) for call in listed):
        return None
    return [(call.get("name"), call.get("parameters", call.get("arguments"))) for call in listed]


def parsed(text):
    try:
        return json.loads(shown(text))
    except ValueError:
        return None


def shown(text):
    """A reading keeps bytes that are not UTF-8 as surrogates, so that its offsets can be held against tokens."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


@dataclass(frozen=True)
class Tagged:
    """The format of a thought between two delimiters, then an answer, then calls. Fields are regular expressions."""

    opens: str = _NEVER
    closes: str = _NEVER
    calls_begin: str = _NEVER
    call: str = _NEVER  # with the groups `name` and `arguments`
    around_calls: str = _NEVER
    closing: str = ""  # plain text: the delimiters that end a call
    arguments: Callable = parsed

    @property
    def delimiters(self):
        return "|".join([self.opens, self.closes, self.calls_begin, re.escape(self.closing) or _NEVER])

    def read(self, text, asked):
        reading = Reading()
        opened = re.match(rf"\s*(?:{self.opens})", text)
        if opened or re.search(rf"(?:{self.opens})\s*\Z", asked.prompt):
            reading.add("delimiter", opened and opened[0])
            thought, closed, text = _partition(self.closes, text[opened.end() if opened else 0 :])
            reading.add("reasoning", thought)
            reading.add("delimiter", closed)
        answer, begun, rest = _partition(self.calls_begin if asked.may_call else _NEVER, text)
        if asked.must_call and answer.lstrip().startswith(("{", "[")):  # in bare JSON a tag is a string's text
            answer, begun, rest = text, "", ""
        elif asked.may_call and asked.is_cut and not begun and (cut := self._cut_opening(answer)):
            answer, rest = answer.removesuffix(cut), cut
        reading.add_answer(answer, asked)
        self._read_calls(reading, begun + rest, asked)
        said = (part for kind, part in reading.spans if kind in ("reasoning", "content"))
        reading.is_regular &= not any(re.search(self.delimiters, part) for part in said)
        return reading

    def _cut_opening(self, text):
        """A model may write a delimiter in several tokens."""
        found = regex.search(self.calls_begin, text, partial=True)
        return found[0] if found else ""

    def _read_calls(self, reading, text, asked):
        around = rf"(?:\s|{self.around_calls})*"
        pattern = re.compile(f"{around}(?:{self.call})", re.DOTALL)
        while text:
            if reading.calls and re.fullmatch(around, text):
                reading.add("call", text)
                return
            endings = [self.closing[at:] for at in reversed(range(len(self.closing)))] if asked.closes_call else []
            found = next(filter(None, (pattern.match(text + ending) for ending in ["", *endings])), None)
            arguments = found and self.arguments(found["arguments"])
            calls = [(found["name"], arguments)] if isinstance(arguments, dict) else None
            if calls is None or (not self.closing and found.end() == len(text)):
                reading.add_calls(text, calls, asked)
                reading.is_regular &= bool(calls) or (not found and bool(re.match(rf"\s*(?:{self._starts})", text)))
                return
            reading.add("call", text[: found.end()])
            reading.calls += calls
            text = text[found.end() :]

    @property
    def _starts(self):
        return f"{self.calls_begin}|{self.around_calls}|<"


def _partition(pattern, text):
    found = re.search(pattern, text)
    return (text[: found.start()], found[0], text[found.end() :]) if found else (text, "", "")


THINKER = Tagged(
    "<think>",
    "</think>",
    "<tool_call>",
    r'<tool_call>\s*\{\s*"name":\s*"(?P<name>[^"]*)",\s*"arguments":(?P<arguments>.*?)\}\s*</tool_call>',
    closing="\n</tool_call>",
)


def said_in(message):
    """The reasoning, the content, and the calls with their arguments parsed."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function.get("name") or "", parsed(function.get("arguments") or "")) for function in functions]
    return message.get("reasoning_content") or message.get("reasoning") or "", message.get("content") or "", calls


def spells(reading, message, special, added):
    """Clause C7. `special` and `added` are the names of the reply's tokens of those kinds."""
    thought, content, calls = said_in(message)
    return (
        calls == reading.calls
        and re.fullmatch(_pattern(reading, "reasoning", special, added), thought) is not None
        and re.fullmatch(_pattern(reading, "content", special, added), content) is not None
    )


def _pattern(reading, own_kind, special, added):
    parts = []
    for kind, text in reading.spans:
        if kind == own_kind:
            parts.append(_with_optional(special, text))
        elif kind == "delimiter":
            parts.append(f"(?:{re.escape(shown(text).strip())})?")
        elif kind == "cut" and own_kind == "content":
            parts.append(f"(?:{_with_optional(added, text)})?")
    return r"\s*".join(["", *parts, ""])


def _with_optional(names, text):
    """White space between such a token and the span's edge is at the edge too."""
    either = "|".join(map(re.escape, names)) or _NEVER
    before, inner, after = re.fullmatch(rf"((?:\s|{either})*)(.*?)((?:\s|{either})*)", shown(text), re.DOTALL).groups()

    def pattern(part, between):
        pieces = re.split(f"({either})", part)
        return "".join(f"(?:{re.escape(piece)})?" if at % 2 else between(piece) for at, piece in enumerate(pieces))

    return pattern(before, lambda _: r"\s*") + pattern(inner, re.escape) + pattern(after, lambda _: r"\s*")


def has_its_words(reading, message, added):
    """What C7 asks of an irregular reply under any reading: no word is made up, and only a call's may be missing."""

    def letters(text):
        for name in added:
            text = text.replace(name, "")
        return "".join(text.split())

    thought, content, calls = said_in(message)
    whole = "".join(text for _, text in reading.spans)
    spelled, said = letters(shown(whole)), letters(thought + content)
    if calls or reading.has("call", "cut") or any(letters(text) for kind, text in reading.spans if kind == "delimiter"):
        is_in_order = all(_is_part_of(spelled, letters(text)) for text in (thought, content))
        return is_in_order and Counter(said) <= Counter(spelled)
    return sorted(said) == sorted(spelled)  # a parser may move a late thought to the front


def _is_part_of(whole, letters):
    remaining = iter(whole)
    return all(letter in remaining for letter in letters)

"""Reads the parts of a request that it marks as literal without control tokens (S8).

A mark is put into the name of each control token there, so that no template or tokenizer finds the name. It stands
after a word, where every tokenizer ends a token anyway. Afterwards the mark is taken out of the ids.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from weakref import WeakKeyDictionary

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported, quoted
from logparity_contract.offload import offload
from logparity_contract.requests import has_media, text_of
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.routes.choices.request import Spans, TextsRequest

_MARKS = [chr(point) for point in range(0x2440, 0x244B)]  # symbols of OCR, which no normaliser changes
_WORD_END = re.compile(r"(?<=[^\W_])(?=[\W_])")
# Tags such as `</think>` are often tokens that are not flagged as special. A template names them.
_TAG = re.compile(r"<[^<>\s]*\w[^<>\s]*>|\[/?[A-Z_]{3,}\]")
_ANCHOR = "a"  # stands for the word before a mark, since a text's start may get a dummy space
_MOST_NAMES = 4096
_CONTROL_NAMES: WeakKeyDictionary[Vocabulary, re.Pattern[str]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Texts:
    """A request's, with `mark` inside each name that is to stay text. It is empty if there is none."""

    prompt: str | None
    messages: list[Json] | None
    endings: list[str]  # each option with the terminator
    baseline: str | None
    mark: str = ""


async def texts_of(asked: TextsRequest, model: Model, caller: Caller, size: int) -> Texts:
    """`size` is that of the request."""
    texts = await offload(size, _marked, asked, model)
    if texts.mark:
        (ids,) = await model.driver.split([texts.mark], caller)
        if texts.mark.encode() not in model.vocabulary.join(ids):
            raise _not_as_text("with this tokenizer")
        if has_media(asked.messages or []):  # a server is given such a prompt as text
            raise _not_as_text("beside a picture")
    return texts


def _marked(asked: TextsRequest, model: Model) -> Texts:
    endings, baseline = asked.endings, asked.baseline
    if not asked.literal:
        return Texts(asked.prompt, asked.messages, endings, baseline)
    names, texts = _control_names(model), asked.texts()
    texts |= {f"options[{at}]": ending for at, ending in enumerate(endings)}
    _check_joins(asked, endings, names, model.vocabulary.longest)
    places = {key: _places_for_marks(texts[key], spans, names) for key, spans in asked.literal.items()}
    if not (count := sum(map(len, places.values()))):
        return Texts(asked.prompt, asked.messages, endings, baseline)
    whole = asked.model_dump_json()
    mark = next((mark for mark in _MARKS if mark not in whole), None)
    if mark is None or count > _MOST_NAMES:
        raise _not_as_text("in this text" if mark is None else f"over {_MOST_NAMES:,} times")
    for key, cuts in places.items():
        texts[key] = mark.join(texts[key][start:end] for start, end in pairwise([0, *cuts, len(texts[key])]))
    messages = asked.messages and [
        _with_marks(message, places.get(f"messages[{at}]", ()), mark) for at, message in enumerate(asked.messages)
    ]
    endings = [texts[f"options[{at}]"] for at in range(len(endings))]
    return Texts(texts.get("prompt"), messages, endings, texts.get("baseline_prompt"), mark)


def _control_names(model: Model) -> re.Pattern[str]:
    vocabulary = model.vocabulary
    if vocabulary not in _CONTROL_NAMES:
        names = {vocabulary.literal(token).decode(errors="ignore") for token in vocabulary.special}
        tags = _TAG.findall(model.tokenizer_info.get("chat_template") or "")
        tags += [f"</{tag[1:]}" for tag in tags] + [tag.replace("</", "<") for tag in tags]
        names |= {tag for tag in tags if vocabulary.find(tag.encode()) is not None}
        longest_first = sorted((name for name in names if name.strip()), key=len, reverse=True)
        _CONTROL_NAMES[vocabulary] = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
    return _CONTROL_NAMES[vocabulary]


def _places_for_marks(text: str, spans: Spans, names: re.Pattern[str]) -> list[int]:
    """One in each name that reaches into a span."""
    places: list[int] = []
    later = sorted((span for span in spans if span[0] < span[1]), reverse=True)
    for name in names.finditer(text):
        while later and later[-1][1] <= name.start():
            later.pop()
        if not later or len(places) > _MOST_NAMES:
            break
        if later[-1][0] < name.end():
            if (word_end := _WORD_END.search(name[0])) is None:
                raise _not_as_text(f"if it has no word, as in {quoted(name[0])}")
            places.append(name.start() + word_end.start())
    return places


def _check_joins(asked: TextsRequest, endings: Sequence[str], names: re.Pattern[str], longest: int) -> None:
    """A name that begins in the prompt and ends in an option would need a mark for that option alone."""
    last = asked.messages[-1] if asked.messages and asked.messages[-1].get("role") == "assistant" else {}
    for text in filter(None, (asked.prompt, asked.baseline, text_of(last))):
        tail = text[-longest:]
        for ending in endings:
            if any(name.start() < len(tail) < name.end() for name in names.finditer(tail + ending[:longest])):
                raise _not_as_text("where the prompt and an option spell it together")


def _with_marks(message: Json, places: Sequence[int], mark: str) -> Json:
    if not places:
        return message
    marked, start = [], 0
    parts = [{"text": message["content"]}] if isinstance(message["content"], str) else message["content"]
    for part in parts:
        if "text" in part:
            text = part["text"]
            cuts = [place - start for place in places if start < place < start + len(text)]
            marked.append(part | {"text": mark.join(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))})
            start += len(text) + 1  # parts are joined with a line break
        else:
            marked.append(part)
    return message | {"content": marked[0]["text"] if isinstance(message["content"], str) else marked}


class Unmarker:
    """Tokenizes the text after each mark again, up to the next word. Options mostly share those stretches."""

    def __init__(self, mark: str, model: Model, caller: Caller) -> None:
        self._mark, self._model, self._caller = mark.encode(), model, caller
        self._known: dict[bytes, list[int]] = {}

    async def ids(self, marked: Sequence[int]) -> list[int]:
        ids: list[int] = []
        done = 0
        for start, end, text in await offload(80 * len(marked), self._stretches, marked):
            if text not in self._known:
                self._known[text] = await self._split(text)
            ids += [*marked[done:start], *self._known[text]]
            done = end
        return [*ids, *marked[done:]]

    def _stretches(self, ids: Sequence[int]) -> list[tuple[int, int, bytes]]:
        vocabulary = self._model.vocabulary
        pieces = list(map(vocabulary.literal, ids))
        found, at = [], 0
        while at < len(ids):
            end = at + 1
            if b"".join(pieces[at : at + len(self._mark)]).startswith(self._mark):
                while end < len(ids) and not (vocabulary.is_special(ids[end]) or _opens_word(pieces, end)):
                    end += 1
                found.append((at, end, b"".join(pieces[at:end])))
            at = end
        if sum(text.count(self._mark) for *_, text in found) != b"".join(pieces).count(self._mark):
            raise _not_as_text("with this tokenizer")
        return found

    async def _split(self, marked: bytes) -> list[int]:
        rests = [_ANCHOR + rest.decode(errors="replace") for rest in marked.split(self._mark)[1:]]
        anchor, *continued = await self._model.driver.split([_ANCHOR, *rests], self._caller)
        ids = [token for tokens in continued for token in tokens[len(anchor) :]]
        if b"".join(map(self._model.vocabulary.literal, ids)) != marked.replace(self._mark, b""):
            raise _not_as_text("with this tokenizer")
        return ids


def _opens_word(pieces: Sequence[bytes], at: int) -> bool:
    return pieces[at].startswith(b" ") and not pieces[at - 1][-1:].isspace()


def _not_as_text(where: str) -> Unsupported:
    problem = f"The name of a control token cannot be read as text {where}"
    return Unsupported(Clause.S8, problem, "Take it out of the text", param="literal")

"""Reads a model's format off its samples, and off the response template that its tokenizer may declare."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from logparity_adapters.formats import known, samples
from logparity_adapters.formats.calls import declared_region, region_for
from logparity_adapters.formats.conversation import Renderer
from logparity_adapters.formats.json_calls import TAG, Syntax, find_syntax, region_of
from logparity_adapters.formats.samples import ANSWER, ARGUMENTS, NAME, THOUGHT, Samples
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.entries import Json, Kind
from logparity_contract.formats import MessageStyle, Region, ReplyFormat, Thought, literal, pattern
from logparity_contract.profile import PlainChat
from logparity_contract.prompt import shared_length
from logparity_contract.sampling import TOOL_FIELDS
from logparity_contract.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    region: Region
    sample: str
    opening: str  # of the sample
    syntax: Syntax | None  # None where the arguments are not JSON


@dataclass(frozen=True, slots=True, kw_only=True)
class Findings:
    format: ReplyFormat  # what the samples show, and nothing else
    calls: CallFormat | None
    call_sample: str  # empty where the template writes no calls
    hides_thought: bool  # whether it writes a thought between delimiters that could not be told
    words_are_thought: bool = False  # before a call
    with_guesses: ReplyFormat = field(default_factory=ReplyFormat)  # by which to read a server's own message

    @property
    def call_tag(self) -> str | None:
        """That opens a call, even one that cannot be parsed."""
        tag = TAG.match(self.call_sample.strip())
        return tag[0] if tag else None

    def special_tokens(self, vocabulary: Vocabulary) -> frozenset[int]:
        thought = self.format.thought
        written = [self.calls.sample if self.calls else self.call_sample, self.format.answer_opening or ""]
        text = "".join([*written, thought.opening, thought.closing] if thought else written)
        return frozenset(token for token in vocabulary.special if vocabulary.literal(token).decode() in text)

    def style(self, vocabulary: Vocabulary) -> MessageStyle:
        """Of the messages that we write without a server's parser."""
        return MessageStyle(format=self.format, special_tokens=self.special_tokens(vocabulary), trims_before_calls=True)

    def chat_after_ids(self, route: PlainChat, vocabulary: Vocabulary) -> PlainChat | None:
        """Chat on that token route, as far as the format is known well enough to read its replies."""
        if self.hides_thought:
            return None
        style = self.style(vocabulary)
        return replace(
            route,
            foreign_fields=route.foreign_fields | (set() if self.calls else TOOL_FIELDS),
            continues_only=False,
            words_are_thought=self.words_are_thought,
            style=replace(style, reasoning_field=route.style.reasoning_field) if route.style else style,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """What is known of a model before any sample is rendered."""

    source: str  # of its chat template
    vocabulary: Vocabulary
    end_tokens: Collection[int]
    declared: Any = None

    @property
    def declared_fields(self) -> Json:
        fields = self.declared.get("fields") if isinstance(self.declared, dict) else None
        return fields if isinstance(fields, dict) else {}


async def probe_format(
    template: ChatTemplate | None, evidence: Evidence, on_server: Callable[[Json], Awaitable[str | None]] | None = None
) -> Findings:
    """The server renders the samples where we cannot."""
    if template is None and on_server is not None:
        found = await samples.from_server(on_server)
    elif template is not None:
        renderer = Renderer(template=template, tool_template=template)
        found = await asyncio.to_thread(lambda: samples.from_template(samples.fitted(renderer)))
    else:
        found = Samples()
    findings = await asyncio.to_thread(find_format, found, evidence)  # the first parser takes a second to import
    return replace(findings, with_guesses=await asyncio.to_thread(_with_guesses, findings.format, evidence))


def _with_guesses(found: ReplyFormat, evidence: Evidence) -> ReplyFormat:
    """A server's parser may know more than the template shows. A wrong guess is harmless: the message is compared."""

    def is_likely(sign: str | None) -> bool:
        return sign is not None and (sign in evidence.source or evidence.vocabulary.find(sign.encode()) is not None)

    thoughts = () if found.thought else tuple(_thought_region(*pair) for pair in known.THOUGHTS)
    forms = () if found.calls else [form for form in known.CALL_FORMS if is_likely(form.sign)]
    return replace(
        found,
        regions=found.regions + thoughts,
        calls=found.calls + tuple(map(region_for, forms)),
        forced_calls=known.FORCED_CALLS,
        fences=known.FENCES,
    )


def find_format(given: Samples, evidence: Evidence) -> Findings:
    delimiters = _shown_delimiters(given) or _named_delimiters(given, evidence)
    hides_thought = delimiters is None and THOUGHT in given.thinking
    answer_opening = None if hides_thought else _answer_opening(given, delimiters)
    thought = _thought(given, delimiters, answer_opening or "", evidence.source) if delimiters else None
    regions = _regions(given, thought, (answer_opening or "").strip())

    ends = [evidence.vocabulary.spell(token) for token in evidence.end_tokens]
    one, two = (_call_sample(given, text, thought, ends) for text in (given.calling, given.calling_twice))
    calls = _find_calls(one, two, evidence.declared_fields.get("tool_calls")) if one else None
    return Findings(
        format=ReplyFormat(
            regions=regions, calls=(calls.region,) if calls else (), thought=thought, answer_opening=answer_opening
        ),
        calls=calls,
        call_sample=one,
        hides_thought=hides_thought,
        words_are_thought=given.words_are_thought,
    )


def _regions(given: Samples, thought: Thought | None, answer_opening: str) -> tuple[Region, ...]:
    if thought is not None and known.CHANNELS[0].opening.fullmatch(thought.opening):
        return known.CHANNELS
    if (
        thought
        and answer_opening
        and given.asking_to_think.endswith(thought.closing)
        and (end := TAG.match(thought.closing))
    ):
        # The thought is a message of its own, and the answer's has the header of a turn again.
        header = f"(?:{literal(thought.closing[end.end() :]).pattern})?"
        return (
            Region(Kind.REASONING, pattern(header + literal(thought.opening).pattern), literal(end[0])),
            Region(Kind.DELIMITER, pattern(header + literal(answer_opening).pattern)),
        )
    answer = (Region(Kind.DELIMITER, literal(answer_opening), leads=True),) if answer_opening else ()
    return (_thought_region(thought.opening, thought.closing), *answer) if thought else answer


def _thought_region(opening: str, closing: str) -> Region:
    return Region(Kind.REASONING, literal(opening), literal(closing), leads=True)


def _shown_delimiters(given: Samples) -> tuple[str, str] | None:
    """Those around the sample's thought. The closing runs up to the answer."""
    before, is_shown, rest = given.thinking.partition(THOUGHT)
    before, closing, prompt = before.rstrip(), rest.partition(ANSWER)[0].strip(), given.asking_to_think.rstrip()
    if not (is_shown and closing and before.startswith(prompt)):
        return None
    if opening := before.removeprefix(prompt).strip():
        return opening, closing
    # The generation prompt has opened it.
    openings = (before[tag.start() :] for tag in reversed(list(TAG.finditer(before))))
    return next(((opening, closing) for opening in openings if opening not in closing), None)


def _named_delimiters(given: Samples, evidence: Evidence) -> tuple[str, str] | None:
    """A declared or a known pair, if the template writes or names it."""
    stated = list(_declared_delimiters(evidence.declared_fields))
    if THOUGHT in given.thinking:
        return next((pair for pair in (*stated, *known.THOUGHTS) if all(part in given.thinking for part in pair)), None)
    text = evidence.source + given.asking_to_think + given.asking_not_to_think
    return next(iter(stated + [pair for pair in known.THOUGHTS if any(part in text for part in pair)]), None)


def _declared_delimiters(declared: Json) -> Iterator[tuple[str, str]]:
    for name in samples.THOUGHT_FIELDS:
        match declared.get(name):
            case {"open": str(opening), "close": str(closing)} if opening.strip() and closing.strip():
                yield opening.strip(), closing.strip()


def _empty_thought(opening: str, closing: str) -> str:
    return rf"\s*(?:{literal(opening).pattern}\s*)?{literal(closing).pattern}\s*"


def _answer_opening(given: Samples, delimiters: tuple[str, str] | None) -> str | None:
    """What an answer has after the generation prompt, apart from an empty thought in either."""
    asking, (answering, is_shown, _) = given.asking, given.answering.partition(ANSWER)
    if not is_shown:  # some templates take no answer without a thought
        answering, is_shown, _ = given.thinking.replace(THOUGHT, "").partition(ANSWER)
    rest = answering.removeprefix(asking).strip()
    is_header = delimiters is not None and delimiters[1] != rest and bool(rest) and delimiters[1].endswith(rest)
    if delimiters is not None and not is_header:
        empty = pattern(rf"{_empty_thought(*delimiters)}|\s*{literal(delimiters[0]).pattern}\s*")
        if empty.search(asking + answering):  # the white space around it is the thought's
            asking, answering = empty.sub("", asking).rstrip(), empty.sub("", answering).rstrip()
    if is_shown and (answering.startswith(asking) or asking.rstrip() == answering.rstrip()):
        return answering[len(asking) :]
    return None


def _thought(given: Samples, delimiters: tuple[str, str], answer_opening: str, source: str) -> Thought:
    opening, closing = delimiters
    closing = closing.removesuffix(answer_opening.strip()).strip() or closing
    for text in (given.answering.partition(ANSWER)[0].removesuffix(answer_opening), given.asking_not_to_think):
        if text != given.asking_to_think and (found := pattern(_empty_thought(opening, closing) + r"\Z").search(text)):
            # White space that the generation prompt has is not the thought's.
            empty = text[max(found.start(), min(shared_length(text, given.asking_to_think), _first_word(found))) :]
            return Thought(opening=opening, closing=closing, empty=empty, expected_after=_header(given, opening))
    before, is_shown, rest = given.thinking.partition(THOUGHT)
    if is_shown:
        empty = before[before.rindex(opening) :] + rest.partition(ANSWER)[0].removesuffix(answer_opening)
    elif closing not in source:
        return Thought(opening=opening, closing=closing, empty=None)
    else:  # a thought that opens with a line break has one before its closing, and an empty line after it
        empty = f"{opening}\n\n{closing}\n\n" if given.asking_to_think.endswith(f"{opening}\n") else opening + closing
    return Thought(opening=opening, closing=closing, empty=empty)


def _header(given: Samples, opening: str) -> str | None:
    """The end of a generation prompt that leaves it to the model to open its thought."""
    prompt = given.asking_to_think
    start = max((tag.start() for tag in TAG.finditer(prompt)), default=0)
    return None if prompt.rstrip().endswith(opening) else prompt[start:]


def _first_word(found: Any) -> int:
    return int(found.end() - len(found[0].lstrip()))


def _call_sample(given: Samples, calling: str, thought: Thought | None, ends: Collection[str]) -> str:
    """What the model would write for the calls, between its thought and its end token."""
    start = shared_length(given.answering_with_tools.partition(ANSWER)[0], calling)
    start = next((tag.start() for tag in TAG.finditer(calling) if tag.start() < start < tag.end()), start)
    turn = calling[start:]
    if NAME not in turn:
        return ""
    head = turn[: turn.index(NAME)]
    for delimiter in (*ends, *([thought.closing] if thought else [])):
        head = head.rpartition(delimiter)[2]
    turn = head + turn[turn.index(NAME) :]
    return turn[: min((turn.index(end) for end in ends if end in turn), default=len(turn))].strip("\n")


def _find_calls(one: str, two: str, declared: Any) -> CallFormat | None:
    for region, spelling in _candidates(one, two, declared):
        if not _reads_back(region, one, 1):
            continue
        if spelling is not None:
            return call_format(region, spelling % (NAME, json.dumps(ARGUMENTS)), "")
        return call_format(region, _within(region, one), two.strip() if _reads_back(region, two, 2) else "")
    return None


def _reads_back(region: Region, sample: str, count: int) -> bool:
    calls = []
    while region.parse and (text := _within(region, sample)):
        calls += region.parse(text, {NAME: samples.PARAMETERS})
        sample = sample.partition(text)[2]
    return [(call.name, json.loads(call.arguments)) for call in calls] == [(NAME, ARGUMENTS)] * count


def _candidates(one: str, two: str, declared: Any) -> Iterator[tuple[Region, str | None]]:
    if declared is not None:
        with suppress(ValueError, TypeError):  # it is malformed, or needs a later transformers
            yield declared_region(declared), None
    for form in known.CALL_FORMS:
        if pattern(form.opening).search(one):
            yield region_for(form), form.own_spelling
    if (syntax := find_syntax(one.strip(), two.strip())) and (derived := region_of(syntax)):
        yield derived, None


def _within(region: Region, sample: str) -> str:
    """The part of the sample that a reader would take for the region. Empty if something else comes before it."""
    if (opened := region.opening.search(sample)) is None or sample[: opened.start()].strip():
        return ""
    closed = region.closing.search(sample, opened.end()) if region.closing else None
    return sample[opened.start() : closed.end() if closed else None].rstrip()


def call_format(region: Region, one: str, two: str) -> CallFormat:
    opened = region.opening.search(one)
    assert opened is not None
    return CallFormat(
        region=region, sample=one, opening=opened[0].partition(NAME)[0].strip(), syntax=find_syntax(one, two)
    )

"""Scores every allowed value of each field, after the ids that the model sampled before it."""

import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from pydantic_core import from_json

from logparity_contract.backend import Chunks, Model
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Chunk, Entry, Json, Kind, softmax
from logparity_contract.errors import Unsupported, quoted
from logparity_contract.offload import LARGE, all_of, offload
from logparity_contract.requests import functions_of
from logparity_proxy.config import Policy
from logparity_proxy.generation import pipeline, prompts
from logparity_proxy.planning import budget, refusals, unverified
from logparity_proxy.planning.planner import plan_choices
from logparity_proxy.reading.spans import CallText
from logparity_proxy.repairs.lists import calls_at_once
from logparity_proxy.routes.choices.after_ids import last_as_lead, split_after
from logparity_proxy.routes.choices.healing import Split
from logparity_proxy.routes.choices.request import MAX_OPTIONS
from logparity_proxy.routes.choices.scoring import cost_of, score_split
from logparity_proxy.routes.fields.places import Parse, Place, find_place
from logparity_proxy.routes.fields.schemas import Field, Walker

MAX_FIELDS = 1024  # of one choice
_PARAM = "field_probabilities"
_FIELDS_AT_ONCE = 8


@dataclass(slots=True)
class _Written:
    """The answer, or one region of calls."""

    text: str = ""
    starts: list[tuple[int, int]] = field(default_factory=list)  # of its tokens: in the text, and among the reply's ids


@dataclass(frozen=True, slots=True)
class _Found:
    field: Field
    place: Place
    written: _Written
    call: int | None


@dataclass(frozen=True, slots=True)
class FieldScorer:
    """For one request."""

    prepared: pipeline.Prepared
    model: Model
    policy: Policy
    repairs: tuple[Repair, ...]

    @classmethod
    async def of(cls, prepared: pipeline.Prepared, policy: Policy) -> Self:
        """Refuses what it can before anything is generated."""
        request, caller = prepared.request, prepared.caller
        model = await unverified.model_for_scoring(prepared.watch, caller)
        repairs = plan_choices(
            model.profile, policy, caller, clause=Clause.C8, param=_PARAM, has_media=request.has_media
        )
        if not model.profile.tokens.knows_prompts or refusals.is_blind(request, model.profile):
            raise refusals.unknown_split(Clause.C8, _PARAM)
        if request.has_media:
            model = await prompts.with_media(prepared.plan.fields, model, caller)
        return cls(prepared, model, policy, repairs)

    async def added_to(self, choice: Chunks) -> Chunks:
        """They come with the choice's last chunk."""
        prompt: Sequence[int] = ()
        ids: list[int] = []
        calls: set[int] = set()
        async with aclosing(choice):
            async for chunk in choice:
                prompt = chunk.prompt_ids or prompt
                ids += [entry.id for entry in chunk.entries]
                listed = (chunk.message or {}).get("tool_calls") or ()
                calls.update(call.get("index", place) for place, call in enumerate(listed))
                if chunk.finish:
                    chunk.choice_fields = chunk.choice_fields | {_PARAM: await self._of(prompt, ids, len(calls))}
                yield chunk

    async def _of(self, prompt: Sequence[int], ids: list[int], calls: int) -> list[Json] | None:
        caller = self.prepared.caller
        try:
            if not prompt or Clause.C7 in caller.inexact:
                raise _unreadable("The tokens of the prompt or of the reply's parts are not known")
            found = await offload(LARGE, self._find, prompt, ids, calls)
        except Unsupported as shortfall:
            caller.miss(shortfall)
            return None
        splits, spent = [], (0, 0)
        for one in found:
            splits.append(await self._split([*prompt, *ids], len(prompt), one))
            cost = cost_of(splits[-1], self.model)
            spent = spent[0] + cost.calls, spent[1] + cost.tokens
            budget.check_totals(*spent, self.policy)
        at_once = min(_FIELDS_AT_ONCE, calls_at_once(self.model))
        return await all_of(map(self._scored, found, splits), at_once)

    def _find(self, prompt: Sequence[int], ids: list[int], calls: int) -> list[_Found]:
        found: list[_Found] = []
        for written, schema, parse, call in self._documents(prompt, ids, calls):
            if (document := parse(written.text)) is None:
                raise _unreadable("The reply is not JSON")
            end = 0
            for one in Walker(schema, "response_format" if call is None else "tools").fields(document):
                if len(found) == MAX_FIELDS or len(one.allowed) > MAX_OPTIONS:
                    raise _unreadable(f"The reply has over {MAX_FIELDS} fields, or a field over {MAX_OPTIONS} values")
                if (place := find_place(one, written.text, end, parse)) is None:
                    raise _unreadable(f"The value of {quoted(one.pointer)} is not found among the reply's tokens")
                if not (one.path and place.end == len(written.text) and written.text[-1].isdigit()):  # `1` of `10`
                    found.append(_Found(one, place, written, call))
                end = place.end
        return found

    def _documents(
        self, prompt: Sequence[int], ids: list[int], calls: int
    ) -> Iterator[tuple[_Written, Json, Parse, int | None]]:
        """Each with its schema, its parser, and the index of its call."""
        parts, fields = self._parts(prompt, ids), self.prepared.plan.fields
        answer, described = parts.pop(None, _Written()), fields.get("response_format", {}).get("json_schema")
        if described and answer.text.strip() and not calls:
            yield answer, described["schema"], _read_json, None
        made = [(text, place) for text in filter(None, parts) for place in range(len(text.parsed))]
        if len(made) < calls:
            raise _unreadable("A tool call is not found among the reply's tokens")
        functions = functions_of(fields)
        for index, (text, place) in enumerate(made[:calls]):
            yield parts[text], functions.get(text.parsed[place].name, {}), partial(_read_call, text, place), index

    def _parts(self, prompt: Sequence[int], ids: list[int]) -> dict[CallText | None, _Written]:
        prepared = self.prepared
        reader = pipeline.reader_for(prepared, prepared.prompts[0] if prepared.prompts else None, prompt)
        is_ended = bool(ids) and ids[-1] in self.model.end_tokens
        spans, _ = reader.read(Chunk(list(map(Entry, ids[: len(ids) - is_ended])), finish="stop"))
        parts: dict[CallText | None, _Written] = {}
        count, begun = 0, 0  # tokens that are whole, and characters of the next one
        for span in spans:
            is_kept = span.kind is Kind.CONTENT or span.call is not None
            part = parts.setdefault(span.call, _Written()) if is_kept else _Written()
            for piece in span.pieces:
                if not (begun and part.starts):
                    part.starts.append((len(part.text) - begun, count))
                part.text += piece.text
                count += len(piece.entries or ())
                begun = begun + len(piece.text) if piece.entries is None else 0
        return parts

    async def _split(self, ids: list[int], first: int, found: _Found) -> Split:
        """`first` is the reply's first token among the `ids`."""
        text, starts, place = found.written.text, found.written.starts, found.place
        start, count = starts[bisect_right(starts, (place.start, math.inf)) - 1]
        before = self.model.vocabulary.literal(ids[first + count]).decode(errors="replace")[: max(0, -start)]
        kept: Sequence[int] = ids[: first + count]
        if not (lead := before + text[max(0, start) : place.start]) and count:
            kept, lead = await last_as_lead(kept, self.model, self.prepared.caller)
        return await split_after(kept, lead, place.spellings, self.model, self.prepared.caller)

    async def _scored(self, found: _Found, split: Split) -> Json:
        scored = await score_split(split, self.model, self.prepared.caller, self.policy, found.place.terminator)
        counted = [option.counted_logprob for option in scored]
        chances = zip(found.field.allowed, softmax(counted), strict=True)
        return {
            **({} if found.call is None else {"tool_call": found.call}),
            "pointer": found.field.pointer,
            "value": found.field.value,
            "probabilities": [{"value": value, "probability": chance} for value, chance in chances],
            "mass": math.fsum(map(math.exp, counted)),
            "uncounted": math.fsum(option.uncounted for option in scored),
        }


def _read_json(text: str) -> Any:
    """Of a reply that was cut, what is whole."""
    try:
        return from_json(text, allow_partial=True)
    except ValueError:
        return None


def _read_call(call: CallText, place: int, text: str) -> Any:
    calls = call.region.parse(text, call.functions) if call.region.parse else []
    try:
        return json.loads(calls[place].arguments)
    except (IndexError, ValueError):
        return None


def _unreadable(problem: str) -> Unsupported:
    return Unsupported(Clause.C8, problem, f"Leave out {_PARAM}", param=_PARAM)

"""Finds where the model's answer begins, which is where options are scored (S1).

A template may write an earlier answer straight after the turn's header, although the model expects a thought there.
"""

import math
from dataclasses import replace

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.formats import REASONING_FIELDS, Place, ReplyFormat
from logparity_contract.prompt import Prompt, shared_length
from logparity_contract.requests import text_of

_LIKELY = 0.5


async def where_answer_begins(
    earlier: Json, last: Json, as_continued: str | None, model: Model, caller: Caller
) -> Prompt | None:
    """The prompt up to the end of the assistant's `last` message. None if `as_continued`, the template's, is it."""
    found, begun = model.profile.format, text_of(last)
    is_thinking = as_continued is not None and found.start(as_continued, begun).place is Place.THOUGHT
    asking = await model.driver.encode_chat(earlier, caller) if earlier["messages"] else Prompt((), "")
    if any(map(last.get, REASONING_FIELDS)) or _has_delimiter(found, begun):
        if as_continued is None or is_thinking or not _closes_thought(found, asking.text, as_continued):
            raise _inside_reasoning()
        return None

    found = await _as_the_model_expects(found, asking, model, caller)
    text = found.up_to_answer(asking.text) if asking.text else None
    if as_continued is not None and as_continued.startswith(asking.text) and not is_thinking:
        is_expected = found.thought is not None and found.thought.expected_after is not None
        if text is None or not is_expected or _closes_thought(found, asking.text, as_continued):
            return None
    if text is not None:
        return await model.driver.with_other_end(asking, text + begun, model.vocabulary, caller)
    if is_thinking or found.start(asking.text).place is Place.THOUGHT:
        raise _inside_reasoning()
    raise _unknown_place()


async def _as_the_model_expects(found: ReplyFormat, asking: Prompt, model: Model, caller: Caller) -> ReplyFormat:
    """Models that think and models that do not may share a template that leaves it open. So the model is asked."""
    thought = found.thought
    if thought is None or not thought.empty or thought.expected_after or found.answer_opening != "":
        return found
    if not asking.text or found.start(asking.text).place is not Place.TURN_START:
        return found
    opened = await model.driver.with_other_end(asking, asking.text + thought.opening, model.vocabulary, caller)
    positions = range(shared_length(asking.ids, opened.ids), len(opened.ids))
    values = [entry.logprob for entry in await model.driver.score(opened.ids, positions, 0, caller)]
    if None in values:
        raise _unknown_place()
    is_likely = math.exp(sum(filter(None, values))) > _LIKELY
    return replace(found, thought=replace(thought, expected_after=asking.text)) if is_likely else found


def _has_delimiter(found: ReplyFormat, text: str) -> bool:
    ends = (end for region in found.regions for end in (region.opening, region.closing) if end is not None)
    return any(end.search(text) for end in ends)


def _closes_thought(found: ReplyFormat, asking: str, continued: str) -> bool:
    """Some templates cut the thought out of a message."""
    if found.thought is None:
        return True
    turn = max(0, shared_length(asking.rstrip(), continued) - len(found.thought.closing))
    return found.thought.closing in continued[turn:]


def _inside_reasoning() -> Unsupported:
    remedy = "Turn reasoning off with chat_template_kwargs, or close the block yourself in `prompt`"
    return Unsupported(Clause.S1, "An option would start inside a reasoning block", remedy, param="messages")


def _unknown_place() -> Unsupported:
    return Unsupported(Clause.S1, "Where this model's answer begins is unknown", "Send `prompt`", param="messages")

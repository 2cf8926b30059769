"""Finds requests that make this model write what the cases need. A model that obliges at once costs nothing more."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from logparity_conformance.entries import spelled
from logparity_conformance.probe import Probe
from logparity_conformance.prompts import EASY_QUESTION, Prompt
from logparity_conformance.replies import Reply
from logparity_conformance.verdicts import Finding
from logparity_conformance.wire import Json

# OpenAI's own field comes first, since Responses have it too. Templates differ in what they call the switch.
_WITHOUT_THOUGHT: tuple[Json, ...] = (
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
)
_ENOUGH = 7  # plain tokens, for a stop string with some on either side


async def select_prompts(probe: Probe) -> None:
    """Sets the probe's story, and the fields that have a thinking model answer at once."""
    prompts = probe.prompts
    texts = [prompts.story.text, EASY_QUESTION.text]
    if await probe.chats():
        prompts.story = await _best([prompts.story, EASY_QUESTION], partial(_answer, probe))
        # A model that was tuned only for chat may end a bare text at once, but it goes on with its own words.
        with suppress(Finding):
            texts.insert(1, spelled((await probe.chat(may_think=True)).entries[:3]))
    candidates = [Prompt(prompts.story.messages, text) for text in texts if text.strip()]
    prompts.story = await _best(candidates, probe.complete)


def _thinks(reply: Reply) -> bool:
    """A server without a reasoning parser leaves the mark in the text."""
    return reply.choice.structured or reply.choice.text.lstrip().startswith("<think>")


async def _answer(probe: Probe, prompt: Prompt) -> Reply:
    """Without a thought, if a field can bring that about. The probe keeps that field."""
    first = await probe.chat(prompt)
    for fields in _WITHOUT_THOUGHT if _thinks(first) else ():
        with suppress(Finding):
            reply = await probe.chat(prompt, **fields)
            if reply.choice.text and not _thinks(reply):
                probe.without_thought = fields
                return reply
    return first


async def _best(prompts: Sequence[Prompt], generate: Callable[[Prompt], Awaitable[Reply]]) -> Prompt:
    """The first whose reply opens with enough plain tokens, or else the one with the most."""
    lengths = []
    for prompt in prompts:
        try:
            entries = (await generate(prompt)).entries
        except Finding:
            return prompts[0]  # no other prompt would cure that, and the cases will report it
        lengths.append(len(list(takewhile(lambda entry: entry.picked.plain, entries))))
        if lengths[-1] >= _ENOUGH:
            break
    return prompts[lengths.index(max(lengths))]

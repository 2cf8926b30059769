"""V5 and V8: a stream has the entries of the unstreamed reply, each in the chunk that has its text."""

import math

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import (
    end_entry,
    ended,
    middle,
    rare,
    require_rare_characters,
    shift_effect,
    unmatched_stop,
)
from logparity_conformance.entries import REPLACEMENT, names, read_entries, spelled
from logparity_conformance.gaps import distance
from logparity_conformance.probe import long_enough
from logparity_conformance.replies import Reply, reading
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Wrong, quoted


async def same_entries(trial: Trial, whole: Reply, stream: Reply) -> None:
    ours, theirs = long_enough(whole, 1).entries, stream.choice.entries
    if [entry.picked.key for entry in ours] == [entry.picked.key for entry in theirs]:
        await trial.agree(whole, stream, effect=shift_effect(ours) if len(ours) > 1 else math.inf)
    elif _forked(whole, stream, await trial.tolerance()):
        raise Inconclusive("Noise made the two replies pick different tokens.", whole, stream)
    else:
        raise Wrong(names(ours), names(theirs), whole, stream)


def _forked(whole: Reply, stream: Reply, tolerance: float) -> bool:
    """Whether the model really wrote something else, as it may where two tokens nearly tie."""
    other_text = whole.choice.text.rstrip(REPLACEMENT) != stream.choice.text.rstrip(REPLACEMENT)
    for one, other in zip(whole.entries, stream.choice.entries, strict=False):
        if one.picked.key != other.picked.key:
            if one.picked.plain and other.picked.plain:
                return distance(one, other) <= tolerance
            return other_text
    # One of them picked the end token, which has no entry.
    return other_text and bool(stream.choice.entries) and (whole.choice.ended or stream.choice.ended)


@case("V5.chat", Basis.SPEC, "A chat stream has the unstreamed reply's entries")
async def chat(trial: Trial) -> None:
    await same_entries(trial, await trial.chat(), await trial.chat(stream=True))


@case("V5.completions", Basis.SPEC, "A completions stream has the unstreamed reply's entries")
async def completions(trial: Trial) -> None:
    await same_entries(trial, await trial.complete(), await trial.complete(stream=True))


@case("V5.fragments", Basis.SPEC, "Pieces of a character are not lost from a stream", PROXY_OR_REFUSAL)
async def fragments(trial: Trial) -> None:
    whole = await trial.ask(await rare(trial))
    require_rare_characters(whole)
    await same_entries(trial, whole, await trial.ask(await rare(trial), stream=True))


@case("V5.held-back", Basis.SPEC, "Tokens held back for a stop string arrive unchanged")
async def held_back(trial: Trial) -> None:
    story = await trial.story()
    # The stop string is never completed, so the reply without it is the one to match.
    await same_entries(trial, story, await trial.ask(stream=True, stop=unmatched_stop(story)))


@case("V5.stop", Basis.SPEC, "A stream that a stop string ends has the unstreamed reply's entries")
async def stop(trial: Trial) -> None:
    stops = [spelled(middle(await trial.story()))]
    whole, stream = await trial.ask(stop=stops), await trial.ask(stop=stops, stream=True)
    if whole.choice.ended != stream.choice.ended and whole.choice.text != stream.choice.text:
        raise Inconclusive("Only one of the two replies reached the stop string.", whole, stream)
    await same_entries(trial, whole, stream)
    if not whole.choice.ended:
        raise Inconclusive("The replies did not reach the stop string.", whole, stream)


@case("V5.end", Basis.SPEC, "A stream that the model ends has the unstreamed reply's entries")
async def end(trial: Trial) -> None:
    await same_entries(trial, await ended(trial), await ended(trial, stream=True))


@case("V8.in-step", Basis.OBSERVED, "A chunk's entries spell its text, also while a stop string might begin")
async def in_step(trial: Trial) -> None:
    story = await trial.story()
    entries = story.entries[:-1] if end_entry(story) else story.entries
    if story.choice.structured or not all(entry.picked.plain for entry in entries):
        raise Inconclusive("The reply has reasoning, or tokens that are not plain text.", story)
    for stream in (await trial.ask(stream=True), await trial.ask(stream=True, stop=unmatched_stop(story))):
        for part in stream.choice.parts:
            with reading(stream.exchange):
                text = part.get("text") or (part.get("delta") or {}).get("content") or ""
                listed = [entry for entry in read_entries(part.get("logprobs") or {}) if entry.picked.plain]
            # A server that does not repeat itself may write other characters here than in the first reply.
            if text.strip() and text.isascii() and spelled(listed).strip() != text.strip():
                raise Wrong(f"entries that spell {quoted(text)}", names(listed), stream)

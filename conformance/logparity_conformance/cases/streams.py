"""V5: a stream has the entries of the unstreamed reply, also where its text and its tokens fall out of step."""

import math

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import ended, middle, require_rare_characters, shift_effect, unmatched_stop
from logparity_conformance.entries import REPLACEMENT, names, spelled
from logparity_conformance.gaps import distance
from logparity_conformance.probe import long_enough
from logparity_conformance.replies import Reply
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Wrong


async def _same_entries(trial: Trial, whole: Reply, stream: Reply) -> None:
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
    await _same_entries(trial, await trial.chat(), await trial.chat(stream=True))


@case("V5.completions", Basis.SPEC, "A completions stream has the unstreamed reply's entries")
async def completions(trial: Trial) -> None:
    await _same_entries(trial, await trial.complete(), await trial.complete(stream=True))


@case("V5.fragments", Basis.SPEC, "Pieces of a character are not lost from a stream", PROXY_OR_REFUSAL)
async def fragments(trial: Trial) -> None:
    whole = await trial.ask(trial.prompts.rare)
    require_rare_characters(whole)
    await _same_entries(trial, whole, await trial.ask(trial.prompts.rare, stream=True))


@case("V5.held-back", Basis.SPEC, "Tokens held back for a stop string arrive unchanged")
async def held_back(trial: Trial) -> None:
    story = await trial.story()
    # The stop string is never completed, so the reply without it is the one to match.
    await _same_entries(trial, story, await trial.ask(stream=True, stop=unmatched_stop(story)))


@case("V5.stop", Basis.SPEC, "A stream that a stop string ends has the unstreamed reply's entries")
async def stop(trial: Trial) -> None:
    stops = [spelled(middle(await trial.story()))]
    whole, stream = await trial.ask(stop=stops), await trial.ask(stop=stops, stream=True)
    if whole.choice.ended != stream.choice.ended and whole.choice.text != stream.choice.text:
        raise Inconclusive("Only one of the two replies reached the stop string.", whole, stream)
    await _same_entries(trial, whole, stream)


@case("V5.end", Basis.SPEC, "A stream that the model ends has the unstreamed reply's entries")
async def end(trial: Trial) -> None:
    await _same_entries(trial, await ended(trial), await ended(trial, stream=True))

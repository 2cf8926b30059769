"""V2: each position lists its own most likely tokens."""

from collections import Counter
from contextlib import suppress

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import hot, unlikely_pick, unmatched_stop
from logparity_conformance.entries import Entry
from logparity_conformance.probe import ALTERNATIVES, long_enough
from logparity_conformance.replies import Reply
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Refused, Wrong


def _all_differ(reply: Reply) -> None:
    entries = long_enough(reply, 3).entries
    if not any(entry.top for entry in entries):
        raise Inconclusive("The reply lists no alternatives.", reply, cause="V2.count")
    first_seen: dict[object, int] = {}
    for position, entry in enumerate(entries):
        earlier = first_seen.setdefault(entry.top, position)
        # An entry that was sent twice is V5's business, and a model in a loop may really repeat a rounded list.
        if entry.top and entries[earlier].picked != entry.picked and _disowns(entry, entries[earlier]):
            raise Wrong(
                f"alternatives of its own for {entry.picked} at position {position}",
                f"those of position {earlier} again: {entry}",
                reply,
            )


def _disowns(entry: Entry, earlier: Entry) -> bool:
    """Whether the shared list fails to hold one of the two picks at that pick's own value."""
    return entry.picked not in entry.top or earlier.picked not in entry.top


@case(
    "V2.positions",
    Basis.SPEC,
    "No position repeats another's alternatives",
    "The proxy repairs this, as does SGLang 0.3.6.",
)
async def positions(trial: Trial) -> None:
    _all_differ(await trial.story())


@case(
    "V2.positions-stream",
    Basis.SPEC,
    "In a stream too, each token of a chunk has its own alternatives",
    "The proxy repairs this, as does SGLang 0.5.21.",
)
async def positions_in_stream(trial: Trial) -> None:
    _all_differ(await trial.ask(stream=True))
    _all_differ(await trial.ask(stream=True, stop=unmatched_stop(await trial.story())))


@case(
    "V2.count", Basis.OBSERVED, "Each position has as many alternatives as were asked for, none twice", PROXY_OR_REFUSAL
)
async def count(trial: Trial) -> None:
    # A server that drafts tokens from the prompt does so where the reply repeats it.
    for reply in (long_enough(await trial.chat(), 1), await trial.chat(trial.prompts.repetitive, max_tokens=7)):
        for position, entry in enumerate(reply.entries):
            twice = any(times > 1 and not token.blurred for token, times in Counter(entry.top).items())
            if len(entry.top) != ALTERNATIVES or twice:
                actual = f"position {position}: {len(entry.top)}, {entry}"
                raise Wrong(f"{ALTERNATIVES} different tokens", actual, reply)


@case("V2.order", Basis.OBSERVED, "The most likely alternative comes first, whatever was picked")
async def order(trial: Trial) -> None:
    replies = [await trial.chat(), await trial.chat(k=2, temperature=1.5, max_tokens=8)]
    if await trial.chats():
        with suppress(Inconclusive, Refused):
            replies.append(await unlikely_pick(trial))
    tested = False
    for reply in replies:
        for entry in reply.entries:
            ranked = Entry(entry.picked, tuple(entry.ranked))
            if ranked.top != entry.top:
                raise Wrong(str(ranked), str(entry), reply)
            tested |= len(entry.top) > 1 and entry.picked.logprob < entry.top[0].logprob
    if not tested:
        raise Inconclusive("Every pick was the most likely token.", *replies)


@case("V2.displaced", Basis.SPEC, "An unlikely pick does not push a true alternative out of the list")
async def displaced(trial: Trial) -> None:
    story, tolerance = await trial.story(), await trial.tolerance()
    replies = [await hot(trial)]
    with suppress(Inconclusive, Refused):
        replies.append(await unlikely_pick(trial))
    plain = story.entries[0]
    tested = False
    for reply, asked in zip(replies, (2, ALTERNATIVES), strict=False):
        entries = [entry for entry in reply.entries if len(entry.top) >= asked and not entry.picked.blurred]
        # A completions map rightly holds such a pick as one key more.
        tested |= any(not entry.listed(entry.picked) or len(entry.top) > asked for entry in entries)
        if not entries or (entry := entries[0]) is not reply.entries[0] or len(entry.top) > asked:
            continue
        if entry.ranked[-1].key != entry.picked.key or len(plain.top) < asked:
            continue
        # Temperature keeps the order of tokens, so the plain reply says what belongs in the list.
        known = plain.listed(entry.picked)
        value = known.logprob if known else plain.ranked[-1].logprob
        if not known and abs(entry.ranked[0].logprob - plain.ranked[0].logprob) <= tolerance:
            value = min(value, entry.picked.logprob)
        for token in plain.ranked[:asked]:
            if token.logprob > value + tolerance and not token.blurred and not entry.listed(token):
                raise Wrong(f"{token} in the list", f"the pick {entry.picked} in its place: {entry}", story, reply)
    if not tested:
        raise Inconclusive("No pick was seen to fall outside its list.", *replies)

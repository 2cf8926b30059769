"""B1 and B2: a bias takes effect, or the request is refused."""

from logparity_conformance.cases.case import Basis, case
from logparity_conformance.cases.setups import SAFE_IDS, first_id, forced
from logparity_conformance.entries import spelled
from logparity_conformance.replies import read_document, reading
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Wrong, quoted

_EMULATED = "The proxy applies it at temperature 0 where it can prove the pick, and refuses the request elsewhere."


@case("B1.force", Basis.SPEC, "A bias of 100 forces its token", _EMULATED)
async def force(trial: Trial) -> None:
    plain = (await trial.story()).entries[0]
    replies = [await forced(trial, token) for token in SAFE_IDS[:3]]
    picks = [reply.entries[0].picked for reply in replies]
    # Which tokens the ids stand for is unknown, but they are three different ones.
    if any(not plain.listed(pick) for pick in picks) and len({pick.key for pick in picks}) > 1:
        return
    # In some vocabularies they are control tokens, which some servers write as nothing.
    if all(pick.blurred for pick in picks) and not plain.picked.blurred:
        return
    if len({pick.key for pick in picks}) == len(picks):
        raise Inconclusive("The forced ids may be among the likely tokens.", *replies)
    actual = quoted([pick.text for pick in picks])
    raise Wrong(f"three different tokens for the ids {SAFE_IDS[:3]}", actual, *replies[:2])


@case("B1.ban", Basis.SPEC, "A bias of -100 bans its token", _EMULATED)
async def ban(trial: Trial) -> None:
    token, plain = await first_id(trial)
    favourite = plain.entries[0].picked
    if not favourite.plain:
        raise Inconclusive("The first token cannot be told from others by its text.", plain)
    reply = await trial.ask(max_tokens=1, logit_bias={str(token): -100})
    for entry in reply.choice.entries[:1]:
        # A vocabulary may have a second token with the same text, which the plain list then shows.
        if entry.picked.key == favourite.key and sum(t.key == favourite.key for t in plain.entries[0].top) < 2:
            raise Wrong(f"any token but {quoted(favourite.text)}, id {token}", str(entry.picked), reply)
        if (passed_over := entry.listed(favourite)) and passed_over.logprob <= entry.picked.logprob:
            raise Inconclusive("Noise put another token first, so the ban had nothing to do.", plain, reply)


@case("B2.text-key", Basis.CHOICE, "A key that is text means the token with those bytes", _EMULATED)
async def text_key(trial: Trial) -> None:
    # A server that expects numbers may die of a word, so only one that publishes its vocabulary is sent one.
    listing = await trial.send("/vocabulary")
    with reading(listing):
        words = [token["token"] for token in read_document(listing)["tokens"] if not token["special"]]
        words = [word for word in words if word.isascii() and word.isalpha()]
    plain = (await trial.story()).entries[0]
    likely = {token.text for token in plain.tokens}
    word = next((word for word in words if word not in likely), None)
    if word is None:
        raise Inconclusive("The vocabulary has no plain word.", listing)
    reply = await trial.ask(max_tokens=1, logit_bias={word: 100})
    if (picked := spelled(reply.entries)) != word:
        raise Wrong(quoted(word), quoted(picked), reply)

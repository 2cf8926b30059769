"""L1, L2, L4 and L5: logprobs on the completions route."""

from contextlib import suppress

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import SAFE_IDS, ended, middle, token_ids
from logparity_conformance.cases.tokens import every_token_listed
from logparity_conformance.entries import names, spelled
from logparity_conformance.gaps import Pairs, distance, same_context
from logparity_conformance.probe import ALTERNATIVES, long_enough
from logparity_conformance.replies import Reply
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Malformed, Refused, Wrong, quoted

_ARRAYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@case("L1.shape", Basis.SPEC, "logprobs is four arrays of one length")
async def shape(trial: Trial) -> None:
    try:
        reply = await trial.complete()
    except Malformed as failure:
        raise Wrong("a reply in OpenAI's shape", failure.detail, *failure.evidence) from None
    logprobs = reply.choice.parts[0].get("logprobs")
    if not isinstance(logprobs, dict):
        raise Wrong(", ".join(_ARRAYS), f"logprobs: {quoted(logprobs)}", reply)
    lengths = {name: len(column) for name, column in logprobs.items() if isinstance(column, list)}
    if {lengths.get(name) for name in _ARRAYS} != {len(reply.choice.entries)}:
        raise Wrong(f"{', '.join(_ARRAYS)}, all of one length", f"the lengths {quoted(lengths)}", reply)


@case("L1.zero", Basis.SPEC, "logprobs: 0 turns logprobs on")
async def zero(trial: Trial) -> None:
    reply = await trial.complete(k=0, max_tokens=1)
    if not reply.choice.text:
        raise Inconclusive("The model wrote nothing.", reply)
    if not reply.choice.entries:
        raise Wrong("the picked token's value", f"logprobs: {quoted(reply.choice.parts[0].get('logprobs'))}", reply)


@case("L1.picked", Basis.SPEC, "Each map has the top k and the picked token")
async def picked(trial: Trial) -> None:
    replies = [await trial.complete(), await trial.complete(k=1, temperature=1.5, max_tokens=6)]
    if all(entry.picked in entry.ranked[:1] for entry in replies[1].entries):
        with suppress(Refused):
            replies.append(await trial.complete(k=1, max_tokens=1, logit_bias={str(SAFE_IDS[0]): 100}))
    tested = False
    for reply, asked in zip(replies, (ALTERNATIVES, 1, 1), strict=False):
        for entry in reply.entries:
            if not all(token.plain for token in entry.tokens):
                continue
            # A vocabulary may spell two tokens alike, which then share a key.
            if not entry.listed(entry.picked) or not max(asked - 1, 1) <= len(entry.top) <= asked + 1:
                raise Wrong(f"the best {asked} and {entry.picked}", str(entry), reply)
            tested |= len(entry.top) > asked
    if not tested:
        raise Inconclusive("No pick was seen to fall outside its map.", *replies)


@case("L2.stop", Basis.CHOICE, "Tokens that a stop string cuts keep their entries", PROXY_OR_REFUSAL)
async def stop(trial: Trial) -> None:
    reply = await trial.complete(stop=[spelled(middle(await trial.complete()))])
    every_token_listed(reply, but_the_end=False)
    if not reply.choice.ended:
        raise Inconclusive("The reply did not reach the stop string.", reply)


@case("L2.end-token", Basis.CHOICE, "The end token has an entry", PROXY_OR_REFUSAL)
async def end_token(trial: Trial) -> None:
    _ = (await trial.complete()).entries
    # A bare prompt seldom ends soon, so the end token is learnt from a chat reply and then forced.
    finished = await ended(trial, return_token_ids=True)
    if not (ids := token_ids(finished)):
        raise Inconclusive("The server does not give the end token's id.", finished)
    reply = await trial.complete(max_tokens=2, logit_bias={str(ids[-1]): 100})
    if not reply.choice.ended or reply.choice.text:
        raise Inconclusive("The end token could not be forced.", reply)
    if len(reply.choice.entries) != 1:
        raise Wrong("one entry, the end token's", names(reply.choice.entries), reply)


@case("L4.ids", Basis.SPEC, "A prompt of ids is used as given", PROXY_OR_REFUSAL)
async def ids(trial: Trial) -> None:
    for prompt in (list(SAFE_IDS), [list(SAFE_IDS)]):
        reply = await trial.complete(prompt, max_tokens=1)
        if reply.prompt_tokens is None:
            raise Inconclusive("The reply does not count the prompt's tokens.", reply)
        if reply.prompt_tokens != len(SAFE_IDS):
            raise Wrong(f"{len(SAFE_IDS)} prompt tokens", str(reply.prompt_tokens), reply)


@case("L4.no-template", Basis.SPEC, "No chat template is put around a prompt")
async def no_template(trial: Trial) -> None:
    reply = await trial.complete("a", None, max_tokens=1)
    if reply.prompt_tokens is None:
        raise Inconclusive("The reply does not count the prompt's tokens.", reply)
    # A start token, a dummy space and the letter.
    if reply.prompt_tokens > 3:
        raise Wrong("at most 3 prompt tokens for one letter", str(reply.prompt_tokens), reply)


@case("L4.batch", Basis.SPEC, "Each prompt of a list gets the values that it gets alone")
async def batch(trial: Trial) -> None:
    story, other = long_enough(await trial.complete(), 1), trial.prompts.neighbour.text
    both = await trial.complete([other, trial.prompts.story.text], max_tokens=2)
    if sorted(both.choices) != [0, 1] or not both.choices[1].entries:
        raise Wrong("choices 0 and 1, with entries", f"choices {list(both.choices)}", both)

    def second_prompt(alone: Reply, together: Reply) -> Pairs:
        return same_context(alone.entries, together.choices[1].entries if 1 in together.choices else [])

    mix_up = max((distance(story.entries[0], entry) for entry in both.choices[0].entries[:1]), default=0.0)
    await trial.agree(story, both, effect=mix_up, pair=second_prompt)


@case("L5.generated", Basis.OBSERVED, "text_offset counts from the start of the prompt")
async def offsets(trial: Trial) -> None:
    reply = long_enough(await trial.complete(), 2)
    expected = [len(trial.prompts.story.text)]
    for entry in reply.entries[:-1]:
        if not entry.picked.plain or not reply.choice.text.startswith(entry.picked.text, expected[-1] - expected[0]):
            break
        expected.append(expected[-1] + len(entry.picked.key))
    if (actual := [entry.offset for entry in reply.entries[: len(expected)]]) != expected:
        raise Wrong(str(expected), quoted(actual), reply)

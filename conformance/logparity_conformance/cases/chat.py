"""C1, C2 and C4: logprobs on the chat route."""

import math
from itertools import takewhile

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import end_entry, ended, middle, rare, require_rare_characters
from logparity_conformance.cases.tokens import every_token_listed
from logparity_conformance.entries import REPLACEMENT, Entry, names, spelled
from logparity_conformance.gaps import Pairs, same_context
from logparity_conformance.probe import long_enough
from logparity_conformance.replies import Choice, Reply
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Malformed, Wrong, quoted
from logparity_conformance.wire import Json

_TOKEN_FIELDS = {"token", "logprob", "bytes"}
_MOST_ALTERNATIVES = 20
_ATTEMPTS = 5


def _items(reply: Reply) -> list[Json]:
    """The entries as they were sent."""
    logprobs = reply.choice.parts[0].get("logprobs")
    if reply.choice.ended and not reply.choice.text and not reply.choice.entries:
        raise Inconclusive("The model wrote nothing.", reply)
    if not (isinstance(logprobs, dict) and logprobs.get("content") and "tokens" not in logprobs):
        raise Wrong("logprobs.content with an entry for each token", f"logprobs: {quoted(logprobs)}", reply)
    return list(logprobs["content"])


def _plain_text(reply: Reply) -> Reply:
    if reply.choice.structured:
        raise Inconclusive("The reply has reasoning, so C3 applies instead.", reply)
    return reply


def _spells_its_text(choice: Choice, entries: list[Entry]) -> bool:
    """Servers differ in whether they trim the text, and in how they show an unfinished last character."""
    return spelled(entries).rstrip(REPLACEMENT).strip() == choice.text.rstrip(REPLACEMENT).strip()


@case("C1.shape", Basis.SPEC, "Entries and alternatives have token, logprob and bytes")
async def shape(trial: Trial) -> None:
    try:
        reply = await trial.chat()
    except Malformed as failure:
        raise Wrong("a reply in OpenAI's shape", failure.detail, *failure.evidence) from None
    for item in _items(reply):
        if not isinstance(item.get("top_logprobs"), list):
            raise Wrong("a list at top_logprobs", quoted(item), reply)
        for each in (item, *item["top_logprobs"]):
            if _TOKEN_FIELDS - each.keys():
                raise Wrong("token, logprob and bytes", f"only {quoted(list(each))}", reply)


@case("C1.zero", Basis.SPEC, "With no alternatives asked for, top_logprobs is an empty list")
async def zero(trial: Trial) -> None:
    for k in (0, None):
        reply = await trial.chat(max_tokens=1, top_logprobs=k)
        if (top := _items(reply)[0].get("top_logprobs", "left out")) != []:
            raise Wrong("top_logprobs: []", f"top_logprobs: {quoted(top)}", reply)


@case("C1.twenty", Basis.OBSERVED, "top_logprobs: 20 gives twenty", PROXY_OR_REFUSAL)
async def twenty(trial: Trial) -> None:
    reply = long_enough(await trial.chat(k=_MOST_ALTERNATIVES, max_tokens=1), 1)
    if (count := len(reply.entries[0].top)) != _MOST_ALTERNATIVES:
        raise Wrong(f"{_MOST_ALTERNATIVES} alternatives", str(count), reply)


@case("C2.join", Basis.OBSERVED, "The entries' bytes join to the content")
async def join(trial: Trial) -> None:
    reply = long_enough(_plain_text(await trial.chat()), 1)
    if not (_spells_its_text(reply.choice, reply.entries) or end_entry(reply)):
        raise Wrong(quoted(reply.choice.text), quoted(spelled(reply.entries)), reply)


@case("C2.end-token", Basis.OBSERVED, "The end token has no entry")
async def end_token(trial: Trial) -> None:
    reply = _plain_text(await ended(trial))
    if end_entry(reply):
        raise Wrong(f"entries for {quoted(reply.choice.text)} alone", names(reply.entries), reply)


@case("C2.stop", Basis.CHOICE, "Tokens inside a stop string have no entry, and those before it have")
async def stop(trial: Trial) -> None:
    stops = [spelled(middle(_plain_text(await trial.chat())))]
    reply = await trial.chat(stop=stops)
    if not reply.choice.ended:
        raise Inconclusive("The reply did not reach the stop string.", reply)
    entries = reply.choice.entries
    # The stop string may begin inside the last token, which then keeps its entry.
    cut = bool(entries) and len(spelled(entries[:-1]).lstrip()) < len(reply.choice.text.lstrip())
    if not (cut and spelled(entries).lstrip().startswith(reply.choice.text.lstrip())) and (
        entries or reply.choice.text
    ):
        raise Wrong(f"entries for {quoted(reply.choice.text)} alone", names(entries), reply)


@case("C2.cut", Basis.CHOICE, "A piece of a character that max_tokens cuts short has its entry", PROXY_OR_REFUSAL)
async def cut(trial: Trial) -> None:
    prompt = await rare(trial)
    whole = await trial.chat(prompt)
    require_rare_characters(whole)
    before = len(list(takewhile(lambda entry: entry.picked.plain, whole.entries)))
    reply = await trial.chat(prompt, max_tokens=before + 1)
    every_token_listed(reply, but_the_end=True)
    if reply.choice.entries and reply.choice.entries[-1].picked.plain:
        raise Inconclusive("The reply did not end inside a character.", reply)


async def _two_choices(trial: Trial, *, stream: bool) -> None:
    single = long_enough(await trial.chat(trial.prompts.open, max_tokens=1), 1)
    for seed in range(trial.seed, trial.seed + _ATTEMPTS):
        reply = await trial.chat(trial.prompts.open, n=2, temperature=1, seed=seed, max_tokens=5, stream=stream or None)
        if len(reply.choices) != 2 or len({choice.text for choice in reply.choices.values()}) == 2:
            break
    indices = list(reply.choices) if stream else sorted(reply.choices)
    if indices != [0, 1]:
        raise Wrong("choices 0 and 1" + ", opened in that order" * stream, f"choices {indices}", reply)
    for index, choice in reply.choices.items():
        entries = choice.entries
        # Pieces of characters, end tokens and entries sent twice have cases of their own.
        if choice.text.isascii() and not (choice.ended or choice.structured) and choice.text not in spelled(entries):
            raise Wrong(f"entries for {quoted(choice.text)} in choice {index}", names(entries), reply)

    def first_tokens(alone: Reply, several: Reply) -> Pairs:
        return [pair for each in several.choices.values() for pair in same_context(alone.entries[:1], each.entries)]

    await trial.agree(single, reply, effect=math.inf, pair=first_tokens)
    if reply.choices[0].text == reply.choices[1].text:
        raise Inconclusive("Both choices have the same text, so a mix-up would not show.", reply)


@case("C4.choices", Basis.SPEC, "With n: 2, each choice has its own entries")
async def choices(trial: Trial) -> None:
    await _two_choices(trial, stream=False)


@case("C4.stream", Basis.OBSERVED, "A stream opens its choices in order, each with its own entries")
async def choices_in_stream(trial: Trial) -> None:
    await _two_choices(trial, stream=True)

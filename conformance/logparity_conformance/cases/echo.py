"""L3, T4 and the echoed parts of L4 and L5: scoring given text, as evaluation harnesses do."""

import math

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import echoed, shift_effect
from logparity_conformance.cases.tokens import RARE_TEXT
from logparity_conformance.entries import Entry, names, spelled
from logparity_conformance.gaps import Pairs, same_context
from logparity_conformance.replies import Reply
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Wrong, quoted

# Short, as a server without prompt scoring is asked for each token in turn by a proxy.
TEXT = "The river runs to the sea"
_LONGER_TEXT = "Seven ships left port on a grey and windy day"


def _added(entries: list[Entry], text: str) -> int:
    """How many tokens stand before those that spell `text`."""
    return next((i for i in range(len(entries)) if spelled(entries[i:]).lstrip(" ").startswith(text)), len(entries))


@case("L3.echo", Basis.SPEC, "echo gives the prompt, with an entry for each token", PROXY_OR_REFUSAL)
async def echo(trial: Trial) -> None:
    reply = await trial.complete(TEXT, echo=True, max_tokens=1)
    entries = reply.choice.entries
    if not reply.choice.text.startswith(TEXT):
        raise Wrong(f"text that starts with {quoted(TEXT)}", quoted(reply.choice.text), reply)
    if "".join(TEXT.split()) not in "".join(spelled(entries).split()):
        raise Wrong(f"entries for {quoted(TEXT)}", names(entries), reply)
    if reply.prompt_tokens and not reply.choice.ended and len(entries) != reply.prompt_tokens + 1:
        raise Wrong(f"entries for {reply.prompt_tokens} prompt tokens and 1 generated", names(entries), reply)


@case("L3.first-null", Basis.OBSERVED, "The first echoed token has null values, and only that one", PROXY_OR_REFUSAL)
async def first_null(trial: Trial) -> None:
    reply = await echoed(trial, TEXT)
    nulls = [position for position, entry in enumerate(reply.entries) if math.isnan(entry.picked.logprob)]
    if nulls != [0] or reply.entries[0].top:
        raise Wrong("null at position 0 alone", f"null at {nulls}, and first {reply.entries[0]}", reply)


@case("L3.max-tokens-zero", Basis.OBSERVED, "max_tokens: 0 scores the prompt and generates nothing", PROXY_OR_REFUSAL)
async def max_tokens_zero(trial: Trial) -> None:
    # To some servers 0 means "no limit". Few of those echo, and stop strings end the replies of the others.
    with_one = await echoed(trial, TEXT)
    reply = await trial.complete(TEXT, echo=True, max_tokens=0, stop=["e", "a", "\n"])
    count = with_one.prompt_tokens or len(with_one.entries) - 1
    if reply.choice.text != TEXT or len(reply.choice.entries) != count:
        actual = f"{quoted(reply.choice.text)} with {names(reply.choice.entries)}"
        raise Wrong(f"{quoted(TEXT)} with {count} entries", actual, reply)


@case("L4.echo-batch", Basis.SPEC, "A prompt is scored the same in a list as alone", PROXY_OR_REFUSAL)
async def echo_batch(trial: Trial) -> None:
    alone = await echoed(trial, TEXT)
    both = await trial.complete([_LONGER_TEXT, TEXT], echo=True, max_tokens=1)

    def second_prompt(first: Reply, second: Reply) -> Pairs:
        return same_context(first.entries[1:], second.choices[1].entries[1:] if 1 in second.choices else [])

    if 1 not in both.choices or len(both.choices[1].entries) != len(alone.entries):
        raise Wrong(f"{names(alone.entries)} in choice 1", names([*both.choices.values()][-1].entries), alone, both)
    await trial.agree(alone, both, effect=shift_effect(alone.entries[1:]), pair=second_prompt)


@case("L5.echo", Basis.OBSERVED, "Echoed offsets count characters, not bytes", PROXY_OR_REFUSAL)
async def offsets(trial: Trial) -> None:
    reply = await echoed(trial, RARE_TEXT)
    entries = reply.entries[: reply.prompt_tokens or -1]
    start = _added(entries, RARE_TEXT)
    if start == len(entries):
        # The pieces' bytes are lost (T2), but the last token is whole and its place is known.
        entries = entries[-1:]
        expected = [len(RARE_TEXT) - len(entries[0].picked.key)]
    else:
        data = b"".join(entry.picked.key for entry in entries[start:])
        cursor = len(data.lstrip(b" ")) - len(data)  # a dummy space takes no room
        expected = [0] * start
        for entry in entries[start:]:
            expected.append(len(RARE_TEXT.encode()[: max(cursor, 0)].decode(errors="ignore")))
            cursor += len(entry.picked.key)
    if (actual := [entry.offset for entry in entries]) != expected:
        raise Wrong(f"{expected} for {names(entries)}", quoted(actual), reply)


@case("T4.start-token", Basis.CHOICE, "A prompt gets its start token once, and echo lists it", PROXY_OR_REFUSAL)
async def start_token(trial: Trial) -> None:
    reply = await echoed(trial, TEXT)
    added = reply.entries[: _added(reply.entries, TEXT)]
    if len(added) == len(reply.entries):
        raise Inconclusive("The echoed tokens do not spell the prompt.", reply)
    if added and added[0].picked.plain:
        # A prompt that already has the token must not get another.
        reply = await trial.complete(added[0].picked.text + TEXT, echo=True, max_tokens=1)
    if len({entry.picked.key for entry in reply.entries[:2]}) < 2:
        raise Wrong("the start token once", names(reply.entries), reply)
    if reply.prompt_tokens and len(reply.entries) < reply.prompt_tokens + (not reply.choice.ended):
        raise Wrong(f"entries for all {reply.prompt_tokens} prompt tokens", names(reply.entries), reply)

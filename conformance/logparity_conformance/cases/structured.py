"""C3, and V5 for it: replies that think or call a tool. OpenAI lists no tokens for either, so these are choices."""

from contextlib import suppress

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import call, has_clear_lead, thought
from logparity_conformance.cases.streams import same_entries
from logparity_conformance.cases.tokens import every_token_listed
from logparity_conformance.entries import REPLACEMENT, spelled
from logparity_conformance.replies import Reply, read_reply
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Refused, Wrong, quoted


async def _structured(trial: Trial) -> list[Reply]:
    """A thought and a call, or as many of the two as there are."""
    replies = []
    with suppress(Inconclusive):
        replies.append(await thought(trial))
    try:
        replies.append(await call(trial))
    except Refused:
        if not replies:
            raise
    except Inconclusive as finding:
        if not replies:
            raise Inconclusive("The model neither reasoned nor called the tool.", *finding.evidence) from None
    return replies


async def _varied(trial: Trial, reply: Reply, **fields: object) -> Reply:
    return read_reply(await trial.send(reply.exchange.path, (reply.exchange.body or {}) | fields))


def _said(reply: Reply) -> list[str]:
    """In the order of writing. A parser trims its fields, and may spell a call's arguments anew."""
    parts = (reply.choice.reasoning, reply.choice.text, *reply.choice.calls)
    return [part.rstrip(REPLACEMENT).strip() for part in parts]


@case("C3.count", Basis.CHOICE, "Reasoning and tool calls have an entry for every token", PROXY_OR_REFUSAL)
async def count(trial: Trial) -> None:
    for reply in await _structured(trial):
        every_token_listed(reply, but_the_end=True)


@case("C3.spelling", Basis.CHOICE, "The entries spell the reasoning, the content and the calls", PROXY_OR_REFUSAL)
async def spelling(trial: Trial) -> None:
    replies = await _structured(trial)
    # Pieces of characters have cases of their own.
    plain = [reply for reply in replies if "".join(_said(reply)).isascii()]
    if not plain:
        raise Inconclusive("The replies are not plain text.", *replies)
    for reply in plain:
        written = spelled(reply.choice.entries)
        for part in _said(reply):
            if part not in written:
                raise Wrong(f"entries that spell {quoted(part)}", quoted(written), reply)


@case("C3.same-message", Basis.CHOICE, "Asking for logprobs changes neither a thought nor a call", PROXY_OR_REFUSAL)
async def same_message(trial: Trial) -> None:
    for reply in await _structured(trial):
        bare = await _varied(trial, reply, logprobs=None, top_logprobs=None)
        # In a reply that was cut short, C3 lets half a character be added to the content.
        compared = slice(None if reply.choice.ended else 1)
        if _said(bare)[compared] == _said(reply)[compared]:
            continue
        tolerance = await trial.tolerance()
        if not reply.choice.entries or not all(has_clear_lead(entry, tolerance) for entry in reply.choice.entries):
            raise Inconclusive("The replies differ, but noise could have decided a pick.", bare, reply)
        raise Wrong(quoted(_said(bare), 300), quoted(_said(reply), 300), bare, reply)


@case("V5.reasoning", Basis.CHOICE, "A streamed thought has the unstreamed reply's entries", PROXY_OR_REFUSAL)
async def streamed_thought(trial: Trial) -> None:
    whole = await thought(trial)
    await same_entries(trial, whole, await _varied(trial, whole, stream=True))


@case("V5.call", Basis.CHOICE, "A streamed tool call has the unstreamed reply's entries", PROXY_OR_REFUSAL)
async def streamed_call(trial: Trial) -> None:
    whole = await call(trial)
    await same_entries(trial, whole, await _varied(trial, whole, stream=True))

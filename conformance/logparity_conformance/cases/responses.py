"""R: the Responses API gives the entries of chat, in its own shapes. A server may refuse it."""

from dataclasses import replace

from logparity_conformance.cases.case import Basis, case
from logparity_conformance.cases.streams import same_entries
from logparity_conformance.entries import Entry, spelled
from logparity_conformance.probe import ALTERNATIVES, LENGTH, long_enough
from logparity_conformance.replies import Reply, read_reply, reading
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Refused, Wrong, quoted
from logparity_conformance.wire import RESPONSES, Json

_INSTRUCTIONS = "Answer like a sailor."
_TEXT_EVENTS = [
    *("created", "output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
    *("content_part.done", "output_item.done"),
]


async def _respond(trial: Trial, **fields: object) -> Reply:
    asked: Json = {"input": trial.prompts.story.messages, "max_output_tokens": LENGTH, "temperature": 0, "store": False}
    asked |= {"include": ["message.output_text.logprobs"], "top_logprobs": ALTERNATIVES}
    asked |= trial.without_thought
    if effort := asked.pop("reasoning_effort", None):
        asked["reasoning"] = {"effort": effort}
    return read_reply(await trial.send(RESPONSES, asked | fields))


async def _plain(trial: Trial, **fields: object) -> Reply:
    """One whose entries should be all of chat's."""
    reply = await _respond(trial, **fields)
    # One token alone may not show that it opens a thought.
    if any(each.choice.structured for each in (reply, await _respond(trial), await trial.chat())):
        raise Inconclusive("The model reasons first, and a response need not list those tokens.", reply)
    return reply


@case("R1.instructions", Basis.SPEC, "Instructions are a system message")
async def instructions(trial: Trial) -> None:
    reply = await _plain(trial, instructions=_INSTRUCTIONS, max_output_tokens=1)
    messages = [{"role": "system", "content": _INSTRUCTIONS}, *trial.prompts.story.messages]
    chat = await trial.chat(messages=messages, max_tokens=1)
    if None in (reply.prompt_tokens, chat.prompt_tokens):
        raise Inconclusive("The replies do not count their prompts.", reply, chat)
    if reply.prompt_tokens != chat.prompt_tokens:
        raise Wrong(f"a prompt of {chat.prompt_tokens} tokens, as in chat", f"{reply.prompt_tokens}", chat, reply)


@case("R2.entries", Basis.SPEC, "A response has the entries of the same chat")
async def entries(trial: Trial) -> None:
    reply = await _plain(trial)
    await same_entries(trial, await trial.chat(), reply)


@case("R2.temperature", Basis.OBSERVED, "A response's values do not change with the temperature")
async def temperature(trial: Trial) -> None:
    greedy, cool = long_enough(await _plain(trial), 1), await _plain(trial, temperature=0.25, max_output_tokens=1)
    spread = greedy.entries[0].ranked[0].logprob - greedy.entries[0].ranked[-1].logprob if greedy.entries[0].top else 0
    await trial.agree(greedy, cool, effect=spread)


@case("R2.bytes", Basis.SPEC, "Every entry of a response has bytes, and they spell its text")
async def own_bytes(trial: Trial) -> None:
    reply = long_enough(await _plain(trial), 1)
    if lacking := [token for entry in reply.entries for token in entry.tokens if token.data is None]:
        raise Wrong("a list of bytes for every token", f"none for {lacking[0]}", reply)
    if spelled(reply.entries).strip() != reply.choice.text.strip():
        raise Wrong(quoted(reply.choice.text), quoted(spelled(reply.entries)), reply)


@case("R3.order", Basis.SPEC, "A response's events come in OpenAI's order, and are numbered")
async def order(trial: Trial) -> None:
    stream = await _plain(trial, stream=True)
    with reading(stream.exchange):
        kinds = list(dict.fromkeys(event["type"].removeprefix("response.") for event in stream.documents))
        numbers = [event.get("sequence_number") for event in stream.documents]
    if [kind for kind in kinds if kind in _TEXT_EVENTS] != _TEXT_EVENTS or kinds[-1] not in ("completed", "incomplete"):
        raise Wrong(f"{', '.join(_TEXT_EVENTS)} and the end", quoted(", ".join(kinds), 300), stream)
    if numbers != list(range(len(numbers))):
        raise Wrong("sequence numbers that count from 0", quoted(numbers), stream)


@case("R3.deltas", Basis.SPEC, "A response's deltas have the entries of the whole response")
async def deltas(trial: Trial) -> None:
    whole, stream = await _plain(trial), await _plain(trial, stream=True)
    for reply in (whole, stream):  # a delta need not have bytes, so tokens are compared by their spelling
        reply.choice.entries[:] = map(_without_bytes, reply.choice.entries)
    await same_entries(trial, whole, stream)


def _without_bytes(entry: Entry) -> Entry:
    picked, *top = (replace(token, data=None) for token in entry.tokens)
    return replace(entry, picked=picked, top=tuple(top))


@case("R4.unknown", Basis.SPEC, "An unknown previous_response_id is an error, and is not ignored")
async def unknown(trial: Trial) -> None:
    await _respond(trial)
    try:
        reply = await _respond(trial, previous_response_id="resp_0", max_output_tokens=1)
    except Refused:
        return
    raise Wrong("an error", "HTTP 200", reply)

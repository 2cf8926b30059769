"""Replies that several cases examine, each made without knowing the model or its tokenizer."""

from contextlib import suppress
from typing import Any

from logparity_conformance.entries import Entry, names, spelled
from logparity_conformance.gaps import distance
from logparity_conformance.probe import long_enough
from logparity_conformance.prompts import EMOJI, RARE, WEATHER, Prompt
from logparity_conformance.replies import Reply, read_document
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import CannotRun, Inconclusive, Malformed, Refused, Wrong, quoted

# An id outside the vocabulary ends some servers. Every vocabulary has these, mostly as ASCII letters.
SAFE_IDS = (70, 71, 72, 73, 74, 75)
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


async def forced(trial: Trial, token: int = SAFE_IDS[0]) -> Reply:
    return long_enough(await trial.ask(max_tokens=1, logit_bias={str(token): 100}), 1)


async def unlikely_pick(trial: Trial) -> Reply:
    """A reply whose pick a bias has moved away from the likely tokens."""
    plain = (await trial.story()).entries[0]
    for token in SAFE_IDS[:2]:
        reply = await forced(trial, token)
        if plain.listed(reply.entries[0].picked) is None:
            return reply
    raise Inconclusive("A bias did not move the pick to an unlikely token.", reply, cause="B1.force")


async def hot(trial: Trial) -> Reply:
    """Sampled so that some picks fall outside a short list."""
    return await trial.ask(k=2, temperature=1.5, max_tokens=8)


async def ended(trial: Trial, **fields: Any) -> Reply:
    """A chat reply that the model ended itself."""
    reply = await trial.chat(trial.prompts.brief, 5, **fields)
    if not reply.choice.ended:
        raise Inconclusive("The model did not end its reply within the limit.", reply)
    return reply


def end_entry(reply: Reply) -> Entry | None:
    """The last entry of an ended reply, if the text is complete without it."""
    entries, text = reply.entries, reply.choice.text
    if not (reply.choice.ended and entries) or entries[-1].picked.key.isspace():
        return None
    return entries[-1] if spelled(entries[:-1]).strip() == text.strip() else None


async def rare(trial: Trial) -> Prompt:
    """A prompt that is answered with characters in pieces, if there is one."""
    for prompt in (trial.prompts.rare, EMOJI):
        if _has_pieces(await trial.ask(prompt)):
            return prompt
    return trial.prompts.rare


def require_rare_characters(reply: Reply) -> None:
    if not _has_pieces(reply):
        raise Inconclusive("The model wrote no character that takes several tokens.", reply)


def _has_pieces(reply: Reply) -> bool:
    """A server may hide the pieces of a character by blurring, merging or dropping them."""
    choice = reply.choice
    unusual = {char for char in choice.text + spelled(choice.entries) if not char.isascii()}
    is_short = len(choice.entries) + choice.ended < (reply.completion_tokens or 0)
    shows_pieces = any(entry.picked.fragment or entry.picked.blurred for entry in choice.entries[:-1])
    return bool(unusual & set(RARE) or (unusual and (is_short or shows_pieces)))


async def repeating(trial: Trial) -> dict[str, Any]:
    """The arguments of a request whose reply repeats a token, if there is one."""
    short: dict[str, Any] = {"prompt": trial.prompts.repetitive, "max_tokens": 7}
    for arguments in (short, {"may_think": True, "max_tokens": 20}):
        if repeats(await trial.ask(**arguments)):
            return arguments
    return short


def repeats(reply: Reply) -> bool:
    return len({entry.picked.key for entry in reply.entries}) < len(reply.entries)


async def thought(trial: Trial) -> Reply:
    if not (await trial.chat(may_think=True)).choice.reasoning:
        raise Inconclusive("The model does not reason, or the server does not set its reasoning apart.")
    return await trial.chat(may_think=True, max_tokens=32)


async def offered_a_tool(trial: Trial) -> Reply:
    # Only offered: forcing a call needs a grammar, and grammars have ended servers.
    return await trial.chat(WEATHER, tools=[_TOOL], max_tokens=32)


async def call(trial: Trial) -> Reply:
    reply = await offered_a_tool(trial)
    if not reply.choice.calls:
        raise Inconclusive("The model did not call the tool.", reply)
    return reply


def middle(reply: Reply) -> list[Entry]:
    """Three tokens whose text first appears where they stand, to make stop strings from."""
    entries = reply.entries
    for start in range(1, len(entries) - 3):
        run = entries[start : start + 3]
        first_here = spelled(entries).find(spelled(run)) == len(spelled(entries[:start]))
        if first_here and spelled(run) in reply.choice.text and all(entry.picked.plain for entry in run):
            return run
    raise Inconclusive(f"No stop string can be made from {names(entries)}.", reply)


def unmatched_stop(reply: Reply) -> list[str]:
    """A stop string that the reply begins and never finishes, so that a server holds tokens back."""
    return [spelled(middle(reply)) + "@@"]


async def echoed(trial: Trial, text: str) -> Reply:
    reply = await trial.complete(text, echo=True, max_tokens=1)
    if not reply.choice.text.lstrip().startswith(text.lstrip()[:8]) or len(reply.choice.entries) < 3:
        raise CannotRun("The server does not echo a prompt's entries.", reply, cause="L3.echo")
    return reply


def token_ids(reply: Reply) -> list[int]:
    """The generated ids, from wherever the server has put them."""
    ids = reply.choice.parts[0].get("token_ids") or [entry.id for entry in reply.choice.entries]
    return ids if isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids) else []


async def first_id(trial: Trial) -> tuple[int, Reply]:
    """The id of the story's first token, and the reply that has it."""
    story = await trial.story()
    if ids := token_ids(story):
        return ids[0], story
    with suppress(Refused, Malformed):
        reply = await trial.ask(max_tokens=1, return_token_ids=True)
        if (ids := token_ids(reply)) and reply.entries:
            return ids[0], reply
    with suppress(Refused, Malformed, AttributeError):
        body = {"prompt": story.entries[0].picked.text, "add_special_tokens": False}
        ids = read_document(await trial.send("/tokenize", body)).get("tokens")
        # A tokenizer may add a space to a lone word, so the id has to prove itself.
        single = isinstance(ids, list) and len(ids) == 1 and type(ids[0]) is int
        if single and (await forced(trial, ids[0])).entries[0].picked.key == story.entries[0].picked.key:
            return ids[0], story
    raise Inconclusive("The server gives no way to learn a token's id.", story)


def shift_effect(entries: list[Entry]) -> float:
    """How far values would move if they belonged to the next position."""
    return max(map(distance, entries, entries[1:]), default=0.0)


async def same_path(trial: Trial, greedy: Reply, other: Reply) -> None:
    """Hold `other` to the greedy reply's text, unless they part where noise could decide the pick."""
    text, expected = other.choice.text.lstrip(), greedy.choice.text.lstrip()
    if not expected or greedy.choice.structured:
        raise Inconclusive("The reply has no plain text to compare.", greedy)
    if text == expected:
        return
    entries = greedy.entries
    fork = next((i for i in range(len(entries)) if not text.startswith(spelled(entries[: i + 1]).lstrip())), None)
    tolerance = await trial.tolerance()
    # The other reply may have taken a longer token that begins like the one before the fork.
    if fork is None or not all(has_clear_lead(entry, tolerance) for entry in entries[max(fork - 1, 0) : fork + 1]):
        raise Inconclusive("The replies part where noise could decide the pick.", greedy, other)
    raise Wrong(quoted(expected), quoted(text), greedy, other)


def has_clear_lead(entry: Entry, tolerance: float) -> bool:
    rivals = [token.logprob for token in entry.top if token.key != entry.picked.key]
    return entry.picked.plain and bool(rivals) and entry.picked.logprob - max(rivals) > tolerance

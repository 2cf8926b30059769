"""Finds the tokens that the assistant wrote in a conversation, for any chat template.

A turn begins where the prompt for it ends. It ends as it does when the conversation stops there, with the token that
closes it. Between the two, a template may have dropped the start of an earlier turn, such as its thought.
"""

from collections.abc import Sequence

from logparity._errors import CommandError
from logparity._measuring.side import Side
from logparity_contract.entries import Json
from logparity_contract.prompt import shared_length


class Unscorable(CommandError):
    """A fault of one text or conversation."""


async def assistants_tokens(side: Side, given: Json, ids: Sequence[int]) -> list[bool]:
    """For each of `ids`, which are the whole conversation's."""
    places = [at for at, message in enumerate(given.get("messages", ())) if message["role"] == "assistant"]
    if not places:
        raise Unscorable("it has no message of the assistant's, so no token would count")
    if places[0] == 0:
        raise Unscorable("it opens with the assistant's message, so where that begins is unknown")
    mask, end = [False] * len(ids), 0
    for place in places:
        prompt = await side.tokenize(_first(given, place) | {"add_generation_prompt": True})
        alone = ids if place + 1 == len(given["messages"]) else await side.tokenize(_first(given, place + 1))
        start = shared_length(prompt, ids)
        length = _length(side, alone[shared_length(prompt, alone) :], ids[start:]) if start >= end else 0
        if not length:
            raise Unscorable(
                f"the chat template rewrites what comes before messages[{place}], so its tokens cannot be told "
                "apart; leave out the earlier turns' reasoning, or score each exchange by itself"
            )
        end = start + length
        mask[start:end] = [True] * length
    return mask


def _first(given: Json, count: int) -> Json:
    kept = {f"messages[{at}]" for at in range(count)}
    literal = {name: spans for name, spans in given.get("literal", {}).items() if name in kept}
    return given | {"messages": given["messages"][:count]} | ({"literal": literal} if "literal" in given else {})


def _length(side: Side, turn: Sequence[int], rest: Sequence[int]) -> int:
    """How many of `rest`'s first tokens are that turn, or 0. The closing token may be another in mid-conversation."""
    is_special = side.vocabulary.is_special
    last = max((at for at, token in enumerate(turn) if is_special(token)), default=None)
    has_closer = last is not None and not side.text_of(turn[last + 1 :]).strip()
    if not has_closer and not side.text_of(turn[(shared := shared_length(turn, rest)) :]).strip():
        return shared
    body = side.text_of(turn[:last] if has_closer else turn).rstrip()
    for end in reversed(range(min(len(turn) + 1, len(rest)))):
        if is_special(rest[end]):
            written = side.text_of(rest[:end]).strip()
            if body.endswith(written) and (written or not body):
                return end + has_closer
    return 0

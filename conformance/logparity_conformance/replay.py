"""Has the server write some text, and a reference score the same tokens."""

from dataclasses import dataclass

from logparity_conformance.entries import Entry, spelled
from logparity_conformance.probe import Probe
from logparity_conformance.prompts import REPLAYED, Prompt
from logparity_conformance.reference import Reference
from logparity_conformance.replies import Reply
from logparity_conformance.wire import Load

_LENGTH = 32
REPLAY_LOAD = Load(len(REPLAYED), len(REPLAYED) * _LENGTH)
REFERENCE_LOAD = Load(5 * len(REPLAYED), len(REPLAYED))


@dataclass(frozen=True, slots=True)
class Replay:
    reply: Reply
    pairs: list[tuple[Entry, Entry]]  # the server's entry and the reference's
    offered: int  # how many of the server's tokens could have been paired
    prompt_tokens: int  # as the reference counts them


async def replay_all(probe: Probe, reference: Reference) -> list[Replay]:
    return [await _replay(probe, reference, prompt) for prompt in REPLAYED]


async def _replay(probe: Probe, reference: Reference, prompt: Prompt) -> Replay:
    # At temperature 0 even a server that reports tempered values reports raw ones.
    reply = await probe.ask(prompt, may_think=True, max_tokens=_LENGTH)  # as the reference's template has it
    if await probe.chats():
        context = await reference.chat_ids(prompt.messages)
    else:
        context = await reference.text_ids(prompt.text, special_tokens=True)
    # Many servers lose the identity of a character's pieces, so the text ends at the first.
    count = next((i for i, entry in enumerate(reply.entries) if not entry.picked.plain), len(reply.entries))
    written = reply.entries[:count]
    pairs = []
    if written and (ids := await _continuation_ids(reference, spelled(written))):
        for ours, theirs in zip(written, await reference.score(context + ids, len(context)), strict=False):
            # After the tokenizations part, the two no longer see the same context.
            if ours.picked.key != theirs.picked.key:
                break
            pairs.append((ours, theirs))
    return Replay(reply, pairs, len(written), len(context))


async def _continuation_ids(reference: Reference, text: str) -> list[int]:
    """The ids of text that follows other text: a SentencePiece tokenizer adds a space to text that stands alone."""
    anchor = await reference.text_ids("\n", special_tokens=False)
    ids = await reference.text_ids("\n" + text, special_tokens=False)
    if ids[: len(anchor)] == anchor:
        return ids[len(anchor) :]
    return await reference.text_ids(text, special_tokens=False)

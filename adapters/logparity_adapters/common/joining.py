"""Joins the chunks of events that came in one read, so that a proxy that has fallen behind catches up.

Only for servers that themselves put several tokens into one event when they are busy: their clients expect that.
"""

from collections.abc import Iterable, Iterator

from logparity_contract.entries import Chunk
from logparity_contract.formats import REASONING_FIELDS

BEHIND = 4  # events in one read; fewer come together by chance
_MOST_TOKENS = 32
_TEXT_FIELDS = frozenset({"content", *REASONING_FIELDS})


def join_runs(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """What came before a fault still goes out."""
    held = None
    try:
        for chunk in chunks:
            if held is None:
                held = chunk
            elif not _add_to(held, chunk):
                yield held
                held = chunk
    except Exception:
        yield from filter(None, [held])
        raise
    yield from filter(None, [held])


def _add_to(held: Chunk, chunk: Chunk) -> bool:
    """If the chunk has only entries and more of the same text."""
    if not (held.entries and chunk.entries) or len(held.entries) + len(chunk.entries) > _MOST_TOKENS:
        return False
    if held.finish or chunk.finish or held.usage or chunk.usage or chunk.prompt_ids or chunk.prompt_entries:
        return False
    if held.choice_fields != chunk.choice_fields or held.reply_fields != chunk.reply_fields:
        return False
    if held.message is not None or chunk.message is not None:
        if (name := _only_text(chunk)) is None or name != _only_text(held):
            return False
        assert held.message is not None
        assert chunk.message is not None
        held.message[name] += chunk.message[name]
    held.entries += chunk.entries
    return True


def _only_text(chunk: Chunk) -> str | None:
    """The field that holds all that its message says, if that is text."""
    if not isinstance(message := chunk.message, dict):
        return None
    names = [name for name, value in message.items() if value and name != "role"]
    is_text = len(names) == 1 and names[0] in _TEXT_FIELDS and isinstance(message[names[0]], str)
    return names[0] if is_text else None

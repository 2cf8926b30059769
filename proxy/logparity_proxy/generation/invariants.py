"""Checks a chunk's types, and a choice's counts and vocabulary. Its values are checked by `check_entries`."""

from collections.abc import Mapping, Sequence
from typing import Any

from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Kind
from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault, other_prompt, stray_token
from logparity_contract.sampling import GRAMMAR_FIELDS, TOOL_FIELDS
from logparity_contract.vocabulary import Vocabulary

_OPENING_TOKENS = 6
_CONTENT = (str, list, type(None))


def check_chunk(chunk: Chunk, vocabulary_size: int) -> None:
    """Adapters copy these fields from a reply without reading them, and what follows relies on their types."""
    if chunk.prompt_ids is not None and not isinstance(chunk.prompt_ids, Sequence):
        raise _misshapen("prompt")
    ids = [entry.id for entry in chunk.entries]
    ids += chunk.prompt_ids or ()
    if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary_size):
        raise stray_token()
    if chunk.finish is not None and not isinstance(chunk.finish, str):
        raise _misshapen("finish reason")
    if chunk.message is not None:
        calls = chunk.message.get("tool_calls") or [] if isinstance(chunk.message, dict) else None
        if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            raise _misshapen("message")
        if not isinstance(chunk.message.get("content"), _CONTENT):
            raise _misshapen("message")
    if chunk.usage and not all(
        type(chunk.usage.get(name, 0)) is int for name in ("prompt_tokens", "completion_tokens")
    ):
        raise _misshapen("usage")


def _misshapen(part: str) -> UpstreamFault:
    return UpstreamFault(f"The upstream's {part} has an unexpected shape.", is_suspicious=True)


def check_counts(last: Chunk, prompt_length: int | None, entries: int | None, context_length: int) -> None:
    """The server's own counts show a prompt that it cut, a context that it shifted, and tokens that it left out."""
    read, written = last.usage.get("prompt_tokens"), last.usage.get("completion_tokens")
    if read is not None and prompt_length is not None and read != prompt_length:
        raise other_prompt(read, prompt_length)
    if (read or 0) + (written or 0) > context_length:
        problem = f"The upstream dropped tokens to fit its context of {context_length}. Lower max_tokens."
        raise ApiError(400, problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
    if written is not None and entries is not None and written != entries:
        raise UpstreamFault(f"The upstream counted {written} tokens, and gave {entries}.", clause=Clause.V5)


class SpellingWitness:
    """A parser only takes text out. Where a plain reply's message has more, its ids may be of another vocabulary."""

    def __init__(self, vocabulary: Vocabulary, fields: Mapping[str, Any]) -> None:
        self._vocabulary = vocabulary
        self._is_telling = TOOL_FIELDS.isdisjoint(fields) and GRAMMAR_FIELDS.isdisjoint(fields)
        self._spelled, self._said = bytearray(), ""

    def see_prompt(self, ids: Sequence[int]) -> None:
        """A parser may put back what the template has begun the reply with, such as an empty thought."""
        self._spelled += self._vocabulary.join(ids[-_OPENING_TOKENS:])

    def check(self, slices: Sequence[Chunk], *, is_plain: bool) -> None:
        """For the slices from a mismatch on."""
        for part in slices:
            pieces = [self._vocabulary.own_bytes(entry.id) for entry in part.entries]
            # Servers spell special tokens and broken characters in ways of their own.
            self._is_telling &= (
                is_plain and part.kind is not Kind.REASONING and all(pieces[: -1 if part.end_token else None])
            )
            self._spelled += b"".join(filter(None, pieces))
            self._said += "".join(part.text.replace("\ufffd", "").split())
            if part.finish and self._is_telling:
                letters = iter(self._spelled.decode(errors="replace"))
                if not all(letter in letters for letter in self._said):
                    raise UpstreamFault("The upstream's message is not what its tokens spell.", clause=Clause.C2)

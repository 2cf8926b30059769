"""Holds generated ids against the server's own text for them. If they part, our vocabulary is another model's."""

from collections.abc import Sequence
from contextlib import aclosing

from logparity_contract.backend import Chunks, Job
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk
from logparity_contract.errors import Drift
from logparity_contract.vocabulary import Vocabulary

_BROKEN = "\ufffd"
_TAIL = 16  # tokens
_LONGEST_WAIT = 32  # chunks


class TextWitness:
    """Follows one sequence.

    A server leaves out special tokens and stop strings, holds text back, and has its own ways with spaces and broken
    characters. But it adds nothing: each other byte of its text is among those of the ids, in order.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], *, is_telling: bool = True) -> None:
        # After a broken character, vLLM's text may repeat all that came before it.
        tail = b"".join(filter(None, map(vocabulary.own_bytes, prompt[-_TAIL:])))
        self._is_telling = is_telling and not tail.decode(errors="replace").endswith(_BROKEN)
        self.has_heard = not self._is_telling
        self._vocabulary = vocabulary
        self._spelled = bytearray()

    def check(self, ids: Sequence[int], text: object) -> None:
        """Both are what is new. A text that is no string says nothing."""
        if not self._is_telling:
            return
        pieces = list(map(self._vocabulary.literal, ids))
        self._spelled += b"".join(pieces)
        if not (isinstance(text, str) and all(pieces)) or _BROKEN in text:  # padding has no one spelling either
            self._is_telling, self.has_heard = False, True
            return
        self.has_heard = self.has_heard or bool(text.strip())
        if self._spelled.startswith(said := text.encode(errors="ignore")):
            del self._spelled[: len(said)]
            return
        at = 0
        # SentencePiece has a sign of its own for the unknown token.
        for byte in "".join(text.replace("\u2047", "").split()).encode(errors="ignore"):
            if not (at := self._spelled.find(byte, at) + 1):
                raise Drift(
                    Clause.T1, "The upstream's text is not what its ids spell in the vocabulary that was probed"
                )
        del self._spelled[:at]

    def before_any_leaves(self, chunks: Chunks, job: Job) -> Chunks:
        """A server that watches for a stop string sends its first ids before their text."""
        return self._held_until_heard(chunks) if job.stream and job.fields.get("stop") else chunks

    async def _held_until_heard(self, chunks: Chunks) -> Chunks:
        held: list[Chunk] = []
        async with aclosing(chunks):
            async for chunk in chunks:
                held.append(chunk)
                self.has_heard = self.has_heard or len(held) == _LONGEST_WAIT
                if self.has_heard or chunk.finish:
                    for ready in held:
                        yield ready
                    held.clear()

"""Splits text as Ollama's own engine does.

Of equal pairs, other BPE tokenizers merge the leftmost first. This one takes whichever its binary heap has on top, so
`}}}` may be `}` and then `}}`. No reply shows that, unless the count of tokens differs too.
"""

import asyncio
import string
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from logparity_adapters.tokenizing.codecs import Codec, JsonCodec
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.entries import Json
from logparity_contract.prompt import OffsetCounter

_RUNS = [character * length for length in range(4, 40) for character in string.punctuation + string.ascii_lowercase]


class _Pair(NamedTuple):
    rank: int
    left: int  # the places at which the two parts begin
    right: int
    merged: bytes


class _Heap:
    """Python's `heapq` sifts in another way, and so gives equal ranks in another order."""

    def __init__(self) -> None:
        self.pairs: list[_Pair] = []

    def push(self, pair: _Pair) -> None:
        pairs, at = self.pairs, len(self.pairs)
        pairs.append(pair)
        while at and pairs[parent := (at - 1) // 2].rank > pair.rank:
            pairs[at], pairs[parent], at = pairs[parent], pair, parent

    def pop(self) -> _Pair:
        pairs, top, at = self.pairs, self.pairs[0], 0
        pairs[0] = last = pairs[-1]
        pairs.pop()
        while (child := 2 * at + 1) < len(pairs):
            child += child + 1 < len(pairs) and pairs[child + 1].rank < pairs[child].rank
            if last.rank <= pairs[child].rank:
                break
            pairs[at], pairs[child], at = pairs[child], last, child
        return top


class HeapOrderCodec(Codec):
    """Finds words as `usual` does, and merges within each anew."""

    def __init__(self, usual: JsonCodec, metadata: Json) -> None:
        self.vocabulary, self.splitting = usual.vocabulary, usual.splitting
        self._usual = usual
        self._is_byte_level = metadata["model"] == "gpt2"
        ids = {piece: token for token, piece in enumerate(metadata["tokens"])}
        pairs = (merge.partition(" ") for merge in metadata["merges"])
        self._ranks = {(ids.get(left), ids.get(right)): rank for rank, (left, _, right) in enumerate(pairs)}

    def ids(self, text: str) -> list[int]:
        return [token for word in self._usual.words(text) for token in (self._merged(word) if word[1:] else word)]

    def offsets(self, text: str) -> list[int]:
        counter = OffsetCounter()
        return [counter.place(self.vocabulary.literal(token)) for token in self.ids(text)]

    def _merged(self, word: list[int]) -> list[int]:
        find, data = self.vocabulary.find, b"".join(map(self.vocabulary.literal, word))
        if (whole := find(data)) is not None and not self.vocabulary.is_special(whole):
            return [whole]
        parts = _single_bytes(data) if self._is_byte_level else [character.encode() for character in data.decode()]
        before, after = list(range(-1, len(parts) - 1)), list(range(1, len(parts) + 1))
        heap = _Heap()

        def offer(left: int, right: int) -> None:
            if left >= 0 and right < len(parts):
                first, second = find(parts[left]), find(parts[right])
                if first is not None and (rank := self._ranks.get((first, second))) is not None:
                    heap.push(_Pair(rank, left, right, parts[left] + parts[right]))

        for at in range(len(parts) - 1):
            offer(at, at + 1)
        while heap.pairs:
            _, left, right, merged = heap.pop()
            if parts[left] and parts[right] and parts[left] + parts[right] == merged and find(merged) is not None:
                parts[left], parts[right], after[left] = merged, b"", after[right]
                if after[left] < len(parts):
                    before[after[left]] = left
                offer(before[left], left)
                offer(left, after[left])
        pieces = [piece for part in parts for piece in (_single_bytes(part) if find(part) is None else [part])]
        return [token for token in map(find, pieces) if token is not None]


def _single_bytes(data: bytes) -> list[bytes]:
    return [bytes([byte]) for byte in data]


async def merging_like_the_server(
    tokenizer: Tokenizer, metadata: Json, count: Callable[[str], Awaitable[int]]
) -> Tokenizer:
    """Nothing states which engine runs a model. The server's count for a run of one character shows it."""
    usual = tokenizer.codec
    if metadata["model"] not in ("gpt2", "gemma4") or not isinstance(usual, JsonCodec):
        return tokenizer
    own = await asyncio.to_thread(HeapOrderCodec, usual, metadata)
    telling = await asyncio.to_thread(next, (run for run in _RUNS if len(own.ids(run)) != len(usual.ids(run))), None)
    if telling is None:
        return tokenizer
    added = await count("a") - len(usual.ids("a"))
    return tokenizer.with_codec(own) if await count(telling) - added == len(own.ids(telling)) else tokenizer

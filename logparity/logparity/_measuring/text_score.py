"""The score of one text or conversation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from logparity._files.reading import CommandError
from logparity._measuring.side import Scored, Side
from logparity._measuring.spool import Spool
from logparity._measuring.windows import Windows
from logparity_contract.entries import Json
from logparity_contract.vocabulary import Vocabulary

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class _Tokens:
    """Their descriptions, which are made anew for each view, since all at once would take much memory."""

    first: int
    scored: Spool[Scored]
    vocabulary: Vocabulary

    def __iter__(self) -> Iterator[Json]:
        yield self._describe(self.first, None, {})
        yield from (self._describe(token.id, token.logprob, token.top) for token in self.scored)

    def _describe(self, token: int, logprob: float | None, top: dict[int, float]) -> Json:
        data, spell = self.vocabulary.own_bytes(token), self.vocabulary.spell
        return {
            "id": token,
            "token": spell(token),
            "bytes": None if data is None else list(data),
            "logprob": logprob,
            "top_logprobs": [{"id": other, "token": spell(other), "logprob": value} for other, value in top.items()],
        }


async def score_text(
    side: Side,
    given: Json,
    windows: Windows,
    alternatives: int,
    on_progress: Callable[[int, int], None],
    scored: Spool[Scored],
) -> Json:
    """`given` has `prompt` or `messages`. `on_progress` is told how many tokens are done, and of how many."""
    ids = await side.tokenize(given)
    if len(ids) < 2:
        raise CommandError("The text is a single token, and nothing comes before it to predict it. Give a longer one.")
    count, sums = 0, []
    on_progress(0, len(ids) - 1)
    async for part in windows.score(side, ids, 1, alternatives):
        scored.add(part)
        sums.append(math.fsum(token.logprob for token in part))
        on_progress(count := count + len(part), len(ids) - 1)

    total, size = math.fsum(sums), _scored_bytes(side, given, ids)
    return {
        "version": FORMAT_VERSION,
        **side.describe(),
        "logprob": total,
        "perplexity": math.exp(min(-total / count, 700)),
        "bits_per_byte": -total / math.log(2) / size,
        "scored_tokens": count,
        "scored_bytes": size,
        "windows": {"count": len(list(windows.spans(1, len(ids)))), "size": windows.size, "stride": windows.stride},
        "tokens": _Tokens(ids[0], scored, side.vocabulary),
    }


def _scored_bytes(side: Side, given: Json, ids: list[int]) -> int:
    """Of a text its own bytes count, and so no start token or space that the tokenizer has added."""
    if "prompt" not in given:
        return sum(len(side.vocabulary.literal(token)) for token in ids[1:])
    text, first = given["prompt"].encode(), side.vocabulary.literal(ids[0])
    if side.start_of(ids) and not text.startswith(first):
        return len(text)
    return max(1, len(text) - len(first if text.startswith(first) else first.removeprefix(b" ")))

"""The score of one text or conversation."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from logparity._errors import CommandError
from logparity._measuring.side import Scored, Side
from logparity._measuring.spool import Spool
from logparity._measuring.turns import Unscorable, assistants_tokens
from logparity._measuring.windows import Windows
from logparity_contract.entries import Json
from logparity_contract.profile import MAX_ALTERNATIVES
from logparity_contract.vocabulary import Vocabulary

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Method:
    alternatives: int = 0
    assistant_only: bool = False
    window: int | None = None
    stride: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.alternatives <= MAX_ALTERNATIVES:
            raise CommandError(f"alternatives must be from 0 to {MAX_ALTERNATIVES}.")
        if any(size is not None and size < 1 for size in (self.window, self.stride)):
            raise CommandError("window and stride must be at least 1.")


@dataclass(frozen=True, slots=True)
class Tokens:
    """Their descriptions are made anew for each view, since all at once would take much memory."""

    ids: list[int]
    mask: list[bool]  # whether each counts
    scored: Iterable[Scored]  # all but the first
    vocabulary: Vocabulary

    def __iter__(self) -> Iterator[Json]:
        yield self._describe(self.ids[0], None, {}, False)
        for token, is_counted in zip(self.scored, self.mask[1:], strict=True):
            yield self._describe(token.id, token.logprob, token.top, is_counted)

    def _describe(self, token: int, logprob: float | None, top: dict[int, float], is_counted: bool) -> Json:
        data, spell = self.vocabulary.own_bytes(token), self.vocabulary.spell
        return {
            "id": token,
            "token": spell(token),
            "bytes": None if data is None else list(data),
            "logprob": logprob,
            "counted": is_counted,
            "top_logprobs": [{"id": other, "token": spell(other), "logprob": value} for other, value in top.items()],
        }


async def score_text(
    side: Side,
    given: Json,
    method: Method,
    *,
    spool: Spool[Scored] | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Json:
    """`given` has `prompt` or `messages`. `on_progress` is told how many tokens are done, and of how many."""
    windows = Windows.within([side], method.window, method.stride)
    if not (ids := await side.tokenize(given)):
        raise Unscorable("it is empty")
    mask = await assistants_tokens(side, given, ids) if method.assistant_only else [True] * len(ids)
    mask[0] = False
    scored: Spool[Scored] | list[Scored] = [] if spool is None else spool
    done, sums = 0, []
    async for part in windows.score(side, ids, 1, method.alternatives):
        scored.extend(part)
        sums.append(math.fsum(token.logprob for token in compress(part, mask[1 + done : 1 + done + len(part)])))
        on_progress(done := done + len(part), len(ids) - 1)

    total, count, size = math.fsum(sums), sum(mask), _scored_bytes(side, given, ids, mask)
    return {
        "version": FORMAT_VERSION,
        **side.describe(),
        **figures(total, count, size),
        "windows": {"count": len(list(windows.spans(1, len(ids)))), "size": windows.size, "stride": windows.stride},
        "tokens": Tokens(ids, mask, scored, side.vocabulary),
    }


def figures(logprob: float, tokens: int, size: int) -> Json:
    return {
        "logprob": logprob,
        "perplexity": math.exp(min(-logprob / tokens, 700)) if tokens else math.nan,
        "bits_per_byte": -logprob / math.log(2) / size if tokens and size else math.nan,
        "scored_tokens": tokens,
        "scored_bytes": size,
    }


def _scored_bytes(side: Side, given: Json, ids: list[int], mask: Sequence[bool]) -> int:
    """Of a text its own bytes count, and so no start token or space that the tokenizer has added."""
    if "prompt" not in given:
        return sum(len(side.vocabulary.literal(token)) for token in compress(ids, mask))
    text, first = given["prompt"].encode(), side.vocabulary.literal(ids[0])
    if side.start_of(ids) and not text.startswith(first):
        return len(text)
    return max(1, len(text) - len(first if text.startswith(first) else first.removeprefix(b" ")))

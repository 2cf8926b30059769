"""Answers the `select` of SGLang's client, so that no prompt token counts in a choice's score.

The client first sends the prompt alone. Then it sends the prompt joined to each choice, and says only that the
prompt had `logprob_start_len + 2` tokens. Where the prompt ends must be recovered from that.
"""

import hashlib
import statistics
from collections import OrderedDict
from collections.abc import Sequence

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.prompt import shared_length
from logparity_proxy.planning.planner import plan_choices
from logparity_proxy.routes.choices import healing
from logparity_proxy.routes.choices.scoring import Scored, score_split
from logparity_proxy.web.context import RequestContext

_REMEMBERED = 4096
_LOOK_BACK = 64  # characters that all choices may share
# Clients skip a value of exactly 0 in their mean, and then divide as if they had not.
_NEGLIGIBLE = -1e-30


class SentPrompts:
    """The prompts that were lately sent alone, each known by a digest."""

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes, int] = OrderedDict()
        self._count = 0

    def remember(self, prompt: str, caller: Caller) -> None:
        key = _digest(prompt, caller)
        self._count += 1
        self._turns[key] = self._count
        self._turns.move_to_end(key)
        if len(self._turns) > _REMEMBERED:
            self._turns.popitem(last=False)

    def turn_of(self, prompt: str, caller: Caller) -> int:
        """Higher for one that was sent later, and 0 for one that is not known."""
        return self._turns.get(_digest(prompt, caller), 0)


async def select(
    texts: Sequence[str], start: int, sent: SentPrompts, model: Model, context: RequestContext
) -> list[Json] | None:
    """None if these texts are not a prompt's choices."""
    caller = context.caller
    splits = [
        await healing.split_text(texts[0][:end], [text[end:] for text in texts], model, caller)
        for end in await _prompt_ends(texts, start, sent, model, caller)
    ]
    if not splits:
        return None
    if len({tuple(len(split.context) + skip for skip in split.in_prompt) for split in splits}) > 1:
        remedy = "Send a client's calls to one replica, or use POST /v1/choices"
        raise Unsupported(Clause.S2, "It is unclear where the prompt ends", remedy, param="text")
    plan_choices(model.profile, context.policy, caller)
    scored = await score_split(splits[0], model, caller, context.policy)
    return [_result(option, splits[0].context, model) for option in scored]


async def _prompt_ends(texts: Sequence[str], start: int, sent: SentPrompts, model: Model, caller: Caller) -> list[int]:
    """The lengths, in characters, that the prompt may have had."""
    first = texts[0]
    shared = min(min(shared_length(first, text), len(text) - 1) for text in texts)
    ends = range(max(1, shared - _LOOK_BACK), shared + 1)
    if not ends:
        return []
    stem = await model.driver.encode(first[: ends[0]], caller)
    tokenized = await healing.continued(stem, [first[ends[0] : end] for end in ends], model, caller)
    fitting = [end for end, ids in zip(ends, tokenized, strict=True) if max(len(ids) + stem.closing - 2, 0) == start]
    turns = {end: sent.turn_of(first[:end], caller) for end in fitting}
    if any(turns.values()):
        return [max(turns, key=turns.__getitem__)]
    return fitting if start else []  # from 0, it is most likely a plain request for every token


def _digest(prompt: str, caller: Caller) -> bytes:
    return hashlib.blake2b(f"{caller.authorization}\n{prompt}".encode(), digest_size=16).digest()


def _result(option: Scored, context: Sequence[int], model: Model) -> Json:
    """Clients drop a first entry, always or if the prompt ends with its text. One without text suits both."""
    values = [entry.logprob or _NEGLIGIBLE for entry in option.own]
    rows = [
        [value, entry.id, model.vocabulary.spell(entry.id)] for value, entry in zip(values, option.own, strict=True)
    ]
    meta = {
        "prompt_tokens": len(context) + len(option.healed) + len(option.own),
        "completion_tokens": 0,
        "finish_reason": {"type": "length"},
        "normalized_prompt_logprob": statistics.fmean(values),
        "input_token_logprobs": [[_NEGLIGIBLE, option.healed[-1].id if option.healed else context[-1], ""], *rows],
        "output_token_logprobs": [],
    }
    return {"text": "", "meta_info": meta}

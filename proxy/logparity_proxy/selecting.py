"""Answers the `select` of clients that speak `/generate`, so that no prompt token counts in a choice's score.

Such a client first sends the prompt alone. Then it sends the prompt joined to each choice, and says only that the
prompt had `logprob_start_len + 2` tokens. Where the prompt ends must be recovered from that.
"""

import hashlib
import statistics
from collections import OrderedDict
from collections.abc import Sequence

from logparity_contract.backend import Caller, Model
from logparity_contract.choices import Scored, Split
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.prompt import shared_length
from logparity_proxy import option_tokens
from logparity_proxy.choosing import plan_choices, score_split
from logparity_proxy.policy import Policy

_REMEMBERED = 4096
_LOOK_BACK = 64  # characters that all choices may share
# Clients skip a value of exactly 0 in their mean, and then divide as if they had not.
_NEGLIGIBLE = -1e-30


class Selecting:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._prompts: OrderedDict[bytes, int] = OrderedDict()  # by digest, in the order in which they were sent
        self._sent = 0

    def remember(self, prompt: str, caller: Caller) -> None:
        key = _digest(prompt, caller)
        self._sent += 1
        self._prompts[key] = self._sent
        self._prompts.move_to_end(key)
        if len(self._prompts) > _REMEMBERED:
            self._prompts.popitem(last=False)

    async def select(self, texts: Sequence[str], start: int, model: Model, caller: Caller) -> list[Json] | None:
        """None if these texts are not a prompt's choices."""
        split = await self._find_split(texts, start, model, caller)
        if split is None:
            return None
        plan_choices(model.profile, self._policy, caller)
        scored = await score_split(split, model, caller, self._policy)
        return [_result(option, split.context, model) for option in scored]

    async def _find_split(self, texts: Sequence[str], start: int, model: Model, caller: Caller) -> Split | None:
        shared = min(min(shared_length(texts[0], text), len(text) - 1) for text in texts)
        lengths = range(max(1, shared - _LOOK_BACK), shared + 1)
        if not lengths:
            return None
        stem = await model.driver.encode(texts[0][: lengths[0]], caller)
        tokenized = await option_tokens.continued(stem, [texts[0][lengths[0] : end] for end in lengths], model, caller)
        fitting = [
            end for end, ids in zip(lengths, tokenized, strict=True) if max(len(ids) + stem.closing - 2, 0) == start
        ]
        sent = {end: self._prompts.get(_digest(texts[0][:end], caller), 0) for end in fitting}
        if any(sent.values()):
            fitting = [max(sent, key=sent.__getitem__)]
        elif not start:  # most likely a plain request for every token
            return None
        splits = [
            await option_tokens.split_text(texts[0][:end], [text[end:] for text in texts], model, caller)
            for end in fitting
        ]
        if len({tuple(len(split.context) + skip for skip in split.in_prompt) for split in splits}) > 1:
            remedy = "Send a client's calls to one replica, or use POST /v1/choices"
            raise Unsupported(Clause.S2, "It is unclear where the prompt ends", remedy, param="text")
        return splits[0] if splits else None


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

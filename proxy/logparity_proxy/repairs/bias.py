"""Applies `logit_bias` and OpenAI's penalties for a server that cannot, with exactly the picks that it would make.

The server generates a run of tokens without them. The run stands up to the first token that they would change, and
the next run starts there.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace

from logparity_contract.backend import Chunks, Detail, Job, Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json, measured
from logparity_contract.errors import Unsupported
from logparity_contract.prompt import Prompt
from logparity_proxy.planning.emulation import Adjustments

_SHORTEST_RUN, _LONGEST_RUN = 4, 64
_SEED_STRIDE = 1_000_003  # keeps one choice's runs off the seeds of its sibling choices


def shifted_seed(seed: int, by: int) -> int:
    return int((seed + by + 2**63) % 2**64 - 2**63)


async def emulate(model: Model, prompt: Prompt, job: Job, adjustments: Adjustments, caller: Caller) -> Chunks:
    emulator = _Emulator(model, prompt, job, adjustments, caller)
    while True:
        for chunk in await emulator.run():
            if chunk.finish:
                yield replace(chunk, reply_fields=emulator.reply_fields, usage=emulator.usage)
                return
            yield chunk


def _hidden_token() -> Unsupported:
    return Unsupported(Clause.T1, "The backend hid a token that emulation needs", "Leave out the bias or penalty")


class _Emulator:
    def __init__(self, model: Model, prompt: Prompt, job: Job, adjustments: Adjustments, caller: Caller) -> None:
        self.reply_fields: Json = {}  # the server's, of the latest run
        self.usage: Json = {}  # what it has said of the prompt in the first
        self._model = model
        self._job = job
        self._adjustments = adjustments
        self._caller = caller
        self._ids = list(prompt.ids)
        self._generated: Counter[int] = Counter()
        self._left = job.fields.get("max_tokens", model.profile.context_length - len(prompt.ids))
        self._length = _SHORTEST_RUN
        self._runs = 0
        self._knows_ids = True  # of all that has been generated, from which the next run must start
        self._random = random.Random(job.fields.get("seed"))
        self._greedy = not model.profile.sampler.applies_bias and job.fields["temperature"] == 0

    async def run(self) -> list[Chunk]:
        entries, ended = await self._propose()
        chunks = []
        for proposed in entries:
            entry = await self._decide(proposed)
            if entry is not None:
                ends = (ended and entry is entries[-1]) or (entry is not proposed and self._is_end(entry.id))
                chunks.append(self._accept(entry, ends))
            if entry is not proposed:
                self._length = _SHORTEST_RUN
                return chunks
        self._length = min(2 * self._length, _LONGEST_RUN)
        return chunks

    async def _propose(self) -> tuple[list[Entry], bool]:
        profile = self._model.profile
        if not self._knows_ids:
            self._caller.miss(_hidden_token())
        fields = {name: value for name, value in self._job.fields.items() if name != "stop"}
        fields["max_tokens"] = min(self._length, self._left)
        if profile.sampler.applies_bias:  # the penalties go in as a bias, which changes with every token
            added = self._adjustments.after(self._generated)
            fields |= {"max_tokens": 1, "logit_bias": {str(token): value for token, value in added.items()}}
        if "min_tokens" in fields:
            fields["min_tokens"] = min(max(0, fields["min_tokens"] - self._generated.total()), fields["max_tokens"])
        if "seed" in fields:
            fields["seed"] = shifted_seed(fields["seed"], self._runs * _SEED_STRIDE)
        self._runs += 1
        job = replace(self._job, fields=fields, stream=False, detail=max(self._job.detail, Detail.TOKENS))
        if self._greedy:
            job = replace(
                job,
                alternatives=profile.logprobs.usual_alternatives,
                detail=Detail.EVERY_TOKEN,
                view=profile.logprobs.views[0],
            )
        prompt = Prompt.from_ids(self._ids, self._model.vocabulary)
        async with aclosing(self._model.driver.generate(prompt, job, self._caller)) as source:
            chunks = [chunk async for chunk in source]
        entries = [entry for chunk in chunks for entry in chunk.entries]
        if not entries:
            raise _hidden_token()
        self.reply_fields = chunks[-1].reply_fields
        if self._runs == 1 and (details := chunks[-1].usage.get("prompt_tokens_details")):
            self.usage = {"prompt_tokens_details": details}
        return entries, chunks[-1].end_token

    async def _decide(self, proposed: Entry) -> Entry | None:
        """The proposed entry, another in its place, or None to draw again."""
        if self._model.profile.sampler.applies_bias:
            return proposed
        added = self._adjustments.after(self._generated)
        if self._greedy:
            return await self._best(proposed, added)
        # Rejection sampling: exact, because nothing is truncated and no logit is raised.
        keeps = self._random.random() < math.exp(added.get(proposed.id, 0.0) / self._job.fields["temperature"])
        if keeps and not self._model.profile.tokens.gives_ids:
            self._knows_ids &= not self._model.vocabulary.may_be_its_twin(proposed.id, proposed.logprob)
        return proposed if keeps else None

    async def _best(self, proposed: Entry, added: Mapping[int, float]) -> Entry:
        """Tokens that are not listed are at most as likely as the last listed one. That bound decides, or a score."""
        values = dict(proposed.top) | ({} if proposed.logprob is None else {proposed.id: proposed.logprob})
        bound = min(values.values(), default=0.0)

        def adjusted(token: int) -> float:
            return values[token] + added.get(token, 0.0)

        best = max(values, key=lambda token: (adjusted(token), token == proposed.id), default=None)
        proven = best is not None
        for token in sorted(added.keys() - values.keys(), key=added.__getitem__, reverse=True):
            if best is None or added[token] <= 0 or bound + added[token] <= adjusted(best):
                break
            if (value := await self._score(token)) is None:
                proven = False
                break
            values[token] = value
            best = max(best, token, key=adjusted)
        if best is None or not proven or adjusted(best) < bound:
            problem = "The pick under this bias or penalty is outside the tokens that the backend can score"
            self._caller.miss(
                Unsupported(Clause.B1, problem, self._model.profile.remedy(Clause.B1), param="logit_bias")
            )
        count = self._job.alternatives or 0
        if best is None or best == proposed.id:
            proposed.top = proposed.top[:count]
            return proposed
        return measured(best, values[best], proposed.top, count)

    async def _score(self, token: int) -> float | None:
        scoring = self._model.profile.scoring
        if scoring is None or not scoring.exact:
            return None
        (entry,) = await self._model.driver.score([*self._ids, token], [len(self._ids)], 0, self._caller)
        return entry.logprob

    def _is_end(self, token: int) -> bool:
        return token in self._job.ending_tokens(self._model.end_tokens)

    def _accept(self, entry: Entry, ends: bool) -> Chunk:
        self._ids.append(entry.id)
        self._generated[entry.id] += 1
        self._left -= 1
        return Chunk([entry], finish="stop" if ends else None if self._left else "length", end_token=ends)

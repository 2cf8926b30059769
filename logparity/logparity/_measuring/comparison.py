"""Has two sides score the same tokens, one prompt at a time."""

from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from logparity._errors import CommandError, LogparityError, at, misconfigured
from logparity._measuring.breakdown import Breakdown
from logparity._measuring.differences import Differences, Pair, bounded_exp, pair_up
from logparity._measuring.mismatches import find_mismatch, find_other_split, other_vocabulary, place_of
from logparity._measuring.prompts import Prompt
from logparity._measuring.side import Scored, Side
from logparity._measuring.windows import Windows
from logparity._requests.in_order import in_order
from logparity_contract.entries import Json
from logparity_contract.offload import all_of
from logparity_contract.prompt import shared_length

FORMAT_VERSION = 1

_REPEATED_PROMPTS = 16
_ROUNDING_KL = 1e-6  # two float32 implementations of one model stay below this
_SAMPLE_TURNS = (("user", "Hello."), ("assistant", "Hi."), ("user", "Go on."))


@dataclass(frozen=True, kw_only=True)
class Method:
    windows: Windows
    alternatives: int
    generates: bool  # also after a text
    max_tokens: int
    concurrency: int


@dataclass(slots=True, kw_only=True)
class _Reading:
    prompt: Prompt
    mismatch: Json | None
    is_generated: bool
    ids: list[int]
    pairs: list[Pair] = field(default_factory=list)  # for the last of `ids`
    repeats: list[list[Pair]] = field(default_factory=list)  # each side against itself


class PromptComparison:
    def __init__(self, a: Side, b: Side, method: Method, source: str) -> None:
        self._a, self._b, self._method, self._source = a, b, method, source
        self._between = Differences()
        self._noise = (Differences(), Differences())
        self._breakdown = Breakdown(a)
        self._mismatches: dict[str, Json] = {}
        self._totals = [0.0, 0.0]  # of each side's logprobs
        self._generated = self._skipped = 0
        self._has_chat = False

    async def run(self, prompts: Iterable[Prompt], count: int, on_progress: Callable[[int, int], None]) -> Json:
        if difference := other_vocabulary(self._a, self._b):
            raise CommandError(await self._explain(difference, next(iter(prompts))))
        spacing = -(-count // _REPEATED_PROMPTS)

        async def read(numbered: tuple[int, Prompt]) -> _Reading:
            number, prompt = numbered
            try:
                return await self._read(prompt, repeats=number % spacing == 0)
            except LogparityError as error:
                raise at(f"{self._source}, line {prompt.line}", error) from None

        on_progress(0, count)
        async with aclosing(in_order(enumerate(prompts), read, self._method.concurrency)) as readings:
            async for reading in readings:
                self._add(reading)
                on_progress(self._between.prompts + self._skipped, count)
        if not self._between.prompts:
            raise CommandError(f"{self._source} has no token to score: a text needs two. Try --generate.")
        if not self._has_chat:
            await self._try_templates()
        return self._describe()

    async def _explain(self, difference: str, prompt: Prompt) -> str:
        message = f"A and B have different tokenizers, so they cannot score the same tokens: {difference}."
        with suppress(LogparityError):
            ids_a, ids_b = await self._a.tokenize(prompt.given), await self._b.tokenize(prompt.given)
            if mismatch := find_other_split(self._a, self._b, ids_a, ids_b):
                message += f" In {self._source}, line {prompt.line}, {place_of(mismatch)}."
        return message + " Bits per byte, from `logparity score`, can still be compared."

    async def _read(self, prompt: Prompt, *, repeats: bool) -> _Reading:
        a, b, method = self._a, self._b, self._method
        given = prompt.given | ({"add_generation_prompt": False} if prompt.is_answered else {})
        ids = await a.tokenize(given)
        mismatch = find_mismatch(a, b, ids, await b.tokenize(given), is_chat=prompt.is_chat)

        is_generated = not prompt.is_answered and (prompt.is_chat or method.generates)
        first = 1
        if is_generated:
            first, room = len(ids), a.context_length - len(ids)
            if room < 1:
                raise misconfigured(f"it has {len(ids)} tokens, which leaves A no room for a reply.")
            ids += await a.reply(ids, min(method.max_tokens, room))
        elif prompt.is_answered and (earlier := prompt.given["messages"][:-1]):
            first = max(1, shared_length(ids, await a.tokenize(prompt.given | {"messages": earlier})))

        async def on_both() -> list[list[Scored]]:
            return await all_of((method.windows.score_all(side, ids, first, method.alternatives) for side in (a, b)), 2)

        reading = _Reading(prompt=prompt, mismatch=mismatch, is_generated=is_generated, ids=ids)
        scored = await on_both()
        reading.pairs = pair_up(*scored)
        if repeats:
            reading.repeats = [pair_up(*readings) for readings in zip(scored, await on_both(), strict=True)]
        return reading

    def _add(self, reading: _Reading) -> None:
        line, ids, pairs = reading.prompt.line, reading.ids, reading.pairs
        self._has_chat |= reading.prompt.is_chat
        if reading.mismatch:
            first = self._mismatches.setdefault(
                reading.mismatch["kind"], reading.mismatch | {"line": line, "prompts": 0}
            )
            first["prompts"] += 1
        if not pairs:
            self._skipped += 1
            return
        self._generated += reading.is_generated
        self._between.add(pairs)
        for noise, repeated in zip(self._noise, reading.repeats, strict=False):
            noise.add(repeated)
        for position, pair in enumerate(pairs, len(ids) - len(pairs)):
            self._breakdown.add(line, ids, position, pair.a.logprob, pair.b.logprob, pair.kl)
            self._totals[0] += pair.a.logprob
            self._totals[1] += pair.b.logprob

    async def _try_templates(self) -> None:
        """Another template changes what a chat's model reads, so it is named also after a run on texts alone."""
        sample = {"messages": [{"role": role, "content": content} for role, content in _SAMPLE_TURNS]}
        try:
            ids_a, ids_b = await self._a.tokenize(sample), await self._b.tokenize(sample)
        except LogparityError:  # a base model has none
            return
        if mismatch := find_mismatch(self._a, self._b, ids_a, ids_b, is_chat=True):
            self._mismatches.setdefault(mismatch["kind"], mismatch | {"line": None, "prompts": 0})

    def _describe(self) -> Json:
        figures, method = self._between.figures(), self._method
        noises = [noise.figures() if noise.prompts else None for noise in self._noise]
        sides = {
            name: side.describe()
            | {
                "perplexity": bounded_exp(-total / figures["tokens"]),
                "noise": noise,
            }
            for name, side, total, noise in zip("ab", (self._a, self._b), self._totals, noises, strict=True)
        }
        return {
            "version": FORMAT_VERSION,
            "kind": "prompts",
            **figures,
            "differs": _differs(figures, noises),
            "generated_prompts": self._generated,
            "skipped_prompts": self._skipped,
            "alternatives": method.alternatives,
            "windows": {"size": method.windows.size, "stride": method.windows.stride},
            **sides,
            "mismatches": list(self._mismatches.values()),
            **self._breakdown.describe(),
        }


def _differs(figures: Json, noises: list[Json | None]) -> bool | None:
    """Whether the KL's whole interval lies above what noise would explain. None where there is no interval."""
    if figures["kl"] <= _ROUNDING_KL:
        return False
    if (interval := figures["intervals"]["kl"]) is None or None in noises:
        return None
    explained = sum((noise["intervals"]["kl"] or [noise["kl"]])[-1] for noise in noises if noise)
    return bool(interval[0] > max(explained, _ROUNDING_KL))

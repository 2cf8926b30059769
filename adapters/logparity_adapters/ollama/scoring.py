"""Gets the list of the 20 best tokens at given positions, by generating from there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common.next_tokens import Row
from logparity_adapters.ollama.naming import Namer
from logparity_adapters.ollama.native import Native, other_split
from logparity_adapters.ollama.replies import Pick
from logparity_adapters.ollama.streams import GaveUp
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.profile import USUAL_ALTERNATIVES
from logparity_contract.sampling import NEUTRAL_SAMPLING

_RUN = 4
_DRAWS = 6
_GREEDY = {**NEUTRAL_SAMPLING, "temperature": 0}
# The server lists nothing where it picks an end token, so another is drawn; any will do, as the list is the same.
_ANY_LIKELY_TOKEN = {**NEUTRAL_SAMPLING, "temperature": 100, "top_k": USUAL_ALTERNATIVES}


@dataclass(frozen=True)
class Lister:
    """For one request, which needs the first `alternatives` of each list."""

    native: Native
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    alternatives: int
    caller: Caller

    async def run(self, prefix: Sequence[int], expected: Sequence[int]) -> list[Row] | None:
        """The rows of a greedy run, as far as it follows the expected tokens. None where no text gives the prefix."""
        if (picks := await self._from(prefix, min(len(expected), _RUN))) is None:
            return None
        rows = []
        for done, (pick, token) in enumerate(zip(picks, expected, strict=False)):
            rows.append(await self._named(pick, [*prefix, *expected[:done]], [token]))
            if pick.token != token:
                break
        return rows or [()]

    async def next_row(self, prefix: Sequence[int], wanted: Collection[int]) -> Row:
        picks = await self._from(prefix, 1)
        return await self._named(picks[0], prefix, wanted) if picks else ()

    async def last_row(self, prefix: Sequence[int]) -> Row:
        """Where a greedy run is known to end."""
        text = await self.tokenizer.text_of(prefix, self.caller)
        picks = [] if text is None else await self._drawn(text, len(prefix))
        return await self._named(picks[0], prefix, self.end_tokens) if picks else ()

    async def _from(self, prefix: Sequence[int], most: int) -> list[Pick] | None:
        if (text := await self.tokenizer.text_of(prefix, self.caller)) is None:
            return None
        return await self._picks(text, len(prefix), _GREEDY, most) or await self._drawn(text, len(prefix))

    async def _drawn(self, text: str, length: int) -> list[Pick]:
        for seed in range(_DRAWS):
            if picks := await self._picks(text, length, _ANY_LIKELY_TOKEN | {"seed": seed}, 1):
                return picks
        return []

    async def _picks(self, text: str, length: int, fields: Json, most: int) -> list[Pick]:
        """After a token without an entry, each list would pass for an earlier position's. So the run is cut."""
        while most:
            reply = await self._reply(text, length, fields | {"max_tokens": most}, {})
            picks = (reply and self.native.picks(reply)) or []
            if reply and self.native.accounts_for(picks, reply):
                return list(takewhile(lambda pick: pick.row, picks))
            most = min(most - 1, len(picks))
        return []

    async def _reply(self, text: str, length: int, fields: Json, options: Json) -> Json | None:
        """None where the server cannot write out what it has picked."""
        body = self.native.for_entries(text, fields, USUAL_ALTERNATIVES)
        try:
            reply = await self.native.whole(body | {"options": body["options"] | options}, self.caller)
        except GaveUp:
            return None
        with expected_shape():
            if reply["prompt_eval_count"] != length:
                raise other_split()
        return reply

    async def _named(self, pick: Pick, context: Sequence[int], wanted: Collection[int]) -> Row:
        if (unsteered := self.native.runner.options_to_draw) is None:
            return pick.row

        async def draw(options: Json) -> Json | None:
            if (text := await self.tokenizer.text_of(context, self.caller)) is None:
                return None
            reply = await self._reply(text, len(context), {**NEUTRAL_SAMPLING, "max_tokens": 1}, unsteered | options)
            return next(iter(reply.get("logprobs") or ()), None) if reply else None

        with expected_shape():
            namer = Namer(pick, list(context), self.native.runner.spelling, draw)
            return await namer.name(self.alternatives, wanted, self.end_tokens)

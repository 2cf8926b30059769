"""Small requests that show what runs a model, and what it takes."""

from itertools import cycle

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.ollama import naming
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.profile import USUAL_ALTERNATIVES

_TEXTS = ("The next word is", "1, 2, 3, 4,", "What is the")
_UNSTEERED = {"top_p": 1, "min_p": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "stop": []}
_RANKS = (19, 6, 12, 17, 9, 15, 8, 18, 11, 7, 14, 10)
_ENOUGH_HITS = 3
_ONLY_ANSWER = "zq"


class Prober:
    def __init__(self, upstream: Upstream, caller: Caller) -> None:
        self._upstream = upstream
        self._caller = caller
        self._counts: dict[str, int] = {}

    async def count(self, text: str) -> int:
        if text not in self._counts:
            reply = await self._upstream.post("/api/generate", self._body(text, {"num_predict": 1}), self._caller)
            with expected_shape():
                self._counts[text] = int(reply["prompt_eval_count"])
        return self._counts[text]

    async def takes_logprobs(self) -> bool:
        """A release that knows the field objects to this value, whatever the model would have answered."""
        body = self._body("a", {"num_predict": 1}) | {"logprobs": True, "top_logprobs": -1}
        return await self._upstream.try_post("/api/generate", body, self._caller) is None

    async def keeps_held_entries(self) -> bool:
        """Whether a token that may begin a stop string was seen to keep its entry. Under llama-server it does not."""
        for text in _TEXTS:
            options = {"temperature": 0, "num_predict": 2}
            spelled = [entry["token"] for entry in await self._entries(text, options)]
            if len(spelled) == options["num_predict"] and all(spelled) and "".join(spelled).isascii():
                held = await self._entries(text, options | {"stop": [f"{spelled[0]}\x01"]})
                return [entry["token"] for entry in held] == spelled
        return False

    async def draws_by_rank(self, unsteered: Json) -> bool:
        """That rests on the runner's generator and on the order of its samplers."""
        hits = 0
        for text, rank in zip(cycle(_TEXTS), _RANKS):
            for drawn in await self._entries(text, unsteered | naming.of_rank(rank) | {"num_predict": 1}):
                values = [other["logprob"] for other in drawn["top_logprobs"]]
                if values[rank : rank + 1] != [drawn["logprob"]]:
                    return False
                hits += 1
            if hits == _ENOUGH_HITS:
                return True
        return False

    async def likely_words(self) -> list[bytes]:
        """Some tokens of the server's vocabulary."""
        options = {"temperature": 0, "num_predict": 4}
        entries = [entry for text in _TEXTS for entry in await self._entries(text, options)]
        spelled = (other["token"] for entry in entries for other in entry["top_logprobs"])
        return [word.encode() for word in spelled if word and word.isascii()]

    async def applies_grammars(self) -> bool:
        body = self._body(_TEXTS[0], _UNSTEERED | {"temperature": 0, "num_predict": 8})
        reply = await self._upstream.try_post(
            "/api/generate", body | {"format": {"enum": [_ONLY_ANSWER]}}, self._caller
        )
        with expected_shape():
            return reply is not None and reply["response"].strip() == f'"{_ONLY_ANSWER}"'

    async def _entries(self, text: str, options: Json) -> list[Json]:
        body = self._body(text, _UNSTEERED | options) | {"logprobs": True, "top_logprobs": USUAL_ALTERNATIVES}
        # Some builds of llama-server fail on a stray byte.
        reply = await self._upstream.try_post("/api/generate", body, self._caller)
        with expected_shape():
            listed = (reply or {}).get("logprobs") or ()
            return [_checked(e) | {"top_logprobs": list(map(_checked, e.get("top_logprobs") or ()))} for e in listed]

    def _body(self, text: str, options: Json) -> Json:
        raw = {"prompt": text, "raw": True, "think": False}
        return {"model": self._caller.model, **raw, "stream": False, "options": options}


def _checked(entry: Json) -> Json:
    return {"token": str(entry["token"]), "logprob": float(entry["logprob"])}

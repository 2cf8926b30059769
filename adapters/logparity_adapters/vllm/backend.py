"""Recognises vLLM and finds out how it was launched, which it does not report."""

import re
from typing import Literal

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.common import probes
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, ServerBackend
from logparity_adapters.tokenizing.files import public_name
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_adapters.vllm.model import VllmModel
from logparity_contract.backend import Caller, Model, ModelInfo
from logparity_contract.errors import ApiError
from logparity_contract.influences import Influence, View
from logparity_contract.profile import MAX_ALTERNATIVES, ChatRoute, Profile, Scoring

_FAULTS = {
    "V1": "a grammar masks values",
    "V2": "the picked token leads the list and displaces an alternative",
    "V4": "masked tokens are listed at -9999",
    "T1": "pieces of a character have no bytes",
    "T2": "pieces of a character share one key",
    "T3": "with echo, return_token_ids drops the prompt from the text",
    "T4": "a start token in the text is added again",
    "C2": "the end token and tokens inside a stop string have entries",
    "C4": "n above 1 is refused at temperature 0",
    "L3": "max_tokens 0 generates a token, or is refused",
    "L5": "offsets ignore the prompt",
    "B2": "only ids are accepted",
    "B3": "no route gives a token's bytes",
    "F1": "best_of and other fields are dropped",
    "F4": "a stream's errors come with HTTP 200 and [DONE]",
}
_MEANINGS: dict[View, Literal["raw", "processed"]] = {View(Influence.GRAMMAR): "raw", View(Influence.ALL): "processed"}
_ABSURD = 2**31 - 1
_LOGITS_REMEDY = "Launch vLLM without --logprobs-mode, or add --max-logprobs -1 so that logits can be normalised"


class Vllm(ServerBackend):
    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        version = await self.upstream.find("/version", caller) or {}
        with expected_shape():
            context_length = int(info.listing["max_model_len"])
        tokenizer, files = await Tokenizer.load(self.tokenizer_sources(info.listing.get("root"), info.name))
        await tokenizer.match(self._encode, caller)
        size = await self._vocabulary_size(VllmModel(self.upstream, tokenizer, context_length), caller)
        tokenizer.resize(size or files.model_config().get("vocab_size") or tokenizer.vocabulary.size)

        model = VllmModel(self.upstream, tokenizer, context_length)
        model.origin = public_name(info.listing.get("root") or info.name)
        model.scorer.listed_at_most = await self._list_limit(model, caller)
        faults = dict(_FAULTS)
        remedies = dict.fromkeys(("C1", "L1", "C5"), f"Launch vLLM with --max-logprobs {MAX_ALTERNATIVES} or more")
        views: tuple[View, ...] = ()
        scoring: Scoring | None = None
        if await self._reports_logits(model, caller):
            model.scorer.meaning = "logits"
            faults |= dict.fromkeys(("V1", "V3", "V4"), "values are logits (--logprobs-mode)")
            remedies |= dict.fromkeys(("V1", "L3", "C5", "S1"), _LOGITS_REMEDY)
            if model.scorer.listed_at_most >= model.vocabulary.size:
                scoring = Scoring(reuses_prefix=True, steps=True)
        else:
            views = (await self._view(model, caller),)
            scoring = Scoring(reuses_prefix=False, while_generating=True)
            model.scorer.meaning = _MEANINGS.get(views[0])
            model.scorer.cache_block = await self._cache_block(caller)
            model.scorer.lists_chosen_ids = self.options.lists_chosen_ids and model.scorer.meaning == "raw"
            if views[0].shows != Influence.GRAMMAR:
                faults |= dict.fromkeys(("V1", "V3"), "sampling settings change values (--logprobs-mode)")
        model.profile = Profile(
            backend="vllm",
            version=version.get("version"),
            context_length=context_length,
            views=views,
            scoring=scoring,
            max_alternatives=min(model.scorer.listed_at_most, MAX_ALTERNATIVES),
            repeats_greedy=False,
            chat_route=ChatRoute(streams_entries=True, scores_prompt=True),
            ignored_fields=UNIMPLEMENTED_FIELDS,
            faults=faults,
            remedies=remedies,
        )
        return model

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        reply = await self.upstream.post("/tokenize", {"model": caller.model, "prompt": text}, caller)
        with expected_shape():
            return token_ids(reply["tokens"])

    async def _vocabulary_size(self, model: VllmModel, caller: Caller) -> int | None:
        """vLLM states it when it refuses a bias key outside it."""
        result = await probes.attempt(model, {"logit_bias": {str(_ABSURD): 1.0}}, caller)
        stated = re.search(r"Vocabulary size: (\d+)", result.message) if isinstance(result, ApiError) else None
        return int(stated[1]) if stated else None

    async def _cache_block(self, caller: Caller) -> int | None:
        """Only its metrics say whether the prefix cache is on."""
        try:
            metrics = (await self.upstream.read("/metrics", None, caller)).decode(errors="replace")
        except ApiError:
            return None
        config = re.search(r"^vllm:cache_config_info\{(.*)\}", metrics, re.MULTILINE)
        labels = dict(re.findall(r'(\w+)="([^"]*)"', config[1] if config else ""))
        is_on = labels.get("enable_prefix_caching") == "True" and labels.get("block_size", "").isdecimal()
        return int(labels["block_size"]) if is_on else None

    async def _list_limit(self, model: VllmModel, caller: Caller) -> int:
        """vLLM states it when it refuses a longer list."""
        result = await probes.attempt(model, {"logprobs": _ABSURD}, caller)
        stated = re.search(r"max allowed: (\d+)", result.message) if isinstance(result, ApiError) else None
        return int(stated[1]) if stated else MAX_ALTERNATIVES

    async def _reports_logits(self, model: VllmModel, caller: Caller) -> bool:
        prompt = await model.encode(probes.PROBE_TEXT, caller)
        listed = min(model.scorer.listed_at_most, 5)
        choice = await model.step(prompt.ids, {"prompt_logprobs": listed, "logprobs": listed}, caller)
        with expected_shape():
            rows = [[value["logprob"] for value in row.values()] for row in choice["prompt_logprobs"][1:]]
            rows.append(list(choice["logprobs"]["top_logprobs"][0].values()))
        # With no alternatives, a row holds only its own token, which may well be unlikely.
        return probes.are_logits(rows if listed else rows[-1:], model.vocabulary.size)

    async def _view(self, model: VllmModel, caller: Caller) -> View:
        """The launch mode is all or nothing, apart from a grammar, which shows in both."""
        found = await probes.probe_view(model, caller, alternatives=model.scorer.listed_at_most, with_bias=True)
        if found.shows:
            return View(Influence.ALL)
        if found.unsure & Influence.TRUNCATION:
            return View(unsure=Influence.ALL)
        return View(Influence.GRAMMAR)

"""Recognises vLLM and finds out how it was launched, which it does not report."""

import re
from dataclasses import replace

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.common import probes
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, ServerBackend
from logparity_adapters.tokenizing.files import public_name
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_adapters.vllm.driver import VllmDriver
from logparity_adapters.vllm.scoring import Launch, Meaning
from logparity_contract import paths
from logparity_contract.backend import Caller, Model, ModelInfo
from logparity_contract.clauses import Clause
from logparity_contract.errors import ApiError
from logparity_contract.influences import Influence, View
from logparity_contract.profile import (
    MAX_ALTERNATIVES,
    ChatRoute,
    Logprobs,
    Notes,
    Profile,
    Routes,
    Scoring,
)

_FAULTS = {
    Clause.V1: "a grammar masks values",
    Clause.V2: "the picked token leads the list and displaces an alternative",
    Clause.V4: "masked tokens are listed at -9999",
    Clause.T1: "pieces of a character have no bytes",
    Clause.T2: "pieces of a character share one key",
    Clause.T3: "with echo, return_token_ids drops the prompt from the text",
    Clause.T4: "a start token in the text is added again",
    Clause.C2: "the end token and tokens inside a stop string have entries",
    Clause.C4: "n above 1 is refused at temperature 0",
    Clause.L3: "max_tokens 0 generates a token, or is refused",
    Clause.L5: "offsets ignore the prompt",
    Clause.B2: "only ids are accepted",
    Clause.B3: "no route gives a token's bytes",
    Clause.F1: "best_of and other fields are dropped",
    Clause.F4: "a stream's errors come with HTTP 200 and [DONE]",
}
_MEANINGS: dict[View, Meaning] = {View(Influence.GRAMMAR): "raw", View(Influence.ALL): "processed"}
_ABSURD = 2**31 - 1
_REMEDIES = dict.fromkeys(
    (Clause.C1, Clause.L1, Clause.C5), f"Launch vLLM with --max-logprobs {MAX_ALTERNATIVES} or more"
)
_LOGITS_REMEDY = "Launch vLLM without --logprobs-mode, or add --max-logprobs -1 so that logits can be normalised"


class Vllm(ServerBackend):
    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        version = await self.upstream.find("/version", caller) or {}
        with expected_shape():
            context_length = int(info.listing["max_model_len"])
        tokenizer, files = await Tokenizer.load(self.tokenizer_sources(info.listing.get("root"), info.name))
        await tokenizer.match(self._encode, caller)
        driver = VllmDriver(tokenizer=tokenizer, upstream=self.upstream, launch=Launch(context_length=context_length))
        size = await _vocabulary_size(driver, caller) or files.model_config().get("vocab_size")
        driver = replace(driver, tokenizer=tokenizer.resized(size or tokenizer.vocabulary.size))
        driver = replace(driver, launch=replace(driver.launch, listed_at_most=await _list_limit(driver, caller)))

        if await _reports_logits(driver, caller):
            view, launch = None, replace(driver.launch, meaning="logits")
        else:
            view = await _view(driver, caller)
            meaning = _MEANINGS.get(view)
            launch = replace(
                driver.launch,
                meaning=meaning,
                cache_block=await self._cache_block(caller),
                lists_chosen_ids=self.options.lists_chosen_ids and meaning == "raw",
            )
        profile = Profile(
            backend="vllm",
            version=version.get("version"),
            context_length=context_length,
            logprobs=Logprobs(views=() if view is None else (view,), max_alternatives=launch.max_alternatives),
            scoring=_scoring(launch, driver.vocabulary.size),
            routes=Routes(
                repeats_greedy=False,
                chat=ChatRoute(streams_entries=True, scores_prompt=True),
                ignored_fields=UNIMPLEMENTED_FIELDS,
            ),
            notes=_notes(view),
        )
        origin = public_name(info.listing.get("root") or info.name)
        return replace(driver, launch=launch).as_model(profile, origin=origin)

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        reply = await self.upstream.post(paths.TOKENIZE, {"model": caller.model, "prompt": text}, caller)
        with expected_shape():
            return token_ids(reply["tokens"])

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


async def _vocabulary_size(driver: VllmDriver, caller: Caller) -> int | None:
    """vLLM states it when it refuses a bias key outside it."""
    result = await probes.attempt(driver, {"logit_bias": {str(_ABSURD): 1.0}}, caller)
    stated = re.search(r"Vocabulary size: (\d+)", result.message) if isinstance(result, ApiError) else None
    return int(stated[1]) if stated else None


async def _list_limit(driver: VllmDriver, caller: Caller) -> int:
    """vLLM states it when it refuses a longer list."""
    result = await probes.attempt(driver, {"logprobs": _ABSURD}, caller)
    stated = re.search(r"max allowed: (\d+)", result.message) if isinstance(result, ApiError) else None
    return int(stated[1]) if stated else MAX_ALTERNATIVES


async def _reports_logits(driver: VllmDriver, caller: Caller) -> bool:
    prompt = await driver.encode(probes.PROBE_TEXT, caller)
    listed = min(driver.launch.listed_at_most, 5)
    choice = await driver.step(prompt.ids, {"prompt_logprobs": listed, "logprobs": listed}, caller)
    with expected_shape():
        rows = [[value["logprob"] for value in row.values()] for row in choice["prompt_logprobs"][1:]]
        rows.append(list(choice["logprobs"]["top_logprobs"][0].values()))
    # With no alternatives, a row holds only its own token, which may well be unlikely.
    return probes.are_logits(rows if listed else rows[-1:], driver.vocabulary.size)


async def _view(driver: VllmDriver, caller: Caller) -> View:
    """The launch mode is all or nothing, apart from a grammar, which shows in both."""
    found = await probes.probe_view(driver, caller, alternatives=driver.launch.listed_at_most, with_bias=True)
    if found.shows:
        return View(Influence.ALL)
    if found.unsure & Influence.TRUNCATION:
        return View(unsure=Influence.ALL)
    return View(Influence.GRAMMAR)


def _scoring(launch: Launch, vocabulary_size: int) -> Scoring | None:
    if launch.meaning != "logits":
        return Scoring(reuses_prefix=False, while_generating=True)
    # Logits become logprobs only where the whole vocabulary can be listed.
    return Scoring(reuses_prefix=True, steps=True) if launch.listed_at_most >= vocabulary_size else None


def _notes(view: View | None) -> Notes:
    """Without a view, the server reports logits."""
    faults, remedies = dict(_FAULTS), dict(_REMEDIES)
    if view is None:
        faults |= dict.fromkeys((Clause.V1, Clause.V3, Clause.V4), "values are logits (--logprobs-mode)")
        remedies |= dict.fromkeys((Clause.V1, Clause.L3, Clause.C5, Clause.S1), _LOGITS_REMEDY)
    elif view.shows != Influence.GRAMMAR:
        faults |= dict.fromkeys((Clause.V1, Clause.V3), "sampling settings change values (--logprobs-mode)")
    return Notes(faults=faults, remedies=remedies)

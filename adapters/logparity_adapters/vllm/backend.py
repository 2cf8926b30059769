"""Recognises vLLM and finds out how it was launched, which it does not report."""

import re
from dataclasses import replace
from functools import partial

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common import probes
from logparity_adapters.common.server import ServerBackend
from logparity_adapters.common.signature import prompt_signature
from logparity_adapters.formats import samples
from logparity_adapters.formats.finding import Findings
from logparity_adapters.options import ServerOptions
from logparity_adapters.tokenizing.files import public_name
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_adapters.vllm.adapters import BASE_LIMIT, Adapters
from logparity_adapters.vllm.device import Device
from logparity_adapters.vllm.driver import WEIGHT_INFO, VllmDriver
from logparity_adapters.vllm.prompt_probe import continuing_chat, probe_prompts, takes_answer_for_thought
from logparity_adapters.vllm.relay import IGNORED_FIELDS, VllmRelay
from logparity_adapters.vllm.scoring import Launch, Meaning
from logparity_contract import paths
from logparity_contract.backend import Job, Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, SetupError
from logparity_contract.profile import (
    USUAL_ALTERNATIVES,
    Blanks,
    ChatRoute,
    Fact,
    Logprobs,
    Media,
    Notes,
    PlainChat,
    Profile,
    Routes,
    Sampler,
    Scoring,
    Tokens,
)
from logparity_contract.sampling import SamplingSetting, View

_FAULTS = {
    Clause.V1: "a grammar masks values",
    Clause.V2: "the picked token leads the list and displaces an alternative",
    Clause.V4: "masked tokens are listed at -9999",
    Clause.T1: "pieces of a character have no bytes",
    Clause.T2: "pieces of a character share one key",
    Clause.T3: "with echo, return_token_ids drops the prompt from the text",
    Clause.T4: "a start token in the text is added again",
    Clause.C2: "the end token and tokens inside a stop string have entries",
    Clause.C3: "a character that is cut short is left out of the message",
    Clause.C4: "n above 1 is refused at temperature 0",
    Clause.L3: "max_tokens 0 generates a token, or is refused",
    Clause.L5: "offsets ignore the prompt",
    Clause.B2: "only ids are accepted",
    Clause.B3: "no route gives a token's bytes",
    Clause.F1: "best_of and other fields are dropped",
    Clause.F4: "a stream's errors come with HTTP 200 and [DONE]",
}
_MEANINGS: dict[View, Meaning] = {View(SamplingSetting.GRAMMAR): "raw", View(SamplingSetting.ALL): "processed"}
_ABSURD = 2**31 - 1
_MORE_ALTERNATIVES = "launch vLLM with --max-logprobs {count}"
_PROCESSED = "Launch vLLM with --logprobs-mode processed_logprobs"
_LOGITS_REMEDY = "Launch vLLM without --logprobs-mode, or add --max-logprobs -1 so that logits can be normalised"


class Vllm(ServerBackend):
    may_store_responses = True

    def __init__(self, upstream: Upstream, options: ServerOptions) -> None:
        super().__init__(upstream, options)
        self.relay = self._relay = VllmRelay(upstream)
        self._adapters = Adapters(upstream)

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        served = await super().list_models(caller)
        await self._adapters.note([info.listing for info in served], caller)
        return served

    async def obstacle(self, caller: Caller) -> str | None:
        if not (served := await self.list_models(caller)):
            raise ApiError(503, "The upstream lists no model yet.")
        if "max_model_len" not in served[0].listing:
            return "The upstream's model list is not vLLM's own."
        choice = await probes.unless_objected(self._complete("a", replace(caller, model=served[0].name)))
        if choice is not None and not choice.get("token_ids"):
            return "The upstream ignores return_token_ids, which came with vLLM 0.10.2."
        self._relay.device = Device.of("", await self._metrics(caller))
        return None

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        version, metrics = await self._version(caller), await self._metrics(caller)
        device = self._relay.device = Device.of(version or "", metrics)
        if "vllm:diffusion_" in metrics:
            raise SetupError("This vLLM runs a diffusion model, which has no next-token logprobs.")
        with expected_shape():
            context_length = int(info.listing["max_model_len"])
        tokenizes = await self.optional(paths.TOKENIZE, {"model": caller.model, "prompt": "a"}, caller) is not None
        tokenizer, files = await Tokenizer.load(self.tokenizer_sources(info.listing.get("root"), info.name))
        encode = self._encode if tokenizes else self._encode_by_completing
        await tokenizer.match(encode, caller)
        driver = VllmDriver(
            tokenizer=tokenizer,
            end_tokens=tokenizer.end_tokens(files),
            upstream=self.upstream,
            launch=Launch(context_length=context_length),
            device=device,
            adapters=self._adapters,
            tokenizes=tokenizes,
            names_weights=await self.optional(WEIGHT_INFO, None, caller) is not None,
        )
        takes_min_p = not isinstance(await probes.attempt(driver, {"temperature": 1, "min_p": 0.5}, caller), ApiError)
        device = self._relay.device = replace(
            device,
            speculates=device.speculates or not takes_min_p,
            takes_adapters=device.takes_adapters or bool(self._adapters.names),
        )
        driver = replace(driver, device=device)
        size = await _vocabulary_size(driver, caller) or files.model_config().get("vocab_size")
        driver = replace(driver, tokenizer=tokenizer.resized(size or tokenizer.vocabulary.size))
        driver = await replace(driver, launch=await _limits(driver, caller)).with_witness(caller)
        applies_bias = await probes.applies_bias(driver, caller)
        driver, continues, garbled = await probe_prompts(driver, caller)
        found = await driver.find_format(partial(probes.rendering, driver, caller=caller))
        if not continues:  # the server renders with code of its own, and not with the template
            driver, found = replace(driver, continues_by=found.format), replace(found, words_are_thought=False)
        driver = replace(driver, garbled=garbled)
        misreads_continued = not continues or await takes_answer_for_thought(driver, found, caller)
        self._relay.reads_endings, self._relay.garbled = not misreads_continued, garbled

        if await _reports_logits(driver, caller):
            view, launch = None, replace(driver.launch, meaning="logits")
        else:
            view = await _view(driver, caller, with_bias=applies_bias)
            meaning = _MEANINGS.get(view)
            launch = replace(
                driver.launch,
                meaning=meaning,
                cache_block=device.cache_block,
                is_short_of_memory=not (device.may_be_cpu or device.is_hidden),
                lists_chosen_ids=self.options.lists_chosen_ids and meaning == "raw",
            )
        profile = Profile(
            backend="vllm",
            version=version,
            context_length=context_length,
            logprobs=Logprobs(
                views=() if view is None else (view,), max_alternatives=launch.max_alternatives, clamps_temperature=True
            ),
            scoring=_scoring(launch, driver.vocabulary.size),
            sampler=Sampler(
                applies_bias=applies_bias,
                applies_penalties=True,
                applies_stop_ids=True,
                combines_stops=True,
                garbles_drafts=device.garbles_drafts,
            ),
            tokens=Tokens(gives_ids=True, knows_prompts=True, truncates_prompts=False),
            routes=_routes(
                await _leaves_tools_free(driver, found, caller) if applies_bias and continues else None,
                continuing_chat(found) if misreads_continued else None,
                found.chat_after_ids(continuing_chat(found), driver.vocabulary),
                device,
                takes_min_p=takes_min_p,
            ),
            format=found.with_guesses,
            blanks=Blanks(reply=await self._constant_fields(caller), matched_field="stop_reason"),
            media=Media(has_ids=True, scores=True),
            notes=replace(_notes(view, driver, applies_bias=applies_bias), advice=_advice(launch, device)),
        )
        origin = public_name(info.listing.get("root") or info.name)

        async def signature(caller: Caller) -> Json:
            """A parser shows only in the two facts that rest on it."""
            misreads = continues and await takes_answer_for_thought(driver, found, caller)
            is_free = await _leaves_tools_free(driver, found, caller) if applies_bias and continues else None
            return await prompt_signature(encode, driver.prompt_text, caller) | {"parser": [misreads, is_free]}

        return replace(driver, launch=launch).as_model(profile, origin=origin, signature=signature, tokenizes=tokenizes)

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        reply = await self.upstream.post(paths.TOKENIZE, {"model": caller.model, "prompt": text}, caller)
        with expected_shape():
            return token_ids(reply["tokens"])

    async def _encode_by_completing(self, text: str, caller: Caller) -> list[int]:
        choice = await self._complete(text, caller)
        with expected_shape():
            return token_ids(choice["prompt_token_ids"])

    async def _complete(self, text: str, caller: Caller) -> Json:
        reply = await self._reply_to(text, caller)
        with expected_shape():
            return dict(reply["choices"][0])

    async def _constant_fields(self, caller: Caller) -> Json:
        """A stream has this only at its end, which the proxy may not wait for."""
        reply = await probes.unless_objected(self._reply_to("a", caller)) or {}
        return {"system_fingerprint": reply["system_fingerprint"]} if "system_fingerprint" in reply else {}

    async def _reply_to(self, text: str, caller: Caller) -> Json:
        body = {"model": caller.model, "prompt": text, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        with expected_shape():
            return dict(await self.upstream.post(paths.COMPLETIONS, body, caller))

    async def _version(self, caller: Caller) -> str | None:
        stated = await self.optional(paths.VERSION, None, caller)
        with expected_shape():
            return None if stated is None else str(stated["version"])

    async def _metrics(self, caller: Caller) -> str:
        try:
            return (await self.upstream.read("/metrics", None, caller)).decode(errors="replace")
        except ApiError as error:
            if error.is_inconclusive and not error.denied:
                raise
            return ""


def _routes(
    leaves_tools_free: Fact,
    continuing: PlainChat | None,
    after_ids: PlainChat | None,
    device: Device,
    *,
    takes_min_p: bool,
) -> Routes:
    return Routes(
        plain_chat=continuing,
        chat_after_ids=after_ids,
        completes=True,
        streams_entries=True,
        chat=ChatRoute(
            gives_tokens=True,
            gives_values=True,
            streams_entries=True,
            keeps_stop_entries=True,
            may_miss_stops=True,  # a bad byte spoils the byte fallbacks around it in the text that it searches
            stops_mislead_parser=True,
            scores_prompt=True,
            leaves_tools_free=leaves_tools_free,
        ),
        ignored_fields=IGNORED_FIELDS if takes_min_p else IGNORED_FIELDS | {"min_p"},
        fatal_fields=frozenset({"top_k"} if device.garbles_drafts else ()),
        unfollowed_fields=frozenset({"suffix"}),
    )


async def _leaves_tools_free(driver: VllmDriver, found: Findings, caller: Caller) -> Fact:
    """No grammar lets one call open inside another. It would start only once the model has finished reasoning."""
    if found.call_tag is None or (mark := driver.vocabulary.find(found.call_tag.encode())) is None:
        return None
    thought = found.format.thought
    begun = {"role": "assistant", "content": f"{thought.opening}.{thought.closing}." if thought else ""}
    fields = {"messages": [*probes.QUESTION, begun], "continue_final_message": True, "tools": samples.TOOLS}
    job = Job(fields=fields | {"temperature": 0, "max_tokens": 2, "logit_bias": {str(mark): 100}})

    async def picks() -> list[int]:
        return [entry.id async for chunk in driver.chat(job, caller) for entry in chunk.entries]

    picked = await probes.unless_objected(picks())
    return picked == [mark, mark] if picked and picked[0] == mark else None


async def _vocabulary_size(driver: VllmDriver, caller: Caller) -> int | None:
    """vLLM states it when it refuses a bias key outside it."""
    result = await probes.attempt(driver, {"logit_bias": {str(_ABSURD): 1.0}}, caller)
    stated = re.search(r"Vocabulary size: (\d+)", result.message) if isinstance(result, ApiError) else None
    return int(stated[1]) if stated else None


async def _limits(driver: VllmDriver, caller: Caller) -> Launch:
    """vLLM states its longest list when it refuses a longer one."""
    result = await probes.attempt(driver, {"logprobs": _ABSURD}, caller)
    stated = re.search(r"max allowed: (\d+)", result.message) if isinstance(result, ApiError) else None
    longest = int(stated[1]) if stated else USUAL_ALTERNATIVES
    device = driver.device
    if device.takes_adapters and (device.may_be_cpu or device.is_hidden):  # there prompt logprobs can end the server
        return replace(driver.launch, listed_at_most=longest, scores_prompts=False)
    scored = await probes.attempt(driver, {"prompt_logprobs": min(longest, 1)}, caller)
    return replace(driver.launch, listed_at_most=longest, scores_prompts=not isinstance(scored, ApiError))


async def _reports_logits(driver: VllmDriver, caller: Caller) -> bool:
    prompt = await driver.encode(probes.PROBE_TEXT, caller)
    listed = min(driver.launch.listed_at_most, 5)
    of_prompt = {"prompt_logprobs": listed} if driver.launch.scores_prompts else {}
    choice = await driver.step(prompt.ids, of_prompt | {"logprobs": listed}, caller)
    with expected_shape():
        scored = choice["prompt_logprobs"][1:] if of_prompt else ()
        rows = [[value["logprob"] for value in row.values()] for row in scored]
        rows.append(list(choice["logprobs"]["top_logprobs"][0].values()))
    # With no alternatives, a row holds only its own token, which may well be unlikely.
    return probes.are_logits(rows if listed else rows[-1:], driver.vocabulary.size)


async def _view(driver: VllmDriver, caller: Caller, *, with_bias: bool) -> View:
    """The launch mode is all or nothing, apart from a grammar, which shows in both."""
    harmful, listed = (
        SamplingSetting.TOP_K if driver.device.garbles_drafts else SamplingSetting.NONE,
        driver.launch.listed_at_most,
    )
    found = await probes.probe_view(driver, caller, alternatives=listed, with_bias=with_bias, harmful=harmful)
    if found.shows:
        return View(SamplingSetting.ALL)
    if SamplingSetting.TOP_P in found.unsure:
        return View(unsure=SamplingSetting.ALL)
    return View(SamplingSetting.GRAMMAR)


def _scoring(launch: Launch, vocabulary_size: int) -> Scoring | None:
    lists_all = launch.listed_at_most >= vocabulary_size
    tempers = launch.meaning == "processed" and launch.listed_at_most > 0
    stepping = Scoring(reuses_prefix=True, steps=True, lists_all=lists_all, tempers=tempers)
    if launch.meaning == "logits":  # they become logprobs only where the whole vocabulary can be listed
        return stepping if lists_all else None
    if not launch.scores_prompts:
        return stepping
    return replace(
        stepping,
        reuses_prefix=False,
        steps=False,
        while_generating=True,
        gives_ranks=True,
        longest_unasked=launch.longest_unasked,
    )


def _advice(launch: Launch, device: Device) -> tuple[str, ...]:
    tips = []
    if launch.meaning != "raw":
        tips.append("Without --logprobs-mode, raw logprobs would need no second pass.")
    if launch.cache_block is None and not device.is_hidden:
        tips.append("--enable-prefix-caching would let a second pass skip the prompt.")
    if launch.listed_at_most <= USUAL_ALTERNATIVES:
        tips.append("--max-logprobs 1000 would give top 20 in one pass, and score many options in fewer calls.")
    return tuple(tips)


def _notes(view: View | None, driver: VllmDriver, *, applies_bias: bool) -> Notes:
    """Without a view, the server reports logits."""
    faults, remedies = dict(_FAULTS), {} if view and view.shows_temperature else {Clause.V7: _PROCESSED}
    if view is None:
        faults |= dict.fromkeys((Clause.V1, Clause.V3, Clause.V4), "values are logits (--logprobs-mode)")
        remedies |= dict.fromkeys((Clause.V1, Clause.L3, Clause.C5, Clause.S1), _LOGITS_REMEDY)
    elif view.shows != SamplingSetting.GRAMMAR:
        faults |= dict.fromkeys((Clause.V1, Clause.V3), "sampling settings change values (--logprobs-mode)")
    if not applies_bias:
        faults[Clause.B1] = "logit_bias is rejected, as under speculative decoding; emulated at temperature 0"
    misread = [driver.garbled.limit] if driver.garbled.limit else []
    misread += ["a continued message with a thought, a call or a grammar"] * (driver.continues_by is not None)
    limits = {Clause.C6: "; ".join(misread)} if misread else {}
    if driver.mixes_adapters:
        limits[Clause.V6] = BASE_LIMIT
    if not driver.device.is_cpu:
        limits[Clause.B1] = "more than 1,024 tokens"
    return Notes(faults=faults, limits=limits, remedies=remedies, longer_lists=_MORE_ALTERNATIVES)

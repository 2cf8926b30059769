"""Recognises TGI, and probes for the launch flags that `/info` leaves out."""

import re
from collections.abc import Sequence
from dataclasses import replace

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common import probes
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, VENDOR_STEERING_FIELDS, ServerBackend
from logparity_adapters.common.signature import prompt_signature
from logparity_adapters.options import ServerOptions
from logparity_adapters.tgi import parameters
from logparity_adapters.tgi.driver import TgiDriver
from logparity_adapters.tgi.lora import has_adapter
from logparity_adapters.tgi.relay import TgiRelay
from logparity_adapters.tokenizing.files import ModelFiles
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract import paths
from logparity_contract.backend import Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError
from logparity_contract.profile import (
    MAX_ALTERNATIVES,
    ChatRoute,
    Logprobs,
    Notes,
    PlainChat,
    Profile,
    Routes,
    Sampler,
    Scoring,
    Tokens,
)
from logparity_contract.sampling import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS, SamplingSetting, View

_FAULTS = {
    **dict.fromkeys((Clause.V1, Clause.V3), "values change with temperature, top_p, top_k, penalties and grammar"),
    Clause.V2: "top_p and top_k shorten the list",
    Clause.T1: "there are no bytes",
    Clause.T2: "pieces of a character are spelled U+FFFD",
    Clause.T3: "its OpenAI routes give no ids",
    Clause.T4: "a start token in the text is added again",
    Clause.C1: "entries have no bytes",
    Clause.C2: "the end token and the stop string have entries",
    Clause.C4: "n is ignored",
    Clause.C5: "prompt_logprobs is ignored",
    Clause.C6: "a final assistant message is always continued",
    Clause.L1: "completions have no logprobs",
    Clause.L2: "completions have no logprobs",
    Clause.L3: "echo is ignored",
    Clause.L4: "ids are refused",
    Clause.L5: "there are no offsets",
    **dict.fromkeys((Clause.B1, Clause.B2), "logit_bias is refused or ignored; emulated at temperature 0"),
    Clause.B3: "its tokenizer route has another shape",
    Clause.F1: "n, echo and others are dropped",
    Clause.F4: "errors have other shapes",
    Clause.F5: "top_p 1 is refused, presence_penalty 0 is a heavy penalty, and finish reasons are its own",
}
_UNSPELLABLE = "tokens after a prefix that no text gives"
_IGNORED_FIELDS = (
    UNIMPLEMENTED_FIELDS
    | VENDOR_STEERING_FIELDS
    | parameters.NATIVE_FIELDS
    | (GRAMMAR_FIELDS - {"response_format", "grammar"})
    | {"min_p", "min_tokens", "ignore_eos", "reasoning_effort", "chat_template_kwargs"}
)
_CHAT_ROUTE = ChatRoute(
    streams_entries=False,
    gives_tokens=False,
    ignored_fields=frozenset({"top_k", "repetition_penalty", "stop_token_ids", "add_generation_prompt"}),
)
_ABSURD = 2**31


class Tgi(ServerBackend):
    own_route = "/info"

    def __init__(self, upstream: Upstream, options: ServerOptions) -> None:
        super().__init__(upstream, options)
        self._adapters: set[str] = set()
        self.relay = self._relay = TgiRelay(upstream, _IGNORED_FIELDS | _CHAT_ROUTE.ignored_fields)

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        return served[0] if name == "tgi" else super().resolve(name, served)

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        launch = await self.upstream.get("/info", caller)
        with expected_shape():
            name = launch["model_id"]
            self._relay.ends_streamed_completions = not launch["version"].startswith("2.0.")
        listing = {"id": name, "object": "model", "created": 0, "owned_by": "tgi"}
        adapters = (ModelInfo(own, name, listing | {"id": own, "parent": name}) for own in sorted(self._adapters))
        return [ModelInfo(name, name, listing), *adapters]

    async def discover(self, name: str, caller: Caller) -> None:
        known = {"tgi", *(info.name for info in await self.list_models(caller))}
        if name not in known and await has_adapter(self.upstream, name, caller):
            self._adapters.add(name)

    async def check_key(self, caller: Caller) -> None:
        await self._encode("a", caller)

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        launch = await self.upstream.get("/info", caller)
        with expected_shape():
            release = tuple(map(int, re.findall(r"\d+", launch["version"])[:2]))
            total, inputs = launch["max_total_tokens"], launch.get("max_input_tokens") or launch["max_input_length"]
        tokenizer, files = await Tokenizer.load(self.tokenizer_sources(info.name))
        await tokenizer.match(self._encode, caller)
        listed_at_most, lists_processed = await self._probe_lists(caller)
        driver = TgiDriver(
            tokenizer=tokenizer.resized(files.model_config().get("vocab_size") or tokenizer.vocabulary.size),
            end_tokens=_end_tokens(tokenizer, files),
            upstream=self.upstream,
            served_name=info.name,
            total_tokens=total,
            has_rounds=release >= (3, 0),
            tokenizes_chat=release >= (2, 3),
            listed_at_most=listed_at_most,
            lists_processed=lists_processed,
            # A vision model objects to an image that is neither an address nor data.
            reads_images=await self.upstream.try_post("/tokenize", {"inputs": "![](a)"}, caller) is None,
        )
        # An encoder-decoder model lists only its decoder's start. Its reply does not continue the prompt's ids.
        listed_prompt = await driver.listed_prompt(probes.PROBE_TEXT, caller)
        continues = len(listed_prompt) != 1
        driver = replace(driver, prefills=len(listed_prompt) > 1)
        driver, plain_chat = await self._probe_chat(driver, caller)

        limit = _UNSPELLABLE if driver.prefills else f"tokens outside the top {listed_at_most}"
        view = View(SamplingSetting.ALL) if lists_processed else View(unsure=SamplingSetting.ALL)
        scoring = Scoring(
            reuses_prefix=release >= (2, 3), steps=True, tempers=lists_processed, limit=limit, longest=inputs + 1
        )
        profile = Profile(
            backend="tgi",
            version=launch["version"],
            context_length=total,
            logprobs=Logprobs(views=(view,), max_alternatives=listed_at_most, clamps_temperature=False),
            scoring=scoring if continues else None,
            sampler=Sampler(
                applies_bias=False,
                applies_penalties=False,
                applies_stop_ids=False,
                chat_defaults=NEUTRAL_SAMPLING,
                completion_defaults=NEUTRAL_SAMPLING,
            ),
            tokens=Tokens(gives_ids=True, knows_prompts=continues, truncates_prompts=False),
            routes=Routes(
                completes=True,
                streams_entries=True,
                chat=_CHAT_ROUTE if driver.tokenizes_chat else None,
                plain_chat=plain_chat,
                ignored_fields=_IGNORED_FIELDS if driver.tokenizes_chat else _IGNORED_FIELDS | TOOL_FIELDS,
            ),
            format=(await driver.find_format()).with_guesses,
            notes=_notes(limit, reads_images=driver.reads_images) if continues else Notes(faults=_FAULTS),
        )

        async def signature(caller: Caller) -> Json:
            stated = await self.upstream.get("/info", caller)
            with expected_shape():
                limits = {name: stated.get(name) for name in ("version", "max_total_tokens", "max_input_tokens")}
            return await prompt_signature(self._encode, driver.prompt_text, caller) | limits

        return driver.as_model(profile, signature=signature)

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        reply = await self.upstream.post("/tokenize", {"inputs": text}, caller)
        with expected_shape():
            return token_ids([token["id"] for token in reply])

    async def _probe_lists(self, caller: Caller) -> tuple[int, bool]:
        """The longest list of alternatives, and whether it is processed. Flash models list only what top_p has left."""
        if not (longest := await self._list_limit(caller)):
            return 0, True
        options = {"max_new_tokens": 1, "details": True, "top_p": 1e-5, "top_n_tokens": 1}
        reply = await self.upstream.post("/generate", {"inputs": probes.PROBE_TEXT, "parameters": options}, caller)
        with expected_shape():
            (token,), lists = reply["details"]["tokens"], reply["details"].get("top_tokens")
            if not lists:  # its llama.cpp backend lists nothing
                return 0, False
            return longest, lists[0][0]["logprob"] == token["logprob"]

    async def _list_limit(self, caller: Caller) -> int:
        """It is stated when a longer list is refused."""
        options = {"max_new_tokens": 1, "top_n_tokens": _ABSURD}
        try:
            await self.upstream.post("/generate", {"inputs": probes.PROBE_TEXT, "parameters": options}, caller)
        except ApiError as error:
            if not (stated := re.search(r"<= (\d+)\.", error.message)):
                raise
            return min(int(stated[1]), MAX_ALTERNATIVES)
        return 0

    async def _probe_chat(self, driver: TgiDriver, caller: Caller) -> tuple[TgiDriver, PlainChat | None]:
        """Chat takes the token route if our prompt is as long as the server's, and some text gives it."""
        fields = {"model": "tgi", "messages": probes.CONVERSATION}
        reply = await self.upstream.try_post(paths.CHAT, fields | {"max_tokens": 1}, caller)
        own = driver.tokenizer.template
        if reply is None or (own is None and not driver.tokenizes_chat):
            return driver, None
        for template in (own and own.untrimmed(), own):
            candidate = replace(driver, tokenizer=driver.tokenizer.with_template(template))
            prompt = await candidate.encode_chat(fields, caller)
            with expected_shape():
                same = len(prompt.ids) == reply["usage"]["prompt_tokens"]
            if same and await driver.tokenizer.text_of(prompt.ids, caller, prompt.text) is not None:
                return candidate, PlainChat(fields=parameters.PLAIN_CHAT_FIELDS, simple_only=not driver.tokenizes_chat)
        return driver, None


def _end_tokens(tokenizer: Tokenizer, files: ModelFiles) -> frozenset[int]:
    listed = (files.generation_config() or {}).get("eos_token_id")
    if isinstance(listed, list):
        return frozenset(listed)
    own = tokenizer.special_token("eos_token")
    return frozenset() if own is None else frozenset([own])


def _notes(limit: str, *, reads_images: bool) -> Notes:
    """`limit` says which tokens cannot be scored."""
    remedy = "Start the proxy with --scorer"
    scored = (Clause.L3, Clause.C5, Clause.B1, Clause.S1)
    images = {Clause.C6: "text that holds ![](...)"} if reads_images else {}
    return Notes(
        faults=_FAULTS,
        limits={Clause.V2: _UNSPELLABLE, Clause.L4: "ids that no text gives"} | dict.fromkeys(scored, limit) | images,
        remedies=dict.fromkeys((Clause.V2, Clause.V3, *scored), remedy),
        longer_lists="launch TGI with --max-top-n-tokens {count}",
    )

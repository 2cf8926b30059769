"""Recognises llama.cpp. Its build number says nothing, so everything is asked of the server."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from urllib.parse import urlencode

import jinja2

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common import probes
from logparity_adapters.common.server import ServerBackend
from logparity_adapters.formats.finding import Evidence, probe_format
from logparity_adapters.llamacpp import parameters
from logparity_adapters.llamacpp.chat_probe import chat_after_ids, has_reasoning_budget, probe_plain_chat
from logparity_adapters.llamacpp.driver import LlamacppDriver
from logparity_adapters.llamacpp.launch import own_samplers, read_launch
from logparity_adapters.llamacpp.relay import LlamacppRelay, ignored_fields
from logparity_adapters.llamacpp.signature import Launches
from logparity_adapters.llamacpp.vocabulary import read_vocabulary
from logparity_adapters.options import ServerOptions
from logparity_adapters.tokenizing.files import public_name
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.backend import Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, InvalidRequest, SetupError
from logparity_contract.profile import (
    MAX_ALTERNATIVES,
    Blanks,
    ChatRoute,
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
from logparity_contract.sampling import (
    NEUTRAL_SAMPLING,
    SamplingSetting,
    View,
)

_FAULTS = {
    Clause.V3: "pieces of a character have no entry; scored again, 1 or 2 calls each",
    Clause.V5: "streams drop entries and ids",
    Clause.T1: "entries hold the text released, not the token",
    Clause.T2: "pieces of a character are spelled as nothing",
    Clause.T3: "streams omit the ids of fragments",
    Clause.T4: "a start token in the text is added again",
    Clause.C1: "top_logprobs 0 gives one alternative, and none gives 20",
    Clause.C2: "stop strings drop and merge entries",
    Clause.C3: "logprobs with tools are refused in streams",
    Clause.C4: "n above the number of slots is refused",
    Clause.C5: "prompt_logprobs is ignored",
    Clause.C6: "a final assistant message is always continued, and not as the template would",
    Clause.L1: "completions have chat's shape",
    Clause.L2: "stop strings drop entries",
    Clause.L3: "echo is ignored, and max_tokens 0 generates a token",
    Clause.L5: "there are no offsets",
    Clause.B2: "ids outside the vocabulary are ignored",
    Clause.B3: "its tokenizer routes have other shapes",
    Clause.F1: "echo, best_of and a named tool_choice are dropped",
    Clause.F4: "bytes that are not UTF-8 give a 500",
    Clause.F5: "penalties count the prompt, top_p comes before temperature, and min_tokens is ignored",
}
_CHAT_ROUTE = ChatRoute(
    gives_tokens=True,
    gives_values=True,
    streams_entries=False,
    keeps_stop_entries=False,
    parses_cuts=True,
    ignored_fields=frozenset({"min_tokens"}),
)
_LIMITS = {
    Clause.C6: "a final assistant message with media, a forced call, or a grammar on a thinking model",
    Clause.F1: "min_tokens with a grammar",
}
_REMEDIES = dict.fromkeys(
    (Clause.V1, Clause.L3, Clause.C5, Clause.S1),
    "Use a build of llama.cpp whose n_probs lists values from before its samplers",
)
_MORE_MEDIA = "launch llama.cpp with a vision model and its --mmproj"
_NAMELESS_FILE = re.compile(r"(ggml-)?model\b|sha256")
_SERVER_NAMES = {"repetition_penalty": "repeat_penalty"}


class Llamacpp(ServerBackend):
    def __init__(self, upstream: Upstream, options: ServerOptions) -> None:
        super().__init__(upstream, options)
        self.relay = self._relay = LlamacppRelay(upstream)
        self._launches = Launches()

    async def obstacle(self, caller: Caller) -> str | None:
        self.upstream.reuses_streams = False
        if (props := await self.optional("/props", None, caller)) is None:
            return "The upstream does not expose /props."
        with expected_shape():
            self._relay.note_props(props)
        return None

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        """A server of one model takes any name."""
        return served[0] if len(served) == 1 else super().resolve(name, served)

    async def check_key(self, caller: Caller) -> None:
        await self.upstream.get("/props", caller)

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        props = await self.upstream.get(f"/props?{urlencode({'model': info.name})}", caller)
        if not info.listing.get("meta"):
            raise SetupError("llama.cpp does not state the vocabulary's size.", "Give the URL of a server of one model")
        with expected_shape():
            size, settings = info.listing["meta"]["n_vocab"], props["default_generation_settings"]
            self._relay.note_props(props)
            samplers, context_length = list(settings["params"]["samplers"]), int(settings["n_ctx"])
            defaults, ignores_ends = _defaults(settings["params"]), bool(settings["params"].get("ignore_eos"))
        vocabulary, default_tokens = await read_vocabulary(self.upstream, size, caller)
        named = f"{props.get('eos_token')} {props.get('chat_template')}"
        likely_ends = [token for token in vocabulary.special if vocabulary.spell(token) in named]
        launch = replace(await read_launch(self.upstream, likely_ends, caller), ignores_ends=ignores_ends)
        defaults |= launch.defaults
        driver = LlamacppDriver(
            upstream=self.upstream,
            vocabulary=vocabulary,
            default_tokens=default_tokens,
            launch=launch,
            context_length=context_length,
            samplers=samplers,
            template=_template(props),
        )
        driver = replace(driver, sets_parser=not isinstance(await probes.attempt(driver, {}, caller), ApiError))
        if not await _template_fits(driver, caller):
            driver = replace(driver, template=None)
        is_raw = await probes.unless_objected(_forced_values_are_raw(driver, caller))
        template = props.get("chat_template") or ""
        has_budget = await probes.unless_objected(has_reasoning_budget(driver, template, caller))
        driver = replace(driver, launch=replace(launch, has_budget=has_budget))
        self._relay.launch = driver.launch
        evidence = Evidence(source=template, vocabulary=vocabulary, end_tokens=driver.end_tokens)
        found = await probe_format(_template(props), evidence)
        plain_chat = await probe_plain_chat(driver, template, found, caller)

        scoring = Scoring(reuses_prefix=not launch.mixes_adapters, steps=True, lists_all=True, tempers=True)
        profile = Profile(
            backend="llamacpp",
            version=props.get("build_info"),
            context_length=context_length,
            logprobs=Logprobs(
                views=(View() if is_raw else View(unsure=SamplingSetting.ALL),),
                max_alternatives=min(MAX_ALTERNATIVES, vocabulary.size),
                depends_on_launch=not is_raw,
            ),
            scoring=scoring if is_raw else None,
            sampler=Sampler(
                applies_bias=True,
                applies_penalties=False,
                applies_stop_ids=False,
                combines_stops=True,
                own_samplers=own_samplers(settings["params"], driver.launch),
                bans_ends=True,
                chat_defaults=defaults,
                completion_defaults=defaults,
            ),
            # Whether it shifts its context shows only once a reply has filled it.
            tokens=Tokens(gives_ids=True, knows_prompts=True, caps_replies=True),
            routes=_routes(props, plain_chat, chat_after_ids(driver, found)),
            format=found.with_guesses,
            blanks=Blanks(
                reply={"system_fingerprint": props.get("build_info")},
                opening={"content": None},
                counts_completions=True,
            ),
            media=Media(scores=True),
            notes=Notes(faults=_FAULTS, limits=_LIMITS, remedies={} if is_raw else _REMEDIES, more_media=_MORE_MEDIA),
        )
        file_name = public_name(props.get("model_path") or "")
        return Model(
            driver=driver,
            profile=profile,
            vocabulary=vocabulary,
            tokenizer_info=_tokenizer_info(props),
            end_tokens=driver.end_tokens,
            origin=None if _NAMELESS_FILE.match(file_name) else file_name,
            signature=partial(self._launches.signature, driver),
        )


async def _forced_values_are_raw(driver: LlamacppDriver, caller: Caller) -> bool:
    """No model is certain of two different tokens."""
    prompt = await driver.encode(probes.PROBE_TEXT, caller)
    for token in await probes.ordinary_tokens(driver, caller):
        (entry,) = await driver.score([*prompt.ids, token], [len(prompt.ids)], 1, caller)
        if entry.logprob is not None and entry.logprob < -0.1:
            return True
    return False


def _template(props: Json) -> ChatTemplate | None:
    special_tokens = {role: props.get(role) or "" for role in ("bos_token", "eos_token")}
    try:
        return ChatTemplate(props.get("chat_template") or "", special_tokens)
    except jinja2.TemplateError:
        return None


async def _template_fits(driver: LlamacppDriver, caller: Caller) -> bool:
    """Under `--no-jinja` the server renders a built-in look-alike."""
    fields = {"messages": probes.CONVERSATION, "chat_template_kwargs": {"enable_thinking": True}}
    served = await probes.unless_objected(driver.render(fields, caller))
    with suppress(InvalidRequest):
        own = driver.template.render(fields) if driver.template else None
        answer = probes.CONVERSATION[1]["content"]
        return bool(served and own) and str(served).partition(answer)[2] == str(own).partition(answer)[2]
    return False


def _routes(props: Json, plain_chat: PlainChat | None, after_ids: PlainChat | None) -> Routes:
    return Routes(
        completes=True,
        streams_entries=True,
        chat=_CHAT_ROUTE,
        plain_chat=plain_chat,
        chat_after_ids=after_ids,
        takes_media=any(props.get("modalities", {}).values()),
        ignored_fields=ignored_fields(props),
        unfollowed_fields=parameters.UNFOLLOWED_FIELDS,
    )


def _tokenizer_info(props: Json) -> Json:
    known = {"tokenizer_class": "llama.cpp", "chat_template": props.get("chat_template") or None, "pad_token": None}
    return known | {role: props.get(role) or None for role in ("bos_token", "eos_token", "unk_token")}


def _defaults(stated: Json) -> Json:
    defaults = {name: round(stated[_SERVER_NAMES.get(name, name)], 6) for name in NEUTRAL_SAMPLING}
    return defaults | {"top_k": defaults["top_k"] or -1}

"""Recognises llama.cpp. Its build number says nothing, so everything is asked of the server."""

import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import urlencode

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common import probes
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, VENDOR_STEERING_FIELDS, ServerBackend
from logparity_adapters.llamacpp import parameters
from logparity_adapters.llamacpp.driver import LlamacppDriver
from logparity_adapters.llamacpp.vocabulary import read_vocabulary
from logparity_adapters.tokenizing.files import public_name
from logparity_contract.backend import Caller, Model, ModelInfo
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, SetupError
from logparity_contract.influences import (
    BOOKKEEPING_FIELDS,
    ENDING_FIELDS,
    GRAMMAR_FIELDS,
    NEUTRAL_SAMPLING,
    TOOL_FIELDS,
    View,
)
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
    Clause.L1: "completions have chat's shape",
    Clause.L2: "stop strings drop entries",
    Clause.L3: "echo is ignored, and max_tokens 0 generates a token",
    Clause.L5: "there are no offsets",
    Clause.B2: "ids outside the vocabulary are ignored",
    Clause.B3: "its tokenizer routes have other shapes",
    Clause.F1: "echo, best_of and a named tool_choice are dropped",
    Clause.F4: "bytes that are not UTF-8 give a 500",
    Clause.F5: "penalties count the prompt, and top_p comes before temperature",
}
_PLAIN_CHAT_FIELDS = frozenset(
    {*NEUTRAL_SAMPLING, *ENDING_FIELDS, *BOOKKEEPING_FIELDS, *parameters.TEMPLATE_FIELDS}
    | {"seed", "logit_bias", "response_format", "json_schema", "grammar", "cache_salt"}
)
_IGNORED_FIELDS = (
    UNIMPLEMENTED_FIELDS
    | VENDOR_STEERING_FIELDS
    | parameters.NATIVE_FIELDS
    | (GRAMMAR_FIELDS - {"response_format", "json_schema", "grammar"})
)
_REASONING = re.compile(r"think|reason|<\|channel", re.IGNORECASE)
_NAMELESS_FILE = re.compile(r"(ggml-)?model\b|sha256")
_SERVER_NAMES = {"repetition_penalty": "repeat_penalty"}


class Llamacpp(ServerBackend):
    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        return next((info for info in served if name in (info.name, *info.listing.get("aliases", ()))), None)

    async def check_key(self, caller: Caller) -> None:
        await self.upstream.get("/props", caller)

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        self.upstream.reuses_streams = False
        props = await self.upstream.get(f"/props?{urlencode({'model': info.name})}", caller)
        if not info.listing.get("meta"):
            raise SetupError(
                "llama.cpp does not state the vocabulary's size. Point --upstream at a server of one model."
            )
        with expected_shape():
            size, settings = info.listing["meta"]["n_vocab"], props["default_generation_settings"]
            samplers, context_length = list(settings["params"]["samplers"]), int(settings["n_ctx"])
            defaults = _defaults(settings["params"])
        vocabulary, default_tokens = await read_vocabulary(self.upstream, size, caller)
        driver = LlamacppDriver(
            upstream=self.upstream,
            vocabulary=vocabulary,
            default_tokens=default_tokens,
            end_tokens=await self._end_tokens(caller),
            context_length=context_length,
            samplers=samplers,
        )
        driver = replace(driver, sets_parser=not isinstance(await probes.attempt(driver, {}, caller), ApiError))
        if (await probes.probe_view(driver, caller, alternatives=MAX_ALTERNATIVES, with_bias=True)).shows:
            raise SetupError("This llama.cpp reports values after sampling. Launch it without --backend-sampling.")

        profile = Profile(
            backend="llamacpp",
            version=props.get("build_info"),
            context_length=context_length,
            logprobs=Logprobs(views=(View(),)),
            scoring=Scoring(reuses_prefix=True, steps=True),
            sampler=Sampler(applies_penalties=False, chat_defaults=defaults, completion_defaults=defaults),
            routes=_routes(props),
            notes=Notes(faults=_FAULTS),
        )
        file_name = public_name(props.get("model_path") or "")
        return Model(
            driver=driver,
            profile=profile,
            vocabulary=vocabulary,
            tokenizer_info=_tokenizer_info(props),
            end_tokens=driver.end_tokens,
            origin=None if _NAMELESS_FILE.match(file_name) else file_name,
        )

    async def _end_tokens(self, caller: Caller) -> frozenset[int]:
        """`ignore_eos` bans them, and the reply lists the bans."""
        field = "generation_settings/logit_bias"
        body = {"model": caller.model, "prompt": "a", "n_predict": 1, "temperature": 0, "ignore_eos": True}
        reply = await self.upstream.post("/completion", body | {"response_fields": [field]}, caller)
        with expected_shape():
            return frozenset(ban["token"] for ban in reply.get(field, ()) if ban["bias"] is None)


def _routes(props: Json) -> Routes:
    has_tools = props.get("chat_template_caps", {}).get("supports_tool_calls") is not False
    has_reasoning = _REASONING.search(props.get("chat_template") or "")  # which the server splits from the content
    return Routes(
        relays=False,
        chat=ChatRoute(streams_entries=False),
        plain_chat=None if has_reasoning else PlainChat(fields=_PLAIN_CHAT_FIELDS),
        takes_media=any(props.get("modalities", {}).values()),
        ignored_fields=_IGNORED_FIELDS if has_tools else _IGNORED_FIELDS | TOOL_FIELDS,
    )


def _tokenizer_info(props: Json) -> Json:
    known = {"tokenizer_class": "llama.cpp", "chat_template": props.get("chat_template") or None, "pad_token": None}
    return known | {role: props.get(role) or None for role in ("bos_token", "eos_token", "unk_token")}


def _defaults(stated: Json) -> Json:
    defaults = {name: round(stated[_SERVER_NAMES.get(name, name)], 6) for name in NEUTRAL_SAMPLING}
    return defaults | {"top_k": defaults["top_k"] or -1}

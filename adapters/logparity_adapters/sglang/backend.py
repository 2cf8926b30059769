"""Recognises SGLang, and finds out what its release and launch flags do."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common import probes
from logparity_adapters.common.openai_replies import openai_chunks
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, ServerBackend
from logparity_adapters.common.signature import prompt_signature
from logparity_adapters.options import ServerOptions
from logparity_adapters.sglang.chat_probe import SOUND_STREAMS_SINCE, ChatFindings, probe_chat
from logparity_adapters.sglang.completion_stream import CompletionReader, CompletionRoute
from logparity_adapters.sglang.driver import SglangDriver, read_input
from logparity_adapters.sglang.faults import known_faults
from logparity_adapters.sglang.gate import Gate
from logparity_adapters.sglang.parameters import GENERATE_FIELDS, UNFOLLOWED_FIELDS
from logparity_adapters.sglang.relay import SglangRelay
from logparity_adapters.tokenizing.files import ModelFiles, public_name
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract import paths
from logparity_contract.backend import Job, Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, NoTokenizer, SetupError, UpstreamFault
from logparity_contract.profile import (
    MAX_ALTERNATIVES,
    USUAL_ALTERNATIVES,
    Generate,
    Logprobs,
    Notes,
    Profile,
    Routes,
    Sampler,
    Scoring,
    Tokens,
)
from logparity_contract.sampling import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS, SamplingSetting, View

# Releases before 0.3.7 report no version, and are all treated as this one.
_OLDEST = (0, 3, 0)
_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SIGNED_SETTINGS = (
    *("version", "chat_template", "reasoning_parser", "tool_call_parser", "context_length", "allow_auto_truncate"),
    *("sampling_defaults", "preferred_sampling_params", "incremental_streaming_output", "stream_output"),
)
_STEERING_SETTINGS = ("preferred_sampling_params", "enable_strict_thinking", "enable_watermark")
_ROOM_AFTER_LONGEST_PROMPT = 6
_LIMITS = {Clause.F5: "a grammar that ends before min_tokens"}
_REMEDIES = {Clause.B1: "Use SGLang 0.4.7.post1 or later", Clause.F1: "Launch SGLang with --tool-call-parser"}


class Sglang(ServerBackend):
    may_store_responses = True

    def __init__(self, upstream: Upstream, options: ServerOptions) -> None:
        super().__init__(upstream, options)
        self._gate = Gate()
        self.relay = self._relay = SglangRelay(upstream, self._gate)
        self._model_info = paths.MODEL_INFO
        self._has_adapters = True

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        """SGLang has `base:adapter` for a LoRA adapter, and takes any other name for the base model.

        Where it has adapters, that could hide a mistake in the name of one.
        """
        base = served[0]
        if name == "default" or not (self._has_adapters or ":" in name or len(served) > 1):
            return base
        if name.startswith(f"{base.name}:"):
            return replace(base, name=name)
        info = super().resolve(name, served)
        # Its OpenAI routes would answer an adapter's bare name with the base model.
        return replace(info, name=f"{base.name}:{name}") if info and info.listing.get("parent") else info

    async def obstacle(self, caller: Caller) -> str | None:
        if await self._settings(caller) is None:
            return "The upstream does not expose SGLang's information routes, which say what it is safe to send."
        return None

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        settings = await self._settings(caller)
        if settings is None:
            raise UpstreamFault("The upstream's information routes have gone.")
        if settings.get("dllm_algorithm"):
            raise SetupError("This SGLang runs a diffusion model (--dllm-algorithm), which has no next-token logprobs.")
        release = _release(settings)
        sources = self.tokenizer_sources(settings.get("tokenizer_path"), settings.get("model_path"), info.name)
        tokenizer, files = await Tokenizer.load(sources)
        tokenizes = await self.optional(paths.TOKENIZE, {"model": caller.model, "prompt": "a"}, caller) is not None
        encode = self._encode if tokenizes else self._encode_by_scoring
        await tokenizer.match(encode, caller)
        driver = SglangDriver(
            tokenizer=tokenizer,
            end_tokens=tokenizer.end_tokens(files),
            upstream=self.upstream,
            gate=self._gate,
            served_name=info.name,
            model_info=self._model_info,
            incremental=bool(settings.get("incremental_streaming_output") or settings.get("stream_output")),
            lists_chosen_ids=release >= (0, 4, 4),
            steers_all=any(map(settings.get, _STEERING_SETTINGS)),
            min_p_is_fatal=_min_p_is_fatal(settings),
        )
        applies_bias = await probes.applies_bias(driver, caller)
        size = await _vocabulary_size(driver, caller) if applies_bias else None
        size = size or files.model_config().get("vocab_size") or tokenizer.vocabulary.size
        takes_seeds = not isinstance(await probes.attempt(driver, {"seed": 1}, caller), ApiError)
        driver = await replace(driver, tokenizer=tokenizer.resized(size), seeds=takes_seeds).with_witness(caller)
        view = await _view(driver, caller, with_bias=applies_bias)
        context_length = _context_length(info, settings, files)
        longest_prompt = settings.get("max_req_input_len", context_length)
        # The completions route fills in its own sampling defaults, over those that the launch prefers.
        if release >= SOUND_STREAMS_SINCE and applies_bias and not (driver.incremental or driver.steers_all):
            longest = min(context_length, longest_prompt + _ROOM_AFTER_LONGEST_PROMPT)
            driver = replace(driver, completions=await _completion_route(driver, longest, caller))
        chat = await probe_chat(driver, settings, release, caller, tokenizes=tokenizes)

        profile = Profile(
            backend="sglang",
            version=settings.get("version"),
            context_length=context_length,
            logprobs=Logprobs(
                views=() if driver.steers_all else (view,),
                max_alternatives=min(MAX_ALTERNATIVES, size),
                clamps_temperature=True,
            ),
            scoring=Scoring(
                reuses_prefix=not (self._gate.enforced or settings.get("disable_radix_cache")),
                while_generating=not self._gate.enforced,
                alone=self._gate.enforced,
                longest=longest_prompt - 1,
                lists_all=not driver.steers_all,
                tempers=view.shows_temperature and not driver.steers_all,
            ),
            sampler=Sampler(
                applies_bias=applies_bias,
                applies_penalties=True,
                applies_stop_ids=True,
                combines_stops=False,
                chat_defaults=_chat_defaults(settings, files),
                completion_defaults=NEUTRAL_SAMPLING,
            ),
            tokens=Tokens(
                gives_ids=True,
                knows_prompts=True,
                truncates_prompts=_truncates_prompts(settings),
                longest_prompt=longest_prompt,
            ),
            routes=_routes(chat, release, settings),
            format=chat.format,
            blanks=chat.blanks,
            notes=Notes(
                faults=known_faults(release, view),
                limits=_LIMITS,
                remedies=_REMEDIES,
                advice=_advice(driver, view, release, settings),
            ),
        )

        async def signature(caller: Caller) -> Json:
            now = await self._settings(caller) or {}
            launch = {name: now.get(name) for name in (*_SIGNED_SETTINGS, *_STEERING_SETTINGS)}
            return await prompt_signature(encode, chat.driver.prompt_text, caller) | launch

        origin = public_name(settings.get("model_path") or info.name)
        return chat.driver.as_model(profile, origin=origin, signature=signature, tokenizes=tokenizes)

    async def _settings(self, caller: Caller) -> Json | None:
        """These hold the server's keys, so they never leave this adapter."""
        for path in (paths.MODEL_INFO, paths.OLD_MODEL_INFO):
            if (about_model := await self.optional(path, None, caller)) is not None:
                self._model_info = path
                break
        else:
            return None
        for path in ("/server_info", "/get_server_info", "/get_server_args"):
            if (about_server := await self.optional(path, None, caller)) is not None:
                with expected_shape():
                    settings = dict(about_server | about_model)
                self._note(settings)
                return settings
        return None

    def _note(self, settings: Json) -> None:
        """What is relayed rests on these alone."""
        self._gate.enforced = _release(settings) == _OLDEST
        self._has_adapters = bool(settings.get("enable_lora") or settings.get("lora_paths"))
        self._relay.note_launch(
            _ignored_fields(_release(settings), settings)
            | (set() if settings.get("tool_call_parser") else {"tool_choice"}),
            _fatal_fields(_release(settings), settings),
            cuts_prompts=_truncates_prompts(settings),
            gives_ids=_release(settings) >= (0, 5, 0),
        )

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        reply = await self.upstream.post(paths.TOKENIZE, {"model": caller.model, "prompt": text}, caller)
        with expected_shape():
            return token_ids(reply["tokens"])

    async def _encode_by_scoring(self, text: str, caller: Caller) -> list[int]:
        meta = await read_input(self.upstream, self._gate, {"text": text, "logprob_start_len": 0}, caller)
        with expected_shape():
            return [row[1] for row in meta["input_token_logprobs"]]


def _release(settings: Json) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", settings.get("version", ""))[:3])) or _OLDEST


def _min_p_is_fatal(settings: Json) -> bool:
    return bool(settings.get("enable_deterministic_inference")) and _release(settings) < (1, 0, 1)


def _truncates_prompts(settings: Json) -> bool:
    return _release(settings) < (0, 4, 2) or bool(settings.get("allow_auto_truncate"))


async def _vocabulary_size(driver: SglangDriver, caller: Caller) -> int | None:
    """Releases that apply a bias state the last id when they refuse a key."""
    result = await probes.attempt(driver, {"logit_bias": {"-1": 1.0}}, caller)
    stated = re.search(r"\[0, (\d+)\]", result.message) if isinstance(result, ApiError) else None
    return int(stated[1]) + 1 if stated else None


async def _view(driver: SglangDriver, caller: Caller, *, with_bias: bool) -> View:
    harmful = SamplingSetting.MIN_P if driver.min_p_is_fatal else SamplingSetting.NONE
    view = await probes.probe_view(
        driver, caller, alternatives=USUAL_ALTERNATIVES, with_bias=with_bias, harmful=harmful
    )
    if view.shows & SamplingSetting.PENALTIES:  # a grammar's mask is applied to the logits along with them
        return View(view.shows | SamplingSetting.GRAMMAR, view.unsure & ~SamplingSetting.GRAMMAR)
    return view


async def _completion_route(driver: SglangDriver, longest: int, caller: Caller) -> CompletionRoute | None:
    """It must read ids as they are given. Where decoding tidies spaces, that shows in a full stop after one."""
    prompt = await driver.encode(probes.PROBE_TEXT, caller)
    spaced = driver.vocabulary.find(b" .") or prompt.ids[-1]
    body = {"prompt": prompt.ids, "max_tokens": 1, "temperature": 0, "logit_bias": {str(spaced): 100}}
    body |= {"logprobs": 1, "return_token_ids": True}
    job = Job(fields=body, alternatives=1)
    reader = CompletionReader(driver.vocabulary, job, list(prompt.ids), driver.witness_after(prompt.ids))

    async def picks() -> list[int]:
        chunks = openai_chunks(driver.upstream, paths.COMPLETIONS, body, caller, reader.read, stream=True)
        return [entry.id async for chunk in chunks for entry in chunk.entries]

    if await probes.unless_objected(picks()) != [spaced]:
        return None
    spells_alike = reader.spells_alike and not driver.vocabulary.dummy_space
    return CompletionRoute(longest=longest, names_alternatives=spells_alike)


def _advice(driver: SglangDriver, view: View, release: tuple[int, ...], settings: Json) -> tuple[str, ...]:
    if release < (0, 5, 20):
        return ()
    tips = []
    if view.shows_temperature and not driver.steers_all:
        tips.append("SGLANG_RETURN_ORIGINAL_LOGPROB=1 would give raw logprobs at any temperature in one pass.")
    if not driver.incremental:
        tips.append("--incremental-streaming-output would keep events of /generate from repeating all earlier tokens.")
    if settings.get("disable_radix_cache"):
        tips.append("Without --disable-radix-cache, a second pass would not read the prompt again.")
    return tuple(tips)


def _context_length(info: ModelInfo, settings: Json, files: ModelFiles) -> int:
    length = info.listing.get("max_model_len") or settings.get("context_length")
    length = length or files.model_config().get("max_position_embeddings")
    if not length:
        raise NoTokenizer("This SGLang does not state its context length. Pass --tokenizer a folder with config.json.")
    return int(length)


def _chat_defaults(settings: Json, files: ModelFiles) -> Mapping[str, float]:
    if "sampling_defaults" not in settings:
        return {**NEUTRAL_SAMPLING, "temperature": 0.7}
    config = files.generation_config() if settings["sampling_defaults"] == "model" else {}
    if config is None:
        return {name: value for name, value in NEUTRAL_SAMPLING.items() if name not in _FROM_GENERATION_CONFIG}
    stated = {name: config[name] for name in _FROM_GENERATION_CONFIG if config.get(name) is not None}
    return {**NEUTRAL_SAMPLING, **stated, "top_k": stated.get("top_k") or -1}


def _routes(chat: ChatFindings, release: tuple[int, ...], settings: Json) -> Routes:
    return Routes(
        completes=True,
        streams_entries=True,
        chat=chat.route,
        plain_chat=chat.plain_chat,
        chat_after_ids=chat.after_ids,
        takes_media=settings.get("has_audio_understanding") or settings.get("has_image_understanding"),
        forces_calls=bool(settings.get("tool_call_parser")),
        ignored_fields=_ignored_fields(release, settings) | GENERATE_FIELDS,
        fatal_fields=_fatal_fields(release, settings),
        unfollowed_fields=UNFOLLOWED_FIELDS | {"suffix"},
        chat_only_fields=frozenset({"input_ids"}),
        generate=Generate(has_increments=chat.driver.incremental),
    )


def _ignored_fields(release: tuple[int, ...], settings: Json) -> frozenset[str]:
    ignored = UNIMPLEMENTED_FIELDS | {"allowed_token_ids", "bad_words", "structured_outputs"}  # the last are vLLM's
    if settings.get("completion_template"):
        ignored -= {"suffix"}
    if release == _OLDEST:
        ignored |= {"response_format", "cache_salt", "lora_path"}
    if "tool_call_parser" not in settings:
        ignored |= TOOL_FIELDS
    if release < (0, 5, 0):
        ignored |= {"reasoning_effort"}
    return ignored


def _fatal_fields(release: tuple[int, ...], settings: Json) -> frozenset[str]:
    has_no_grammars = release == (0, 4, 6) and settings.get("device") == "cpu"
    fatal = GRAMMAR_FIELDS | {"tool_choice"} if has_no_grammars else frozenset()
    return fatal | {"min_p"} if _min_p_is_fatal(settings) else fatal

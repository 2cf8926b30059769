"""Recognises Ollama, and describes each of its models from the model's own metadata."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace

import jinja2

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.server import (
    UNIMPLEMENTED_FIELDS,
    VENDOR_STEERING_FIELDS,
    ServerBackend,
)
from logparity_adapters.formats.finding import Evidence, probe_format
from logparity_adapters.ollama import parameters
from logparity_adapters.ollama.driver import OllamaDriver
from logparity_adapters.ollama.merging import merging_like_the_server
from logparity_adapters.ollama.modelfile import Parameters
from logparity_adapters.ollama.native import Native
from logparity_adapters.ollama.probes import Prober
from logparity_adapters.ollama.relay import OllamaRelay
from logparity_adapters.ollama.runners import LlamaServer, Mlx, Runner
from logparity_adapters.options import ServerOptions
from logparity_adapters.tokenizing.codecs import Codec
from logparity_adapters.tokenizing.gguf import candidate_codecs, unused_tokens
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract import paths
from logparity_contract.backend import Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import NoTokenizer, Unsupported, UpstreamFault
from logparity_contract.formats import MessageStyle, ReplyFormat
from logparity_contract.profile import (
    USUAL_ALTERNATIVES,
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
from logparity_contract.sampling import GRAMMAR_FIELDS, TOOL_FIELDS, View
from logparity_contract.vocabulary import Vocabulary

_FAULTS = {
    Clause.T1: "pieces of a character have the bytes of U+FFFD",
    Clause.T2: "pieces of a character are all spelled U+FFFD",
    Clause.T4: "long prompts are cut without a word",
    Clause.C1: "top_logprobs is absent when 0",
    Clause.C4: "n is ignored",
    Clause.C5: "prompt_logprobs is ignored",
    Clause.C6: "the template decides whether a final assistant message is continued",
    Clause.L1: "completions have no logprobs",
    Clause.L2: "the end token has no entry; found with one more call",
    Clause.L3: "echo is ignored, and max_tokens 0 means no limit",
    Clause.L4: "completions are wrapped in the chat template",
    Clause.L5: "there are no offsets",
    Clause.B1: "logit_bias is ignored; emulated at temperature 0",
    Clause.B2: "logit_bias is ignored; emulated at temperature 0",
    Clause.B3: "it has no tokenizer routes",
    Clause.F1: "n, logit_bias, top_k and others are dropped",
    Clause.F4: "errors have another shape",
    Clause.F5: "penalties count the prompt",
}
_OUTSIDE = "tokens outside the top 20"
_LIMITS = {
    Clause.V2: "alternatives that are pieces of a character",
    Clause.T1: "generated pieces of a character that several tokens fit",
    Clause.C3: "tools or a grammar together with reasoning, and replies that its parser shortens",
    Clause.C6: "a final assistant message with tools or images",
    Clause.L2: "an end token above temperature 0",
    Clause.F1: "more equal tokens in a row than its repeat limit",
    Clause.L4: "ids that no text gives",
    **dict.fromkeys((Clause.L3, Clause.C5, Clause.B1, Clause.S1), _OUTSIDE),
}
_LLAMA_SERVER_LIMITS = _LIMITS | {
    Clause.V2: "alternatives that are pieces of a character, or control tokens that the context does not hold",
    Clause.V3: "generated pieces of a character",
    Clause.T1: "generated control tokens, and pieces of a character that several tokens fit",
    Clause.C3: "tools, a grammar together with reasoning, and replies that its parser shortens",
    Clause.L2: "an end token above temperature 0, or one that the context does not hold",
}
_LLAMA_SERVER_FAULTS = _FAULTS | {
    Clause.T1: "the tokens of one character share an entry, and control tokens have none",
    Clause.T2: "pieces of a character and control tokens are spelled as nothing",
}
_REMEDIES = {
    **dict.fromkeys(
        (Clause.V2, Clause.V3, Clause.L3, Clause.C5, Clause.B1),
        "Start the proxy with --scorer, or with --on-inexact mark",
    ),
    Clause.S1: "Start the proxy with --scorer",
    Clause.F1: "Leave out tool_choice",
    Clause.T3: "Start the proxy with --on-inexact mark",
}
_UPGRADE = {Clause.V1: "Use Ollama 0.12.11 or later"}
_SCORING = Scoring(reuses_prefix=True, steps=True, limit=_OUTSIDE)
_IGNORED_FIELDS = (
    (UNIMPLEMENTED_FIELDS - {"suffix"})
    | VENDOR_STEERING_FIELDS
    | parameters.NATIVE_FIELDS
    | (GRAMMAR_FIELDS - {"response_format"})
    | {"ignore_eos", "min_tokens", "add_generation_prompt"}
)
_METADATA = "the model's metadata"
_LLAMA_SERVER_SINCE = (0, 30)
_USUAL_END_TOKENS = (b"<|im_end|>", b"<|eot_id|>", b"<|endoftext|>", b"<|end_of_text|>", b"<end_of_turn>")


class Ollama(ServerBackend):
    own_route = "/api/version"

    def __init__(self, upstream: Upstream, options: ServerOptions) -> None:
        super().__init__(upstream, options)
        self.relay = OllamaRelay(upstream)

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        return next((info for info in served if info.name.lower() in (name.lower(), f"{name.lower()}:latest")), None)

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        listed = await self.upstream.get(paths.MODELS, caller)
        with expected_shape():
            return [
                ModelInfo(listing["id"], listing["id"], listing, listing.get("created"))
                for listing in listed["data"] or ()
            ]

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        version = await self.upstream.get("/api/version", caller)
        shown = await self.upstream.post("/api/show", {"model": info.name, "verbose": True}, caller)
        with expected_shape():
            able = set(shown.get("capabilities") or ["completion"])
            described = shown.get("model_info") or {}
            prefix = "tokenizer.ggml."
            metadata = {k.removeprefix(prefix): v for k, v in described.items() if k.startswith(prefix)}
            is_mlx = (shown.get("details") or {}).get("format") == "safetensors"
            release = tuple(map(int, re.findall(r"\d+", version["version"])[:2]))
            stated = Parameters.read(shown.get("parameters", ""), release)
        if "completion" not in able or shown.get("remote_host") or not (is_mlx or metadata.get("tokens")):
            raise Unsupported(Clause.F1, "This is not a local model that generates text", "Name another", param="model")

        prober = Prober(self.upstream, caller)
        gives_entries = await prober.takes_logprobs()
        if metadata.get("tokens"):
            tokenizer, knows_prompts = await self._find_tokenizer(metadata, prober, caller)
            padding, stated_ends = unused_tokens(metadata), _stated_end_tokens(metadata)
        else:
            tokenizer, stated_ends = await self._given_tokenizer(described, prober, gives_entries)
            padding, knows_prompts = frozenset(), True
        vocabulary = tokenizer.vocabulary
        end_tokens = stated_ends | _named_end_tokens(stated.stops, vocabulary)
        runner = Mlx(vocabulary) if is_mlx else await _gguf_runner(vocabulary, stated, prober, gives_entries)
        end_strings = sorted(map(vocabulary.spell, end_tokens)) if runner.needs_end_strings else []
        source = str(shown.get("template", ""))
        driver = OllamaDriver(
            template=None if is_mlx else _jinja_template(source, tokenizer),
            tokenizer=tokenizer.with_padding(padding),
            native=Native(self.upstream, runner, end_strings),
            thinks="thinking" in able,
            end_tokens=end_tokens,
            context_length=await self._context_length(info, caller),
            knows_prompts=knows_prompts,
        )
        applies_grammars = not is_mlx or await prober.applies_grammars()
        is_llama_server = isinstance(runner, LlamaServer)

        text_stops = [stop for stop in stated.stops if driver.vocabulary.find(stop.encode()) not in driver.end_tokens]
        found = await probe_format(None, Evidence(source=source, vocabulary=driver.vocabulary, end_tokens=()))
        profile = Profile(
            backend="ollama",
            version=version["version"],
            context_length=driver.context_length,
            logprobs=Logprobs(
                views=(View(),) if gives_entries else (), max_alternatives=USUAL_ALTERNATIVES, depends_on_launch=False
            ),
            scoring=_SCORING if gives_entries and knows_prompts else None,
            sampler=Sampler(
                applies_bias=False,
                applies_penalties=False,
                applies_stop_ids=False,
                own_samplers=tuple(name for name in ("mirostat",) if stated.stated.get(name)),
                chat_defaults=stated.chat_defaults | ({"stop": text_stops} if text_stops else {}),
                completion_defaults=stated.completion_defaults,
            ),
            tokens=Tokens(
                gives_ids=False,
                knows_prompts=knows_prompts,
                truncates_prompts=is_llama_server,  # it shifts its context, unless `max_tokens` fits
                caps_replies=knows_prompts,
            ),
            routes=_routes(able, _style(shown, found.format), applies_grammars),
            format=found.with_guesses,
            notes=Notes(
                faults=_LLAMA_SERVER_FAULTS if is_llama_server else _FAULTS,
                limits=_LLAMA_SERVER_LIMITS if is_llama_server else _LIMITS,
                remedies=_REMEDIES if gives_entries else _UPGRADE,
            ),
        )
        # The tokenizer's source is no name for the model.
        return replace(driver.as_model(profile), origin=described.get("general.name"))

    async def _find_tokenizer(self, metadata: Json, prober: Prober, caller: Caller) -> tuple[Tokenizer, bool]:
        """`--tokenizer` serves the models whose vocabulary it has; the others get one built from their metadata."""
        with expected_shape():
            roles = {role: metadata.get(f"{role}_id") for role in ("bos_token", "eos_token")}
            config = {role: metadata["tokens"][token] for role, token in roles.items() if token is not None}
            codecs = candidate_codecs(metadata)
            named = await asyncio.to_thread(next, codecs)
        if self.options.tokenizer:
            given, _ = await Tokenizer.load([self.options.tokenizer])
            given = given.resized(named.vocabulary.size)
            ordinary = (token for token in range(named.vocabulary.size) if not given.vocabulary.is_special(token))
            if all(given.vocabulary.literal(token) == named.vocabulary.literal(token) for token in ordinary):
                given = await merging_like_the_server(given, metadata, prober.count)
                if await given.match_counts(prober.count):
                    return given, True
            if len(await self.list_models(caller)) == 1:
                raise NoTokenizer(
                    f"The tokenizer of {self.options.tokenizer!r} is not the upstream's. Leave out --tokenizer."
                )
        codec: Codec | None = named
        while codec is not None:
            tokenizer = await merging_like_the_server(Tokenizer(codec, config, _METADATA), metadata, prober.count)
            if await tokenizer.match_counts(prober.count):
                return tokenizer, True
            codec = await asyncio.to_thread(next, codecs, None)
        return Tokenizer(named, config, _METADATA), False

    async def _given_tokenizer(
        self, described: Json, prober: Prober, gives_entries: bool
    ) -> tuple[Tokenizer, frozenset[int]]:
        """With its end tokens, for a model of whose tokenizer the server shows nothing."""
        if not self.options.tokenizer:
            raise NoTokenizer("The upstream does not show the tokenizer of a safetensors model. Pass --tokenizer.")
        given, files = await Tokenizer.load([self.options.tokenizer])
        with expected_shape():
            stated = described.get(f"{described.get('general.architecture')}.vocab_size")
            size = int(stated or files.model_config().get("vocab_size") or given.vocabulary.size)
        # Counts alone can agree by chance.
        spelled = await prober.likely_words() if gives_entries else []
        fits = all(token is not None and token < size for token in map(given.vocabulary.find, spelled))
        fits = fits and all(token < size for token in given.end_tokens(files))
        if not (fits and await given.match_counts(prober.count)):
            problem = f"The tokenizer of {self.options.tokenizer!r} is not the upstream's"
            raise NoTokenizer(f"{problem}. Pass --tokenizer with this model's own.")
        return given.resized(size), given.end_tokens(files)

    async def _context_length(self, info: ModelInfo, caller: Caller) -> int:
        """Known only while the model is loaded, which the probes before this have seen to."""
        running = await self.upstream.get("/api/ps", caller)
        with expected_shape():
            for loaded in running["models"]:
                if info.name.lower() == loaded["name"].lower() or len(running["models"]) == 1:
                    return int(loaded["context_length"])
        raise UpstreamFault("The upstream unloaded the model while it was being probed.")


async def _gguf_runner(vocabulary: Vocabulary, stated: Parameters, prober: Prober, gives_entries: bool) -> Runner:
    """Reading replies as llama-server's is safe for any runner, so only proof to the contrary leads to the other."""
    if not gives_entries or (stated.release < _LLAMA_SERVER_SINCE and await prober.keeps_held_entries()):
        return Runner(vocabulary)
    unsteered = {"typical_p": 1} if "typical_p" in stated.completion_defaults else {}
    return LlamaServer(vocabulary, unsteered if await prober.draws_by_rank(unsteered) else None)


def _jinja_template(source: str, tokenizer: Tokenizer) -> ChatTemplate | None:
    """The server shows the template that it uses. One in Go's language has no such tags."""
    if "{%" not in source:
        return None
    try:
        return ChatTemplate(source, {role: tokenizer.info[role] or "" for role in ("bos_token", "eos_token")})
    except jinja2.TemplateError:
        return None


def _stated_end_tokens(metadata: Json) -> frozenset[int]:
    single = [metadata[key] for key in ("eos_token_id", "eot_token_id") if key in metadata]
    return frozenset([*single, *metadata.get("eos_token_ids", ())])


def _named_end_tokens(stops: Sequence[str], vocabulary: Vocabulary) -> frozenset[int]:
    named = map(vocabulary.find, (*_USUAL_END_TOKENS, *(stop.encode() for stop in stops)))
    return frozenset(token for token in named if token is not None and vocabulary.is_special(token))


def _style(shown: Json, found: ReplyFormat) -> MessageStyle | None:
    """Where the server takes a thought's delimiters from the template, and has no parser for the model."""
    if found.thought is None or re.search(r"^PARSER ", str(shown.get("modelfile", "")), re.MULTILINE):
        return None
    return MessageStyle(format=found, reasoning_field="reasoning", trims_thought=False)


def _routes(able: set[str], style: MessageStyle | None, applies_grammars: bool) -> Routes:
    ignored = _IGNORED_FIELDS if applies_grammars else _IGNORED_FIELDS | GRAMMAR_FIELDS
    plain_chat: PlainChat | None = PlainChat(fields=parameters.PLAIN_CHAT_FIELDS)
    if "thinking" in able:
        plain_chat = PlainChat(fields=parameters.PLAIN_CHAT_FIELDS, style=style) if style else None
    return Routes(
        completes=True,
        streams_entries=True,
        chat=ChatRoute(gives_tokens=True, gives_values=True, streams_entries=False, keeps_stop_entries=False),
        plain_chat=plain_chat,
        takes_media=not able.isdisjoint({"vision", "audio"}),
        forces_calls=False,
        ignored_fields=ignored if "tools" in able else ignored | TOOL_FIELDS,
    )
